"""The one thread that touches an engine. It batches whatever is waiting, and reports to the event loop."""

import asyncio
import concurrent.futures
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ctrl_ft.inference.requests import Request
from ctrl_ft.serving.refusals import Refusal

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

MAX_QUEUE = 256  # Samples and attributions over all requests.
_DECODE_STEPS = 8  # Tokens between the moments at which a request can join.


class Piece(NamedTuple):
    request: Request
    text: str  # All of it so far.
    tokens: int
    finish_reason: str | None

    @classmethod
    def of(cls, request: Request) -> "Piece":
        return cls(request, request.text, len(request.token_ids), request.finish_reason)


class Worker:
    def __init__(self, engine: "Engine", load_exact: Callable[[], "Engine | None"] | None = None) -> None:
        """`load_exact` gives the engine for log-probabilities, or None if that is this one."""
        self.engine, self._load_exact, self._loading = engine, load_exact, asyncio.Lock()
        self._group = [self]  # They share the queue's limit. The last gives the log-probabilities.
        self._scheduler = engine.scheduler()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Request, Callable[[Piece | Exception], Any]] = {}
        self._scoring = 0
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """Samples and attributions that are waiting or under way."""
        return sum(len(worker._listeners) + worker._scoring for worker in self._group)

    async def exact(self) -> "Worker":
        """The worker for log-probabilities. Its engine is loaded at the first call, while this one goes on writing."""
        async with self._loading:
            if self._load_exact and (engine := await asyncio.to_thread(self._load_exact)):
                self._group.append(Worker(engine))
                self._group[-1]._group = self._group
            self._load_exact = None
        return self._group[-1]

    def require_room(self, count: int) -> None:
        if self.load + count > MAX_QUEUE:
            message = f"The queue holds {MAX_QUEUE} samples, and is full. Try again shortly."
            raise Refusal(message, code="rate_limit_exceeded", status=429)

    def close(self) -> None:
        for worker in self._group:
            worker._jobs.put(None)
            worker._thread.join()

    def _run(self) -> None:
        while True:
            if not self._scheduler or not self._jobs.empty():
                if (job := self._jobs.get()) is None:
                    return
                job()
                continue
            try:
                with self.engine.on_device():
                    for request in self._scheduler.step(_DECODE_STEPS):
                        if listener := self._listeners.get(request):
                            listener(Piece.of(request))
            except Exception as error:  # Fail what was under way, and go on serving.
                self._scheduler = self.engine.scheduler()
                for listener in list(self._listeners.values()):
                    listener(error)

    @contextlib.contextmanager
    def writing(self, requests: Sequence[Request]) -> Iterator[AsyncIterator[Piece]]:
        """Yield the pieces of `requests` as they come. Leaving the block frees the place of any that is unfinished."""
        self.require_room(len(requests))
        loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Piece | Exception]()

        async def pieces() -> AsyncIterator[Piece]:
            unfinished = len(requests)
            while unfinished:
                piece = await inbox.get()
                if isinstance(piece, Exception):
                    raise piece
                unfinished -= piece.finish_reason is not None
                yield piece

        for request in requests:
            self._listeners[request] = lambda piece: loop.call_soon_threadsafe(inbox.put_nowait, piece)
            if request.finish_reason:
                inbox.put_nowait(Piece.of(request))
        self._jobs.put(lambda: self._scheduler.waiting.extend(requests))
        try:
            yield pieces()
        finally:
            for request in requests:
                del self._listeners[request]
                request.finish_reason = request.finish_reason or "cancelled"

    async def finish(self, requests: Sequence[Request]) -> None:
        with self.writing(requests) as pieces:
            async for _ in pieces:
                pass

    async def call(self, function: Callable[[], Any]) -> Any:
        """Run `function` between two calls of the decoder, unless the caller is cancelled first."""
        self.require_room(1)
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def job() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self._jobs.put(job)
        self._scoring += 1
        try:
            return await asyncio.wrap_future(future)
        finally:
            self._scoring -= 1
