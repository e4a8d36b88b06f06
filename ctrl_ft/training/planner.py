"""Work out from a model's shape alone what a run needs, and the settings under which it fits."""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config

# Fitted to tools/benchmark_memory.py on a CPU: Python, TensorFlow, the tokenizer and compiled programs.
_RUNTIME_BYTES = 1.0e9
_LOGITS_BYTES = 2.7e8
_CPU_MICRO_BATCH_TOKENS = 1024
_MOST_LAYERS_IN_ONE_PROGRAM = 24  # Deeper models compile for minutes that way, so they go block by block.


@dataclass(frozen=True)
class Plan:
    optimizer: str
    micro_batch_size: int
    recompute: bool
    half_gradients: bool
    loss_chunk: int
    keep_products: bool = False  # When recomputing, all but the matrix products.


@dataclass(frozen=True)
class Job:
    """What the plan may not change."""

    architecture: Architecture
    settings: config.Train
    placement: Placement
    sequence_len: int
    replicas: int = 1

    def learned(self) -> list[tuple[int, ...]]:
        """The shapes of what is trained."""
        shape = self.architecture
        if self.settings.method == "full":
            return list(shape.shapes().values())
        adapters = [(self.settings.lora_rank, side) for kernel in shape.linears().values() for side in kernel]
        return [*adapters * shape.layers, (shape.code_rows, shape.width)]

    def optimizer_bytes(self, optimizer: str) -> int:
        if optimizer == "adafactor":
            return 4 * sum(map(sum, self.learned()))
        return (8 if optimizer == "adamw" else 4) * sum(map(math.prod, self.learned()))

    def parts(self, plan: Plan) -> dict[str, int]:
        """Bytes on one device at the peak."""
        shape, settings = self.architecture, self.settings
        learned = sum(map(math.prod, self.learned()))
        block = sum(map(math.prod, shape.linears().values()))
        weights = 4 * learned
        if settings.method == "lora":
            weights += 2 * shape.parameters - (block * shape.layers if settings.quantize == "int8" else 0)
        gradients = learned * (2 if plan.half_gradients else 4)
        if self.replicas > 1:  # The all-reduce's copy of the largest tensor.
            gradients += 4 * max(map(math.prod, self.learned()))

        tokens = plan.micro_batch_size * self.sequence_len
        per_block = 4 * tokens * (12 * shape.width + 3 * shape.hidden + 3 * shape.heads * self.sequence_len)
        size = 4 if self.placement.precision == "float32" else 2
        if settings.method == "full" or settings.quantize == "int8" or size == 4:
            per_block += 4 * block  # Its kernels, cast to the type that it computes in, and their gradients.
        held = 4 * tokens * shape.width * shape.layers + 2 * per_block if plan.recompute else per_block * shape.layers
        if plan.keep_products:
            held += size * tokens * sum(outputs for outputs, _ in shape.linears().values()) * shape.layers
        logits = size * min(tokens, plan.loss_chunk) * shape.vocabulary
        return {
            "weights": weights,
            "gradients": gradients,
            "optimizer": self.optimizer_bytes(plan.optimizer),
            "activations": held + logits,
            "runtime": int(_RUNTIME_BYTES),
        }

    def peak(self, plan: Plan) -> int:
        return sum(self.parts(plan).values())

    def disk(self, plan: Plan) -> int:
        """The kept checkpoints, the best one, one more while it is being written, and the finished model."""
        checkpoint = 4 * sum(map(math.prod, self.learned())) + self.optimizer_bytes(plan.optimizer)
        saves = math.inf if self.settings.steps is None else self.settings.steps
        return int(min(saves, self.settings.keep_checkpoints + 2)) * checkpoint + 4 * self.architecture.parameters

    def candidates(self) -> Iterator[Plan]:
        """Every plan that the flags allow. Those that cost only time come before those that change the result."""
        settings = self.settings
        share = math.ceil(settings.batch_size / self.replicas)
        sizes = sorted({math.ceil(share / pieces) for pieces in range(1, share + 1)}, reverse=True)
        if self.placement.kind == "CPU":  # Larger ones are no faster there.
            sizes = [size for size in sizes if size * self.sequence_len <= _CPU_MICRO_BATCH_TOKENS] or [1]
        chunk = 2 ** round(math.log2(max(_LOGITS_BYTES / 4 / self.architecture.vocabulary, 1)))
        is_deep = self.architecture.layers > _MOST_LAYERS_IN_ONE_PROGRAM
        whole, by_block = [(False, False)], [(True, True), (True, False)]  # As (recompute, keep_products).
        schedules = {False: whole, True: by_block, None: by_block if is_deep else whole + by_block}[settings.recompute]
        for optimizer, half_gradients, (recompute, keep_products), size, loss_chunk in itertools.product(
            [settings.optimizer] if settings.optimizer else ["adamw", "adafactor"],
            [False, True] if settings.half_gradients is None else [settings.half_gradients],
            schedules,
            [min(settings.micro_batch_size, share)] if settings.micro_batch_size else sizes,
            [settings.loss_chunk] if settings.loss_chunk else [chunk, max(1, chunk // 4)],
        ):
            yield Plan(optimizer, size, recompute, half_gradients, loss_chunk, keep_products)

    def fitting(self) -> Plan | None:
        return next((plan for plan in self.candidates() if self.peak(plan) <= self.placement.memory), None)

    def smallest(self) -> Plan:
        return min(self.candidates(), key=self.peak)

    def advice(self) -> str:
        """For a job that does not fit: the mildest change of flags with which it would."""
        free = dict.fromkeys(["micro_batch_size", "recompute", "half_gradients", "loss_chunk", "optimizer"])
        given = [f"--{name}" for name in free if getattr(self.settings, name) is not None]
        problem = (
            f"This run needs {self.peak(self.smallest()) / 1e9:.1f} GB on each device, "
            f"and {self.placement.memory / 1e9:.1f} GB is available."
        )
        for change in ({}, {"method": "lora"}, {"method": "lora", "quantize": "int8"}):
            job = dataclasses.replace(self, settings=dataclasses.replace(self.settings, **free, **change))  # type: ignore[arg-type]
            if plan := job.fitting():
                flags = " ".join(f"--{name} {value}" for name, value in {**change, "optimizer": plan.optimizer}.items())
                without = f", and without {' or '.join(given)}" if given and given != ["--optimizer"] else ""
                return f"{problem} It would fit in {job.peak(plan) / 1e9:.1f} GB with {flags}{without}."
        least = job.peak(job.smallest()) / 1e9
        return f"{problem} Even --method lora --quantize int8 needs {least:.1f} GB: use a smaller model or more memory."

    def plan(self) -> Plan:
        if plan := self.fitting():
            return plan
        raise InputError(self.advice())


def smaller(plan: Plan) -> Plan | None:
    """What to try after running out of memory all the same."""
    if plan.micro_batch_size > 1:
        return dataclasses.replace(plan, micro_batch_size=math.ceil(plan.micro_batch_size / 2))
    leanest = dataclasses.replace(plan, recompute=True, keep_products=False)
    return None if plan == leanest else leanest
