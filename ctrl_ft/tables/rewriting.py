"""Rewrite the text of each row of a table."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

from ctrl_ft.inference import rewriter
from ctrl_ft.settings import config
from ctrl_ft.tables.extending import Done, Load, Task
from ctrl_ft.tables.reading import Line
from ctrl_ft.tables.writing import Cells
from ctrl_ft.weights.pretrained import Pretrained

_FAULT = "rewritten_fault"


class Rewriting(Task):
    title = "Rewriting"

    def __init__(self, model: Pretrained, settings: config.Rewrite, load: Load) -> None:
        self._settings, self._condition = settings, rewriter.condition_for(model, settings.control_code)
        self._rewriter = functools.cache(lambda: rewriter.Rewriter.of(load(model)))
        self.added = {"rewritten": str, _FAULT: str}

    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        texts = [line.document.text for line in lines]
        sampling = config.Rewording.of(**self._settings.only(config.Rewording) | {"seed": seed})
        rewrites = self._rewriter()([(text, self._condition) for text in texts], sampling)
        return [
            {"rewritten": each.text, _FAULT: each.fault} if each.text.strip() or each.fault else {} for each in rewrites
        ]

    def summarize(self, done: Done) -> dict[str, Any]:
        counts = collections.Counter(without_text=0, failed=0)
        for _, cells in done:
            counts.update(without_text=not cells, failed=bool(cells.get(_FAULT)))
        return dict(counts)
