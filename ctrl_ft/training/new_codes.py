"""Give a model new codes that steer from the first step.

A new code is several new tokens, which start as copies of the tokens that best tell its text from the others'.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from ctrl_ft.control.codes import DEFAULT_CODE, FEEDBACK, PREFERRED, REJECTED, Codes
from ctrl_ft.data.records.details import Withholder
from ctrl_ft.data.records.store import Records
from ctrl_ft.data.windows.frequencies import Frequencies
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings.spec import Recipe
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained, Reader

_FEWEST_WITH_A_BREAK = 4  # Of a code's tokens, for the last to start as a line break.
_DOMINANCE = 3  # A telling token is this many times as frequent under its code as under the others.


def telling_tokens(
    frequencies: Frequencies, tokenizer: Tokenizer, count: int, withheld: Sequence[int] = ()
) -> dict[str | None, list[int]]:
    """For each code, the words with the highest `p * log(p / mean p)`. "No code" gets the commonest of all.

    The `withheld` tokens come last of all, or a code would start as a copy of its keenest customer's name.
    """
    mean = frequencies.mean
    used, is_word = np.flatnonzero(mean), np.zeros(len(mean), bool)
    for index in used.tolist():
        word = tokenizer.decode([index]).strip()
        is_word[index] = len(word.encode()) >= 3 and word[0].isalpha() and len(words.letters(word)) >= len(word)

    def best(ids: np.ndarray, merit: np.ndarray, preferred: np.ndarray) -> list[int]:
        """Where too few are preferred, as with bytes, the others follow, and then repeats."""
        return list(map(int, np.resize(ids[np.lexsort([merit, preferred, ~np.isin(ids, withheld)])[::-1]], count)))

    telling: dict[str | None, list[int]] = {None: best(used, mean[used], is_word[used])}
    for name, (ids, counts) in frequencies.counts.items():
        share, mean, rivals = counts / counts.sum(), frequencies.mean_beside(name), len(frequencies.rivals[name]) - 1
        # A lone code is told from language at large: Zipf's law, since BPE numbers the common tokens first.
        others = (mean[ids] * (rivals + 1) - share) / rivals if rivals else 0.1 / (ids + 1)
        merit = share * np.log(share / (mean[ids] if rivals else others))
        merit = np.where(frequencies.can_tell(name, ids), merit, np.minimum(merit, 0))
        telling[name] = best(ids, merit, frequencies.can_tell(name, ids) & is_word[ids] & (share > _DOMINANCE * others))
    return telling


def starting_rows(
    base: Pretrained, records: Records, frequencies: Frequencies, codes: Codes, names: list[str | None], count: int
) -> np.ndarray:
    """The codes of a number lie on an arc from its least to its greatest, so each learns from its neighbours' text."""
    withheld = Withholder(records.lexicon, base.tokenizer).name_tokens(records) if records.lexicon else []
    telling, embedding = telling_tokens(frequencies, base.tokenizer, count, withheld), base.weights["embedding"]
    # A short run hardly moves a lone code's tokens. Were the last a word, a model would begin anew after that word.
    ends_in_a_break = count >= _FEWEST_WITH_A_BREAK and not codes.columns
    last = base.tokenizer.encode("\n", continues=True).tolist()[-1:] if ends_in_a_break else []
    rows = {name: embedding[telling[name][: count - len(last)] + last] for name in names}
    for by_value in codes.numbers.values():
        if scale := [name for name in by_value.values() if name in rows]:
            least, greatest = rows[scale[0]], rows[scale[-1]]
            for name, angle in zip(scale, np.linspace(0, math.pi / 2, len(scale)), strict=True):
                rows[name] = math.cos(angle) * least + math.sin(angle) * greatest
    return np.concatenate(list(rows.values()))


def with_codes(
    base: Pretrained,
    records: Records,
    frequencies: Frequencies,
    count: int,
    fresh: Mapping[str, np.ndarray],
    recipe: Recipe,
) -> Pretrained:
    """The model to start from: `base`, plus the codes of `records` that it lacks, and the `fresh` rows.

    Its distilled tokens, which are its last, are dropped: they fit only the weights that they were taught on.
    """
    architecture, tokenizer = base.architecture, base.tokenizer
    stale = {index for name in base.codes.distilled for index in base.codes.for_writing.own_ids(name)}
    architecture = dataclasses.replace(architecture, code_rows=architecture.code_rows - len(stale))
    original = {name: (counts.token,) for name, counts in records.codes.items() if counts.token is not None}
    known = dataclasses.replace(
        base.codes, prefixes={**original, **base.codes.prefixes}, distilled={}, distilled_min_p=0.0
    )
    first_id = architecture.vocabulary + architecture.code_rows
    if list(records.codes) == [DEFAULT_CODE] and not known.no_code_is_learned:
        known = known.adding([], base.start, first_id, count)
        known = dataclasses.replace(known, prefixes={**known.prefixes, DEFAULT_CODE: known.no_code})
    codes = known.adding(list(records.codes), base.start, first_id, count).with_columns(records.columns)
    codes = dataclasses.replace(codes, default_guidance=recipe.guidance, default_plausibility=recipe.plausibility)
    if codes.prefixes.keys() >= set(FEEDBACK):
        codes = dataclasses.replace(codes, default=(PREFERRED,), opposites={PREFERRED: REJECTED})
    if list(codes.prefixes) == [REJECTED]:
        raise InputError("Every row is rejected, so there is nothing to prefer. Add rows whose label is true.")
    windows = {name: codes.window(name) for name in (None, *records.codes)}
    owners = {tuple(ids): name for name, ids in windows.items() if ids[-1] >= first_id}
    new = [owners[ids] for ids in sorted(owners)]

    def open_weights() -> Reader:
        def read(name: str) -> np.ndarray:
            if name != "code_embedding":
                return checkpoint.with_rows(base.weights[name], name, fresh)
            rows = [base.weights[name][: architecture.code_rows]] if architecture.code_rows else []
            if new:
                rows.append(starting_rows(base, records, frequencies, codes, new, count))
            return np.concatenate(rows)

        return read

    grown = dataclasses.replace(architecture, code_rows=architecture.code_rows + count * len(new))
    return Pretrained(base.name, grown, lambda: tokenizer, open_weights, codes, taught=base.taught | records.taught)
