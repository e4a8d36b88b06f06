"""Give the census the rows of a text as it is read.

A row is a document. But each passage of a book counts as one, and so does each passage of a text that has too few
documents for any word to be common.
"""

from collections.abc import Iterable, Iterator

from ctrl_ft.data.reading.passages import Passage
from ctrl_ft.privacy.census import FEWEST_ROWS, Census, Row

_LONGEST_MESSAGE = 50_000  # Characters, an hour of speech. A longer document is a book.


class _Counter:
    def __init__(self, census: Census) -> None:
        self._census = census
        self._passages: list[Row] = []  # Those of the current document that are not yet counted.
        self._characters = 0  # Of the current document.
        self._documents: list[list[Row]] = []  # They wait here until there are enough of them.
        self._has_enough = False

    def add(self, passage: Passage) -> None:
        prompt, text = passage.exchange()
        self._passages.append(Row(text, prompt))
        self._characters += len(text)
        if self._characters > _LONGEST_MESSAGE and not prompt:
            for row in self._passages:
                self._census.add(row._replace(is_from_a_book=True))
            self._passages = []
        elif passage.ends_document:
            self._end_a_message()
        if passage.ends_document:
            self._characters = 0

    def _end_a_message(self) -> None:
        self._documents.append(self._passages)
        self._passages = []
        self._has_enough = self._has_enough or len(self._documents) >= FEWEST_ROWS
        if self._has_enough:
            for document in self._documents:
                self._census.add(Row("".join([row.text for row in document]), document[0].prompt))
            self._documents.clear()

    def finish(self) -> None:
        for document in self._documents:
            for row in document:
                self._census.add(row)


def counted(passages: Iterable[Passage], census: Census) -> Iterator[Passage]:
    """The same passages. Once the last has gone by, the census has all their rows."""
    counter = _Counter(census)
    for passage in passages:
        counter.add(passage)
        yield passage
    counter.finish()
