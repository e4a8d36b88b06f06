"""Messages, tables and progress. Everything but a command's results goes to stderr."""

import contextlib
import contextvars
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

_FIRST_NOTICE_SECONDS = 5.0
_is_silenced = contextvars.ContextVar("is_silenced", default=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Users' and models' text must not drive the terminal through escape sequences."""
    return _CONTROL.sub("\ufffd", text)


def say(message: str) -> None:
    if not _is_silenced.get():
        print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Around reading a file once more, whose notes have been said."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], file: TextIO | None = None) -> None:
    from rich import box, console, table, text

    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        grid.add_column(text.Text(printable(title)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(text.Text(printable(cell)) for cell in row))
    file = file or sys.stdout
    console.Console(file=file, width=None if file.isatty() else 200).print(grid)


def excerpt(text: str, most: int = 80) -> str:
    """Of a user's data, on one line."""
    short = text[:most].replace("\n", r"\n").replace("\t", " ")
    return f"{short}..." if len(text) > most else short


def listing(items: Sequence[str], most: int) -> str:
    return ", ".join([*items[:most], "..."] if len(items) > most else items)


@contextlib.contextmanager
def waiting(title: str) -> Iterator[None]:
    """For one long call that cannot report its progress. It is silent if that ends within a few seconds."""
    began, done = time.monotonic(), threading.Event()

    def report() -> None:
        pause = _FIRST_NOTICE_SECONDS
        while not done.wait(pause):
            say(f"{title}: {time.monotonic() - began:.0f} s so far.")
            pause = 3 * _FIRST_NOTICE_SECONDS

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()


@contextlib.contextmanager
def progress(title: str, total: int, start: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `update(done, note)`: a bar on a terminal, and a plain line every ten seconds elsewhere."""
    if sys.stderr.isatty():
        from rich import console, progress

        columns = (
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TextColumn("{task.fields[note]}", markup=False),
            progress.TimeRemainingColumn(),
        )
        terminal = console.Console(stderr=True)
        with progress.Progress(*columns, console=terminal, transient=True, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total, completed=start, note="")
            yield lambda done, note: bar.update(task, completed=done, note=note)
        return

    began = last = 0.0

    def update(done: int, note: str) -> None:
        nonlocal began, last, start
        now = time.monotonic()
        if not began:  # What came before the first update was warm-up, and says nothing of the pace.
            began, last, start = now, now, done
        elif now - last >= 10 and done > start:
            last = now
            minutes, seconds = divmod(round((now - began) * max(total - done, 0) / (done - start)), 60)
            say(f"{title}: {note}, {minutes}:{seconds:02} left")

    yield update
