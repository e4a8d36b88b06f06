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
_FAST_CODE_RATE = 0.15  # Of the usual size of an embedding's entries.
_PASSES, _PASSES_OVER_LITTLE_TEXT = 2, 4
_FEWEST_STEPS, _FEW_STEPS, _SHORT_RUN, _MOST_STEPS = 20, 40, 240, 5000
_FEW_STEPS_OF_SEVERAL_COLUMNS, _SMALL_BATCH = 160, 4
_CODE_TOKENS, _SHARED_CODE_TOKENS = 8, 18  # For one code, and for all the codes of a text.
_REPLAY_OF_CODES, _REPLAY_OF_ANSWERS = 0.5, 0.4
# The guidance for the evidence that a token gives of its code, in nats. Sentiment gives about 0.04, and a book 0.25.
_EVIDENCE, _GUIDANCE = (0.05, 0.25), (3.0, 1.5)
_CROSSOVER_IN_DOCUMENTS, _CROSSOVER_IN_ROWS, _SUBTLE = 0.5, 0.3, 2.0  # The last is a guidance.
_TOKENS_FOR_CROSSOVER = 4000  # For each code. With fewer, a model cannot tell an opposing row from its own.
_OVERSHOOTS = 3, 2, 1, 0.5, 0.25  # A few tokens learn only part of guidance, so a teacher may guide harder.
_LEAST_DISTILL_RATE = 0.1
_MOST_ENDING_WEIGHT = 5  # With more, a model ends every text early, whatever was asked.


def _joins_codes(records: Records, base: Pretrained) -> bool:
    """Whether a text can have several codes, or a number."""
    return bool(records.columns or base.codes.columns)


def guidance_for(records: Records, frequencies: Frequencies) -> float:
    """Subtle codes need much. Ones that their words give away need little, and with more they only repeat those."""

    def evidence(name: str) -> float:
        split = VALIDATION if records.codes[name].validation_tokens else TRAIN
        tokens = np.concatenate([piece.tokens for piece in records.sample(split, name, 16, 512)])
        return float(np.log(frequencies.ratio(name, tokens, were_counted=split == TRAIN)).mean())

    weakest = min((np.mean(list(map(evidence, names[:20]))) for names in records.rivals if len(names) > 1), default=1)
    return round(2 * float(np.interp(weakest, _EVIDENCE, _GUIDANCE))) / 2


def _ending_weight(records: Records) -> float:
    """It grows with the share of the variance in the texts' lengths that a column of numbers explains.

    Length shows only in where a text ends, so those tokens get more weight.
    """
    explained = [0.0]
    for name, column in records.columns.items():
        pairs = [
            (float(value_of(name, code)), record.scored().sum())
            for code in (column.codes if column.span else ())
            for record in records.sample(TRAIN, code, 4, 512)
        ]
        if pairs and np.ptp(pairs, axis=0).all():
            explained.append(np.corrcoef(pairs, rowvar=False)[0, 1] ** 2)
    return round(1 + (_MOST_ENDING_WEIGHT - 1) * float(max(explained)), 2)


def work_out(records: Records, base: Pretrained, frequencies: Frequencies) -> Recipe:
    """A lone code differs from "no code" only by chance, and is not guided. A base's codes keep their guidance."""
    names, guidance = {*records.codes, *base.codes.prefixes}, 1.0
    if len(names) > 1 and (list(records.codes) != [DEFAULT_CODE] or base.codes.no_code_is_learned):
        guidance = max(guidance_for(records, frequencies), base.codes.default_guidance)
    teachers = tuple(1 + overshoot * (guidance - 1) for overshoot in _OVERSHOOTS)
    usual = Recipe(guidance=guidance, teacher_guidances=teachers, shares_codes=not base.architecture.has_running_state)
    if _joins_codes(records, base):
        # Guided harder, or on another's text, joined codes repeat one attribute and leave out another.
        return replace(
            usual,
            ending_weight=_ending_weight(records),
            distill_rate=0.15,
            distills_on_own_text=True,
            teacher_guidances=tuple(each for each in teachers if each <= guidance),
            teacher_floor=0.1,
        )
    # Each of many codes is in few steps, and a high rate would leave it writing noise. Subtle codes have further to go.
    pairs = max(len({*records.codes, *base.tuned_codes}) / 2, 1)
    usual = replace(usual, distill_rate=max(usual.distill_rate / pairs, _LEAST_DISTILL_RATE))
    return replace(usual, distill_steps_share=4 / 3) if guidance > _SUBTLE else usual


