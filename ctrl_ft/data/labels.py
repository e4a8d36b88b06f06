"""From the cells of a row's code columns to the keys of its codes."""

import contextlib
import json
from collections.abc import Sequence

from ctrl_ft.control.codes import MAX_CODES, MAX_NAME_LENGTH, clean_name, plain_number
from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.records import key_of
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config

Cell = str | list[str]


class Labels:
    """Checks each spelling of a code once."""

    def __init__(self, settings: config.Text) -> None:
        self._code_case, self._separator = settings.code_case, settings.code_separator
        self._may_be_empty = len(settings.attributes) > 1 or bool(self._separator)
        self._keys: dict[tuple[int, str], str] = {}
        self._by_case: dict[tuple[int, str], str] = {}

    def __call__(self, cells: Sequence[Cell], origin: str) -> Condition:
        """Raises a plain ValueError for an error that is the row's alone."""
        keys: list[str] = []
        for column, cell in enumerate(cells):
            if isinstance(cell, str) and (column, cell) in self._keys and not self._separator:
                keys.append(self._keys[column, cell])
                continue
            if isinstance(cell, str) and not cell.strip() and not self._may_be_empty:
                raise ValueError("has text but no code. Give it one")
            keys += sorted({self._key(column, label, origin) for label in self._split(cell) if label.strip()})
        return tuple(keys)

    def _split(self, cell: Cell) -> list[str]:
        if isinstance(cell, list):
            return cell
        if cell.startswith('["') or (self._may_be_empty and cell.startswith("[")):  # Else [1] can be a code's name.
            with contextlib.suppress(ValueError, RecursionError):
                return list(map(str, json.loads(cell)))
        return cell.split(self._separator) if self._separator else [cell]

    def _key(self, column: int, spelling: str, origin: str) -> str:
        if (column, spelling) not in self._keys:
            name = plain_number(clean_name(spelling))
            is_one_too_many = len(self._by_case) >= MAX_CODES and (column, name.casefold()) not in self._by_case
            if len(name) > MAX_NAME_LENGTH or is_one_too_many:
                raise InputError(
                    f"{origin}: there can be {MAX_CODES:,} codes of up to {MAX_NAME_LENGTH} characters, and "
                    f"{name[:40]!r} is beyond that. Check that --code_column names the column of labels."
                )
            first = self._by_case.setdefault((column, name.casefold()), name)
            if first != name and self._code_case == "refuse":
                raise InputError(
                    f"{origin}: the codes {first!r} and {name!r} differ only in case. "
                    "Pass --code_case merge if they are one code, or --code_case keep if they are two."
                )
            self._keys[column, spelling] = key_of(column, first if self._code_case == "merge" else name)
        return self._keys[column, spelling]
