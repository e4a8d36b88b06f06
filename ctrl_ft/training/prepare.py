"""Everything before the first step: make the records, settle the open settings, and say what they are."""

import dataclasses
import functools
import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ctrl_ft.control.conditions import tied_columns
from ctrl_ft.data.records import builder
from ctrl_ft.data.records.replay import WithReplay
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.data.windows.guided import GuidedBatch, guided_rows
from ctrl_ft.data.windows.packing import Batch, Windows
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.planning.plan import Plan
from ctrl_ft.planning.planner import Planner
from ctrl_ft.recovery.progress import Progress
from ctrl_ft.recovery.run import Run
from ctrl_ft.recovery.run_data import RunData
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import DataSpec, RunSpec
from ctrl_ft.storage import files
from ctrl_ft.training import defaults, new_codes, untrained
from ctrl_ft.weights.pretrained import Pretrained

DEFAULT_LENGTH, _LONGEST_DEFAULT = 128, 2048
_TOO_MANY_PASSES = 8
_REPLAY = 0.5


class Teacher(NamedTuple):
    """How the distribution that distilled codes learn is guided."""

    guidance: float
    floor: float


@dataclass(frozen=True)
class Prepared:
    """A phase of a run: the tuning, or with a `teacher` the distilling."""

    run: Run
    settings: config.Train  # As they were asked for. The loop takes from them only when to validate and save.
    spec: RunSpec
    plan: Plan
    has_room: bool  # Whether memory can be spent on speed.
    base: Pretrained
    start: Pretrained  # The base with its new codes.
    records: Records
    signature: str | None  # Of the input.
    fresh_rows: dict[str, np.ndarray]
    teacher: Teacher | None = None

    @functools.cached_property
    def windows(self) -> Windows:
        return Windows(self.records, self.start.codes, self.start.tokenizer, self.spec.data, self.spec.recipe)

    def rows(self, numbers: range) -> list[Batch] | list[GuidedBatch]:
        return guided_rows(self.windows, numbers) if self.teacher else self.windows.training_rows(numbers)

    @property
    def keeps_best(self) -> bool:
        return self.settings.patience > 0 if self.settings.keep_best is None else self.settings.keep_best

    @property
    def earlier_codes(self) -> list[str]:
        """Those that the base was tuned for, and that this run has no text of."""
        is_new = self.records.codes.keys() - self.records.replayed
        return [name for name in self.base.tuned_codes if name not in is_new]

    def description(self) -> dict[str, Any]:
        spec, records = self.spec, [str(Path(path).resolve()) for path in self.settings.records]
        settled = spec.options() | {"steps": spec.steps, "model": self.base.name, "records": records}
        settled |= {name: list(map(str, getattr(self.settings, name))) for name in ("input", "validation_input")}
        origins = {"data_fingerprint": self.signature, "records_fingerprint": self.records.fingerprint}
        origins |= self._base_identity()
        return {
            "settings": vars(self.settings) | settled,
            "plan": self.plan.summary(),
            "recipe": vars(spec.recipe),
            "replayed": sorted(self.records.replayed),
            **origins,
        }

    def history(self, progress: Progress) -> dict[str, Any]:
        result = {"steps": progress.step, "validation_loss_by_code": progress.validation}
        settings = self.spec.options() | vars(self.spec.reading)
        base = {"base": self.base.name, "base_was_tuned": bool(self.base.history or self.base.tuned_codes)}
        text = {"records_fingerprint": self.records.fingerprint}
        return {**base, **self._base_identity(), **text, **result, "settings": settings}

    def _base_identity(self) -> dict[str, Any]:
        return {"base_commit": self.base.commit, "base_fingerprint": self.spec.base_fingerprint}


def sequence_len(settings: config.Train, base: Pretrained, preferred: int = DEFAULT_LENGTH) -> int:
    limit = base.architecture.context
    if settings.sequence_len and settings.sequence_len > limit:
        raise InputError(
            f"--sequence_len {settings.sequence_len} is past the limit of {base.name}. Pass {limit} or less."
        )
    return settings.sequence_len or min(preferred, limit)


def _preferred_length(records: Records, start: Pretrained) -> int:
    """That of the original scripts' records, or one that holds each prompt with its answer."""
    longest = max((length for length, _ in records.manifest["prompted_lengths"]), default=0) + start.codes.longest - 1
    fitting = min(max(DEFAULT_LENGTH, 64 * math.ceil(longest / 64)), _LONGEST_DEFAULT)
    return int(max(records.manifest.get("original_lengths") or [fitting]))


def _warn_of_cut_prompts(prepared: Prepared) -> None:
    codes, length, limit = (
        prepared.start.codes.longest - 1,
        prepared.spec.data.sequence_len,
        prepared.base.architecture.context,
    )
    needs = {tokens + codes: count for tokens, count in prepared.records.manifest["prompted_lengths"]}
    if cut := sum(count for need, count in needs.items() if need > length):
        fix = f"Pass --sequence_len {max(needs)}" if max(needs) <= limit else f"The model holds {limit:,}: shorten them"
        console.warn(
            f"{cut:,} of {sum(needs.values()):,} rows with prompts do not fit in a window of {length:,} tokens. "
            "They are cut, and part of each answer is learned without its prompt. "
            f"The longest needs {max(needs):,}. {fix}."
        )


