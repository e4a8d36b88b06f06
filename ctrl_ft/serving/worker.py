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
from ctrl_ft.settings import config

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

MAX_QUEUE = 256  # Samples and attributions over all requests.
_DECODE_STEPS = 8  # Tokens between the moments at which a request can join.


class Piece(NamedTuple):
    """A snapshot of a request's progress, which the event loop can read while the worker goes on."""

    request: Request
    text: str  # All of it so far.
    tokens: int  # How many have been generated.
    finish_reason: str | None

    @classmethod
    def of(cls, request: Request) -> "Piece":
        return cls(request, request.text, len(request.token_ids), request.finish_reason)


class Worker:
    """Runs an engine on a thread of its own, and lets coroutines generate and score with it."""

    def __init__(
        self, engine: "Engine", hardware: config.Hardware, load_exact: Callable[[], "Engine | None"] | None = None
    ) -> None:
        """`load_exact` gives the engine for log-probabilities, or None if that is this one."""
        self.engine = engine
        self.hardware = hardware
        self._load_exact = load_exact
        self._loading = asyncio.Lock()
        self._group = [self]  # The workers that share the queue's limit. The last gives the log-probabilities.
        self._scheduler = engine.scheduler()
        self._jobs: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()  # None ends the thread.
        self._listeners: dict[Request, Callable[[Piece | Exception], Any]] = {}
        self._scoring = 0  # Functions given to `call` that have not returned.
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        """The number of samples and attributions that are waiting or under way."""
        return sum(len(worker._listeners) + worker._scoring for worker in self._group)

    async def exact(self) -> "Worker":
        """Return the worker for exact log-probabilities, which may be this one.

        Its engine is loaded at the first call, while this worker goes on generating.
        """
        async with self._loading:
            engine = await asyncio.to_thread(self._load_exact) if self._load_exact else None
            if engine:
                worker = Worker(engine, self.hardware)
                worker._group = self._group
                self._group.append(worker)
            self._load_exact = None
        return self._group[-1]

    def require_room(self, count: int) -> None:
        """Refuse with status 429 unless the queue has room for `count` more."""
        if self.load + count > MAX_QUEUE:
            message = f"The queue holds {MAX_QUEUE} samples, and is full. Try again shortly."
            raise Refusal(message, code="rate_limit_exceeded", status=429)

    def close(self) -> None:
        """Stop this worker's thread, and that of any exact worker, and wait for them."""
        for worker in self._group:
            worker._jobs.put(None)
            worker._thread.join()

    def _run(self) -> None:
        """The thread's loop: run any queued job, or else generate. With nothing to generate, wait for a job."""
        while True:
            if self._scheduler and self._jobs.empty():
                self._step()
                continue
            job = self._jobs.get()
            if job is None:
                return
            job()

    def _step(self) -> None:
        """Call the decoder once, and tell each request's listener. An error fails all that was under way."""
        try:
            with self.engine.on_device():
                for request in self._scheduler.step(_DECODE_STEPS):
                    listener = self._listeners.get(request)
                    if listener:
                        listener(Piece.of(request))
        except Exception as error:
            self._scheduler = self.engine.scheduler()  # An empty one, with which to go on serving.
            for listener in list(self._listeners.values()):
                listener(error)

    @contextlib.contextmanager
    def generating(self, requests: Sequence[Request]) -> Iterator[AsyncIterator[Piece]]:
        """Queue `requests`, and give an iterator of their pieces. Leaving the block cancels any that is unfinished."""
        self.require_room(len(requests))
        loop = asyncio.get_running_loop()
        inbox = asyncio.Queue[Piece | Exception]()

        async def pieces() -> AsyncIterator[Piece]:
            unfinished = len(requests)
            while unfinished:
                piece = await inbox.get()
                if isinstance(piece, Exception):
                    raise piece
                if piece.finish_reason is not None:
                    unfinished -= 1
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
                request.cancel()

    async def finish(self, requests: Sequence[Request]) -> None:
        """Generate every request to its end, in place."""
        with self.generating(requests) as pieces:
            async for _ in pieces:
                pass

    async def call(self, function: Callable[[], Any]) -> Any:
        """Return `function()`, run on the worker's thread between decoder calls, unless this is cancelled first."""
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
