"""Stop requests from outside, and the heartbeat that a supervisor listens to."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ctrl_ft.runtime import process

HEARTBEAT = "CTRL_FT_HEARTBEAT"
_parent = os.getppid()


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether SIGINT, SIGTERM or SIGHUP has come, or the supervisor has died."""
    received: list[int] = []
    numbers = (
        (signal.SIGINT, *process.ending_signals()) if threading.current_thread() is threading.main_thread() else ()
    )
    previous = {number: signal.signal(number, lambda number, _: received.append(number)) for number in numbers}
    try:
        yield lambda: bool(received) or (HEARTBEAT in os.environ and os.getppid() != _parent)
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def beat(news: str) -> None:
    if path := os.environ.get(HEARTBEAT):
        with contextlib.suppress(OSError):
            Path(path).write_text(news)
