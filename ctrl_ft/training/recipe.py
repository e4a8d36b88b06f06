"""All that a run takes from its text and its base: its `Recipe`, and the options that the user has left open."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from ctrl_ft.control.codes import DEFAULT_CODE
from ctrl_ft.control.conditions import value_of
from ctrl_ft.data.records.replay import WINDOW
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.weights.pretrained import Pretrained

LEARNING_RATES = {
    "full": {"adamw": 2e-4, "adafactor": 2e-4, "adagrad": 1e-2},
    "lora": {"adamw": 2e-3, "adafactor": 2e-3, "adagrad": 2e-1},
    config.SCRATCH: {"adamw": 2e-3, "adafactor": 2e-3, "adagrad": 1e-1},
}
_CODE_RATE = 3e-3
_FAST_CODE_RATE = 0.15  # Of the standard deviation of the code embedding's entries.
_SHORT_RUN = 240  # Steps. Up to here, multiple attributes get the fast rate.

_PASSES = 2
_PASSES_OVER_LITTLE_TEXT = 4
_FEWEST_STEPS = 20
_FEW_STEPS = 40  # Little text gets more passes, to come near this many steps.
_FEW_STEPS_OF_SEVERAL_COLUMNS = 160
_MOST_STEPS = 5000
_SMALL_BATCH = 4  # For a small table of several columns.

_CODE_TOKENS = 8  # For one code.
_SHARED_CODE_TOKENS = 18  # For all the codes of a text.

# The share of the windows that are replayed.
_REPLAY_OF_CODES = 0.5
_REPLAY_OF_ANSWERS = 0.4

# Guidance is interpolated from the evidence that a token gives of its code, in nats.
_EVIDENCE = (0.05, 0.25)  # Sentiment gives about 0.04, and a book 0.25.
_GUIDANCE = (3.0, 1.5)
_SUBTLE = 2.0  # Codes that need more guidance than this count as subtle.
_CODES_TO_MEASURE = 20  # Of each column.

_CROSSOVER_IN_DOCUMENTS = 0.5
_CROSSOVER_IN_ROWS = 0.3
_TOKENS_FOR_CROSSOVER = 4000  # For each code. With fewer, a model cannot tell an opposing row from its own.

# A teacher's guidance is 1 + overshoot * (default - 1). A few tokens learn only part of it, so it may be the stronger.
_OVERSHOOTS = (3, 2, 1, 0.5, 0.25)
_LEAST_DISTILL_RATE = 0.1
_MOST_ENDING_WEIGHT = 5  # With more, a model ends every text early, whatever was asked.


def _has_attributes(records: Records, base: Pretrained) -> bool:
    """Whether a text can have several codes, or a number."""
    return bool(records.columns or base.codes.columns)


def _evidence(records: Records, frequencies: Frequencies, name: str) -> float:
    """The mean log ratio of a token's frequency under this code to that under the average code, over its text."""
    split = VALIDATION if records.codes[name].validation_tokens else TRAIN
    tokens = np.concatenate([piece.tokens for piece in records.sample(split, name, 16, 512)])
    return float(np.log(frequencies.ratio(name, tokens, were_counted=split == TRAIN)).mean())


def guidance_for(records: Records, frequencies: Frequencies) -> float:
    """The default guidance, to the nearest half, from the column whose codes differ least in their words.

    Subtle codes need much. Codes that their words give away need little, and with more they only repeat those words.
    """
    by_column = []
    for names in records.competing:
        if len(names) > 1:
            by_column.append(np.mean([_evidence(records, frequencies, name) for name in names[:_CODES_TO_MEASURE]]))
    weakest = min(by_column, default=1)
    return round(2 * float(np.interp(weakest, _EVIDENCE, _GUIDANCE))) / 2


def _ending_weight(records: Records) -> float:
    """The weight of a text's last tokens in the gradient, which is higher if a column of numbers predicts its length.

    It grows with the share of the variance in lengths that the column explains. Length shows only in where a text ends.
    """
    explained = [0.0]
    for name, column in records.columns.items():
        if not column.span:
            continue
        values_and_lengths = [
            (float(value_of(name, code)), record.scored().sum())
            for code in column.codes
            for record in records.sample(TRAIN, code, 4, 512)
        ]
        if values_and_lengths and np.ptp(values_and_lengths, axis=0).all():
            explained.append(np.corrcoef(values_and_lengths, rowvar=False)[0, 1] ** 2)
    return round(1 + (_MOST_ENDING_WEIGHT - 1) * float(max(explained)), 2)


def _default_guidance(records: Records, base: Pretrained, frequencies: Frequencies) -> float:
    """The guidance that the tuned model will use by default. It is at least the base's, whose codes keep theirs.

    A lone code differs from "no code" only by chance, so it gets 1, which is none.
    """
    is_lone = len({*records.codes, *base.codes.prefixes}) <= 1
    is_no_code = list(records.codes) == [DEFAULT_CODE] and not base.codes.no_code_is_learned
    if is_lone or is_no_code:
        return 1.0
    return max(guidance_for(records, frequencies), base.codes.default_guidance)


