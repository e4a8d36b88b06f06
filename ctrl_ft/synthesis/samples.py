"""The samples that `synthesize` has generated so far, and what became of each."""

import collections
from collections.abc import Mapping, Sequence

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.storage.journal import Journal

# A sample's condition, its text if it was kept, and the reason if it was rejected. A spare sample has neither.
Outcome = tuple[Condition, str | None, str | None]


class Samples:
    """The rows that were kept and the counts for each condition, backed by a journal so that a command can resume.

    Each entry of the journal is either the outcomes of one round, or the number of rows that the table then had.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.seed = journal.seed
        self._read()

    def _read(self) -> None:
        self.rows: list[Labelled] = []
        self.written = 0  # How many of the rows are in the table's file.
        self.sampled = collections.Counter[Condition]()
        self.kept = collections.Counter[Condition]()
        self.rejected = collections.Counter[tuple[Condition, str]]()  # By condition and reason.
        for entry in self._journal:
            if isinstance(entry, int):
                self.written = entry
            else:
                self._count(entry)

    def note_written(self) -> None:
        """Record in the journal that the table's file now holds all of the rows."""
        if self.written != len(self.rows):
            self._journal.append(len(self.rows))
            self.written = len(self.rows)

    def reject(self, rejections: Mapping[str, str]) -> None:
        """Reject rows that were kept earlier. `rejections` maps their texts to the reasons.

        Afterwards no row counts as written, so the table's file must be written again.
        """

        def revised(outcome: Outcome) -> Outcome:
            condition, text, _ = outcome
            if text is not None and text in rejections:
                return condition, None, rejections[text]
            return outcome

        rounds = (entry for entry in self._journal if isinstance(entry, list))
        self._journal.replace(list(map(revised, outcomes)) for outcomes in rounds)
        self._read()

    def add(self, outcomes: Sequence[Outcome]) -> None:
        """Append the outcomes of one round of sampling to the journal, and count them."""
        self._journal.append(outcomes)
        self._count(outcomes)

    def _count(self, outcomes: Sequence[Outcome]) -> None:
        for codes, text, rejection in outcomes:
            condition = tuple(codes)  # JSON gives a list.
            self.sampled[condition] += 1
            if rejection:
                self.rejected[condition, rejection] += 1
            if text:
                self.kept[condition] += 1
                self.rows.append(Labelled(condition, text))
