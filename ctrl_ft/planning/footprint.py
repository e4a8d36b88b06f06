"""The memory and the disk that a plan needs. tools/check_plan.py holds a GPU's against XLA's compiler."""

import dataclasses
import functools
import math
import re
from dataclasses import dataclass

from ctrl_ft.model.architecture import Architecture, BlockTraits, Shape
from ctrl_ft.planning.plan import Plan
from ctrl_ft.runtime.placement import CUDA_BYTES
from ctrl_ft.settings import config
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.settings.spec import Recipe

_MATRICES = re.compile(r"embedding|softmax|.*\.kernel")  # These can be halved, quantized and sharded.
_FEED_BYTES = 160  # For a token: five numbers of eight bytes, in four steps.
_LOADING = 5  # Bytes for each weight of the embedding: all of it in float32, and what converting it needs.
_LEFT_BY_TUNING = 0.3  # Bytes for each weight: compiled programs, and holes in the heap.
_RUNTIME_BYTES = {
    "CPU": 10**9,  # Python, TensorFlow, the tokenizer and compiled programs, as tools/benchmark_memory.py finds them.
    "GPU": CUDA_BYTES + 250_000_000,  # With room for the libraries' workspaces, and for gaps between tensors.
}


@dataclass(frozen=True)
class Footprint:
    architecture: Architecture
    settings: config.Train
    sequence_len: int

    @property
    def _is_full(self) -> bool:
        return self.settings.method == "full"

    @functools.cached_property
    def _block(self) -> int:
        """The weights in the kernels of the largest block."""
        return max(
            sum(map(math.prod, self.architecture.linears(block).values())) for block in set(self.architecture.blocks)
        )

    @functools.cached_property
    def _kernels(self) -> list[tuple[int, int]]:
        return [shape for block in self.architecture.blocks for shape in self.architecture.linears(block).values()]

    @property
    def _layer_table(self) -> int:
        """The weights in the blocks' own embeddings, which are never trained."""
        return self.architecture.vocabulary * self.architecture.layers * self.architecture.layer_width

    @property
    def _table(self) -> int:
        return self.architecture.vocabulary * self.architecture.width

    def _learned(self) -> tuple[list[Shape], list[Shape]]:
        """The matrices, and the rest."""
        architecture = self.architecture
        shapes = {name: shape for name, shape in architecture.shapes().items() if not name.startswith("layer_")}
        if self._is_full:
            matrices = {name: shape for name, shape in shapes.items() if _MATRICES.fullmatch(name)}
            return list(matrices.values()), [shape for name, shape in shapes.items() if name not in matrices]
        adapters = [(self.settings.lora_rank, side) for kernel in self._kernels for side in kernel]
        return [], [*adapters, (architecture.code_rows, architecture.width)]

    def _matrix_bytes(self, plan: Plan) -> tuple[float, float]:
        """For each weight of a kernel, and of the embedding or the softmax."""
        if self._is_full:
            return (2, 2) if plan.half_weights else (4, 4)
        quantization = Quantization(self.settings.quantize)
        return quantization.kernel_bytes, quantization.vocabulary_bytes

    def _state(self, plan: Plan, shards: int) -> dict[str, float]:
        """What lasts from step to step, on each of `shards` devices."""
        architecture, (matrices, others) = self.architecture, self._learned()
        rest = sum(map(math.prod, others))
        learned, (kernel, table) = sum(map(math.prod, matrices)) / shards + rest, self._matrix_bytes(plan)
        kernels, tables = sum(map(math.prod, self._kernels)), self._table * (1 if architecture.tied else 2)
        frozen_rest = 0 if self._is_full else architecture.parameters - kernels - tables - self._layer_table
        layer_table = self._layer_table * (plan.bytes_of_a_number if self._is_full and not plan.half_weights else table)
        slots = {"adamw": 2 * learned, "adagrad": learned, "adafactor": sum(map(sum, matrices + others))}
        return {
            "weights": (kernel * kernels + table * tables + layer_table) / shards + 4 * (rest + frozen_rest),
            "gradients": learned * (2 if plan.half_gradients else 4),
            "optimizer": 4 * slots[plan.optimizer],
        }

    def _kept_by(self, block: BlockTraits, plan: Plan) -> float:
        """For each token, the bytes that a block's backward pass needs from its forward one."""
        architecture, size = self.architecture, plan.bytes_of_a_number
        scores = 0 if plan.flash_attention else architecture.heads * self.sequence_len
        scores, running = scores * (block.mixer == "attention"), 0
        if block.mixer == "delta" and (delta := architecture.delta):  # In float32, with a memory for each chunk.
            running = 4 * (8 * sum(delta.channels) + delta.channels[2] * delta.key_width // 16)
        if plan.placement.kind == "CPU":
            return 4 * (12 * architecture.width + 3 * (block.hidden or architecture.hidden) + 3 * scores) + running
        products = sum(outputs + inputs for outputs, inputs in architecture.linears(block).values())
        return size * products + 8 * architecture.width + 2.5 * size * scores + running  # A V100 needs less, a T4 more.

    def _activations(self, plan: Plan) -> float:
        architecture, size, on_cpu = self.architecture, plan.bytes_of_a_number, plan.placement.kind == "CPU"
        tokens, layers = plan.micro_batch_size * self.sequence_len, architecture.layers
        is_cast = self._matrix_bytes(plan)[0] != size or (on_cpu and self._is_full)
        cast = is_cast * self._block * (4 if on_cpu else size)  # A block's kernels, in the type that it computes in.
        kinds = {block: tokens * self._kept_by(block, plan) + cast for block in set(architecture.blocks)}
        held = sum(map(kinds.__getitem__, architecture.blocks))
        if plan.recompute:
            held = 4 * tokens * (architecture.width + 2 * architecture.layer_width) * layers + 2 * max(kinds.values())
        if plan.recompute and not plan.by_block:  # One program keeps what it has cast.
            held += cast * layers
        if plan.keep_products:
            held += size * tokens * sum(outputs for outputs, _ in self._kernels)
        logits = size * min(tokens, plan.loss_chunk) * architecture.vocabulary
        if plan.vocabulary_slice >= architecture.vocabulary:  # Their gradients, the matrix and its gradient, all whole.
            logits = 2 * (logits + size * self._table)
        return held + logits

    def _exchanged(self, plan: Plan) -> float:
        """What replicas hold only while they gather or sum it."""
        if not plan.sharded:
            return 4 * max(math.prod(shape) for group in self._learned() for shape in group) * (plan.replicas > 1)
        kernel, table = self._matrix_bytes(plan)
        # Joining the shards copies them once, and the gradient is whole until it is summed.
        return max(
            self._table * max(2 * table, table + 4 * self._is_full), self._block * (2 * kernel + 8 * self._is_full)
        )

    def feed(self, plan: Plan) -> int:
        """The rows of the steps that are under way."""
        return _FEED_BYTES * self.sequence_len * math.ceil(self.settings.global_batch_size / plan.replicas)

    def _in_a_step(self, plan: Plan) -> dict[str, float]:
        parts = self._state(plan, plan.replicas if plan.sharded else 1)
        parts["activations"] = self._activations(plan) + self.feed(plan)
        return parts | ({"exchange": self._exchanged(plan)} if plan.replicas > 1 else {})

    def _distilling(self, plan: Plan) -> list[dict[str, float]]:
        """In a step, and as it loads the model. It trains no weight, and on a CPU some of the tuning's memory stays."""
        frozen = dataclasses.replace(self.settings, method="lora", half_weights=None, lora_rank=1)
        share = math.ceil(self.settings.global_batch_size * Recipe.distill_batch_share / plan.replicas)
        plan = dataclasses.replace(plan, micro_batch_size=min(plan.micro_batch_size, share))
        parts = dataclasses.replace(self, settings=frozen)._in_a_step(plan)
        if self._is_full and not plan.half_weights:
            parts["weights"] *= plan.bytes_of_a_number / 2
        if plan.placement.kind != "CPU":
            return [parts]
        left = {"left by tuning": _LEFT_BY_TUNING * self.architecture.parameters * (self.settings.steps != 0)}
        largest, size = max(self._table, self._layer_table), Quantization(self.settings.quantize).vocabulary_bytes
        return [parts | left, {"weights": size * largest, "loading": _LOADING * largest} | left]

    def parts(self, plan: Plan) -> dict[str, int]:
        """Bytes on one device at the peak, in the phase that needs the most."""
        phases = [] if self.settings.steps == 0 and not self.settings.rewrite else [self._in_a_step(plan)]
        if self.settings.distill_steps != 0 or not phases:
            phases += self._distilling(plan)
        largest = max(phases, key=lambda parts: sum(parts.values()))
        return {name: round(size) for name, size in largest.items()} | {"runtime": _RUNTIME_BYTES[plan.placement.kind]}

    def peak(self, plan: Plan) -> int:
        return sum(self.parts(plan).values())

    def disk(self, plan: Plan) -> int:
        """The kept checkpoints, the best one, one more while it is being written, and the finished model."""
        state, (_, others) = self._state(plan, shards=1), self._learned()
        checkpoint = (state["weights"] if self._is_full else 4 * sum(map(math.prod, others))) + state["optimizer"]
        saves = math.inf if self.settings.steps is None else self.settings.steps
        kept = min(saves, self.settings.keep_checkpoints + 2) + 2 * bool(self.settings.rewrite)
        return round(kept * checkpoint) + 4 * self.architecture.parameters
