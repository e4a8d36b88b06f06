"""Everything before the first step: give the base its new codes, settle the open settings, and choose a plan."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.data.records.replay import WithReplay
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.blanks import Sentences
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.data.windows.packing import Windows
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.planning.plan import Plan
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.recovery.run import Run
from ctrl_ft.recovery.run_data import Recall, RunData
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import DataSpec, Recipe, RunSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.training import new_codes, untrained
from ctrl_ft.training import recipe as recipes
from ctrl_ft.weights.pretrained import Pretrained

DEFAULT_LENGTH, _LONGEST_DEFAULT = 128, 2048


@dataclass(frozen=True)
class Prepared:
    """What the phases of a run share."""

    run: Run
    settings: config.Train  # As they were asked for. The loop takes from them only when to validate and save.
    spec: RunSpec
    recipe: Recipe
    plan: Plan
    has_room: bool  # Whether memory can be spent on speed.
    base: Pretrained
    start: Pretrained  # The base with its new codes.
    records: Records
    signature: str | None  # Of the input.
    fresh_rows: dict[str, np.ndarray]
    recall: Callable[[Pretrained], Recall]

    @property
    def rewrite_steps(self) -> int:
        return (self.settings.rewrite_steps or self.recipe.rewrite_steps) if self.settings.rewrite else 0

    @functools.cached_property
    def sentences(self) -> Sentences:
        start, length = self.start, self.spec.data.sequence_len
        return Sentences(self.records, start.codes, start.tokenizer, length, lambda: start.weights["embedding"])

    def windows(self, records: Records, codes: Codes) -> Windows:
        return Windows(records, codes, self.start.tokenizer, self.spec.data, self.recipe)

    @property
    def keeps_best(self) -> bool:
        return self.settings.patience > 0 if self.settings.keep_best is None else self.settings.keep_best

    @property
    def earlier_codes(self) -> list[str]:
        """Those that the base was tuned for, and that this run has no text of."""
        is_new = self.records.codes.keys() - self.records.replayed
        return [name for name in self.base.tuned_codes if name not in is_new]

    def description(self, is_finished: bool) -> dict[str, Any]:
        spec, records = self.spec, [str(Path(path).resolve()) for path in self.settings.records]
        settled = spec.options() | {"steps": spec.steps, "model": self.base.name, "records": records}
        settled |= {name: list(map(str, getattr(self.settings, name))) for name in ("input", "validation_input")}
        return {
            "settings": vars(self.settings) | settled,
            "plan": self.plan.summary(),
            "recipe": vars(self.recipe),
            "replayed": sorted(self.records.replayed),
            "is_finished": is_finished,
            "data_fingerprint": self.signature,
            **self._origins(),
        }

    def history(self, progress: Progress) -> dict[str, Any]:
        result = {"steps": progress.step, "validation_loss_by_code": progress.validation}
        base = {"base": self.base.name, "base_was_tuned": bool(self.base.history or self.base.tuned_codes)}
        return {**base, **self._origins(), **result, "settings": self.spec.options() | vars(self.spec.reading)}

    def _origins(self) -> dict[str, Any]:
        base = {"base_commit": self.base.commit, "base_fingerprint": self.spec.base_fingerprint}
        return {**base, "records_fingerprint": self.records.fingerprint}


def sequence_len(settings: config.Train, base: Pretrained, preferred: int = DEFAULT_LENGTH) -> int:
    limit = base.architecture.context
    if settings.sequence_len and settings.sequence_len > limit:
        raise InputError(
            f"--sequence_len {settings.sequence_len} is past the limit of {base.name}. Pass {limit} or less."
        )
    return settings.sequence_len or min(preferred, limit)


def _length(settings: config.Train, records: Records, start: Pretrained) -> int:
    """By default that of the original scripts' records, or one that holds each prompt with its answer."""
    longest = max((length for length, _ in records.manifest["prompted_lengths"]), default=0) + start.codes.longest - 1
    fitting = min(max(DEFAULT_LENGTH, 64 * math.ceil(longest / 64)), _LONGEST_DEFAULT)
    length = sequence_len(settings, start, int(max(records.manifest.get("original_lengths") or [fitting])))
    if length <= start.codes.longest:
        raise InputError(
            f"--sequence_len {length} leaves no room for text after codes of {start.codes.longest} tokens. "
            "Pass a greater length, or fewer --code_tokens."
        )
    return length


