"""Stop requests from outside, and the heartbeat that a supervisor listens to."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from ctrl_ft.runtime import process

HEARTBEAT = "CTRL_FT_HEARTBEAT"  # The environment variable in which a supervisor names its heartbeat file.
_parent = os.getppid()


@contextlib.contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yield a function that tells whether SIGINT, SIGTERM or SIGHUP has come, or the supervisor has died."""
    received: list[int] = []

    def is_requested() -> bool:
        is_orphaned = HEARTBEAT in os.environ and os.getppid() != _parent
        return bool(received) or is_orphaned

    previous = {}
    if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
        for number in (signal.SIGINT, *process.ending_signals()):
            previous[number] = signal.signal(number, lambda number, _: received.append(number))
    try:
        yield is_requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def beat(news: str) -> None:
    """Tell the supervisor, if there is one, that this process is alive, by writing `news` to its heartbeat file."""
    if path := os.environ.get(HEARTBEAT):
        with contextlib.suppress(OSError):
            Path(path).write_text(news)
