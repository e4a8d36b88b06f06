"""How a model computes, as opposed to what it computes. A `Transformer` is given this when it is built."""

from dataclasses import dataclass

from ctrl_ft.model import kernels
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.model.layers import Layer, Linear, Vocabulary
from ctrl_ft.model.lora import Lora, LoraLinear
from ctrl_ft.model.quantized import Int4Linear, Int8Linear, Int8Vocabulary
from ctrl_ft.runtime.sharding import Sharding
from ctrl_ft.settings.quantization import Quantization

_LINEARS = {Quantization.NONE: Linear, Quantization.INT8: Int8Linear, Quantization.INT4: Int4Linear}


@dataclass(frozen=True, kw_only=True)
class Setup:
    precision: str = "float32"
    dropout: float = 0.0
    quantization: Quantization = Quantization.NONE
    lora: Lora | None = None  # With it, only the adapters and the new codes are trained.
    only_codes: bool = False  # Whether all is frozen but the codes' embeddings.
    kernel: kernels.Kernel = kernels.plain
    recompute: bool = False  # Gradient checkpointing: a block's activations are computed again on the way back.
    keep_products: bool = False  # When recomputing, keep the results of the matrix products.
    sharding: Sharding | None = None  # It needs `recompute`, which is where a block's weights are gathered.
    pads_vocabulary: bool = False  # To a multiple of 8, which a GPU would otherwise do anew for every token.

    def vocabulary(self, name: str, biased: bool, cap: float | None = None) -> Vocabulary:
        kind = Int8Vocabulary if self.quantization.vocabulary_bytes == 1 else Vocabulary
        return kind(name, self.precision, biased, self.sharding, 8 if self.pads_vocabulary else 1, cap)

    def linear(self, name: str, architecture: Architecture) -> Layer:
        base = _LINEARS[self.quantization](name, architecture, self.precision, self.sharding)
        return LoraLinear(base, self.lora) if self.lora else base
