"""Find the words of a text that a model must not learn: rare names, street addresses and references."""

import itertools
from collections.abc import Mapping, Sequence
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
    """Decides which words are withheld, from how common they are and from what `Reader` makes of them."""

    def __init__(self, lexicon: Lexicon, token_id: TokenId) -> None:
        self._lexicon = lexicon
        self._reader = Reader(token_id, lexicon.common | lexicon.vocabulary, lexicon.vocabulary)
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

    def _names(self, text: str, found: Sequence[Word], is_cased: bool) -> dict[int, bool]:
        """The places among `found` of the words that are or may be names, each with whether that is certain."""
        announced = self._reader.people(text, found) | self._reader.addresses_and_references(text, found)
        certain = {place for place, word in enumerate(found) if self._is_a_name(word, place in announced)}
        doubtful = {place for place, word in enumerate(found) if self._is_doubtful(word, is_cased)}
        neighbours = []
        for left, right in itertools.pairwise(range(len(found))):
            if are_neighbours(text, found[left], found[right]):
                neighbours += [(left, right), (right, left)]
        for group in (certain, doubtful):
            for _ in range(_REACH):
                beside = [(name, other) for name, other in neighbours if name in group]
                group.update(other for name, other in beside if self._goes_with(found[name], found[other]))
        return {place: place in certain for place in certain | doubtful}

    def _is_copied(self, word: Word, seen_at: Mapping[str, int]) -> bool:
        """Whether a word stands earlier in its text. A frequent customer's name would be memorized even so."""
        if not self._lexicon.personal.isdisjoint(word.terms):
            return False
        return any(term in seen_at and seen_at[term] + len(term) <= word.start for term in word.terms)

    def find(self, text: str, is_cased: bool, seen_from: int = 0) -> list[Withheld]:
        """The withheld words of a text. One that stands earlier in it is being copied, and is not among them.

        The text `is_cased` if its writer uses capitals. What stands before `seen_from` is only context: the model does
        not see it, and so cannot copy from it.
        """
        text = surrogates.blanked(text)
        found = terms.split(text)
        names = self._names(text, found, is_cased)
        withheld = []
        seen_at: dict[str, int] = {}  # Where each term first starts.
        for place, word in enumerate(found):
            if word.end <= seen_from:
                continue
            if place in names and not self._is_copied(word, seen_at):
                withheld.append(Withheld(word, names[place]))
            if place in names or self._is_rare(word):  # Mark is no copy of the common verb.
                for term in word.terms:
                    seen_at.setdefault(term, word.start)
        return withheld
