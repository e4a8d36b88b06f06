"""The tokens of records that spell rare names, street addresses and references. `privacy/names.py` finds the words."""

import functools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ctrl_ft.data.reading import passages
from ctrl_ft.data.records.store import TRAIN, Record, Records
from ctrl_ft.privacy import answers, names, terms
from ctrl_ft.privacy.census import Census, Row
from ctrl_ft.privacy.lexicon import Lexicon
from ctrl_ft.tokenizers.base import Ids, Tokenizer

_ERRORS = "surrogateescape"  # A window can begin or end inside a character, and no byte may lose its place.
_SAMPLED_TOKENS = 65_536
_STRETCH = 512


class Span(NamedTuple):
    """The tokens of one withheld word."""

    start: int
    end: int
    is_certain: bool


class Detail(NamedTuple):
    """Neighbouring withheld words, such as a full name. `record.tokens[start:end]` spell `text`."""

    record: Record
    start: int
    end: int
    text: str
    is_certain: bool  # False if it is only a rare word, in text that has no capitals to tell a name by.


class Withholder:
    """Finds the tokens of a text that are to be learned only by their shape."""

    def __init__(self, lexicon: Lexicon, tokenizer: Tokenizer) -> None:
        self.lexicon = lexicon
        self._tokenizer = tokenizer
        self._finder = names.NameFinder(lexicon, tokenizer.word_id)
        self._spelling = functools.cache(self._spell)

    def _spell(self, token: int) -> bytes:
        is_markup = token in self._tokenizer.special or token in self._tokenizer.ends
        return b"\n" if is_markup else self._tokenizer.spelling(token)

    def _text(self, tokens: Ids) -> str:
        return b"".join(map(self._spelling, tokens.tolist())).decode(errors=_ERRORS)

    def teaches_facts(self, record: Record) -> bool:
        """Whether a record is an answer whose names are all learned."""
        if not record.prompts:
            return False
        scored = record.scored()
        prompt, answer = self._text(record.tokens[~scored]), self._text(record.tokens[scored])
        return answers.teaches_facts(prompt, answer.strip(), self.lexicon.is_support_log)

    def spans(self, tokens: Ids, scored: np.ndarray, unseen: int = 0) -> list[Span]:
        """The withheld words among the scored tokens. The first `unseen` are context that the model is not given."""
        text = self._text(tokens)
        is_cased = terms.is_cased(self._text(tokens[scored]))  # A chat template has capitals, whoever writes in it.
        token_ends = np.cumsum([len(self._spelling(token)) for token in tokens.tolist()])
        offsets = np.cumsum([0, *(len(character.encode(errors=_ERRORS)) for character in text)])
        seen_from = int(offsets.searchsorted(token_ends[unseen - 1])) if unseen else 0
        spans = []
        for word, is_certain in self._finder.find(text, is_cased, seen_from):
            first, last = token_ends.searchsorted([offsets[word.start], offsets[word.end] - 1], "right").tolist()
            if scored[last]:
                spans.append(Span(first, last + 1, is_certain))
        return spans

    def mask(self, tokens: Ids, scored: np.ndarray, context: Sequence[int] | Ids = ()) -> np.ndarray:
        """Whether each token is withheld. `context` is the text just before, which the model is not given."""
        unseen = len(context)
        whole = np.concatenate([np.asarray(context, np.int32), tokens])
        withheld = np.zeros(len(whole), bool)
        for start, end, _ in self.spans(whole, np.pad(scored, (unseen, 0)), unseen):
            withheld[start:end] = True
        return np.asarray(withheld[unseen:] & scored)

    def details(self, record: Record) -> Iterator[Detail]:
        if self.teaches_facts(record):
            return
        runs: list[list[Span]] = []
        for span in self.spans(record.tokens, record.scored()):
            if runs and self._text(record.tokens[runs[-1][-1].end : span.start]) in ("", " ", "-", "'"):
                runs[-1].append(span)
            else:
                runs.append([span])
        for run in runs:
            start, end = run[0].start, run[-1].end
            text = self._tokenizer.decode(record.tokens[start:end]).strip()
            yield Detail(record, start, end, text, any(span.is_certain for span in run))

    def name_tokens(self, records: Records) -> list[int]:
        """The ids of the tokens that are withheld more often than not, in a sample of each code's text.

        A single byte names nobody, and is not among them.
        """
        stretches = max(1, _SAMPLED_TOKENS // _STRETCH // len(records.codes))
        balance = np.zeros(len(self._tokenizer), int)
        for code in records.codes:
            for piece in records.sample(TRAIN, code, stretches, _STRETCH):
                np.add.at(balance, piece.tokens, np.where(self.mask(piece.tokens, piece.scored()), 1, -1))
        return [token for token in np.flatnonzero(balance > 0).tolist() if len(self._spelling(token)) > 1]


def lexicon_of(records: Records, tokenizer: Tokenizer) -> Lexicon:
    """The lexicon that the records store. For those that keep their names, it is counted from their text."""
    if records.lexicon:
        return records.lexicon
    census = Census()
    for record in records.each(TRAIN):
        scored = record.scored()
        text = tokenizer.decode(record.tokens[scored])
        if record.prompts or len(record.tokens) <= _STRETCH:
            census.add(Row(text, tokenizer.decode(record.tokens[~scored])))
            continue
        for paragraph, _ in passages.cut(iter([text])):
            census.add(Row(paragraph, is_from_a_book=True))
    return census.lexicon(tokenizer.word_id)


def joint_lexicon(parts: Sequence[Records], tokenizer: Tokenizer) -> Lexicon | None:
    """The lexicon for the text of several folders of records. It is None if all of them keep their names."""
    if not any(part.lexicon for part in parts):
        return None
    return functools.reduce(operator.or_, (lexicon_of(part, tokenizer) for part in parts))