def prepare(run: Run, settings: config.Train, base: Pretrained, outline: Planner, data: RunData) -> Prepared:
    """`outline` is the planner for `base`, from before the text was read."""
    records = Records(data.folder)
    records.require_tokenizer(base.tokenizer, base.name)
    replay = settings.replay or 0.0
    if run.replay.exists():
        records, replay = WithReplay(records, Records(run.replay), base.codes), settings.replay or _REPLAY
    fresh = (
        untrained.fresh_rows(base, np.flatnonzero(Frequencies(records, run.recipe).mean), settings.seed)
        if run.recipe.renews_untrained_tokens
        else {}
    )
    code_tokens = settings.code_tokens or defaults.code_tokens(records, sequence_len(settings, base))
    start = new_codes.with_codes(base, records, code_tokens, fresh, run.recipe)
    length = sequence_len(settings, base, _preferred_length(records, start))
    if length <= start.codes.longest:
        raise InputError(
            f"--sequence_len {length} leaves no room for text after codes of {start.codes.longest} tokens. "
            "Pass a greater length, or fewer --code_tokens."
        )
    spec_of_data = DataSpec.of(vars(settings) | {"sequence_len": length, "replay": replay})
    windows = Windows(records, start.codes, base.tokenizer, spec_of_data, run.recipe)
    steps, batch_size, code_rate = defaults.pace(settings, records, start, windows.rows_in_an_epoch)
    if not steps and (new := [name for name in records.codes if name not in base.codes.prefixes]):
        raise InputError(f"--steps 0 only distils the codes that a model has, and it lacks {new[0]}. Pass more steps.")
    planner = Planner(
        start.architecture,
        dataclasses.replace(settings, steps=steps, epochs=None, batch_size=batch_size),
        outline.placement,
        length,
        outline.replicas,
    )
    plan = planner.plan()
    if plan.flash_attention and not _flash_attention_works(planner):
        planner = dataclasses.replace(planner, placement=dataclasses.replace(plan.placement, has_flash_attention=False))
        plan = planner.plan()
    if not run.has_progress:
        files.require_disk(run.path, planner.footprint.disk(plan))
    if settings.optimizer is None and plan.optimizer != "adamw":
        console.say(f"The state of AdamW would not fit in memory, so the optimizer is {plan.optimizer}.")
    if settings.half_weights is None and plan.half_weights:
        console.say("Nothing else fits in memory, so the weights are held in bfloat16, as with --half_weights.")

    rate = defaults.LEARNING_RATES[config.SCRATCH if base.name == config.SCRATCH else settings.method][plan.optimizer]
    settled = {
        "steps": steps,
        "sequence_len": length,
        "code_tokens": code_tokens,
        "batch_size": batch_size,
        "code_learning_rate": code_rate,
        "crossover": defaults.crossover(records) if settings.crossover is None else settings.crossover,
        "replay": replay,
        "optimizer": plan.optimizer,
        "learning_rate": rate if settings.learning_rate is None else settings.learning_rate,
        "warmup_steps": min(steps // 12, 200) if settings.warmup_steps is None else settings.warmup_steps,
    }
    spec = RunSpec.of(vars(settings) | settled, base.fingerprint, run.recipe)
    has_room = not plan.sharded and 1.5 * planner.footprint.peak(plan) < plan.placement.memory
    return Prepared(run, settings, spec, plan, has_room, base, start, records, data.signature, fresh)


def _flash_attention_works(planner: Planner) -> bool:
    from ctrl_ft.model import flash

    with import_tensorflow().device(planner.placement.devices[0]), console.waiting("Checking flash attention"):
        failure = flash.failure(planner.architecture, planner.placement.precision, planner.sequence_len)
    if failure:
        console.warn(f"cuDNN's flash attention is not used, since {failure}. Plain attention is slower and larger.")
    return failure is None


def announce(prepared: Prepared) -> None:
    spec, base = prepared.spec, prepared.base
    console.say(
        f"Model: {base.name}, {base.architecture.parameters / 1e6:,.1f} million parameters, "
        f"{spec.model.method} tuning with {spec.optimization.optimizer} at {spec.optimization.learning_rate:g}."
    )
    console.say(
        f"Run: {prepared.run.path}, {spec.steps:,} steps of {spec.data.batch_size} x {spec.data.sequence_len} tokens, "
        f"{prepared.plan.describe()}."
    )
    builder.show(prepared.records.codes, sys.stderr, limit=20)
    earlier = console.listing(prepared.earlier_codes, 8)
    if prepared.records.replayed:
        console.say(f"{spec.data.replay:.0%} of the windows replay the model's earlier codes: {earlier}.")
    elif earlier:
        console.warn(f"This run has no text of the model's codes {earlier}, and no --replay, so they will fade.")
    _warn_of_cut_prompts(prepared)
    tied = tied_columns(prepared.records.columns, prepared.records.conditions())
    for first, second in (pair for index, pair in enumerate(tied) if pair[::-1] not in tied[:index]):
        console.warn(
            f"{first} and {second} always agree in this text: each {first} comes with one {second}. The model cannot "
            "learn to tell them apart, so other combinations will not steer. Add rows that mix them, or drop a column."
        )
    passes = prepared.windows.passes(spec.steps * spec.data.batch_size)
    if worn := sorted((name for name in passes if passes[name] > _TOO_MANY_PASSES), key=passes.__getitem__)[::-1]:
        listed = console.listing([f"{name} {passes[name]:.0f} times" for name in worn], 5)
        console.warn(
            f"Some text will be seen so often that the model may learn it by heart: {listed}. "
            "Give it more text, or pass fewer --steps or a lower --balance."
        )
