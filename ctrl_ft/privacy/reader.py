"""Tell names from ordinary words by their spelling and their context, without knowing how common they are."""

import bisect
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence

import regex

from ctrl_ft.privacy import cues
from ctrl_ft.privacy.people import name_lists
from ctrl_ft.privacy.terms import Word

# The id of a word that is one token of a tokenizer, and None for any other. A lower id means a commoner word.
TokenId = Callable[[str], int | None]

_HAN_NAME = regex.compile(r"\p{Han}{2,4}")
_SHORTEST_NAME = 3  # Letters. In the lists of so many countries, nearly every shorter word is someone's name.
_CACHED_TERMS = 2**16


def are_neighbours(text: str, first: Word, second: Word) -> bool:
    """Whether two words stand as the parts of one name do."""
    gap = text[first.end : second.start]
    is_initial = len(first.text) == 1
    return gap in ("", " ", "-", "'", "’") or (is_initial and gap in (".", ". "))


class Reader:
    """A tokenizer's vocabulary is the dictionary: it has the common words of the languages that its model knows."""

    def __init__(self, token_id: TokenId, frequent: Collection[str], vocabulary: Collection[str] = ()) -> None:
        """The terms that are `frequent` in the rows show whether the dictionary is of their language.

        `vocabulary` is added to the dictionary.
        """
        self._vocabulary = vocabulary
        self._token_id = token_id
        self._lists = name_lists()
        self.is_dictionary_word = functools.lru_cache(_CACHED_TERMS)(self._is_dictionary_word)
        self.knows_the_language = 2 * sum(map(self.is_dictionary_word, frequent)) > len(frequent)

    def _is_dictionary_word(self, term: str) -> bool:
        """A listed name counts only if it is commoner in small letters than with a capital, as "mark" is."""
        small = self._token_id(term)
        if small is None:
            return False
        if term not in self._lists.given and term not in self._lists.surnames:
            return True
        capitalized = self._token_id(term.capitalize())
        return capitalized is None or small <= capitalized

    def is_ordinary(self, word: Word) -> bool:
        return any(self.is_dictionary_word(term) or term in self._vocabulary for term in word.terms)

    def is_unknown(self, word: Word) -> bool:
        """Whether it is a word of letters that the dictionary lacks, although it has most words of its language."""
        return self.knows_the_language and word.text.isalpha() and len(word.text) > 1 and not self.is_ordinary(word)

    def is_given_name(self, word: Word) -> bool:
        return _is_in(self._lists.given, word)

    def is_in_any_list(self, word: Word) -> bool:
        return _is_in(self._lists.given, word) or _is_in(self._lists.surnames, word)

    def is_listed(self, word: Word) -> bool:
        """Whether it is a given name or a surname. For an ordinary word, only the usual names count."""
        lists = self._lists
        if word.text in self._vocabulary:
            return False
        if self.is_ordinary(word) and not word.has_telling_capital:
            return _is_in(lists.usual_given, word) or _is_in(lists.usual_surnames, word)
        return self.is_in_any_list(word)

    def may_be_a_name(self, word: Word) -> bool:
        if word.has_digits:
            return False
        return word.has_telling_capital or self.is_listed(word) or not self.is_ordinary(word)

    def _can_sign(self, word: Word) -> bool:
        """Whether a word is taken for a name where one often stands. A short word in small letters is not."""
        is_short = word.text.islower() and len(word.text) < _SHORTEST_NAME
        return not is_short and self.may_be_a_name(word)

    def is_full_name(self, first: Word, second: Word) -> bool:
        """Whether two neighbouring words are a given name and a surname."""
        if cues.STREET_WORD.fullmatch(second.text) and not self.is_given_name(first):
            return False
        is_surname = _is_in(self._lists.surnames, second)
        if first.is_capitalized and second.is_capitalized:
            can_be_first = self.is_given_name(first) or not self.is_ordinary(first)
            return can_be_first and (is_surname or not self.is_ordinary(second))
        if self.is_unknown(first) and self.is_unknown(second):
            return True
        if self.is_ordinary(first) and self.is_ordinary(second):
            return _is_in(self._lists.usual_given, first) and _is_in(self._lists.usual_surnames, second)
        is_distinctive = len(first.text) > _SHORTEST_NAME or _is_in(self._lists.usual_given, first)
        return is_distinctive and self.is_given_name(first) and is_surname

    def _listed_people(self, text: str, found: Sequence[Word]) -> Iterator[int]:
        for place, word in enumerate(found):
            if _is_in(self._lists.usual_given, word) and not self.is_ordinary(word):
                yield place
        for place, (first, second) in enumerate(itertools.pairwise(found)):
            if first.end < second.start and are_neighbours(text, first, second) and self.is_full_name(first, second):
                yield from (place, place + 1)

    def _han_names(self, text: str) -> Iterator[tuple[int, int]]:
        """The spans of each Chinese or Japanese surname and the two characters after it."""
        for run in _HAN_NAME.finditer(text, overlapped=True):
            for surname in self._lists.han_surnames & {run[0][:1], run[0][:2]}:
                if not self.is_dictionary_word(run[0][:2]):
                    yield run.start(), min(run.end(), run.start() + len(surname) + 2)

    def people(self, text: str, found: Sequence[Word]) -> set[int]:
        """The places among `found`, the words of `text`, of those that name a person."""
        places = set(self._listed_people(text, found))
        for span in (*self._han_names(text), *_announced(cues.INTRODUCTION, text)):
            places.update(_within(found, span))
        for span in _announced(cues.OPENING, text):
            places.update(itertools.takewhile(lambda place: self._can_sign(found[place]), _within(found, span)))
        for span in _announced(cues.SIGNATURE, text):
            signature = _within(found, span)
            if all(self._can_sign(found[place]) for place in signature):
                places.update(signature)
        return places

    def is_a_thing(self, text: str, found: Sequence[Word], place: int) -> bool:
        """Whether a word, or the name of two words that it ends, is spoken of as a company, a product or a town is."""
        word = found[place]
        starts = [word.start]
        if place and are_neighbours(text, before := found[place - 1], word) and self.may_be_a_name(before):
            starts.append(before.start)
        follows_a_determiner = any(cues.BEFORE_A_THING.match(text, 0, start) for start in starts)
        return follows_a_determiner or bool(cues.AFTER_A_THING.match(text, word.end))

    def addresses_and_references(self, text: str, found: Sequence[Word]) -> set[int]:
        """The places among `found` of the words of street addresses, and of references that are called so."""
        spans = [*_announced(cues.ADDRESS, text), *_announced(cues.NAMED_REFERENCE, text)]
        return {place for span in spans for place in _within(found, span)}


def _is_in(names: frozenset[str], word: Word) -> bool:
    return len(word.text) >= _SHORTEST_NAME and not names.isdisjoint(word.terms)


def _announced(cue: "regex.Pattern[str]", text: str) -> list[tuple[int, int]]:
    return [match.span("detail") for match in cue.finditer(text)]


def _within(found: Sequence[Word], span: tuple[int, int]) -> range:
    """The places of the words that overlap a span of the text."""
    first = bisect.bisect_right(found, span[0], key=lambda word: word.end)
    return range(first, bisect.bisect_left(found, span[1], key=lambda word: word.start))
