"""Rewriting in a thread of its own, whose samples share the worker's batches with all the others."""

import asyncio
import contextvars
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ctrl_ft.control.conditions import Condition
from ctrl_ft.inference.requests import Request
from ctrl_ft.labelling.labeller import Labeller
from ctrl_ft.rewriting.rewriter import Rewrite, Rewriter
from ctrl_ft.serving.worker import Worker
from ctrl_ft.settings import config

# A rewrite blocks its thread until it is done. In the event loop's few threads, it would hold up the completions.
_THREADS = ThreadPoolExecutor(8, thread_name_prefix="rewriting")


async def rewrite(
    worker: Worker, labeller: Labeller, text: str, condition: Condition, sampling: config.Sampling
) -> Rewrite:
    """Rewrite one text under a condition."""
    loop = asyncio.get_running_loop()

    def generate(requests: Sequence[Request]) -> None:
        asyncio.run_coroutine_threadsafe(worker.finish(requests), loop).result()

    rewriter = Rewriter(worker.engine.source, labeller, generate)
    (rewritten,) = await loop.run_in_executor(
        _THREADS, contextvars.copy_context().run, rewriter, [(text, condition)], sampling
    )
    return rewritten
