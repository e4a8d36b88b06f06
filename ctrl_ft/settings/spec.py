"""What a run computes, with nothing left open. Two runs with equal specs and records are the same run.

Each field is an option of `train`, by the same name. Devices, precision and memory are not among them: they are the
plan's, and may differ when a run resumes.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from ctrl_ft.settings import config

_DEFAULTS = {each.name: each.default for each in dataclasses.fields(config.Train)}


@dataclass(frozen=True)
class Recipe:
    """How a run is trained, beyond what its options say. A stored run keeps its own, and so resumes as it began."""

    hashes_whole_files: bool = True  # To tell whether the input has changed. Else a megabyte of either end.
    splits_at_end_marks: bool = True  # Whether <|endoftext|> in a text file ends a document.
    builds_records_as_today: bool = True  # Whether its text, read again now, gives its very records.
    samples_whole_records: bool = True  # When counting tokens. Else stretches of one length.
    learns_beginnings: bool = True  # Whether only the start of a document teaches what follows a code.
    renews_untrained_tokens: bool = True
    adapts_to_the_codes: bool = True  # Whether the default guidance depends on them, and a lone "default" is "no code".
    reads_feedback: bool = True  # Whether the codes "preferred" and "rejected" have their special meaning.
    uses_stored_softmax: bool = True  # Even where the base's config says that it is tied.
    demo_indent: str = "    "


@dataclass(frozen=True)
class Part:
    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """A run that was stored before an option existed has that option's default."""
        values = {each.name: options.get(each.name, _DEFAULTS[each.name]) for each in dataclasses.fields(cls)}
        return cls(**{name: tuple(value) if isinstance(value, list) else value for name, value in values.items()})


@dataclass(frozen=True)
class ScratchSpec(Part):
    """A base model with random weights."""

    family: str
    layers: int
    width: int
    heads: int
    context: int
    seed: int


@dataclass(frozen=True)
class ReadingSpec(Part):
    """How the text was read. Other flags that give the same records give the same run."""

    encoding: str | None
    documents: str
    document_separator: str | None
    columns: str | None
    delimiter: str | None
    quote_char: str | None
    split: str | None
    template: str | None
    prompt_template: str | None
    skip_bad_rows: bool
    keep_identifiers: bool
    special_tokens: bool
    text_column: str
    code_column: tuple[str, ...]
    number_column: tuple[str, ...]
    label_columns: str | None
    label_names: str | None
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
    scratch: ScratchSpec
    reading: ReadingSpec = field(compare=False)
    base_fingerprint: str
    recipe: Recipe
    steps: int = field(compare=False)  # More of them go on with the same run.

    @classmethod
    def of(cls, options: Mapping[str, Any], base_fingerprint: str, recipe: Recipe) -> Self:
        parts = DataSpec.of(options), ModelSpec.of(options), OptimizationSpec.of(options), ScratchSpec.of(options)
        return cls(*parts, ReadingSpec.of(options), base_fingerprint, recipe, options["steps"])

    def options(self) -> dict[str, Any]:
        return vars(self.data) | vars(self.model) | vars(self.optimization) | vars(self.scratch)
