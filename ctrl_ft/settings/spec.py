"""The parts of a resolved run. Each lower layer is given only the part that it uses.

Outside `Recipe`, each field is the option of `train` by the same name, with every automatic value resolved.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ctrl_ft.settings import config

_DEFAULTS = {field.name: field.default for field in dataclasses.fields(config.Train)}


@dataclass(frozen=True)
class Recipe:
    """The values of a run that no option sets. `training/recipe.py` works them out, and the run stores them."""

    guidance: float = 1.0  # The tuned model's default guidance.
    plausibility: float = 0.02  # The tuned model's default min-p under guidance.
    most_contrast: float = 4.0  # The most that a token's frequency under its code counts for.
    ending_weight: float = 1.0  # The weight of a text's last tokens in the gradient.
    boundary_emphasis: float = 0.0  # See `Augmenter.boundary_weight`.
    whole_condition_share: float = 0.5  # Of the windows with several codes, the share that keeps them all.
    # Whether the texts of a window share one copy of their codes. A mixer with a running state needs a copy for each.
    shares_codes: bool = True

    distill_batch_share: float = 1 / 4  # Of the tuning's batch size.
    distill_steps_share: float = 1 / 2  # Of the tuning's steps.
    distill_steps_for_a_code: int = 150  # At most.
    distill_rate: float = 0.4  # The learning rate, as a share of the usual size of an embedding's entries.
    distills_on_own_text: bool = False  # If not, each text gets a random code.
    sharpening: float = 0.25  # A penalty on the student's entropy. One that cannot match its teacher would hedge.
    teacher_guidances: tuple[float, ...] = ()  # Strongest first. The first with no held-out regression is taken.
    teacher_floor: float = 0.02  # The teacher's min-p.
    tolerated_harm: float = 0.03  # The regression allowed in the mean probability of the watched held-out tokens.

    rewrite_steps: int = 80
    student_drafts: int = 4  # Of each sentence that the model drafts itself, once it has learned the teacher's drafts.
    plain_share: float = 1 / 8  # Of the windows, the share that goes on training the codes alone.
    unchanged_share: float = 0.08  # Of the pairs, the share whose text already has the code.

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        """Read a stored recipe. A value that today's has no use for is left out."""
        values = {field.name: stored[field.name] for field in dataclasses.fields(cls) if field.name in stored}
        values["teacher_guidances"] = tuple(values["teacher_guidances"])
        return cls(**values)


@dataclass(frozen=True)
class Part:
    """A group of the options of `train`. Each subclass names its options as fields."""

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """Build this part from the entries of `options` that it has fields for.

        A run that was stored before an option existed has that option's default.
        """
        values = {}
        for field in dataclasses.fields(cls):
            value = options.get(field.name, _DEFAULTS[field.name])
            values[field.name] = tuple(value) if isinstance(value, list) else value
        return cls(**values)


@dataclass(frozen=True)
class ScratchSpec(Part):
    """The family, sizes and seed of a base model with random weights."""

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
    sheet: str | None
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
    """How records become the batches of training windows."""

    batch_size: int
    sequence_len: int
    seed: int
    no_code_share: float
    contrast: float
    crossover: float
    balance: float
    replay: float
    keep_names: bool


@dataclass(frozen=True)
class ModelSpec(Part):
    """Which weights are trained, how the frozen ones are held, and the dropout."""

    method: str
    lora_rank: int
    lora_alpha: float | None
    quantize: str
    dropout: float
    code_tokens: int

    @property
    def lora_scale(self) -> float:
        """The factor on LoRA's update: alpha over the rank, or 1 if no alpha is set."""
        return (self.lora_alpha or self.lora_rank) / self.lora_rank


@dataclass(frozen=True)
class OptimizationSpec(Part):
    """The optimizer, its learning rates and their schedule."""

    optimizer: str
    learning_rate: float
    code_learning_rate: float
    warmup_steps: int
    schedule: str
    weight_decay: float
    clip_norm: float


def defining_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that identify a run. Two runs with equal ones, and the same base and records, are the same.

    The steps, the hardware and the reading flags are not among them: a run can resume with others, as long as the
    records are the same.
    """
    defining: dict[str, Any] = {}
    for part in (DataSpec, ModelSpec, OptimizationSpec, ScratchSpec):
        defining |= vars(part.of(options))
    return defining
