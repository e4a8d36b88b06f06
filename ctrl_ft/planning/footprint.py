"""Estimate the memory and the disk space that a run needs under a plan.

tools/check_plan.py compares the estimates for a GPU with what XLA's compiler allocates.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ctrl_ft.model.architecture import Architecture, BlockTraits, Shape
from ctrl_ft.planning.plan import Plan
from ctrl_ft.runtime.placement import CUDA_BYTES
from ctrl_ft.settings import config
from ctrl_ft.settings.quantization import Quantization
from ctrl_ft.settings.spec import Recipe

_MATRICES = re.compile(r"embedding|softmax|.*\.kernel")  # These can be held in bfloat16, quantized and sharded.
_FLOAT32 = 4  # Bytes.
_BFLOAT16 = 2  # Bytes.
_FEED_BYTES = 160  # For a token: five numbers of eight bytes, in four steps.
_LOADING_BYTES = 5  # For each parameter of the embedding: all of it in float32, and what converting it needs.
_BYTES_LEFT_BY_TUNING = 0.3  # For each parameter: compiled programs, and holes in the heap.
_ENCODER_BYTES = 300_000_000  # The default sentence encoder, with its libraries and the labeller's fit.
_RUNTIME_BYTES = {
    "CPU": 10**9,  # Python, TensorFlow, the tokenizer and compiled programs, as tools/benchmark_memory.py finds them.
    "GPU": CUDA_BYTES + 250_000_000,  # With room for the libraries' workspaces, and for gaps between tensors.
}

_Parts = dict[str, float]  # Bytes, by what they hold.


def _elements(shapes: Iterable[Shape]) -> int:
    return sum(math.prod(shape) for shape in shapes)


@dataclass(frozen=True)
class Footprint:
    """Estimates the bytes of memory and of disk that training this model with these settings needs, for any plan."""

    architecture: Architecture
    settings: config.Train
    sequence_len: int

    def peak(self, plan: Plan) -> int:
        """The most bytes of memory that one device holds during the run."""
        return sum(self.parts(plan).values())

    def parts(self, plan: Plan) -> dict[str, int]:
        """The peak bytes on one device by what they hold, such as weights or activations, in the largest phase."""
        phases = []
        if self.settings.steps != 0 or self.settings.rewrite:
            phases.append(self._training_step(plan))
        if self.settings.distill_steps != 0 or not phases:
            phases += self._distilling(plan)
        largest = max(phases, key=lambda parts: sum(parts.values()))
        parts = {name: round(size) for name, size in largest.items()}
        parts["runtime"] = _RUNTIME_BYTES[plan.placement.kind]
        return parts

    def disk(self, plan: Plan) -> int:
        """The bytes of disk that the run's checkpoints and its finished model need."""
        state = self._persistent_state(plan, shards=1)
        _, adapters = self._trained_shapes()
        weights = state["weights"] if self._is_full else _FLOAT32 * _elements(adapters)
        checkpoint = weights + state["optimizer"]

        checkpoints = self.settings.recent_checkpoints + 2  # With the best one, and one that is being written.
        if self.settings.steps is not None:
            checkpoints = min(checkpoints, self.settings.steps)
        if self.settings.rewrite:
            checkpoints += 2
        return round(checkpoints * checkpoint) + _FLOAT32 * self.architecture.parameters

    def middle_layer(self, plan: Plan) -> int:
        """The most bytes on one device while the labeller reads through the first half of the tuned model."""
        quantization = Quantization(self.settings.quantize)
        is_quantized = quantization is not Quantization.NONE
        kernels = (
            (quantization.kernel_bytes if is_quantized else plan.bytes_per_element) * _elements(self._kernel_shapes) / 2
        )
        table = (quantization.vocabulary_bytes if is_quantized else plan.bytes_per_element) * self._embedding_size
        runtime = _RUNTIME_BYTES[plan.placement.kind]
        if plan.placement.kind != "CPU":
            return round(runtime + table + kernels)
        left = _BYTES_LEFT_BY_TUNING * self.architecture.parameters
        return round(runtime + left + _ENCODER_BYTES + table + max(kernels, _LOADING_BYTES * self._embedding_size))

    def feed(self, plan: Plan) -> int:
        """The bytes on one device of the input batches of the steps that are under way."""
        return _FEED_BYTES * self.sequence_len * math.ceil(self.settings.global_batch_size / plan.replicas)

    # The phases of a run.

    def _training_step(self, plan: Plan) -> _Parts:
        """The bytes on one device during a training step."""
        parts = self._persistent_state(plan, shards=plan.replicas if plan.sharded else 1)
        parts["activations"] = self._activations(plan) + self._logits(plan) + self.feed(plan)
        if plan.replicas > 1:
            parts["exchange"] = self._collective_buffers(plan)
        return parts

    def _distilling(self, plan: Plan) -> list[_Parts]:
        """The bytes on one device during a step of distillation and, on a CPU, also while it loads the model.

        Distillation trains none of the model's weights, so it is counted as LoRA of rank 1. On a CPU, some of the
        memory of the tuning before it stays in use.
        """
        frozen = dataclasses.replace(self.settings, method="lora", half_weights=None, lora_rank=1)
        replica_rows = math.ceil(self.settings.global_batch_size * Recipe.distill_batch_share / plan.replicas)
        plan = dataclasses.replace(plan, micro_batch_size=min(plan.micro_batch_size, replica_rows))
        step = dataclasses.replace(self, settings=frozen)._training_step(plan)
        if self._is_full and not plan.half_weights:  # The tuned weights then keep the run's precision.
            step["weights"] *= plan.bytes_per_element / _BFLOAT16
        if plan.placement.kind != "CPU":
            return [step]

        was_tuned = self.settings.steps != 0
        left = {"left by tuning": _BYTES_LEFT_BY_TUNING * self.architecture.parameters if was_tuned else 0.0}
        tables = self._embedding_size + self._layer_embedding_size  # The second is streamed, so it is never copied.
        table_bytes = Quantization(self.settings.quantize).vocabulary_bytes
        loading = {"weights": table_bytes * tables, "loading": _LOADING_BYTES * self._embedding_size}
        return [step | left, loading | left]

    # Weights, gradients and optimizer state.

    def _persistent_state(self, plan: Plan, shards: int) -> _Parts:
        """The bytes of weights, gradients and optimizer state on each of `shards` devices."""
        matrices, others = self._trained_shapes()
        trained = _elements(matrices) / shards + _elements(others)
        optimizer_elements = {
            "adamw": 2 * trained,
            "adagrad": trained,
            "adafactor": sum(sum(shape) for shape in matrices + others),  # A vector for each axis.
        }
        return {
            "weights": self._weights(plan, shards, trained_in_float32=_elements(others)),
            "gradients": trained * (_BFLOAT16 if plan.half_gradients else _FLOAT32),
            "optimizer": _FLOAT32 * optimizer_elements[plan.optimizer],
        }

    def _weights(self, plan: Plan, shards: int, trained_in_float32: int) -> float:
        """The bytes of weights on each of `shards` devices. `trained_in_float32` counts those beside the matrices."""
        kernels = _elements(self._kernel_shapes)
        tables = self._embedding_size if self.architecture.tied else 2 * self._embedding_size
        kernel_bytes, table_bytes = self._matrix_bytes(plan)
        layer_table_bytes = plan.bytes_per_element if self._is_full and not plan.half_weights else table_bytes
        matrices = kernel_bytes * kernels + table_bytes * tables + layer_table_bytes * self._layer_embedding_size

        in_float32 = trained_in_float32
        if not self._is_full:  # The frozen norms, biases and the like.
            in_float32 += self.architecture.parameters - kernels - tables - self._layer_embedding_size
        return matrices / shards + _FLOAT32 * in_float32

    def _collective_buffers(self, plan: Plan) -> float:
        """The bytes that a replica holds only during an all-reduce or an all-gather."""
        if not plan.sharded:
            matrices, others = self._trained_shapes()
            return _FLOAT32 * max(math.prod(shape) for shape in matrices + others)
        # Joining the shards copies them once, and a gradient has its full size until it is reduce-scattered.
        kernel_bytes, table_bytes = self._matrix_bytes(plan)
        gradient_bytes = _FLOAT32 if self._is_full else 0
        for_table = self._embedding_size * max(2 * table_bytes, table_bytes + gradient_bytes)
        for_block = self._largest_block_size * (2 * kernel_bytes + 2 * gradient_bytes)
        return max(for_table, for_block)

    # Activations.

    def _activations(self, plan: Plan) -> float:
        """The bytes that the blocks hold for the backward pass of one micro-batch."""
        architecture = self.architecture
        tokens = plan.micro_batch_size * self.sequence_len
        cast = self._cast_kernels(plan)
        by_kind = {block: tokens * self._saved_per_token(block, plan) + cast for block in set(architecture.blocks)}
        if plan.recompute:
            block_inputs = _FLOAT32 * tokens * (architecture.width + 2 * architecture.layer_width) * architecture.layers
            held = block_inputs + 2 * max(by_kind.values())
            if not plan.by_block:  # One program keeps what it has cast.
                held += cast * architecture.layers
        else:
            held = sum(by_kind[block] for block in architecture.blocks)
        if plan.keep_products:
            held += plan.bytes_per_element * tokens * sum(outputs for outputs, _ in self._kernel_shapes)
        return held

    def _cast_kernels(self, plan: Plan) -> int:
        """The bytes of a copy of one block's kernels in the type that it computes in, or 0 if it needs no copy."""
        is_on_cpu = plan.placement.kind == "CPU"
        kernel_bytes, _ = self._matrix_bytes(plan)
        is_cast = kernel_bytes != plan.bytes_per_element or (is_on_cpu and self._is_full)
        if not is_cast:
            return 0
        return self._largest_block_size * (_FLOAT32 if is_on_cpu else plan.bytes_per_element)

    def _saved_per_token(self, block: BlockTraits, plan: Plan) -> float:
        """The bytes for each token that a block's forward pass saves for its backward pass."""
        architecture = self.architecture
        scores = 0
        if block.mixer == "attention" and not plan.flash_attention:
            scores = architecture.heads * self.sequence_len

        delta_rule = 0
        delta = architecture.delta
        if block.mixer == "delta" and delta:  # In float32, with a memory for each chunk.
            _, _, value_channels = delta.channels
            delta_rule = _FLOAT32 * (8 * sum(delta.channels) + value_channels * delta.key_width // 16)

        if plan.placement.kind == "CPU":
            hidden = block.hidden or architecture.hidden
            return _FLOAT32 * (12 * architecture.width + 3 * hidden + 3 * scores) + delta_rule
        size = plan.bytes_per_element
        products = sum(outputs + inputs for outputs, inputs in architecture.linears(block).values())
        # A V100 needs less than this, and a T4 more.
        return size * products + 8 * architecture.width + 2.5 * size * scores + delta_rule

    def _logits(self, plan: Plan) -> int:
        """The bytes that the loss needs for one chunk of tokens."""
        tokens = min(plan.micro_batch_size * self.sequence_len, plan.loss_chunk)
        logits = plan.bytes_per_element * tokens * self.architecture.vocabulary
        if plan.vocabulary_slice < self.architecture.vocabulary:
            return logits
        # Without slices, the logits, the softmax's matrix and the gradients of both are all held whole.
        return 2 * (logits + plan.bytes_per_element * self._embedding_size)

    # The model's sizes.

    @property
    def _is_full(self) -> bool:
        """Whether this is full fine-tuning, and not LoRA."""
        return self.settings.method != "lora"

    @functools.cached_property
    def _kernel_shapes(self) -> list[tuple[int, int]]:
        return [shape for block in self.architecture.blocks for shape in self.architecture.linears(block).values()]

    @functools.cached_property
    def _largest_block_size(self) -> int:
        """The number of parameters in the kernels of the largest block."""
        return max(_elements(self.architecture.linears(block).values()) for block in set(self.architecture.blocks))

    @property
    def _embedding_size(self) -> int:
        """The number of parameters in the token embedding."""
        return self.architecture.vocabulary * self.architecture.width

    @property
    def _layer_embedding_size(self) -> int:
        """The number of parameters in the per-layer embeddings, which are never trained."""
        return self.architecture.vocabulary * self.architecture.layers * self.architecture.layer_width

    def _trained_shapes(self) -> tuple[list[Shape], list[Shape]]:
        """The shapes of the trained weights: first the matrices that can be sharded, and then all the others."""
        architecture = self.architecture
        if not self._is_full:
            adapters = [(self.settings.lora_rank, side) for kernel in self._kernel_shapes for side in kernel]
            code_embedding = (architecture.code_rows, architecture.width)
            return [], [*adapters, code_embedding]
        shapes = {name: shape for name, shape in architecture.shapes().items() if not name.startswith("layer_")}
        matrices = [shape for name, shape in shapes.items() if _MATRICES.fullmatch(name)]
        others = [shape for name, shape in shapes.items() if not _MATRICES.fullmatch(name)]
        return matrices, others

    def _matrix_bytes(self, plan: Plan) -> tuple[float, float]:
        """The bytes of one parameter of a kernel, and of one of the embedding or the softmax."""
        if self._is_full:
            size = _BFLOAT16 if plan.half_weights else _FLOAT32
            return size, size
        quantization = Quantization(self.settings.quantize)
        return quantization.kernel_bytes, quantization.vocabulary_bytes
