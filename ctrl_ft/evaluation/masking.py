"""Hide names and identifiers in the texts that a report shows, since a report gets passed on."""

import re
from collections.abc import Iterator

from ctrl_ft.data.records.store import Record
from ctrl_ft.evaluation.catalog import Catalogs, names_in, word_spans
from ctrl_ft.privacy import identifiers, surrogates
from ctrl_ft.tokenizers.base import Tokenizer


class Masker:
    def __init__(self, catalogs: Catalogs, tokenizer: Tokenizer) -> None:
        self._catalogs = catalogs.training, catalogs.held_out
        self._withholder = catalogs.withholder
        lexicon = catalogs.withholder.lexicon
        self._learned = lexicon.common - lexicon.personal  # In small letters, so the name Will is not among them.
        self._is_complete = catalogs.is_complete
        self._tokenizer = tokenizer

    def _possible_details(self, text: str) -> list[str]:
        """Whatever looks like a rare name, real or invented, if the catalogs may lack a real one."""
        if self._is_complete or not text.strip():
            return []
        found = self._withholder.details(Record((), self._tokenizer.encode(text)))
        return [detail.text for detail in found if detail.is_certain]

    def _places(self, text: str) -> Iterator[tuple[int, int]]:
        """Yield where each detail, or a name that is part of one, starts and ends."""
        own = self._possible_details(text)
        own_names = {name for detail in own for name in names_in(detail)}
        for detail in own:
            yield from (match.span() for match in re.finditer(re.escape(detail), text))
        for catalog in self._catalogs:  # A word alone must have its own case: "will" is not Will.
            yield from ((place.start, place.stop) for key, place in catalog.find(text) if len(key) > 1)
        for start, end in word_spans(text):
            word = text[start:end]
            if word in self._learned:
                continue
            if word in own_names or any(word in catalog.names for catalog in self._catalogs):
                yield start, end

    def __call__(self, text: str) -> str:
        """The text with stars for identifiers, and for names after their first letter. It keeps its length."""
        is_private = [False] * len(text)
        for start, end in self._places(text):
            is_private[start:end] = [True] * (end - start)
        characters = list(identifiers.mask_in(text, identifiers.find(surrogates.blanked(text))))
        for start, end in word_spans(text):
            if all(is_private[start:end]) and "*" not in characters[start:end]:
                first = start + 1 if end - start > 2 and text[start].isalpha() else start
                characters[first:end] = "*" * (end - first)
        return "".join(characters)
