"""Find the words of a text that a model must not learn: rare names, street addresses and references."""

import itertools
from typing import NamedTuple

import regex

from ctrl_ft.privacy import surrogates, terms
from ctrl_ft.privacy.lexicon import Lexicon
from ctrl_ft.privacy.reader import Reader, TokenId, are_neighbours
from ctrl_ft.privacy.terms import Word
from ctrl_ft.text import words

# A handle, three digits or more, or letters among digits. "2nd" and "10am" are none.
_REFERENCE = regex.compile(r"^@|(?:\d\D*){3}|\p{L}\W?\d|\d\p{Lu}|\d\p{L}+\d")
_REACH = 2  # How many words beside a name can be part of it.
_CAPITAL = regex.compile(r"\p{Lu}")


class Withheld(NamedTuple):
    word: Word
    is_certain: bool  # False for a word that is only rare and unknown, where no capital tells whether it is a name.


class NameFinder:
    def __init__(self, lexicon: Lexicon, token_id: TokenId) -> None:
        self._lexicon = lexicon
        self._reader = Reader(token_id, lexicon.common)
        self._learned_names = frozenset(map(words.folded, lexicon.names))

    def _is_rare(self, word: Word) -> bool:
        return self._lexicon.common.isdisjoint(word.terms)

    def _is_a_name(self, word: Word, is_announced: bool) -> bool:
        """Whether a word is withheld by itself. It `is_announced` if its context says that it is personal."""
        reader = self._reader
        if not self._lexicon.personal.isdisjoint(word.terms):
            return True
        if not self._is_rare(word):  # "will" is common, and Will is someone.
            is_a_persons = is_announced and reader.is_in_any_list(word)
            is_a_persons |= word.has_telling_capital and reader.is_given_name(word)
            return is_a_persons and self._learned_names.isdisjoint(word.terms)
        if is_announced or word.has_telling_capital or _REFERENCE.search(word.text):
            return True
        if word.text.islower():
            return reader.is_listed(word) and not reader.is_ordinary(word)
        return bool(_CAPITAL.search(word.text)) and len(word.text) > 1 and reader.may_be_a_name(word)

    def _goes_with(self, name: Word, word: Word) -> bool:
        """Whether a word beside a name is part of it: a house number, an initial, or another name."""
        if word.has_digits:
            is_a_reference = name.has_digits or name.text.isupper()
            return self._is_rare(word) or not is_a_reference
        if len(word.text) == 1 and word.text.isupper():
            return word.text != "I"
        may_be_a_name = word.is_capitalized or self._reader.is_in_any_list(word) or not self._reader.is_ordinary(word)
        return may_be_a_name and self._is_rare(word)

    def _is_doubtful(self, word: Word, is_cased: bool) -> bool:
        """Whether it is a rare word that may be a name, where no capital would tell."""
        is_caseless = not is_cased or word.text.lower() == word.text.upper()
        return is_caseless and self._is_rare(word) and self._reader.may_be_a_name(word)

    def find(self, text: str, is_cased: bool, seen_from: int = 0) -> list[Withheld]:
        """The withheld words of a text. One that stands earlier in it is being copied, and is not among them.

        It `is_cased` if its writer uses capitals.
        The text before `seen_from` is only context. The model does not see it, and so cannot copy from it.
        """
        text = surrogates.blanked(text)
        found = terms.split(text)
        places = range(len(found))
        pairs = [(a, b) for a, b in itertools.pairwise(places) if are_neighbours(text, found[a], found[b])]
        pairs += [(b, a) for a, b in pairs]

        announced = self._reader.people(text, found) | self._reader.addresses_and_references(text, found)
        names = {place for place in places if self._is_a_name(found[place], place in announced)}
        doubtful = {place for place in places if self._is_doubtful(found[place], is_cased)}
        for group in [names, doubtful] * _REACH:
            group.update([other for one, other in pairs if one in group and self._goes_with(found[one], found[other])])

        withheld = []
        seen_at: dict[str, int] = {}  # Where each term first starts.
        for place, word in enumerate(found):
            if word.end <= seen_from:
                continue
            is_copied = any(seen_at.get(term, word.start) + len(term) <= word.start for term in word.terms)
            is_a_name = place in names or place in doubtful
            if is_a_name and not is_copied:
                withheld.append(Withheld(word, place in names))
            if is_a_name or self._is_rare(word):  # Mark is no copy of the common verb.
                for term in word.terms:
                    seen_at.setdefault(term, word.start)
        return withheld
