"""What a command that adds columns to a table must provide."""

import abc
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ctrl_ft.data.reading.matching import Needs
from ctrl_ft.tables.output import Cells
from ctrl_ft.tables.reading import Line
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

Done = Iterable[tuple[Line, Cells]]  # Each row, with what the task returned for it.
Load = Callable[[Pretrained], "Engine"]


class Task(abc.ABC):
    title: ClassVar[str]  # Of the progress bar.
    added: Mapping[str, type]  # The new columns.
    needs: Needs = Needs()

    def fingerprint(self, model: Pretrained) -> str:
        """Return a hash of the parts of the model that the results depend on."""
        return model.fingerprint

    def check(self, line: Line) -> None:  # noqa: B027
        """Raise for a row that the task cannot do, before any work is done."""

    @abc.abstractmethod
    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        """Return the added cells of a batch whose first row has the index `first`. Other keys are for `summarize`."""

    @abc.abstractmethod
    def summarize(self, done: Done) -> dict[str, Any]:
        """Return the counts that the command reports."""
