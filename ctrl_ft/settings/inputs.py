"""What Python can pass as `input`, brought to one form: the values of the flag, and tables in memory."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage.text import read_text


@dataclass(frozen=True, eq=False, repr=False)
class Texts:
    """Documents in memory, as in `input={"Moby": Texts(chapters)}`. A plain list of strings there means paths."""

    texts: Iterable[Any]


@dataclass(frozen=True, eq=False, repr=False)
class InMemory:
    code: str | None
    rows: Iterable[Any]

    def __repr__(self) -> str:
        return f"{self.code}=(in memory)" if self.code else "(in memory)"


def listed(given: Any, code: str | None = None) -> list[Any]:
    """Anything that is no input is left for the options to refuse."""
    if isinstance(given, Mapping) and code is None:
        return [item for name, nested in given.items() for item in listed(nested, str(name))]
    if isinstance(given, list | tuple) and not (given and isinstance(given[0], Mapping)):
        return [item for nested in given for item in listed(nested, code)]
    if isinstance(given, str | os.PathLike) and code is not None:
        return ["{}={}".format(code.replace("=", r"\="), given)]  # The escape keeps such a name apart from its path.
    if isinstance(given, Texts):
        return [InMemory(code, [given.texts] if isinstance(given.texts, str) else given.texts)]
    is_table = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
    return [InMemory(code, given) if is_table else given]


def schema_text(given: Any) -> str:
    """A JSON schema as JSON text, from a mapping, from such text, or from the path of a file."""
    is_path = isinstance(given, os.PathLike) or (isinstance(given, str) and not given.lstrip().startswith("{"))
    text = read_text(os.path.expanduser(given)) if is_path else given
    try:
        return json.dumps({**(json.loads(text) if isinstance(text, str) else text)}, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f'--json_schema takes a JSON object such as {{"type": "object"}} ({error}).') from None
