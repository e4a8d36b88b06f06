"""The served model's labeller, which is opened for the first request that needs it."""

import asyncio
import functools
from typing import Any

from ctrl_ft.labelling.labeller import Labeller, LinearLabeller
from ctrl_ft.labelling.opening import labeller_of
from ctrl_ft.labelling.perplexity import Score
from ctrl_ft.serving.worker import Worker


def scoring_through(worker: Worker, loop: asyncio.AbstractEventLoop) -> Score:
    """A function that scores texts on the worker's thread. It blocks, so it must be called off `loop`."""

    def score(asked: Any) -> Any:
        work = worker.call(functools.partial(worker.engine.score, asked))
        return asyncio.run_coroutine_threadsafe(work, loop).result()

    return score


class ServedLabeller:
    """Opens the labeller once, in a thread of its own, so that generation goes on meanwhile."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._opening = asyncio.Lock()
        self._labeller: Labeller | None = None

    def _open(self, score: Score) -> Labeller:
        labeller = labeller_of(self._worker.engine.source, self._worker.hardware, score)
        if isinstance(labeller, LinearLabeller):
            labeller.beliefs(["A first text loads the views."])
        return labeller

    async def get(self) -> Labeller:
        async with self._opening:
            if self._labeller is None:
                score = scoring_through(self._worker, asyncio.get_running_loop())
                self._labeller = await asyncio.to_thread(self._open, score)
            return self._labeller
