"""Name an option in an error as its reader would type it: as a flag for a command, and as a keyword for Python."""

import contextlib
import contextvars
import shlex
from collections.abc import Iterator, Mapping
from typing import Literal

Interface = Literal["command", "python"]

_interface = contextvars.ContextVar[Interface | None]("interface", default=None)


@contextlib.contextmanager
def spelled_for(interface: Interface) -> Iterator[None]:
    """Within the block, make `flag` spell options for this interface.

    Use it around each call from outside. The outermost block decides, since a command calls the Python functions.
    """
    token = _interface.set(_interface.get() or interface)
    try:
        yield
    finally:
        _interface.reset(token)


def flag(name: str, value: object = None) -> str:
    """Spell an option for an error: `--text_column Body` in a command, and `text_column='Body'` in Python.

    Without a value, it is the option's name alone.
    """
    if _interface.get() == "python":
        return name if value is None else f"{name}={value!r}"
    if value is None or value is True:
        return f"--{name}"
    if value is False:
        return f"--no{name}"
    return f"--{name} {shlex.quote(str(value))}"


def flags(options: Mapping[str, object]) -> str:
    """Spell several options with their values, as `flag` does, to be passed together."""
    separator = ", " if _interface.get() == "python" else " "
    return separator.join(flag(name, value) for name, value in options.items())
