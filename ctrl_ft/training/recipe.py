"""All that a run takes from its text and its base: its `Recipe`, and the options that the user has left open.

There is a table of defaults for each of two kinds of codes. Every other rule changes smoothly with the text.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ctrl_ft.control.codes import DEFAULT_CODE
from ctrl_ft.data.records.replay import WINDOW
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.training import lengths
from ctrl_ft.weights.pretrained import Pretrained


@dataclass(frozen=True)
class _Defaults:
    """The values that differ between the two kinds of codes."""

    fast_code_rate: float  # In a short run. It is a share of the standard deviation of the code embedding's entries.
    crossover_in_documents: float
    crossover_in_rows: float  # For subtle codes with enough text.
    distill_rate: float  # For two codes.
    least_distill_rate: float  # Each of many codes is in few steps, and a high rate would leave it generating noise.
    subtle_distill_steps_share: float  # Subtle codes have further to go.
    distills_on_own_text: bool
    overshoots: tuple[float, ...]  # Each gives a teacher, whose guidance is 1 + overshoot * (the default - 1).
    teacher_floor: float


# A text has one code. A few distilled tokens learn only part of a teacher's guidance, so it may be the stronger.
_ONE_CODE = _Defaults(
    fast_code_rate=0.0,
    crossover_in_documents=0.5,
    crossover_in_rows=0.3,
    distill_rate=0.4,
    least_distill_rate=0.1,
    subtle_distill_steps_share=4 / 3,
    distills_on_own_text=False,
    overshoots=(3, 2, 1, 0.5, 0.25),
    teacher_floor=0.02,
)
# A text has several codes, or a number. These are slower to learn. Crossover would teach a new combination to turn into
# a seen one. Guided harder, or distilled on another code's text, a model repeats one attribute and leaves out another.
_ATTRIBUTES = _Defaults(
    fast_code_rate=0.15,
    crossover_in_documents=0.0,
    crossover_in_rows=0.0,
    distill_rate=0.15,
    least_distill_rate=0.15,
    subtle_distill_steps_share=1 / 2,
    distills_on_own_text=True,
    overshoots=(1, 0.5, 0.25),
    teacher_floor=0.1,
)

LEARNING_RATES = {
    "full": {"adamw": 2e-4, "adafactor": 2e-4, "adagrad": 1e-2},
    "lora": {"adamw": 2e-3, "adafactor": 2e-3, "adagrad": 2e-1},
    config.SCRATCH: {"adamw": 2e-3, "adafactor": 2e-3, "adagrad": 1e-1},
}
_CODE_RATE = 3e-3
_SHORT_RUN = 240  # Steps. Past these, the fast rate of codes falls with the square of the steps.

# Adam moves every entry of a code's embedding by about its rate, so the same rate is a larger step in a wider model.
# At the whole rate, distilling diverges on a width of 2,048.
_WIDTHS = (1024, 2048)
_SHARES_OF_THE_DISTILL_RATE = (1.0, 0.2)

_PASSES = 2
_PASSES_OVER_LITTLE_TEXT = 4
_FEWEST_STEPS = 20
_FEW_STEPS = 40  # Little text gets more passes, to come near this many steps.
_FEW_STEPS_OF_SEVERAL_COLUMNS = 160
_MOST_STEPS = 5000
_SMALLEST_BATCH = 4  # For a small table of several columns.

VALIDATION_TOKENS = 4096  # Over all codes, but each gets at least one window.
_VALIDATIONS = 4
_STEPS_FOR_A_VALIDATION = 20  # At least, unless the run keeps its best step.
_LONGEST_INTERVAL = 500  # Steps between validations.

_CODE_TOKENS = 8  # For one code.
_SHARED_CODE_TOKENS = 18  # For all the codes of a text.

# The share of the windows that are replayed.
REPLAY_OF_CODES = 0.5
REPLAY_OF_ANSWERS = 0.4

# Guidance is interpolated from the evidence that a token gives of its code, in nats.
_EVIDENCE = (0.05, 0.25)  # Sentiment gives about 0.04, and a book 0.25.
_GUIDANCE = (3.0, 1.5)
_SUBTLE_GUIDANCE = (1.5, 2.5)  # Codes count as more and more subtle as their guidance goes from one to the other.
_CODES_TO_MEASURE = 20  # Of each column.

_TOKENS_FOR_CROSSOVER = (2000, 4000)  # For each code. With few, a model cannot tell an opposing row from its own.
_SINGLE_SENTENCES = (0.5, 0.7)  # Their shares of the texts, between which the emphasis on boundaries rises to its most.
_MOST_BOUNDARY_EMPHASIS = 16
_MOST_ENDING_WEIGHT = 5  # With more, a model ends every text early, whatever was asked.
_REWRITE_STEPS = (48, 120)  # The fewest and the most.
_REWRITE_STEPS_FOR_A_TOKEN = 1 / 320  # With the usual batch, that is about two passes over the pairs.
_REFINING_SHARE = 1 / 4  # Of the steps on pairs.
_DRAFTED_SHARE = 0.4  # Of the tokens that the steps on pairs hold. A pair has two sentences, and many drafts fail.
_REDRAFTED_SHARE = 0.06  # The same for the sentences that the model then drafts itself, several times each.
_LABELLER_TOKENS = (30_000, 400_000)  # The fewest and the most.


def _defaults(records: Records, base: Pretrained) -> _Defaults:
    return _ATTRIBUTES if records.columns or base.codes.columns else _ONE_CODE


def _subtlety(guidance: float) -> float:
    """How subtle codes with this default guidance are, from 0 to 1."""
    return float(np.interp(guidance, _SUBTLE_GUIDANCE, (0, 1)))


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
    return round(1 + (_MOST_ENDING_WEIGHT - 1) * lengths.explained(records), 2)


def _boundary_emphasis(records: Records, base: Pretrained) -> float:
    """The emphasis on whether a row ends or goes on after a sentence, which only rows of one sentence get.

    In longer rows, it would outweigh the usual ways to go on, and the model would begin a second row within the first.
    """
    share = lengths.single_sentence_share(records, base.tokenizer)
    return round(float(np.interp(share, _SINGLE_SENTENCES, (0, _MOST_BOUNDARY_EMPHASIS))), 1)


def _default_guidance(records: Records, base: Pretrained, frequencies: Frequencies) -> float:
    """The guidance that the tuned model will use by default. It is at least the base's, whose codes keep theirs.

    A lone code differs from "no code" only by chance, so it gets 1, which is none.
    """
    is_lone = len({*records.codes, *base.codes.prefixes}) <= 1
    is_no_code = list(records.codes) == [DEFAULT_CODE] and not base.codes.no_code_is_learned
    if is_lone or is_no_code:
        return 1.0
    return max(guidance_for(records, frequencies), base.codes.default_guidance)


def _distill_rate(records: Records, base: Pretrained) -> float:
    """The learning rate of distilling, which is lower for many codes and for a wide model."""
    defaults = _defaults(records, base)
    pairs_of_codes = max(len({*records.codes, *base.tuned_codes}) / 2, 1)
    rate = max(defaults.distill_rate / pairs_of_codes, defaults.least_distill_rate)
    return rate * float(np.interp(base.architecture.width, _WIDTHS, _SHARES_OF_THE_DISTILL_RATE))


def work_out(records: Records, base: Pretrained, frequencies: Frequencies) -> Recipe:
    """The recipe of a new run: its default guidance, how that is distilled, and other values that no option sets."""
    defaults = _defaults(records, base)
    guidance = _default_guidance(records, base, frequencies)
    steps_shares = Recipe.distill_steps_share, defaults.subtle_distill_steps_share
    return Recipe(
        guidance=guidance,
        ending_weight=_ending_weight(records),
        boundary_emphasis=_boundary_emphasis(records, base),
        shares_codes=not base.architecture.has_running_state,
        distill_steps_share=float(np.interp(_subtlety(guidance), (0, 1), steps_shares)),
        distill_rate=_distill_rate(records, base),
        distills_on_own_text=defaults.distills_on_own_text,
        teacher_guidances=tuple(1 + overshoot * (guidance - 1) for overshoot in defaults.overshoots),
        teacher_floor=defaults.teacher_floor,
        rewrite_steps=round(np.clip(_REWRITE_STEPS_FOR_A_TOKEN * records.manifest["train_tokens"], *_REWRITE_STEPS)),
    )


def code_tokens(records: Records, length: int) -> int:
    """The number of tokens for each new code. It needs several, but a text's codes must leave most of a window free."""
    codes_of_a_text = sum(column.most for column in records.columns.values() if column.codes) or 1
    shared = max(_CODE_TOKENS, min(_SHARED_CODE_TOKENS, length / 4))
    return min(_CODE_TOKENS, math.ceil(shared / codes_of_a_text))


