"""Give the census the rows of a text as it is read."""

from collections.abc import Iterable, Iterator

from ctrl_ft.data.reading.passages import Passage
from ctrl_ft.privacy.census import Census, Row

_LONGEST_MESSAGE = 50_000  # Characters, an hour of speech. In a longer document, each passage counts as a row.


def counted(passages: Iterable[Passage], census: Census) -> Iterator[Passage]:
    """The same passages. Each document is added to the census once it has gone by."""
    waiting: list[str] = []  # The passages of this document that are not yet counted.
    characters = 0
    for passage in passages:
        yield passage
        prompt, text = passage.exchange()
        waiting.append(text)
        characters += len(text)
        if characters > _LONGEST_MESSAGE:
            for paragraph in waiting:
                census.add(Row(paragraph, is_from_a_book=True))
            waiting.clear()
        elif passage.ends_document:
            census.add(Row("".join(waiting), prompt))
            waiting.clear()
        if passage.ends_document:
            characters = 0
