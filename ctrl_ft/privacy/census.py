"""Count in how many rows each word stands, and find out which of the common ones are a person's."""

import collections
import itertools
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ctrl_ft.privacy import answers, cues, surrogates, terms
from ctrl_ft.privacy.lexicon import Lexicon
from ctrl_ft.privacy.reader import Reader, TokenId
from ctrl_ft.privacy.terms import Word
from ctrl_ft.text import words

FEWEST_ROWS = 20  # A word is common if it is in this many rows,
_FEWEST_SHARE = 0.001  # and in this share of them.
# A small table has hardly any common word. So there, a word in this share of the rows counts as in the dictionary.
_SHARE_FOR_VOCABULARY = 1 / 8
_FEWEST_FOR_VOCABULARY = 3  # Rows.
_MOST_CHARACTERS = 8_000_000  # With more text, a random sample of the rows is counted, so time and memory are bounded.
_ROWS_TO_READ = 24  # For each common word, to tell whether it is a person's.
_ROWS_TO_READ_OF_WORDS = 5  # For one in the dictionary. Nearly all are, and reading is slow.
# Such a word is a person's if over this share of its uses look personal. Most mentions of a person have no such sign.
_PERSONAL_SHARE = 0.15
_PERSONAL_SHARE_OF_ORDINARY = 0.5  # An ordinary word often stands beside a name by chance.
_THING_SHARE = 0.1  # With more uses as a thing, as in "my Alexa", it is no person's.


def threshold(rows: int) -> int:
    """In how many of so many rows a name must stand to be learned."""
    return max(FEWEST_ROWS, math.ceil(rows * _FEWEST_SHARE))


class Row(NamedTuple):
    text: str  # What is learned of it.
    prompt: str = ""
    is_from_a_book: bool = False  # Whether it is a paragraph of a long text. The people in those are no customers.


_RowsWithTerms = Iterable[tuple[Row, tuple[str, ...]]]


@dataclass
class _Uses:
    """How one term is used in the rows that were read for it."""

    total: int = 0
    as_personal: int = 0
    as_a_thing: int = 0
    as_a_name: collections.Counter[str] = field(default_factory=collections.Counter)  # By spelling.

    def is_personal(self, is_ordinary: bool) -> bool:
        share = _PERSONAL_SHARE_OF_ORDINARY if is_ordinary else _PERSONAL_SHARE
        return self.as_personal > share * self.total and self.as_a_thing <= _THING_SHARE * self.total

    @property
    def is_a_name(self) -> bool:
        return 2 * self.as_a_name.total() > self.total


class Census:
    """Is given the rows of a text one by one, and then works out their lexicon."""

    def __init__(self) -> None:
        self._rows: list[Row] = []
        self._characters = 0
        self._share = 1.0  # Of the rows, those that are kept.
        self._random = random.Random(0)
        self._survey = answers.Survey()

    def add(self, row: Row) -> None:
        if row.prompt:
            self._survey.add(row.prompt, row.text)
        if self._random.random() >= self._share:
            return
        self._rows.append(row)
        self._characters += len(row.text) + len(row.prompt)
        if self._characters > _MOST_CHARACTERS:
            self._share /= 2
            self._rows = [row for row in self._rows if self._random.random() < 0.5]
            self._characters = sum(len(row.text) + len(row.prompt) for row in self._rows)

    def lexicon(self, token_id: TokenId) -> Lexicon:
        rows = random.Random(0).sample(self._rows, len(self._rows))  # Tables are often sorted.
        terms_of_rows = [tuple(terms.distinct(row.text)) for row in rows]
        counts = collections.Counter(itertools.chain.from_iterable(terms_of_rows))
        fewest = threshold(len(rows))
        fewest_for_vocabulary = min(fewest, max(_FEWEST_FOR_VOCABULARY, _SHARE_FOR_VOCABULARY * len(rows)))
        frequent = [term for term, count in counts.items() if count >= fewest_for_vocabulary]
        frequent.sort(key=lambda term: (-counts[term], term))
        common = [term for term in frequent if counts[term] >= fewest]

        reader = Reader(token_id, frequent)
        uses = _uses_of(frequent, zip(rows, terms_of_rows, strict=True), reader)
        personal = {term for term in frequent if uses[term].is_personal(_is_ordinary(term, reader))}
        names = [uses[term].as_a_name for term in common if uses[term].is_a_name and term not in personal]
        return Lexicon(
            common=frozenset(common),
            personal=frozenset(personal.intersection(common)),
            names=tuple(spellings.most_common(1)[0][0] for spellings in names),
            vocabulary=frozenset(frequent).difference(common, personal),
            is_support_log=self._survey.is_support_log(),
        )


def _is_ordinary(term: str, reader: Reader) -> bool:
    """Whether a term often stands in or beside a name without being one, as "Street" and an n-gram of Chinese do."""
    return reader.is_dictionary_word(term) or words.is_unspaced(term) or bool(cues.STREET_WORD.fullmatch(term))


def _rows_to_read(frequent: Iterable[str], rows: _RowsWithTerms, reader: Reader) -> Iterator[tuple[Row, set[str]]]:
    """A few rows for each term, each with the terms that it is read for."""
    wanted = {term: _ROWS_TO_READ_OF_WORDS if reader.is_dictionary_word(term) else _ROWS_TO_READ for term in frequent}
    for row, its_terms in rows:
        if not wanted:
            return
        present = wanted.keys() & its_terms
        if present:
            yield row, present
        for term in present:
            wanted[term] -= 1
            if not wanted[term]:
                del wanted[term]


def _personal_places(row: Row, text: str, found: Sequence[Word], places: Sequence[int], reader: Reader) -> set[int]:
    """Those of the `places` among a row's words that name a person, or are part of an address or a reference."""
    if row.is_from_a_book:
        return set()
    names = {place for place in places if reader.may_be_a_name(found[place])}  # Not "on", in "my name is on it".
    personal = names & reader.people(text, found) if names else set()
    may_have_an_address = bool(names) or any(word.has_digits for word in found)
    if may_have_an_address and not row.prompt:  # An address that many answers give is the company's.
        personal |= reader.addresses_and_references(text, found)
    return personal


def _uses_of(frequent: list[str], rows: _RowsWithTerms, reader: Reader) -> dict[str, _Uses]:
    """How each term is used in a few of the rows that have it."""
    uses = {term: _Uses() for term in frequent}
    for row, wanted in _rows_to_read(frequent, rows, reader):
        text = surrogates.blanked(row.text)
        found = terms.split(text)
        places = [place for place, word in enumerate(found) if not wanted.isdisjoint(word.terms)]
        personal = _personal_places(row, text, found, places, reader)
        for place in places:
            word = found[place]
            lacks_its_capital = word.text.islower() and terms.is_cased(text)
            for term in wanted.intersection(word.terms):
                use = uses[term]
                use.total += 1
                use.as_personal += place in personal
                use.as_a_thing += reader.is_a_thing(text, found, place)
                if word.has_telling_capital or (reader.is_unknown(word) and not lacks_its_capital):
                    use.as_a_name[word.text] += 1
    return uses
