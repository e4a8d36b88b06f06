"""The training text as sentences, and each of them with blanks in the place of its distinctive words."""

import collections
import functools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.rewriting import edits
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Tokenizer

_TOKENS = 400_000  # Sampled from the training text, over all codes.
_STRETCH = 512
_BESIDE_A_PAIR = 8  # Tokens: the arrow between its texts, the end, and what a rewrite may add.
_PRIOR_COUNT = 6
_PRIOR_SLOPE = 3
_TWO_CODES = 0.25  # The chance that two of a sentence's codes change at once.
# A word's chance to become a blank grows from 0 to 1 between these log odds.
_NEVER = 1.0
_ALWAYS = 3.0
_AT_RANDOM = 0.03  # The chance of a blank at any word, and before it: a blank must sometimes hold nothing.
_NEIGHBOUR = 0.2  # The chance that a blank takes the word before it too, such as a "not".


def _short_texts(records: Records, tokenizer: Tokenizer, longest: int) -> Iterator[Labelled]:
    """A sample of the training texts without prompts, whole or as sentences, of at most `longest` tokens each."""
    stretches = 1 + _TOKENS // _STRETCH // len(records.codes)
    for name in records.codes:
        for record in records.sample(TRAIN, name, stretches, _STRETCH):
            text = tokenizer.decode(record.tokens)
            parts = [text] if len(record.tokens) <= longest else edits.sentences(text)[::2]
            for part in parts:
                if words.letters(part) and not record.prompts and len(tokenizer.encode(part)) <= longest:
                    yield Labelled(record.codes, " ".join(part.split()))


def _competing(codes: Codes, used: Collection[str]) -> dict[str, list[str]]:
    """For each of the `used` codes that has any, the other used codes of its column. Numbers have none."""
    competing = {}
    for column, names in codes.competing.items():
        present = [code for code in names if code in used]
        if column not in codes.numbers and len(present) > 1:
            for code in present:
                competing[code] = [other for other in present if other != code]
    return competing


class Sentences:
    """The sentences that rewriting is learned from: those with a competing code, of which two fit in `length`."""

    def __init__(
        self, records: Records, codes: Codes, tokenizer: Tokenizer, length: int, embedding: Callable[[], np.ndarray]
    ) -> None:
        self._tokenizer = tokenizer
        self._embedding = embedding
        longest = (length - codes.longest - _BESIDE_A_PAIR) // 2
        distinct = dict.fromkeys(_short_texts(records, tokenizer, longest))
        rows = [Labelled(codes.ordered(row.codes), row.text) for row in distinct]
        self.competing = _competing(codes, {code for row in rows for code in row.codes})
        self.rows = [row for row in rows if self.competing.keys() & row.codes]
        if not self.rows or not tokenizer.ends:
            raise InputError(
                f"{flag('rewrite')} needs a model with an end token, and texts without prompts under two codes of one "
                f"column, with sentences of which two fit in {flag('sequence_len', length)}. Change what differs, or "
                f"drop {flag('rewrite')}."
            )

    @functools.cached_property
    def _log_odds(self) -> dict[str, dict[str, float]]:
        """For each code, the log odds of each word under it, against the codes that compete with it.

        Most words are too rare to count. A regression from the model's embeddings gives each a prior, so that
        "cumbersome" is known from one use.
        """
        from sklearn.linear_model import Ridge

        counts = {code: collections.Counter[str]() for code in self.competing}
        for row in self.rows:
            for code in counts.keys() & row.codes:
                counts[code].update(set(words.split(words.folded(row.text))))
        known = sorted(set().union(*counts.values()))
        table = self._embedding()
        vectors = np.array([table[self._tokenizer.encode(f" {word}", continues=True)].mean(axis=0) for word in known])
        vectors -= vectors.mean(axis=0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9
        seen = {code: np.array([count[word] for word in known]) for code, count in counts.items()}
        own = np.stack(list(seen.values()), 1)
        others = np.stack([sum(seen[other] for other in self.competing[code]) for code in seen], 1)
        others = others * own.sum(axis=0) / others.sum(axis=0)
        weights = np.minimum((own + others).max(axis=1), 10) / 3
        guess = Ridge().fit(vectors, np.log((own + 1) / (others + 1)), weights).predict(vectors)
        prior = _PRIOR_COUNT / (1 + np.exp(-_PRIOR_SLOPE * guess))
        odds = np.log((own + prior) / (others + _PRIOR_COUNT - prior))
        return {code: dict(zip(known, column, strict=True)) for code, column in zip(seen, odds.T.tolist(), strict=True)}

    def evidence(self, row: Labelled, changed: Collection[str]) -> np.ndarray:
        """Each word's log odds for the `changed` codes, or 0 if it says more about another of the sentence's codes."""
        own = [code for code in row.codes if code in self.competing]
        spelled = words.split(words.folded(row.text))
        odds = np.array([[self._log_odds[code].get(word, 0) for code in own] for word in spelled])
        is_changed = np.isin(own, list(changed))
        return np.where(is_changed[odds.argmax(axis=1)], odds.max(axis=1), 0)

    def to_change(self, row: Labelled, random: np.random.Generator) -> Condition:
        """Pick one of a sentence's codes at random, or sometimes two, to be replaced by competing ones."""
        own = random.permutation([code for code in row.codes if code in self.competing]).tolist()
        count = 2 if random.random() < _TWO_CODES else 1
        return tuple(own[:count])

    def blanked(self, row: Labelled, changed: Collection[str], random: np.random.Generator) -> str:
        """The sentence with "_" in place of a random choice of the words that are distinctive of the `changed` codes.

        The most distinctive word always goes. Names and numbers never do. A run of blanks becomes one.
        """
        found = list(words.WORD.finditer(row.text))
        kept = edits.names_and_numbers(row.text)
        odds = np.resize(self.evidence(row, changed), len(found))
        odds[[word[0] in kept or word[0].isdigit() for word in found]] = -np.inf
        goes = (odds == odds.max()) | (random.random(len(odds)) < (odds - _NEVER) / (_ALWAYS - _NEVER))
        goes |= np.append(goes[1:], False) & (random.random(len(odds)) < _NEIGHBOUR)
        goes |= random.random(len(odds)) < _AT_RANDOM
        goes &= np.isfinite(odds)

        text = ""
        end = 0
        was_blank = False
        for word, is_blank in zip(found, goes.tolist(), strict=True):
            gap = row.text[end : word.start()]
            if is_blank:
                if not was_blank or gap.strip():
                    text += f"{gap}_"
            elif not was_blank and random.random() < _AT_RANDOM:
                text += f"{gap}_ {word[0]}"
            else:
                text += gap + word[0]
            end = word.end()
            was_blank = is_blank
        return text + row.text[end:]
