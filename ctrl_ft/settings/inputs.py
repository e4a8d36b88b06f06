"""What Python can pass as `input`, brought to one form: the values of the flag, and tables in memory."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.storage.text import read_text


@dataclass(frozen=True, eq=False, repr=False)
class Texts:
    """Documents in memory, as in `input={"Moby": Texts(chapters)}`. A plain list of strings there means paths."""

    texts: Iterable[Any]


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    """An input that Python passed as rows or texts and not as a path, with its control code if it has one."""

    code: str | None
    rows: Iterable[Any]

    def __repr__(self) -> str:
        return f"{self.code}=(in memory)" if self.code else "(in memory)"


def listed(given: Any, code: str | None = None) -> list[Any]:
    """Flatten what Python passed as `input` into a list of paths, `CODE=PATH` strings and `InMemory` tables.

    `code` is the control code that `given` was listed under. A value that is no input is passed through, for the
    options to refuse.
    """
    if isinstance(given, Mapping) and code is None:
        return [item for name, nested in given.items() for item in listed(nested, str(name))]
    if isinstance(given, list | tuple):
        holds_rows = bool(given) and isinstance(given[0], Mapping)
        if not holds_rows:
            return [item for nested in given for item in listed(nested, code)]
    if isinstance(given, str | os.PathLike) and code is not None:
        escaped = code.replace("=", r"\=")  # This keeps such a name apart from its path.
        return [f"{escaped}={given}"]
    if isinstance(given, Texts):
        texts = [given.texts] if isinstance(given.texts, str) else given.texts
        return [InMemory(code, texts)]
    is_table = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return [InMemory(code, given) if is_table else given]


def schema_text(given: Any) -> str:
    """A JSON schema as JSON text, from a mapping, from such text, or from the path of a file."""
    is_path = isinstance(given, os.PathLike) or (isinstance(given, str) and not given.lstrip().startswith("{"))
    if is_path:
        given = read_text(os.path.expanduser(given))
    try:
        schema = json.loads(given) if isinstance(given, str) else given
        return json.dumps({**schema}, allow_nan=False)  # Unpacking refuses all but a mapping.
    except (TypeError, ValueError, RecursionError) as error:
        example = '{"type": "object"}'
        raise InputError(f"{flag('json_schema')} takes a JSON object such as {example} ({error}).") from None
