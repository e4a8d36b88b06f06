"""The memory and the disk that a plan needs."""

import math
import re
from dataclasses import dataclass

from ctrl_ft.model.architecture import Architecture, Shape
from ctrl_ft.planning.plan import Plan
from ctrl_ft.runtime.placement import CUDA_BYTES
from ctrl_ft.settings import config
from ctrl_ft.settings.quantization import Quantization

_HALVED = re.compile(r"embedding|softmax|.*\.kernel")
_FEED_BYTES = 128  # For a token: four numbers of eight bytes, in four steps.
_RUNTIME_BYTES = {
    "CPU": 10**9,  # Python, TensorFlow, the tokenizer and compiled programs, as tools/benchmark_memory.py finds them.
    "GPU": CUDA_BYTES + 250_000_000,  # With room for the libraries' workspaces, and for gaps between tensors.
}


@dataclass(frozen=True)
class Footprint:
    architecture: Architecture
    settings: config.Train
    sequence_len: int

    def _learned(self) -> list[Shape]:
        architecture = self.architecture
        if self.settings.method == "full":
            return list(architecture.shapes().values())
        adapters = [(self.settings.lora_rank, side) for kernel in architecture.linears().values() for side in kernel]
        return [*adapters * architecture.layers, (architecture.code_rows, architecture.width)]

    def _learned_bytes(self, plan: Plan) -> int:
        matrices = (shape for name, shape in self.architecture.shapes().items() if _HALVED.fullmatch(name))
        return 4 * sum(map(math.prod, self._learned())) - 2 * sum(map(math.prod, matrices)) * plan.half_weights

    def _optimizer(self, plan: Plan) -> int:
        if plan.optimizer == "adafactor":
            return 4 * sum(map(sum, self._learned()))
        return (8 if plan.optimizer == "adamw" else 4) * sum(map(math.prod, self._learned()))

    def _activations(self, plan: Plan) -> int:
        architecture, settings = self.architecture, self.settings
        tokens, size = plan.micro_batch_size * self.sequence_len, 4 if plan.placement.precision == "float32" else 2
        products = sum(outputs for outputs, _ in architecture.linears().values())
        block = sum(map(math.prod, architecture.linears().values()))
        scores = 0 if plan.flash_attention else architecture.heads * self.sequence_len
        per_block = 4 * tokens * (12 * architecture.width + 3 * architecture.hidden + 3 * scores)
        is_cast = settings.method == "full" or settings.quantize != Quantization.NONE or size == 4
        if is_cast:
            per_block += 4 * block  # Its kernels, cast to the type that it computes in, and their gradients.
        held = per_block * architecture.layers
        if plan.recompute:
            held = 4 * tokens * architecture.width * architecture.layers + 2 * per_block
        if plan.recompute and not plan.by_block and is_cast:  # One program keeps what it has cast.
            held += size * block * architecture.layers
        if plan.keep_products:
            held += size * tokens * products * architecture.layers
        logits = size * min(tokens, plan.loss_chunk) * architecture.vocabulary
        if plan.vocabulary_slice >= architecture.vocabulary:  # Their gradients, the matrix and its gradient, all whole.
            logits = 2 * (logits + size * architecture.vocabulary * architecture.width)
        return held + logits

    def feed(self, plan: Plan) -> int:
        """The rows of the steps that are under way."""
        return _FEED_BYTES * self.sequence_len * math.ceil(self.settings.batch_size / plan.replicas)

    def parts(self, plan: Plan) -> dict[str, int]:
        """Bytes on one device at the peak."""
        architecture, sizes = self.architecture, list(map(math.prod, self._learned()))
        weights = self._learned_bytes(plan)
        if self.settings.method == "lora":
            kernels = architecture.layers * sum(map(math.prod, architecture.linears().values()))
            weights += Quantization(self.settings.quantize).kernel_bytes * kernels + 2 * (
                architecture.parameters - kernels
            )
        gradients = sum(sizes) * (2 if plan.half_gradients else 4)
        if plan.replicas > 1:  # The all-reduce's copy of the largest tensor.
            gradients += 4 * max(sizes)
        return {
            "weights": weights,
            "gradients": gradients,
            "optimizer": self._optimizer(plan),
            "activations": self._activations(plan) + self.feed(plan),
            "runtime": _RUNTIME_BYTES[plan.placement.kind],
        }

    def peak(self, plan: Plan) -> int:
        return sum(self.parts(plan).values())

    def disk(self, plan: Plan) -> int:
        """The kept checkpoints, the best one, one more while it is being written, and the finished model."""
        checkpoint = self._learned_bytes(plan) + self._optimizer(plan)
        saves = math.inf if self.settings.steps is None else self.settings.steps
        return int(min(saves, self.settings.keep_checkpoints + 2)) * checkpoint + 4 * self.architecture.parameters
