"""Rewrite the text of each row of a table."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

from ctrl_ft.data.reading.matching import Needs
from ctrl_ft.labelling.opening import labeller_of
from ctrl_ft.rewriting import rewriter
from ctrl_ft.settings import config
from ctrl_ft.tables.output import Cells
from ctrl_ft.tables.reading import Line
from ctrl_ft.tables.task import Done, Load, Task
from ctrl_ft.weights.pretrained import Pretrained

_FAULT = "rewritten_fault"


class Rewriting(Task):
    title = "Rewriting"
    needs = Needs(source=True)

    def __init__(self, model: Pretrained, settings: config.Rewrite, load: Load) -> None:
        self._model = model
        self._settings = settings
        self._load = load
        self._condition = rewriter.condition_for(model, settings.control_code)
        columns = (names for names in model.codes.competing.values() if {*names} & {*self._condition})
        self._rivals = set().union(*columns).difference(self._condition)
        self.added = {"rewritten": str, _FAULT: str}

    @functools.cached_property
    def _rewriter(self) -> rewriter.Rewriter:
        engine = self._load(self._model)
        labeller = labeller_of(self._model, self._settings, engine.score)
        return rewriter.Rewriter(self._model, labeller, engine.finish)

    def _cells(self, line: Line, rewrite: rewriter.Rewrite) -> Cells:
        """Return a row's new cells. Its own label can show a failure that the model does not see."""
        text = rewrite.text
        fault = rewrite.fault
        if text == line.document.text and text.strip() and self._rivals.intersection(line.codes):
            fault = fault or "it is unchanged"
        return {"rewritten": text, _FAULT: fault} if text.strip() or fault else {}

    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        texts = [line.document.text for line in lines]
        sampling = config.Rewording.of(**self._settings.only(config.Rewording) | {"seed": seed})
        rewrites = self._rewriter([(text, self._condition) for text in texts], sampling)
        return list(map(self._cells, lines, rewrites))

    def summarize(self, done: Done) -> dict[str, Any]:
        counts = collections.Counter(without_text=0, failed=0)
        for _, cells in done:
            counts["without_text"] += not cells
            counts["failed"] += bool(cells.get(_FAULT))
        return dict(counts)
