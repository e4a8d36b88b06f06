"""Give a model new codes that steer from the first step.

A new code is several new tokens, which start as copies of the most distinctive tokens of its text.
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
from ctrl_ft.training import lengths
from ctrl_ft.weights import checkpoint
from ctrl_ft.weights.pretrained import Pretrained, Reader

_FEWEST_WITH_A_BREAK = 4  # A code needs this many tokens for its last to start as a line break.
_DOMINANCE = 3  # A distinctive token is this many times as frequent under its code as under the others.
_SHORTEST_WORD = 3  # Bytes.


def _is_word(piece: str) -> bool:
    return len(piece.encode()) >= _SHORTEST_WORD and piece[0].isalpha() and len(words.letters(piece)) >= len(piece)


def distinctive_tokens(
    frequencies: Frequencies, tokenizer: Tokenizer, count: int, withheld: Sequence[int] = ()
) -> dict[str | None, list[int]]:
    """For each code, the ids of the `count` words with the highest `p * log(p / mean p)` in its text.

    The key None, for "no code", gets the commonest words of all. The `withheld` tokens rank last, or a code would start
    as a copy of its keenest customer's name.
    """
    used = np.flatnonzero(frequencies.mean)
    is_word = np.zeros(len(frequencies.mean), bool)
    for index in used.tolist():
        is_word[index] = _is_word(tokenizer.decode([index]).strip())

    def best(ids: np.ndarray, scores: np.ndarray, is_preferred: np.ndarray) -> list[int]:
        """The `count` preferred ids with the highest scores. If too few, as with bytes, others and repeats follow."""
        ascending = np.lexsort([scores, is_preferred, ~np.isin(ids, withheld)])  # The last key counts most.
        return list(map(int, np.resize(ids[ascending[::-1]], count)))

    distinctive: dict[str | None, list[int]] = {None: best(used, frequencies.mean[used], is_word[used])}
    for name, (ids, counts) in frequencies.counts.items():
        share = counts / counts.sum()
        competitors = len(frequencies.competing[name]) - 1
        if competitors:
            baseline = frequencies.column_mean(name)[ids]
            share_in_others = (baseline * (competitors + 1) - share) / competitors
        else:
            # A lone code is compared with language at large: Zipf's law, since BPE numbers the common tokens first.
            baseline = share_in_others = 0.1 / (ids + 1)
        is_informative = frequencies.is_informative(name, ids)
        scores = share * np.log(share / baseline)
        scores = np.where(is_informative, scores, np.minimum(scores, 0))
        is_preferred = is_informative & is_word[ids] & (share > _DOMINANCE * share_in_others)
        distinctive[name] = best(ids, scores, is_preferred)
    return distinctive


def starting_rows(
    base: Pretrained, records: Records, frequencies: Frequencies, codes: Codes, names: list[str | None], count: int
) -> np.ndarray:
    """The initial embeddings of the new codes `names`, as `[len(names) * count, width]`.

    The codes of a number lie on an arc from its least to its greatest, so that each learns from its neighbours' text.
    """
    withheld = Withholder(records.lexicon, base.tokenizer).name_tokens(records) if records.lexicon else []
    distinctive = distinctive_tokens(frequencies, base.tokenizer, count, withheld)
    embedding = base.weights["embedding"]
    # A short run hardly moves a lone code's tokens. Were the last a word, a model would begin anew after that word.
    ends_in_a_break = count >= _FEWEST_WITH_A_BREAK and not codes.columns
    last = base.tokenizer.encode("\n", continues=True).tolist()[-1:] if ends_in_a_break else []
    rows = {name: embedding[distinctive[name][: count - len(last)] + last] for name in names}
    for by_value in codes.numbers.values():
        scale = [name for name in by_value.values() if name in rows]
        if not scale:
            continue
        least, greatest = rows[scale[0]], rows[scale[-1]]
        for name, angle in zip(scale, np.linspace(0, math.pi / 2, len(scale)), strict=True):
            rows[name] = math.cos(angle) * least + math.sin(angle) * greatest
    return np.concatenate(list(rows.values()))


def _all_codes(base: Pretrained, records: Records, first_id: int, count: int, recipe: Recipe) -> Codes:
    """The base's plain codes and those of `records`. Each new one gets `count` token ids, from `first_id` on."""
    original = {name: (counts.token,) for name, counts in records.codes.items() if counts.token is not None}
    known = dataclasses.replace(
        base.codes, prefixes={**original, **base.codes.prefixes}, distilled={}, distilled_min_p=0.0
    )
    if list(records.codes) == [DEFAULT_CODE] and not known.no_code_is_learned:
        known = known.with_new_codes([], base.start, first_id, count)
        known = dataclasses.replace(known, prefixes={**known.prefixes, DEFAULT_CODE: known.no_code})
    codes = known.with_new_codes(list(records.codes), base.start, first_id, count).with_columns(records.columns)
    codes = dataclasses.replace(codes, default_guidance=recipe.guidance, default_plausibility=recipe.plausibility)
    codes = dataclasses.replace(codes, least_tokens={**codes.least_tokens, **lengths.least_tokens(records)})
    if codes.prefixes.keys() >= set(FEEDBACK):
        codes = dataclasses.replace(codes, default=(PREFERRED,), opposites={PREFERRED: REJECTED})
    if list(codes.prefixes) == [REJECTED]:
        raise InputError("Every row is rejected, so there is nothing to prefer. Add rows whose label is true.")
    return codes


def _with_new_ids(codes: Codes, names: Sequence[str | None], first_id: int) -> list[str | None]:
    """Those of `names` whose tokens are new, in the order of their ids. Of two with the same tokens, the later one."""
    prefixes = {name: codes.window(name) for name in names}
    owners = {tuple(ids): name for name, ids in prefixes.items() if ids[-1] >= first_id}
    return [owners[ids] for ids in sorted(owners)]


def with_codes(
    base: Pretrained,
    records: Records,
    frequencies: Frequencies,
    count: int,
    fresh: Mapping[str, np.ndarray],
    recipe: Recipe,
) -> Pretrained:
    """The model to start from: `base`, plus `count` tokens for each code of `records` that it lacks.

    The `fresh` rows replace those of tokens that the base never learned. Its distilled tokens, which are its last, are
    dropped: they fit only the weights that they were trained on.
    """
    tokenizer = base.tokenizer
    stale = {index for name in base.codes.distilled for index in base.codes.for_generation.own_ids(name)}
    kept_rows = base.architecture.code_rows - len(stale)
    first_id = base.architecture.vocabulary + kept_rows
    codes = _all_codes(base, records, first_id, count, recipe)
    new = _with_new_ids(codes, [None, *records.codes], first_id)

    def open_weights() -> Reader:
        def read(name: str) -> np.ndarray:
            if name != "code_embedding":
                return checkpoint.with_rows(base.weights[name], name, fresh)
            rows = [base.weights[name][:kept_rows]] if kept_rows else []
            if new:
                rows.append(starting_rows(base, records, frequencies, codes, new, count))
            return np.concatenate(rows)

        return read

    grown = dataclasses.replace(base.architecture, code_rows=kept_rows + count * len(new))
    return Pretrained(base.name, grown, lambda: tokenizer, open_weights, codes, taught=base.taught | records.taught)