def code_tokens(records: Records, length: int) -> int:
    """A code needs several, but those of a text must leave most of a window to the text."""
    codes_of_a_text = sum(column.most for column in records.columns.values() if column.codes) or 1
    shared = max(_CODE_TOKENS, min(_SHARED_CODE_TOKENS, length / 4))
    return min(_CODE_TOKENS, math.ceil(shared / codes_of_a_text))


def crossover(records: Records, base: Pretrained, recipe: Recipe, length: int) -> float:
    """It teaches going on, which is a fault in a row. So rows get it only where a prompt would outweigh their codes.

    With joined codes it would teach a new combination to turn into a seen one, and add to a length that was asked for.
    """
    if _joins_codes(records, base):
        return 0.0
    if records.manifest["train_tokens"] > length * sum(counts.documents for counts in records.codes.values()):
        return _CROSSOVER_IN_DOCUMENTS
    has_enough = records.manifest["train_tokens"] >= _TOKENS_FOR_CROSSOVER * len(records.codes)
    return _CROSSOVER_IN_ROWS if recipe.guidance > _SUBTLE and has_enough else 0.0


def replay(records: Records) -> float:
    if not records.replayed:
        return 0.0
    return _REPLAY_OF_CODES if records.replayed & records.codes.keys() else _REPLAY_OF_ANSWERS


def _few_steps(records: Records) -> int:
    """Codes that must hold together need more steps than a code alone."""
    return _FEW_STEPS_OF_SEVERAL_COLUMNS if len(records.rivals) > 1 else _FEW_STEPS


def batch_size(settings: config.Train, records: Records, own_length: int, length: int) -> int:
    """Fewer windows come to a step where the codes would otherwise get too few steps.

    That is so if the windows have grown for what is replayed, and in a small table of several columns.
    """
    size = math.ceil(settings.global_batch_size * min(max(own_length, WINDOW) / length, 1))
    is_small = _PASSES * records.manifest["train_tokens"] <= _few_steps(records) * _SMALL_BATCH * length
    return settings.batch_size or (min(size, _SMALL_BATCH) if is_small and len(records.rivals) > 1 else size)


def steps(settings: config.Train, records: Records, rows_in_an_epoch: int) -> int:
    """Little text gets more passes, since the codes need some steps, but not so many that it is learned by heart."""
    in_an_epoch = rows_in_an_epoch / settings.global_batch_size
    if settings.epochs:
        return math.ceil(settings.epochs * in_an_epoch)
    wanted = max(_PASSES * in_an_epoch, min(_PASSES_OVER_LITTLE_TEXT * in_an_epoch, _few_steps(records)), _FEWEST_STEPS)
    return min(math.ceil(wanted), _MOST_STEPS)


def rates(settings: config.Train, records: Records, start: Pretrained, steps: int, optimizer: str) -> dict[str, Any]:
    """Joined codes and numbers are slow to learn, so in a short run their tokens get a higher rate."""
    code_rate = _CODE_RATE
    if settings.code_learning_rate is None and steps <= _SHORT_RUN and _joins_codes(records, start):
        code_rate = max(code_rate, float(f"{_FAST_CODE_RATE * start.weights['code_embedding'].std():.1g}"))
    return {
        "learning_rate": LEARNING_RATES[config.SCRATCH if start.name == config.SCRATCH else settings.method][optimizer],
        "code_learning_rate": code_rate,
        "warmup_steps": min(steps // 12, 200),
    }
