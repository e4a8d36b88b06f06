"""Begin or resume a table of synthetic rows: check the options, generate what is missing, and summarize."""

import collections
import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ctrl_ft.control.conditions import JOIN
from ctrl_ft.data.records import decoding
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from ctrl_ft.labelling import opening
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.labelling.rows import real_rows
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.privacy.copies import TrainingText
from ctrl_ft.recovery import lineage
from ctrl_ft.settings import config
from ctrl_ft.storage import journal
from ctrl_ft.synthesis import rounds
from ctrl_ft.synthesis.choosing import Chooser
from ctrl_ft.synthesis.filters import Filters, copies
from ctrl_ft.synthesis.quotas import Quotas, quotas
from ctrl_ft.synthesis.samples import Samples
from ctrl_ft.synthesis.summary import summarize
from ctrl_ft.synthesis.table import Table
from ctrl_ft.tables.extending import ARITHMETIC_FLAGS
from ctrl_ft.tables.writing import writer
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine


def _quotas(model: Pretrained, settings: config.Synthesize, rows: int, every: Sequence[Records]) -> Quotas:
    tuned = [name for name in model.tuned_codes if name not in model.codes.opposites.values()]
    if not tuned and not settings.control_code:
        raise InputError(
            f"{model.name} has no tuned codes to label rows with. Pass a tuned model, or {flag('control_code')}."
        )
    trained = {condition for records in every for condition in records.conditions()}
    return quotas(model.codes, settings.control_code, rows, tuned, trained)


def _lineage(model: Pretrained, settings: config.Synthesize) -> lineage.Lineage:
    """Find the records that the model was trained on. Raise if some are missing, unless the user allows that."""
    given = [Records(Path(path)) for path in settings.records]
    for records in given:
        records.require_tokenizer(model.tokenizer, model.name)
    found = lineage.trace(model).with_given(given, model)
    if not found.is_whole:
        missing = [name for name in model.tuned_codes if name not in found.by_code]
        which = f"of {console.listing(missing, 8)}" if missing else "of an earlier run"
        problem = f"The training text {which} is not with {model.name}, so copies of it cannot be rejected."
        if not settings.allow_unchecked:
            raise InputError(
                f"{problem} Pass its records as {flag('records')}, "
                f"or pass {flag('allow_unchecked', True)} to do without."
            )
        console.warn(problem)
    return found


def _require_whole_rows(
    model: Pretrained, training: Mapping[str, Records], wanted: Quotas, settings: config.Synthesize
) -> None:
    """Raise unless the model can begin a row without a prompt, and is likely to end it within `max_tokens`."""
    if any(records.manifest["prompted_lengths"] for records in training.values()):
        raise InputError(
            f"{model.name} was tuned to answer prompts, and cannot begin a row. Use generate {flag('prompts_file')}."
        )
    if settings.stop:
        return
    if not model.tokenizer.ends:
        raise InputError(f"{model.name} has no token that ends a text. Pass {flag('stop')} with what ends a row.")
    wanted_codes = {code for condition in wanted for code in condition}
    for name in sorted(wanted_codes & training.keys()):
        counts = training[name].codes[name]
        mean_length = counts.tokens // max(1, counts.documents)
        if mean_length > 2 * settings.max_tokens:
            raise InputError(
                f"The documents of {name} have {mean_length:,} tokens on average, so the model would not end one "
                f"within {flag('max_tokens', settings.max_tokens)}. Raise that, pass {flag('stop')} with what ends a "
                "row, or train on shorter documents."
            )


def _reject_copies(samples: Samples, table: Table, training: TrainingText) -> None:
    """Reject the rows of an earlier call that copy the training text.

    They may have been written unchecked, or checked against less text.
    """
    texts = [row.text for row in samples.rows]
    verdicts = zip(texts, copies(training, texts), strict=True)
    rejections = {text: rejection for text, rejection in verdicts if rejection}
    if not rejections:
        return
    console.warn(f"{len(rejections):,} rows of {table.path} copy the training text. They are taken out, and made anew.")
    table.path.unlink(missing_ok=True)  # First, so that a kill cannot leave a table that its journal disowns.
    samples.reject(rejections)


