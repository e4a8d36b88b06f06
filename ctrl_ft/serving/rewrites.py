"""Rewriting in a thread of its own, whose samples share the worker's batches with all the others."""

import asyncio
import functools
from collections.abc import Sequence
from typing import Any

from ctrl_ft.control.conditions import Condition
from ctrl_ft.inference.requests import Request
from ctrl_ft.rewriting.rewriter import Rewrite, Rewriter
from ctrl_ft.serving.worker import Worker
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained


class Rewrites:
    """Runs rewrites for the server, with one `Rewriter` that is built at the first of them."""

    def __init__(self, worker: Worker, model: Pretrained) -> None:
        self._worker = worker
        self._model = model
        self._building = asyncio.Lock()
        self._rewriter: Rewriter | None = None

    def _new_rewriter(self, loop: asyncio.AbstractEventLoop) -> Rewriter:
        """Build a rewriter that scores and generates through the worker. It blocks, so it must run off `loop`."""
        from ctrl_ft.inference.labeller import Labeller

        def score(asked: Any) -> Any:
            work = self._worker.call(functools.partial(self._worker.engine.score, asked))
            return asyncio.run_coroutine_threadsafe(work, loop).result()

        def generate(requests: Sequence[Request]) -> None:
            asyncio.run_coroutine_threadsafe(self._worker.finish(requests), loop).result()

        return Rewriter(self._model, Labeller.of(self._model, score), generate)

    async def of(self, text: str, condition: Condition, sampling: config.Sampling) -> Rewrite:
        """Rewrite one text under a condition."""
        async with self._building:
            if self._rewriter is None:
                self._rewriter = await asyncio.to_thread(self._new_rewriter, asyncio.get_running_loop())
        (rewrite,) = await asyncio.to_thread(self._rewriter, [(text, condition)], sampling)
        return rewrite
