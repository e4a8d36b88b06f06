"""Draw texts in rounds, until each condition has its rows or is given up."""

import collections
import dataclasses
import itertools
import json
import math
import tempfile
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrl_ft.control.conditions import JOIN, Condition
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from ctrl_ft.evaluation import copying
from ctrl_ft.inference.labeller import real_rows
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.recovery import lineage
from ctrl_ft.settings import config
from ctrl_ft.storage import journal
from ctrl_ft.synthesis.draws import Draws
from ctrl_ft.synthesis.filters import Filters, copies
from ctrl_ft.synthesis.quotas import quotas
from ctrl_ft.synthesis.summary import summarize
from ctrl_ft.synthesis.table import Table
from ctrl_ft.tables.extending import ARITHMETIC_FLAGS
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_ROUND = 96
_FIRST_DRAWS, _DRAWS_FOR_A_ROW = 100, 20  # What a condition may use up before it is given up.
_MOST_GUIDANCE = 2.0  # More makes the rows alike, and the filters keep the labels right without it.
Quotas = collections.Counter[Condition]


def _lineage(model: Pretrained, settings: config.Synthesize) -> lineage.Lineage:
    given = [Records(Path(path)) for path in settings.records]
    for records in given:
        records.require_tokenizer(model.tokenizer, model.name)
    found = lineage.trace(model).with_given(given, model)
    if not found.is_whole:
        missing = [name for name in model.tuned_codes if name not in found.by_code]
        which = f"of {console.listing(missing, 8)}" if missing else "of an earlier run"
        problem = f"The training text {which} is not with {model.name}, so copies of it cannot be rejected."
        if not settings.allow_unchecked:
            raise InputError(f"{problem} Pass its records as --records, or pass --allow_unchecked to do without.")
        console.warn(problem)
    return found


def _take_back_copies(draws: Draws, table: Table, training: copying.TrainingText) -> None:
    """Rows from before may have been written unchecked, or checked against less text."""
    texts = [row.text for row in draws.rows]
    if rejections := {
        text: rejection for text, rejection in zip(texts, copies(training, texts), strict=True) if rejection
    }:
        console.warn(
            f"{len(rejections):,} rows of {table.path} copy the training text. They are taken out, and made anew."
        )
        table.path.unlink(missing_ok=True)  # First, so that a kill cannot leave a table that its journal disowns.
        draws.reject(rejections)


