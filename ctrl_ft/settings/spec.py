"""The parts of a resolved run. Each lower layer is given only the part that it uses.

Outside `Recipe`, each field is the option of `train` by the same name, with nothing left open.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from ctrl_ft.settings import config

_DEFAULTS = {each.name: each.default for each in dataclasses.fields(config.Train)}


@dataclass(frozen=True)
class Recipe:
    """The values of a run that no option sets. `training/recipe.py` works them out, and the run stores them."""

    guidance: float = 1.0  # The model's default, as is the next.
    plausibility: float = 0.02
    most_contrast: float = 4.0  # The most that a token's frequency under its code counts for.
    ending_weight: float = 1.0  # Of a text's last tokens in the gradient.
    whole_condition_share: float = 0.5  # Of the windows with several codes, those that keep them all.

    shares_codes: bool = True  # Among the texts of a window. A mixer with a running state needs a copy for each.
    distill_batch_share: float = 1 / 4  # Of the tuning's, as is the next.
    distill_steps_share: float = 1 / 2
    distill_steps_for_a_code: int = 150  # At most.
    distill_rate: float = 0.4  # Of the usual size of an embedding's entries.
    distills_on_own_text: bool = False  # Or each text gets a code that is drawn at random.
    sharpening: float = 0.25  # A penalty on the student's entropy. One that cannot match its teacher would hedge.
    teacher_guidances: tuple[float, ...] = ()  # Strongest first. The first that does no harm is taken.
    teacher_floor: float = 0.02
    tolerated_harm: float = 0.03  # In the mean probability of the held-out tokens that are watched.

    # Rewriting first learns to fill in blanks, then makes pairs by that, and then learns the pairs.
    rewrite_steps: int = 80
    blank_steps_share: float = 3 / 4
    sentences_for_a_window: float = 2.0  # That are tried as the source of a pair, for each window that learns pairs.
    plain_share: float = 1 / 8  # Of the windows, those that go on teaching the codes alone.
    unchanged_share: float = 0.15  # Of the pairs, those whose text already has the code.
    edit_weight: float = 3.0  # Of a token that is no copy, in the gradient. At 1, most texts would come back unchanged.

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(**{**stored, "teacher_guidances": tuple(stored["teacher_guidances"])})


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
    method: str
    lora_rank: int
    lora_alpha: float | None
    quantize: str
    dropout: float
    code_tokens: int

    @property
    def lora_scale(self) -> float:
        return (self.lora_alpha or self.lora_rank) / self.lora_rank


@dataclass(frozen=True)
class OptimizationSpec(Part):
    optimizer: str
    learning_rate: float
    code_learning_rate: float
    warmup_steps: int
    schedule: str
    weight_decay: float
    clip_norm: float


def defining_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that make a run what it is. With equal ones, the same base and the same records, it is the same run.

    More steps go on with the same run. So do other reading flags that give the same records, and other hardware.
    """
    parts = DataSpec, ModelSpec, OptimizationSpec, ScratchSpec
    return {name: value for part in parts for name, value in vars(part.of(options)).items()}