def work_out(records: Records, base: Pretrained, frequencies: Frequencies) -> Recipe:
    """The recipe of a new run: its default guidance, how that is distilled, and other values that no option sets."""
    guidance = _default_guidance(records, base, frequencies)
    teachers = tuple(1 + overshoot * (guidance - 1) for overshoot in _OVERSHOOTS)
    usual = Recipe(guidance=guidance, teacher_guidances=teachers, shares_codes=not base.architecture.has_running_state)
    if _has_attributes(records, base):
        # Guided harder, or on another code's text, a model repeats one of multiple attributes and leaves out another.
        return replace(
            usual,
            ending_weight=_ending_weight(records),
            distill_rate=0.15,
            distills_on_own_text=True,
            teacher_guidances=tuple(each for each in teachers if each <= guidance),
            teacher_floor=0.1,
        )
    # Each of many codes is in few steps, and a high rate would leave it generating noise.
    pairs = max(len({*records.codes, *base.tuned_codes}) / 2, 1)
    usual = replace(usual, distill_rate=max(usual.distill_rate / pairs, _LEAST_DISTILL_RATE))
    if guidance > _SUBTLE:  # Subtle codes have further to go.
        return replace(usual, distill_steps_share=4 / 3)
    return usual


def code_tokens(records: Records, length: int) -> int:
    """The number of tokens for each new code. It needs several, but a text's codes must leave most of a window free."""
    codes_of_a_text = sum(column.most for column in records.columns.values() if column.codes) or 1
    shared = max(_CODE_TOKENS, min(_SHARED_CODE_TOKENS, length / 4))
    return min(_CODE_TOKENS, math.ceil(shared / codes_of_a_text))


def crossover(records: Records, base: Pretrained, recipe: Recipe, length: int) -> float:
    """The default share of texts that are trained on after a sentence of a competing code.

    Crossover teaches a model to keep going, which is a fault in a short row. So rows get it only where a prompt would
    outweigh their codes. Multiple attributes never do: it would teach a new combination to turn into a seen one, and
    add to a length that was asked for.
    """
    if _has_attributes(records, base):
        return 0.0
    tokens = records.manifest["train_tokens"]
    documents = sum(counts.documents for counts in records.codes.values())
    if tokens > length * documents:
        return _CROSSOVER_IN_DOCUMENTS
    has_enough = tokens >= _TOKENS_FOR_CROSSOVER * len(records.codes)
    return _CROSSOVER_IN_ROWS if recipe.guidance > _SUBTLE and has_enough else 0.0


def replay(records: Records) -> float:
    """The default share of the windows that hold replayed text."""
    if not records.replayed:
        return 0.0
    return _REPLAY_OF_CODES if records.replayed & records.codes.keys() else _REPLAY_OF_ANSWERS


def _few_steps(records: Records) -> int:
    """The number of steps to aim for with little text. It is higher for several attributes, which learn more slowly."""
    return _FEW_STEPS_OF_SEVERAL_COLUMNS if len(records.competing) > 1 else _FEW_STEPS


def batch_size(settings: config.Train, records: Records, own_length: int, length: int) -> int:
    """The number of windows in a step. By default it is lowered where the codes would otherwise get too few steps.

    That is so in a small table of several columns, and if replay has grown the windows from `own_length` to `length`.
    """
    if settings.batch_size:
        return settings.batch_size
    share = min(max(own_length, WINDOW) / length, 1)
    size = math.ceil(settings.global_batch_size * share)
    is_small = _PASSES * records.manifest["train_tokens"] <= _few_steps(records) * _SMALL_BATCH * length
    if is_small and len(records.competing) > 1:
        return min(size, _SMALL_BATCH)
    return size


def steps(settings: config.Train, records: Records, rows_in_an_epoch: int) -> int:
    """The number of tuning steps, from `epochs` if that is given, or else from the amount of text.

    Little text gets more passes, since the codes need some steps, but not so many that it is memorized.
    """
    in_an_epoch = rows_in_an_epoch / settings.global_batch_size
    if settings.epochs:
        return math.ceil(settings.epochs * in_an_epoch)
    for_little_text = min(_PASSES_OVER_LITTLE_TEXT * in_an_epoch, _few_steps(records))
    wanted = max(_PASSES * in_an_epoch, for_little_text, _FEWEST_STEPS)
    return min(math.ceil(wanted), _MOST_STEPS)


def rates(settings: config.Train, records: Records, start: Pretrained, steps: int, optimizer: str) -> dict[str, Any]:
    """The defaults of `learning_rate`, `code_learning_rate` and `warmup_steps`.

    Multiple attributes and numbers are slow to learn, so in a short run their tokens get a higher rate.
    """
    code_rate = _CODE_RATE
    if settings.code_learning_rate is None and steps <= _SHORT_RUN and _has_attributes(records, start):
        fast_rate = _FAST_CODE_RATE * start.weights["code_embedding"].std()
        code_rate = max(code_rate, float(f"{fast_rate:.1g}"))  # To one significant digit.
    method = config.SCRATCH if start.name == config.SCRATCH else settings.method
    return {
        "learning_rate": LEARNING_RATES[method][optimizer],
        "code_learning_rate": code_rate,
        "warmup_steps": min(steps // 12, 200),
    }
