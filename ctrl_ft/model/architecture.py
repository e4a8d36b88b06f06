"""The shape of a model, and the names and shapes of its weights."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """CTRL has sinusoids, ReLU, scaled embeddings and a softmax bias. GPT-2 has learned positions and GELU."""

    family: str
    vocabulary: int
    context: int
    layers: int
    width: int
    heads: int
    hidden: int
    epsilon: float
    code_rows: int = 0  # Embeddings of new codes. Their ids follow the vocabulary, and the softmax leaves them out.

    @property
    def is_ctrl(self) -> bool:
        return self.family == "ctrl"

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes().values())

    def linears(self) -> dict[str, tuple[int, int]]:
        """The kernels of one block, as `[outputs, inputs]`."""
        width, hidden = self.width, self.hidden
        return {"qkv": (3 * width, width), "out": (width, width), "up": (hidden, width), "down": (width, hidden)}

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every stored weight. These names are part of the model folder's format."""
        shapes: dict[str, tuple[int, ...]] = {"embedding": (self.vocabulary, self.width)}
        if self.code_rows:
            shapes["code_embedding"] = (self.code_rows, self.width)
        if self.is_ctrl:
            shapes["softmax_bias"] = (self.vocabulary,)
        else:
            shapes["positions"] = (self.context, self.width)
        for block in (f"blocks.{index}" for index in range(self.layers)):
            for name, shape in self.linears().items():
                shapes |= {f"{block}.{name}.kernel": shape, f"{block}.{name}.bias": shape[:1]}
            for norm in ("attention_norm", "mlp_norm"):
                shapes |= {f"{block}.{norm}.scale": (self.width,), f"{block}.{norm}.bias": (self.width,)}
        return shapes | {"final_norm.scale": (self.width,), "final_norm.bias": (self.width,)}
