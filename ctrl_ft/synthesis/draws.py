"""What has been drawn and kept so far, round by round."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.storage.journal import Journal


class Draws:
    """Each entry of the journal is a round, or the number of rows that the table has."""

    def __init__(self, journal: Journal) -> None:
        self._journal, self.seed = journal, journal.seed
        self._read()

    def _read(self) -> None:
        self.rows, self.written = list[Labelled](), 0
        self.drawn, self.kept = collections.Counter[Condition](), collections.Counter[Condition]()
        self.rejected = collections.Counter[tuple[Condition, str]]()
        for entry in self._journal:
            if isinstance(entry, int):
                self.written = entry
            else:
                self._count(entry)

    def note_written(self) -> None:
        if self.written != len(self.rows):
            self._journal.append(len(self.rows))
            self.written = len(self.rows)

    def reject(self, rejections: Mapping[str, str]) -> None:
        """Take back the rows that have these texts."""
        self._journal.replace(
            [
                (codes, None, rejections[text]) if text in rejections else (codes, text, why)
                for codes, text, why in entry
            ]
            for entry in self._journal
            if isinstance(entry, list)
        )
        self._read()

    def add(self, draws: Sequence[tuple[Condition, str | None, str | None]]) -> None:
        """Each is a condition, its text if that is kept, and its rejection if it has one."""
        self._journal.append(draws)
        self._count(draws)

    def _count(self, draws: Sequence[tuple[Any, ...]]) -> None:
        for listed, text, rejection in draws:
            codes = tuple(listed)
            self.drawn[codes] += 1
            if rejection:
                self.rejected[codes, rejection] += 1
            if text:
                self.kept[codes] += 1
                self.rows.append(Labelled(codes, text))
