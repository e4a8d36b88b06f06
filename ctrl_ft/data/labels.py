"""From the cells of a row's code columns to the keys of its codes."""

import collections
import contextlib
import json
import re
from collections.abc import Sequence

from ctrl_ft.control.codes import MAX_CODES, MAX_NAME_LENGTH, clean_name, plain_number
from ctrl_ft.control.conditions import Condition
from ctrl_ft.data import numbers
from ctrl_ft.data.records import key_of
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config

Cell = str | list[str]
_MOST_NUMBERS, _CLASSES = 20, re.compile(r"code|label|class|category|intent|(^|[\W_])id$", re.IGNORECASE)


class Labels:
    """Checks each spelling of a code once."""

    def __init__(self, settings: config.Text) -> None:
        self._code_case, self._separator = settings.code_case, settings.code_separator
        self._may_be_empty = len(settings.attributes) > 1 or bool(self._separator)
        self._keys: dict[tuple[int, str], str] = {}
        self._titles, self._takes_any_number = settings.attributes, settings.numbers_as_codes
        self._numeric = set(map(settings.attributes.index, settings.number_column))
        self._numbers, self._with_words = collections.Counter[int](), set[int]()
        self._by_case: dict[tuple[int, str], str] = {}

    def __call__(self, cells: Sequence[Cell], origin: str) -> Condition:
        """Raises a plain ValueError for an error that is the row's alone."""
        keys: list[str] = []
        for column, cell in enumerate(cells):
            if column in self._numeric:
                keys += self._number(column, cell)
                continue
            if isinstance(cell, str) and (column, cell) in self._keys and not self._separator:
                keys.append(self._keys[column, cell])
                continue
            if isinstance(cell, str) and not cell.strip() and not self._may_be_empty:
                raise ValueError("has text but no code. Give it one")
            keys += sorted({self._key(column, label, origin) for label in self._split(cell) if label.strip()})
        return tuple(keys)

    def _number(self, column: int, cell: Cell) -> list[str]:
        if isinstance(cell, str) and numbers.is_missing(cell):
            return []
        if (number := numbers.parse(str(cell))) is None:
            raise ValueError(
                f'has "{console.excerpt(str(cell), 30)}" as its "{self._titles[column]}". Make it a number'
            )
        return [key_of(column, repr(number))]

    def _refuse_a_measure(self, column: int, name: str, origin: str) -> None:
        """Lengths or prices would be so many unrelated codes. A column that is called a label may number classes."""
        title = self._titles[column] if column < len(self._titles) else ""
        if numbers.parse(name) is None:
            self._with_words.add(column)
        elif not (name.isdigit() and _CLASSES.search(title)):
            self._numbers[column] += 1
        if self._numbers[column] > _MOST_NUMBERS and column not in self._with_words and not self._takes_any_number:
            raise InputError(
                f'{origin}: "{title}" has over {_MOST_NUMBERS} different numbers, which would be as many unrelated '
                f"codes. Pass --number_column {title} to learn it as a scale, or --numbers_as_codes if they are names."
            )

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
            if (column, name.casefold()) not in self._by_case:
                self._refuse_a_measure(column, name, origin)
            first = self._by_case.setdefault((column, name.casefold()), name)
            if first != name and self._code_case == "refuse":
                raise InputError(
                    f"{origin}: the codes {first!r} and {name!r} differ only in case. "
                    "Pass --code_case merge if they are one code, or --code_case keep if they are two."
                )
            self._keys[column, spelling] = key_of(column, first if self._code_case == "merge" else name)
        return self._keys[column, spelling]
