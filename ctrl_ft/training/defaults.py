"""The settings of a run that follow from its text, where the user leaves them open."""

import math
from typing import NamedTuple

from ctrl_ft.data.records.store import Records
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained

LEARNING_RATES = {
    "full": {"adamw": 2e-4, "adafactor": 2e-4, "adagrad": 1e-2},
    "lora": {"adamw": 2e-3, "adafactor": 2e-3, "adagrad": 2e-1},
    config.SCRATCH: {"adamw": 2e-3, "adafactor": 2e-3, "adagrad": 1e-1},
}
_CODE_RATE = 3e-3
_FAST_CODE_RATE = 0.15  # Of the usual size of an embedding's entries.
_PASSES, _PASSES_OVER_LITTLE_TEXT = 2, 4
_FEWEST_STEPS, _FEW_STEPS, _SHORT_RUN, _MOST_STEPS = 20, 60, 240, 5000
_CODE_TOKENS, _SHARED_CODE_TOKENS = 8, 18  # For one code, and for all the codes of a text.
_CROSSOVER = 0.5


class Pace(NamedTuple):
    steps: int
    batch_size: int
    code_learning_rate: float


def _has_one_column_of_labels(records: Records) -> bool:
    return len(records.rivals) == 1 and not any(column.span for column in records.columns.values())


def code_tokens(records: Records, length: int) -> int:
    """A code needs several, but those of a text must leave most of a window to the text."""
    codes_of_a_text = sum(column.most for column in records.columns.values() if column.codes) or 1
    shared = max(_CODE_TOKENS, min(_SHARED_CODE_TOKENS, length / 4))
    return min(_CODE_TOKENS, math.ceil(shared / codes_of_a_text))


def crossover(records: Records) -> float:
    """A rival's beginning would teach a new combination to turn into a seen one, and would add to a text's length."""
    return _CROSSOVER if _has_one_column_of_labels(records) else 0.0


def _steps(in_an_epoch: float, epochs: float | None, columns: int) -> int:
    """Little text gets more passes, since the codes need some steps, but not so many that it is learned by heart.

    Codes that must hold together need more steps than a code alone.
    """
    if epochs:
        return math.ceil(epochs * in_an_epoch)
    few = _FEW_STEPS * min(columns, 2)
    wanted = max(_PASSES * in_an_epoch, min(_PASSES_OVER_LITTLE_TEXT * in_an_epoch, few), _FEWEST_STEPS)
    return min(math.ceil(wanted), _MOST_STEPS)


def pace(settings: config.Train, records: Records, start: Pretrained, rows_in_an_epoch: int) -> Pace:
    """Joined codes and numbers are slow to learn, so a short run of them takes more, smaller steps at a higher rate."""
    steps, batch_size, code_rate = settings.steps, settings.global_batch_size, _CODE_RATE
    if steps is None:
        steps = _steps(rows_in_an_epoch / batch_size, settings.epochs, len(records.rivals))
        if steps <= _SHORT_RUN and not (settings.batch_size or settings.epochs or _has_one_column_of_labels(records)):
            steps, batch_size = 2 * steps, batch_size // 2
            code_rate = max(code_rate, float(f"{_FAST_CODE_RATE * start.weights['code_embedding'].std():.1g}"))
    return Pace(steps, batch_size, code_rate if settings.code_learning_rate is None else settings.code_learning_rate)
