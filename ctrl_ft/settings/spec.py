"""What a run computes, with nothing left open. Two runs with equal specs and records are the same run.

Each field is an option of `train`, by the same name. Devices, precision and memory are not among them: they are the
plan's, and may differ when a run resumes.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

# How new runs are trained, beyond what options say. A stored run keeps its number, and so resumes as it began.
RECIPE = 3


@dataclass(frozen=True)
class Part:
    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        values = {each.name: options[each.name] for each in dataclasses.fields(cls)}
        return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})


@dataclass(frozen=True)
class ReadingSpec(Part):
    """How the text was read. Other flags that give the same records give the same run."""

    encoding: str | None
    documents: str
    document_separator: str | None
    columns: str | None
    quote_char: str | None
    split: str | None
    template: str | None
    prompt_template: str | None
    skip_bad_rows: bool
    special_tokens: bool
    text_column: str
    code_column: tuple[str, ...]
    label_columns: str | None
    code_separator: str | None
    prompt_column: str | None
    code_case: str
    validation_fraction: float


@dataclass(frozen=True)
class DataSpec(Part):
    batch_size: int
    sequence_len: int
    seed: int
    no_code_share: float
    contrast: float
    crossover: float
    balance: float
    replay: float


@dataclass(frozen=True)
class ModelSpec(Part):
    method: str
    lora_rank: int
    quantize: str
    dropout: float
    code_tokens: int
    family: str
    layers: int
    width: int
    heads: int
    context: int


@dataclass(frozen=True)
class OptimizationSpec(Part):
    optimizer: str
    learning_rate: float
    code_learning_rate: float
    warmup_steps: int
    schedule: str
    weight_decay: float
    clip_norm: float


@dataclass(frozen=True)
class RunSpec:
    data: DataSpec
    model: ModelSpec
    optimization: OptimizationSpec
    reading: ReadingSpec = field(compare=False)
    base_fingerprint: str
    recipe: int
    steps: int = field(compare=False)  # More of them go on with the same run.

    @classmethod
    def of(cls, options: Mapping[str, Any], base_fingerprint: str, recipe: int) -> Self:
        parts = DataSpec.of(options), ModelSpec.of(options), OptimizationSpec.of(options), ReadingSpec.of(options)
        return cls(*parts, base_fingerprint, recipe, options["steps"])

    def options(self) -> dict[str, Any]:
        return vars(self.data) | vars(self.model) | vars(self.optimization)
