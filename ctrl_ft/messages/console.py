"""Messages, tables and progress. Everything but a command's results goes to stderr."""

import contextlib
import contextvars
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO, TypeVar

_FIRST_NOTICE_SECONDS = 5.0
_PROGRESS_SECONDS = 10  # Between lines of progress, where there is no terminal.
_is_silenced = contextvars.ContextVar("is_silenced", default=False)
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_Text = TypeVar("_Text")
_Result = TypeVar("_Result")


def printable(text: str) -> str:
    """A text with its control characters replaced, except tabs and line breaks.

    Users' and models' text must not drive the terminal through escape sequences.
    """
    return _CONTROL.sub("\ufffd", text)


def say(message: str) -> None:
    """Print a message to stderr, unless messages are `silenced`."""
    if not _is_silenced.get():
        print(printable(message), file=sys.stderr, flush=True)


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Within the block, `say` and `warn` print nothing. Use it to read a file again without repeating its notes."""
    token = _is_silenced.set(True)
    try:
        yield
    finally:
        _is_silenced.reset(token)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], file: TextIO | None = None) -> None:
    """Print a table to `file`, or else to stdout. The first column is aligned left, and the others right."""
    from rich import box, console, table, text

    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        grid.add_column(text.Text(printable(title)), justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*(text.Text(printable(cell)) for cell in row))
    file = file or sys.stdout
    console.Console(file=file, width=None if file.isatty() else 200).print(grid)


def excerpt(text: str, most: int = 80) -> str:
    """The first `most` characters of a text on one line, with `...` if it was cut, for quoting data in a message."""
    short = text[:most].replace("\n", r"\n").replace("\t", " ")
    return f"{short}..." if len(text) > most else short


def listing(items: Sequence[str], most: int) -> str:
    """The first `most` items, joined by commas, with `...` if there are more."""
    return ", ".join([*items[:most], "..."] if len(items) > most else items)


@contextlib.contextmanager
def waiting(title: str) -> Iterator[None]:
    """Report the elapsed time now and then, while the block makes a long call that cannot report its own progress.

    It is silent if the block ends within a few seconds.
    """
    began = time.monotonic()
    done = threading.Event()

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
def _progress_bar(title: str, total: int, start: int) -> Iterator[Callable[[int, str], None]]:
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


def _progress_lines(title: str, total: int) -> Callable[[int, str], None]:
    began = last_said = 0.0
    done_at_first = 0

    def update(done: int, note: str) -> None:
        nonlocal began, last_said, done_at_first
        now = time.monotonic()
        if not began:  # What came before the first update was warm-up, and says nothing of the pace.
            began = last_said = now
            done_at_first = done
        elif now - last_said >= _PROGRESS_SECONDS and done > done_at_first:
            last_said = now
            seconds_left = (now - began) * max(total - done, 0) / (done - done_at_first)
            minutes, seconds = divmod(round(seconds_left), 60)
            say(f"{title}: {note}, {minutes}:{seconds:02} left")

    return update


@contextlib.contextmanager
def progress(title: str, total: int, start: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Show progress towards `total`, and yield the function `update(done, note)` that reports it.

    It is a bar on a terminal, and a plain line every ten seconds elsewhere.
    """
    if sys.stderr.isatty():
        with _progress_bar(title, total, start) as update:
            yield update
    else:
        yield _progress_lines(title, total)


def in_batches(
    title: str, function: Callable[[Sequence[_Text]], Iterable[_Result]], texts: Sequence[_Text], size: int = 32
) -> list[_Result]:
    """Apply `function` to the texts, `size` at a time, under a progress bar, and return all its results."""
    results: list[_Result] = []
    with progress(title, len(texts)) as show:
        for start in range(0, len(texts), size):
            show(start, f"{start:,} of {len(texts):,} texts")
            results.extend(function(texts[start : start + size]))
    return results
