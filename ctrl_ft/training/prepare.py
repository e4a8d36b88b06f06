"""Everything before the first step: make the records, settle the open settings, and say what they are."""

import dataclasses
import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrl_ft.data import builder, importing
from ctrl_ft.data.records import TRAIN, Records
from ctrl_ft.data.sources import Source
from ctrl_ft.data.windows import Windows
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.training import recipe
from ctrl_ft.training.identity import MEANING, stored_data
from ctrl_ft.training.planner import Job, Plan
from ctrl_ft.training.run import Run
from ctrl_ft.weights.pretrained import Pretrained

DEFAULT_LENGTH = 128
_PASSES, _FEWEST_STEPS, _MOST_STEPS = 2, 60, 5000
_TOO_MANY_PASSES = 8
LEARNING_RATES = {
    "full": {"adamw": 2e-4, "adafactor": 2e-4, "adagrad": 1e-2},
    "lora": {"adamw": 2e-3, "adafactor": 2e-3, "adagrad": 2e-1},
    config.SCRATCH: {"adamw": 2e-3, "adafactor": 2e-3, "adagrad": 1e-1},
}


@dataclass(frozen=True)
class Prepared:
    run: Run
    settings: config.Train
    base: Pretrained
    start: Pretrained
    records: Records
    placement: Placement
    plan: Plan
    has_room: bool  # Whether memory can be spent on speed.
    steps: int
    sequence_len: int

    @functools.cached_property
    def windows(self) -> Windows:
        return Windows(self.records, self.start.codes, self.sequence_len, self.settings)

    def description(self, data_fingerprint: str) -> dict[str, Any]:
        fingerprints = {"data_fingerprint": data_fingerprint, "base_fingerprint": self.base.fingerprint}
        return {"settings": dataclasses.asdict(self.settings), "plan": dataclasses.asdict(self.plan), **fingerprints}

    def history(self, step: int) -> dict[str, Any]:
        settings = {name: getattr(self.settings, name) for name in MEANING}
        return {"base": self.base.name, "base_fingerprint": self.base.fingerprint, "steps": step, "settings": settings}


def sequence_len(settings: config.Train, base: Pretrained, preferred: int = DEFAULT_LENGTH) -> int:
    limit = base.architecture.context
    if settings.sequence_len and settings.sequence_len > limit:
        raise InputError(
            f"--sequence_len {settings.sequence_len} is past the limit of {base.name}. Pass {limit} or less."
        )
    return settings.sequence_len or min(preferred, limit)


def make_records(run: Run, settings: config.Train, inputs: Sequence[Source], base: Pretrained) -> None:
    if stored_data(settings) or (run.has_progress and run.records.exists()):
        return
    if run.records.exists():  # From a start that never reached a checkpoint, perhaps with other text.
        files.remove_folder(run.records)
    if inputs:
        builder.build(inputs, settings, base.tokenizer, run.records)
    else:
        paths = list(map(Path, settings.records))
        importing.gather(paths, base.tokenizer, base.name, settings.validation_fraction, run.records)


def prepare(run: Run, settings: config.Train, base: Pretrained, placement: Placement, replicas: int) -> Prepared:
    records = Records(stored_data(settings) or run.records)
    records.require_tokenizer(base.tokenizer, base.name)
    start = recipe.with_codes(base, records, settings.code_tokens)
    length = sequence_len(settings, base, max(records.manifest.get("original_lengths") or [DEFAULT_LENGTH]))
    if length <= start.codes.longest:
        raise InputError(
            f"--sequence_len {length} leaves no room for text after a code of {start.codes.longest} tokens. "
            "Pass a greater length, or fewer --code_tokens."
        )
    tokens = sum(counts.tokens_in(TRAIN) for counts in records.codes.values())
    natural = math.ceil(_PASSES * tokens / (settings.batch_size * length))
    steps = settings.steps or min(max(natural, _FEWEST_STEPS), _MOST_STEPS)
    job = Job(start.architecture, dataclasses.replace(settings, steps=steps), placement, length, replicas)
    plan = job.plan()
    if not run.has_progress:
        files.require_disk(run.path, job.disk(plan))
    if settings.optimizer is None and plan.optimizer != "adamw":
        console.say(f"The state of AdamW would not fit in memory, so the optimizer is {plan.optimizer}.")

    rate = LEARNING_RATES[config.SCRATCH if base.name == config.SCRATCH else settings.method][plan.optimizer]
    settled = dataclasses.replace(
        job.settings,
        model=base.name,
        records=tuple(str(Path(path).resolve()) for path in settings.records),
        sequence_len=length,
        optimizer=plan.optimizer,
        learning_rate=rate if settings.learning_rate is None else settings.learning_rate,
        warmup_steps=min(steps // 12, 200) if settings.warmup_steps is None else settings.warmup_steps,
    )
    has_room = 1.5 * job.peak(plan) < placement.memory
    return Prepared(run, settled, base, start, records, placement, plan, has_room, steps, length)


def announce(job: Prepared) -> None:
    settings, plan = job.settings, job.plan
    savings = ", activations recomputed" * plan.recompute + ", gradients in bfloat16" * plan.half_gradients
    console.say(
        f"Model: {job.base.name}, {job.base.architecture.parameters / 1e6:,.1f} million parameters, "
        f"{settings.method} tuning with {plan.optimizer} at {settings.learning_rate:g}."
    )
    console.say(
        f"Run: {job.run.path}, {job.steps:,} steps of {settings.batch_size} x {job.sequence_len} tokens, "
        f"in micro-batches of {plan.micro_batch_size}{savings}."
    )
    builder.show(job.records.codes, sys.stderr, limit=20)
    passes = job.windows.passes(job.steps * settings.batch_size)
    if worn := sorted((name for name in passes if passes[name] > _TOO_MANY_PASSES), key=passes.__getitem__)[::-1]:
        listed = ", ".join(f"{name} {passes[name]:.0f} times" for name in worn[:5]) + ", ..." * (len(worn) > 5)
        console.warn(
            f"Some text will be seen so often that the model may learn it by heart: {listed}. "
            "Give it more text, or pass fewer --steps or a lower --balance."
        )