def crossover(records: Records, base: Pretrained, recipe: Recipe, length: int) -> float:
    """The default share of texts that are trained on after a sentence of a competing code.

    Crossover teaches a model to keep going, which is a fault in a short row. So rows get it only as far as a prompt
    would outweigh their codes.
    """
    defaults = _defaults(records, base)
    tokens = records.manifest["train_tokens"]
    documents = sum(counts.documents for counts in records.codes.values())
    if tokens > length * documents:
        return defaults.crossover_in_documents
    sufficiency = np.interp(tokens / len(records.codes), _TOKENS_FOR_CROSSOVER, (0, 1))
    return round(float(defaults.crossover_in_rows * _subtlety(recipe.guidance) * sufficiency), 2)


def replay(records: Records) -> float:
    """The default share of the windows that hold replayed text."""
    if not records.replayed:
        return 0.0
    return REPLAY_OF_CODES if records.replayed & records.codes.keys() else REPLAY_OF_ANSWERS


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
    if len(records.competing) == 1:
        return size
    for_enough_steps = math.ceil(_PASSES * records.manifest["train_tokens"] / length / _few_steps(records))
    return min(size, max(for_enough_steps, _SMALLEST_BATCH))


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


def validation_interval(settings: config.Train, steps: int) -> int:
    """The number of steps between the validations of a phase.

    A short run has fewer validations, since one that finds a new best also saves, which takes as long as several steps.
    """
    if settings.validate_every:
        return settings.validate_every
    count = _VALIDATIONS
    if not settings.keeps_best:
        count = min(max(steps // _STEPS_FOR_A_VALIDATION, 1), _VALIDATIONS)
    return min(_LONGEST_INTERVAL, math.ceil(steps / count))


def rates(settings: config.Train, records: Records, start: Pretrained, steps: int, optimizer: str) -> dict[str, Any]:
    """The defaults of `learning_rate`, `code_learning_rate` and `warmup_steps`."""
    code_rate = _CODE_RATE
    fast_share = _defaults(records, start).fast_code_rate * (_SHORT_RUN / max(steps, _SHORT_RUN)) ** 2
    if settings.code_learning_rate is None and fast_share:
        fast_rate = fast_share * start.weights["code_embedding"].std()
        code_rate = max(code_rate, float(f"{fast_rate:.1g}"))  # To one significant digit.
    method = config.SCRATCH if start.name == config.SCRATCH else settings.method
    return {
        "learning_rate": LEARNING_RATES[method][optimizer],
        "code_learning_rate": code_rate,
        "warmup_steps": min(steps // 12, 200),
    }


def codes_to_distil(start: Pretrained, records: Records) -> list[str]:
    """The tuned codes that have tokens of their own, except for `rejected`."""
    codes = start.codes
    tuned = {*start.tuned_codes, *records.codes}.difference(codes.opposites.values())
    return [name for name in codes.prefixes if name in tuned and codes.own_ids(name)]


def distill_steps(settings: config.Train, recipe: Recipe, start: Pretrained, records: Records, tuned_for: int) -> int:
    """The number of distillation steps for a model tuned for so many. It is 0 for one that uses no guidance."""
    names = codes_to_distil(start, records)
    if start.codes.default_guidance <= 1 or not names:
        return 0
    if settings.distill_steps is not None:
        return settings.distill_steps
    most = recipe.distill_steps_for_a_code * len(names)
    return min(math.ceil(recipe.distill_steps_share * (tuned_for or most)), most)


def refining_steps(records: Records, rewrite_steps: int) -> int:
    """Of the steps on pairs, those on the model's own drafts. A run on given pairs has none."""
    return 0 if records.has_pairs else int(_REFINING_SHARE * rewrite_steps)


def drafted_tokens(settings: config.Train, rewrite_steps: int) -> int:
    """The most tokens of real sentences that the teacher drafts under other codes."""
    return round(_DRAFTED_SHARE * rewrite_steps * settings.global_batch_size * (settings.sequence_len or 0))


def redrafted_tokens(settings: config.Train, rewrite_steps: int) -> int:
    """The most tokens of real sentences that the model drafts itself, once it has learned the teacher's drafts."""
    return round(drafted_tokens(settings, rewrite_steps) * _REDRAFTED_SHARE / _DRAFTED_SHARE)


def labeller_tokens(tuned_tokens: int) -> int:
    """The tokens that the labeller may read through the model: about as many as the tuning did, at a sixth the cost."""
    return int(np.clip(tuned_tokens, *_LABELLER_TOKENS))