def _resume(samples: Samples, table: Table, training: TrainingText, rows: int) -> None:
    """Check the rows that the journal already has, and bring the table up to date with them."""
    if len(samples.rows) > rows:
        raise InputError(f"{table.path} has {len(samples.rows):,} rows, which is past {flag('rows', rows)}.")
    table.require_unchanged(samples)
    _reject_copies(samples, table, training)
    with console.silenced():
        table.write(samples)


def _shortfall(samples: Samples, table: Table, wanted: Quotas) -> Error:
    """Return the error for conditions that were given up, with the reasons for which their samples were rejected."""
    short = wanted - samples.kept
    rejections = collections.Counter[str]()
    for (condition, rejection), count in samples.rejected.items():
        if condition in short:
            rejections[rejection] += count
    counts = [f"{JOIN.join(condition)} has {samples.kept[condition]:,} of {wanted[condition]:,}" for condition in short]
    reasons = ", ".join(f"{count:,} {rejection}" for rejection, count in rejections.most_common())
    return Error(
        f"Stopped with {len(samples.rows):,} of {wanted.total():,} rows in {table.path}: {console.listing(counts, 6)}, "
        f"since under one sample in {rounds.SAMPLES_FOR_A_ROW} was kept. Rejected: {reasons}. "
        f"For texts that are cut off, raise {flag('max_tokens')}. "
        f"For repeats and copies, raise {flag('temperature')} or train on more text. "
        f"For the wrong code, raise {flag('guidance')}."
    )


def _write_table(
    model: Pretrained, settings: config.Synthesize, load: Callable[[], "Engine"], path: Path, rows: int
) -> dict[str, Any]:
    """Begin or resume the table at `path` until it has so many `rows`, and return its summary."""
    writer.format_of(path)
    model.codes.weights(settings.control_code)
    found = _lineage(model, settings)
    wanted = _quotas(model, settings, rows, found.records)
    table = Table(path, model, found.records[0].manifest.get("table_form", {}) if found.records else {})
    _require_whole_rows(model, found.by_code, wanted, settings)

    sampling = settings.only(config.Sampling)
    arithmetic = {name: getattr(settings, name) for name in ARITHMETIC_FLAGS}
    asked = {"model": model.fingerprint, "control_code": settings.control_code, **sampling, **arithmetic}
    with (
        journal.opened(path, asked, assumed=arithmetic) as opened,
        decoding.training_text(found.records, model.tokenizer) as training,
    ):
        samples = Samples(opened)
        _resume(samples, table, training, rows)
        real = real_rows(model, found.by_code, TRAIN, settings.max_tokens)
        held_out = real_rows(model, found.by_code, VALIDATION, settings.max_tokens)
        if rounds.next_round(samples, wanted):
            engine = load()
            labeller = opening.labeller_of(model, settings, engine.score)
            kept = [row.text for row in samples.rows]
            filters = Filters(labeller, training, real, kept)
            chooser = Chooser(samples.rows, real)
            rounds.Rounds(engine, config.Sampling(**sampling), filters, chooser, samples).fill(table, wanted)
        table.require_unchanged(samples)
        table.write(samples)
    if wanted - samples.kept:
        raise _shortfall(samples, table, wanted)
    view = opening.encoder_of(model, settings) or MiddleLayer(model, settings)
    return {"output": str(path), **summarize(samples, model, view, real, held_out)}


def synthesize(model: Pretrained, settings: config.Synthesize, load: Callable[[], "Engine"]) -> Any:
    """Generate labelled rows into the table `settings.output`, and return a summary. With no output, return the rows.

    `load` returns the engine, and is called only if there are rows left to generate.
    """
    if not settings.rows:
        raise InputError(f"Pass {flag('rows')}, the number to make.")
    if settings.output:
        return _write_table(model, settings, load, Path(settings.output), settings.rows)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        _write_table(model, settings, load, path, settings.rows)
        return [json.loads(line) for line in path.read_bytes().splitlines()]
