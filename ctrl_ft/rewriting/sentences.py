"""The training text as sentences, and each of them with blanks in the place of the words that tell its codes."""

import collections
import functools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.messages.errors import InputError
from ctrl_ft.rewriting import edits
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Tokenizer

_TOKENS, _STRETCH = 400_000, 512
_BESIDE_A_PAIR = 8  # Tokens: the arrow between its texts, the end, and what a rewrite may add.
_PRIOR_COUNT, _PRIOR_SLOPE = 6, 3
_NEVER, _ALWAYS = 1.0, 3.0  # Log odds of a word, between which its chance to become a blank grows.
_AT_RANDOM, _NEIGHBOUR = 0.03, 0.2  # A blank must sometimes hold nothing, or a "not" and the word after it.


def _short_texts(records: Records, tokenizer: Tokenizer, longest: int) -> Iterator[Labelled]:
    for name in records.codes:
        for record in records.sample(TRAIN, name, 1 + _TOKENS // _STRETCH // len(records.codes), _STRETCH):
            text = tokenizer.decode(record.tokens)
            for part in [text] if len(record.tokens) <= longest else edits.sentences(text)[::2]:
                if words.letters(part) and not record.prompts and len(tokenizer.encode(part)) <= longest:
                    yield Labelled(record.codes, " ".join(part.split()))


class Sentences:
    def __init__(
        self, records: Records, codes: Codes, tokenizer: Tokenizer, length: int, embedding: Callable[[], np.ndarray]
    ) -> None:
        """Only those are kept of which two fit a window of `length`."""
        self._tokenizer, self._embedding = tokenizer, embedding
        found = dict.fromkeys(_short_texts(records, tokenizer, (length - codes.longest - _BESIDE_A_PAIR) // 2))
        self.rows = [Labelled(codes.ordered(row.codes), row.text) for row in found]
        used = {code for row in self.rows for code in row.codes}
        columns = (
            [code for code in names if code in used] for key, names in codes.rivals.items() if key not in codes.numbers
        )
        self.rivals = {
            code: [other for other in names if other != code] for names in columns if len(names) > 1 for code in names
        }
        self.rows = [row for row in self.rows if self.rivals.keys() & row.codes]
        if not self.rows or not tokenizer.ends:
            raise InputError(
                "--rewrite needs a model with an end token, and texts without prompts under two codes of one column, "
                f"with sentences of which two fit in --sequence_len {length}. Change what differs, or drop --rewrite."
            )

    @functools.cached_property
    def _log_odds(self) -> dict[str, dict[str, float]]:
        """Of each word under each code, against its rivals.

        Most words are too rare to count. A regression from the model's embeddings gives each a prior, so that
        "cumbersome" is known from one use.
        """
        from sklearn.linear_model import Ridge

        counts = {code: collections.Counter[str]() for code in self.rivals}
        for row in self.rows:
            for code in counts.keys() & row.codes:
                counts[code].update(set(words.split(words.folded(row.text))))
        known, table = sorted(set().union(*counts.values())), self._embedding()
        vectors = np.array([table[self._tokenizer.encode(f" {word}", continues=True)].mean(axis=0) for word in known])
        vectors -= vectors.mean(axis=0)
        vectors /= np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9
        seen = {code: np.array([count[word] for word in known]) for code, count in counts.items()}
        own = np.stack(list(seen.values()), 1)
        others = np.stack([sum(seen[rival] for rival in self.rivals[code]) for code in seen], 1)
        others = others * own.sum(axis=0) / others.sum(axis=0)
        weights = np.minimum((own + others).max(axis=1), 10) / 3
        guess = Ridge().fit(vectors, np.log((own + 1) / (others + 1)), weights).predict(vectors)
        prior = _PRIOR_COUNT / (1 + np.exp(-_PRIOR_SLOPE * guess))
        odds = np.log((own + prior) / (others + _PRIOR_COUNT - prior))
        return {code: dict(zip(known, column, strict=True)) for code, column in zip(seen, odds.T.tolist(), strict=True)}

    def evidence(self, row: Labelled, changed: Collection[str]) -> np.ndarray:
        """For each word, its log odds for the `changed` codes. One that tells more of another code has none."""
        spelled, own = words.split(words.folded(row.text)), [code for code in row.codes if code in self.rivals]
        odds = np.array([[self._log_odds[code].get(word, 0) for code in own] for word in spelled])
        return np.where(np.isin(own, list(changed))[odds.argmax(axis=1)], odds.max(axis=1), 0)

    def to_change(self, row: Labelled, random: np.random.Generator) -> Condition:
        """One of its codes, or sometimes two."""
        own = random.permutation([code for code in row.codes if code in self.rivals]).tolist()
        return tuple(own[: 1 + (random.random() < 0.25)])

    def blanked(self, row: Labelled, changed: Collection[str], random: np.random.Generator) -> str:
        """The most telling word always goes. Names and numbers never do. A run of blanks is one."""
        found, kept = list(words.WORD.finditer(row.text)), edits.names_and_numbers(row.text)
        odds = np.resize(self.evidence(row, changed), len(found))
        odds[[word[0] in kept or word[0].isdigit() for word in found]] = -np.inf
        goes = (odds == odds.max()) | (random.random(len(odds)) < (odds - _NEVER) / (_ALWAYS - _NEVER))
        goes |= np.append(goes[1:], False) & (random.random(len(odds)) < _NEIGHBOUR)
        goes = (goes | (random.random(len(odds)) < _AT_RANDOM)) & np.isfinite(odds)
        text, end, was_blank = "", 0, False
        for word, is_blank in zip(found, goes.tolist(), strict=True):
            gap = row.text[end : word.start()]
            if not (is_blank and was_blank and not gap.strip()):
                text += gap + ("_" if is_blank else "_ " * (not was_blank and random.random() < _AT_RANDOM) + word[0])
            end, was_blank = word.end(), is_blank
        return text + row.text[end:]