def _require_endings(
    model: Pretrained, training: Mapping[str, Records], wanted: Quotas, settings: config.Synthesize
) -> None:
    if any(records.manifest["prompted_lengths"] for records in training.values()):
        raise InputError(
            f"{model.name} was tuned to answer prompts, and cannot begin a row. Use generate --prompts_file."
        )
    if settings.stop:
        return
    if not model.tokenizer.ends:
        raise InputError(f"{model.name} has no token that ends a text. Pass --stop with what ends a row.")
    for name in sorted({code for condition in wanted for code in condition} & training.keys()):
        counts = training[name].codes[name]
        if (length := counts.tokens // max(1, counts.documents)) > 2 * settings.max_tokens:
            raise InputError(
                f"The documents of {name} have {length:,} tokens on average, so the model would not end one within "
                f"--max_tokens {settings.max_tokens}. Raise that, pass --stop with what ends a row, or train on "
                "shorter documents."
            )


def _next_round(draws: Draws, wanted: Quotas) -> list[Condition]:
    """For each condition, as many draws as its rate so far calls for, taken in turns."""
    turns = []
    for condition, missing in (wanted - draws.kept).items():
        drawn, kept = draws.drawn[condition], draws.kept[condition]
        left = _FIRST_DRAWS + _DRAWS_FOR_A_ROW * kept - drawn
        count = min(math.ceil(missing * (drawn + 2) / (kept + 1)), left, _ROUND)
        turns += [(drawn + turn, condition) for turn in range(count)]
    return [condition for _, condition in sorted(turns, key=lambda turn: turn[0])[:_ROUND]]


def _requests(model: Pretrained, draws: Draws, conditions: list[Condition], sampling: config.Sampling) -> list[Request]:
    """A draw follows from the seed, its condition, and how many that condition has had."""
    numbers = {condition: itertools.count(draws.drawn[condition]) for condition in conditions}
    requests = make_requests(model, [("", JOIN.join(condition)) for condition in conditions], sampling)
    return [
        dataclasses.replace(
            request,
            seed=zlib.crc32(f"{draws.seed} {request.control_code}".encode()) >> 1,
            repeat=next(numbers[condition]),
        )
        for request, condition in zip(requests, conditions, strict=True)
    ]


def _fill(
    draws: Draws, table: Table, wanted: Quotas, engine: "Engine", filters: Filters, sampling: config.Sampling
) -> None:
    with console.progress("Making rows", wanted.total(), len(draws.rows)) as progress:
        while conditions := _next_round(draws, wanted):
            progress(len(draws.rows), f"{len(draws.rows):,} of {wanted.total():,}")
            requests = _requests(engine.source, draws, conditions, sampling)
            engine.finish(requests)
            drawn, missing = list(zip(conditions, requests, strict=True)), wanted - draws.kept
            outcomes = []
            for (condition, request), rejection in zip(drawn, filters.rejections(drawn), strict=True):
                is_kept = rejection is None and missing[condition] > 0
                missing[condition] -= is_kept
                outcomes.append((condition, request.text.strip() if is_kept else None, rejection))
            draws.add(outcomes)
            filters.keep([text for _, text, _ in outcomes if text])
            table.catch_up(draws)


def _shortfall(draws: Draws, table: Table, wanted: Quotas) -> Error:
    short = wanted - draws.kept
    rejections = collections.Counter[str]()
    for (condition, rejection), count in draws.rejected.items():
        rejections[rejection] += count * (condition in short)
    names = console.listing([f"{JOIN.join(c)} has {draws.kept[c]:,} of {wanted[c]:,}" for c in short], 6)
    reasons = ", ".join(f"{count:,} {rejection}" for rejection, count in (+rejections).most_common())
    return Error(
        f"Stopped with {len(draws.rows):,} of {wanted.total():,} rows in {table.path}: {names}, since "
        f"under one draw in {_DRAWS_FOR_A_ROW} was kept. Rejected: {reasons}. For texts that are cut off, raise "
        "--max_tokens. For repeats and copies, raise --temperature or train on more text. For the wrong code, raise "
        "--guidance."
    )


def synthesize(model: Pretrained, settings: config.Synthesize, load: Callable[[], "Engine"]) -> Any:
    """Returns a summary, or without an output, the rows."""
    if not settings.rows:
        raise InputError("Pass --rows, the number to make.")
    if not settings.output:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            synthesize(model, dataclasses.replace(settings, output=str(path)), load)
            return list(map(json.loads, path.read_bytes().splitlines()))
    tuned = [name for name in model.tuned_codes if name not in model.codes.opposites.values()]
    if not tuned and not settings.control_code:
        raise InputError(f"{model.name} has no tuned codes to label rows with. Pass a tuned model, or --control_code.")
    wanted = quotas(model.codes, settings.control_code, settings.rows, tuned)
    table, found = Table(Path(settings.output), model), _lineage(model, settings)
    _require_endings(model, found.by_code, wanted, settings)

    sampling = settings.only(config.Sampling)
    if settings.guidance is None:
        sampling["guidance"] = min(model.codes.default_guidance, _MOST_GUIDANCE)
    arithmetic = {name: getattr(settings, name) for name in ARITHMETIC_FLAGS}
    asked = {"model": model.fingerprint, "control_code": settings.control_code, **sampling, **arithmetic}
    with (
        journal.opened(table.path, asked, assumed=arithmetic) as opened,
        copying.training_text(found.records, model.tokenizer) as training,
    ):
        draws = Draws(opened)
        if len(draws.rows) > settings.rows:
            raise InputError(f"{table.path} has {len(draws.rows):,} rows, which is past --rows {settings.rows}.")
        table.require_unchanged(draws)
        _take_back_copies(draws, table, training)
        with console.silenced():
            table.write(draws)
        real, held = (real_rows(model, found.by_code, split, settings.max_tokens) for split in (TRAIN, VALIDATION))
        if _next_round(draws, wanted):
            engine = load()
            filters = Filters(engine, training, real, [row.text for row in draws.rows], held)
            _fill(draws, table, wanted, engine, filters, config.Sampling(**sampling))
        table.require_unchanged(draws)
        table.write(draws)
    if wanted - draws.kept:
        raise _shortfall(draws, table, wanted)
    return {"output": str(table.path), **summarize(draws, model.codes, real, held)}
