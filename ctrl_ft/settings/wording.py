"""Errors are written with flags. For a caller in Python, they are reworded with keywords."""

import contextlib
import contextvars
import dataclasses
import re
import shlex
from collections.abc import Iterator

from ctrl_ft.messages.errors import DiskError, Error
from ctrl_ft.messages.flags import spelled_for
from ctrl_ft.settings import config_file
from ctrl_ft.settings.options import kind

_is_in_a_command = contextvars.ContextVar("is_in_a_command", default=False)
_FIELDS = {field.name: field for command in config_file.COMMANDS for field in dataclasses.fields(command)}
_FLAG = re.compile(r"(?<![\w-])(?<!docker run )--(\w+)")
_NUMBER = re.compile(r" (-?\d+(?:\.\d+)?)\b")
_TEXT = re.compile(r""" (?!(?:or|and|too)\b)('[^']*'|"[^"]*"|[^\s-]\S*?)(?=[.,:]?$|[.,:] | --| if | to | or )""")


def _keyword(name: str, rest: str) -> tuple[str, str]:
    """A flag as a keyword, with its value if `rest` begins with one, and what is then left of `rest`."""
    if name.removeprefix("no") in _FIELDS and name not in _FIELDS:
        return f"{name.removeprefix('no')}=False", rest
    if name not in _FIELDS and name != "config":
        return f"--{name}", rest
    wanted, choices = (kind(field), field.metadata["choices"]) if (field := _FIELDS.get(name)) else (str, ())
    pattern = _NUMBER if wanted in (int, float) else re.compile(rf" ({'|'.join(choices)})\b") if choices else _TEXT
    if wanted is bool or not (value := pattern.match(rest)):
        return name, rest
    is_quoted = value[1][0] in "'\""
    text = value[1] if pattern is _NUMBER else repr(shlex.split(value[1])[0] if is_quoted else value[1])
    return f"{name}={text}" + "," * rest.startswith(" --", value.end()), rest[value.end() :]


def with_keywords(message: str) -> str:
    """`Pass --text_column Body.` becomes `Pass text_column='Body'.`"""
    said = ""
    while flag := _FLAG.search(message):
        keyword, rest = _keyword(flag[1], message[flag.end() :])
        said, message = said + message[: flag.start()] + keyword, rest
    return said + message


@contextlib.contextmanager
def for_a_command() -> Iterator[None]:
    """A command calls the same functions as Python does, and keeps the flags."""
    token = _is_in_a_command.set(True)
    try:
        with spelled_for("command"):
            yield
    finally:
        _is_in_a_command.reset(token)


@contextlib.contextmanager
def for_the_caller() -> Iterator[None]:
    """Around each public function."""
    try:
        with spelled_for("python"):
            yield
    except Error as error:
        if not _is_in_a_command.get():
            error.args = (with_keywords(str(error)),)
        raise
    except OSError as error:
        if type(error) is OSError:  # Its subclasses, such as PermissionError, already say what is wrong.
            raise DiskError(error) from error
        raise