def _as_begun(start: Pretrained, checkpoint: Path | None) -> Pretrained:
    """A run under way keeps the codes that it began with, whatever they would be today."""
    if checkpoint is None:
        return start
    stored = formats.CHECKPOINT.read(checkpoint)
    architecture, codes = Architecture.from_json(stored["architecture"]), Codes.from_json(stored["codes"])
    return dataclasses.replace(start, architecture=architecture, stored_codes=codes)


def _planned(planner: Planner) -> Plan:
    from ctrl_ft.model import flash

    plan, settings = planner.plan(), planner.settings
    if plan.flash_attention:
        with import_tensorflow().device(planner.placement.devices[0]), console.waiting("Checking flash attention"):
            failure = flash.failure(planner.architecture, planner.placement.precision, planner.sequence_len)
        if failure:
            console.warn(f"cuDNN's flash attention is not used, since {failure}. Plain attention is slower and larger.")
            placement = dataclasses.replace(plan.placement, has_flash_attention=False)
            plan = dataclasses.replace(planner, placement=placement).plan()
    if settings.optimizer is None and plan.optimizer != "adamw":
        console.say(f"The state of AdamW would not fit in memory, so the optimizer is {plan.optimizer}.")
    if settings.half_weights is None and plan.half_weights:
        console.say("Nothing else fits in memory, so the weights are held in bfloat16, as with --half_weights.")
    return plan


def prepare(
    run: Run,
    settings: config.Train,
    base: Pretrained,
    outline: Planner,
    data: RunData,
    checkpoint: Path | None,
    recall: Callable[[Pretrained], Recall],
) -> Prepared:
    """`outline` is the planner for `base`, from before the text was read. `checkpoint` is the one to go on from."""
    records = own = Records(data.folder, settings.keep_names)
    records.require_tokenizer(base.tokenizer, base.name)
    if run.replay.exists():
        records = WithReplay(records, Records(run.replay), base.codes)
    if settings.steps == 0 and (new := [name for name in records.codes if name not in base.codes.prefixes]):
        raise InputError(f"--steps 0 only distils the codes that a model has, and it lacks {new[0]}. Pass more steps.")
    frequencies = Frequencies(records)
    recipe = run.recipe or recipes.work_out(records, base, frequencies)
    fresh = untrained.fresh_rows(base, np.flatnonzero(frequencies.mean), settings.seed)
    code_tokens = settings.code_tokens or recipes.code_tokens(records, sequence_len(settings, base))
    new_start = new_codes.with_codes(base, records, frequencies, code_tokens, fresh, recipe)
    start = _as_begun(new_start, checkpoint).with_rewriting(base.taught.rewrites and settings.steps == 0)
    if settings.rewrite is None and (settings.rewrite_steps or (base.taught.rewrites and settings.steps != 0)):
        settings = dataclasses.replace(settings, rewrite=True)  # Tuning alone would undo the base's rewriting.

    length = _length(settings, records, start)
    batch_size = recipes.batch_size(settings, records, _length(settings, own, start), length)
    settings = dataclasses.replace(settings, batch_size=batch_size)
    given = {name: value for name, value in vars(settings).items() if value is not None}
    options: dict[str, Any] = {"replay": recipes.replay(records)}
    options |= {"crossover": recipes.crossover(records, base, recipe, length), **given}
    options |= {"code_tokens": code_tokens, "sequence_len": length}
    if "steps" not in options:
        windows = Windows(records, start.codes, base.tokenizer, DataSpec.of(options), recipe)
        options["steps"] = recipes.steps(settings, records, windows.rows_in_an_epoch)
    planned = dataclasses.replace(settings, steps=options["steps"], epochs=None)
    plan = _planned(planner := Planner(start.architecture, planned, outline.placement, length, outline.replicas))
    if not run.has_progress:
        files.require_disk(run.path, planner.footprint.disk(plan))
    rates = recipes.rates(settings, records, new_start, options["steps"], plan.optimizer)
    spec = RunSpec.of(rates | options | {"optimizer": plan.optimizer}, base.fingerprint)
    has_room = not plan.sharded and 1.5 * planner.footprint.peak(plan) < plan.placement.memory
    prepared = Prepared(
        run, settings, spec, recipe, plan, has_room, base, start, records, data.signature, fresh, recall
    )
    if settings.rewrite:
        console.say(f"{len(prepared.sentences.rows):,} sentences will teach rewriting.")
    return prepared
