"""From the cells of a row's code columns to the keys of its codes."""

import ast
import collections
import json
import re
import unicodedata
from collections.abc import Sequence

import regex

from ctrl_ft.control.codes import MAX_CODES, MAX_NAME_LENGTH, clean_name, plain_number
from ctrl_ft.control.conditions import Condition, key_of
from ctrl_ft.data.reading import numbers
from ctrl_ft.data.reading.tables.rows import truth
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.privacy import excerpts
from ctrl_ft.settings import config
from ctrl_ft.text import words

Cell = str | list[str]
_MOST_NUMBERS, _CLASSES = 20, re.compile(r"code|label|class|category|intent|(^|[\W_])id$", re.IGNORECASE)
# A list as JSON, Python or NumPy prints it.
_ITEM = re.compile(r"""(?:np\.\w+\()?("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|-?\d[\d.e-]*+|[Tt]rue|[Ff]alse)\)?""")
_LIST = re.compile(rf"""\s*(?:\[|[({{](?=\s*['"]))\s*(?:{_ITEM.pattern}[\s,]*+)*+[\])}}]\s*""")
_INCIDENTAL = regex.compile(r"""^["']+|["'.,;:!?\u3002\u3001\u0964]+$|(?<=\p{L})[ _-](?=\p{L})""")


def _items(cell: str) -> list[str] | None:
    """Of a cell that spells a list."""
    if not _LIST.fullmatch(cell):
        return None
    return [_unquoted(item) if item[0] in "'\"" else item for item in _ITEM.findall(cell)]


def _unquoted(item: str) -> str:
    try:
        return str(json.loads(item) if item[0] == '"' and r"\x" not in item else ast.literal_eval(item))
    except (SyntaxError, ValueError):
        return item[1:-1]


def essence(name: str) -> str:
    """What is left when slips of typing are taken away: case, width, a closing stop, and what parts two words."""
    visible = regex.sub(r"\p{Cf}", "", unicodedata.normalize("NFKC", name))
    return _INCIDENTAL.sub("", words.folded(words.ascii_digits(visible))) or name


class Labels:
    """Checks each spelling of a code once."""

    def __init__(self, settings: config.Text) -> None:
        self._code_case, self._separator = settings.code_case, settings.code_separator
        self._may_be_empty = len(settings.attributes) > 1 or bool(self._separator)
        self._keys: dict[tuple[int, str], str] = {}
        self._titles, self._takes_any_number = settings.attributes, settings.numbers_as_codes
        self._numeric = set(map(settings.attributes.index, settings.number_column))
        self._numbers, self._with_words = collections.Counter[int](), set[int]()
        self._by_essence: dict[tuple[int, str], str] = {}
        self._vector_names = [name.strip() for name in (settings.label_names or "").split(",") if name.strip()]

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
            keys += sorted(
                {self._key(column, label, origin) for label in self.split(column, cell, origin) if label.strip()}
            )
        return tuple(keys)

    def _number(self, column: int, cell: Cell) -> list[str]:
        if isinstance(cell, str) and numbers.is_missing(cell):
            return []
        if not numbers.readings(str(cell)):
            raise ValueError(
                f'has "{excerpts.masked(str(cell), 30)}" as its "{self._titles[column]}". Make it a number'
            )
        return [key_of(column, " ".join(str(cell).split()))]

    def _refuse_a_measure(self, column: int, name: str, origin: str) -> None:
        """Lengths or prices would be so many unrelated codes. A column that is called a label may number classes."""
        title = self._titles[column] if column < len(self._titles) else ""
        if not numbers.readings(name):
            self._with_words.add(column)
        elif not (name.isdigit() and _CLASSES.search(title)):
            self._numbers[column] += 1
        if self._numbers[column] > _MOST_NUMBERS and column not in self._with_words and not self._takes_any_number:
            raise InputError(
                f'{origin}: "{title}" has over {_MOST_NUMBERS} different numbers, which would be as many unrelated '
                f"codes. Pass --number_column {title} to learn it as a scale, or --numbers_as_codes if they are names."
            )

    def split(self, column: int, cell: Cell, origin: str) -> list[str]:
        if isinstance(cell, str) and (items := _items(cell)) is None:
            return cell.split(self._separator) if self._separator else [cell]
        items = cell if isinstance(cell, list) else items or []
        return self._of_a_vector(items, origin) if self._is_a_vector(column, items) else items

    def _is_a_vector(self, column: int, items: list[str]) -> bool:
        """Whether it has a 0 or a 1 for each label. A list of the numbers of classes has none twice, and ascends."""
        if len(items) < 2 or any(
            truth(item.rstrip(".")) is None or item.lower() in ("", "yes", "no") for item in items
        ):
            return False
        has_other_classes = self._numbers[column] > 2 or (column, "2") in self._by_essence
        return bool(self._vector_names) or sorted(items) != ["0", "1"] or (items[0] == "1" and not has_other_classes)

    def _of_a_vector(self, items: list[str], origin: str) -> list[str]:
        if len(items) != len(self._vector_names):
            example = console.listing([f"label{place}" for place in range(1, len(items) + 1)], 8).replace(" ", "")
            raise InputError(
                f"{origin}, has a list with a 0 or a 1 for each of {len(items)} labels. Name them all in their order, "
                f"as in --label_names {example}."
            )
        return [name for name, item in zip(self._vector_names, items, strict=True) if truth(item.rstrip("."))]

    def _key(self, column: int, spelling: str, origin: str) -> str:
        if (column, spelling) not in self._keys:
            name = plain_number(clean_name(spelling))
            is_new = (column, essence(name)) not in self._by_essence
            if len(name) > MAX_NAME_LENGTH or (is_new and len(self._by_essence) >= MAX_CODES):
                raise InputError(
                    f"{origin}: there can be {MAX_CODES:,} codes of up to {MAX_NAME_LENGTH} characters, and "
                    f"{excerpts.masked(name, 40)!r} is beyond that. "
                    "Check that --code_column names the column of labels."
                )
            if is_new:
                self._refuse_a_measure(column, name, origin)
            first = self._by_essence.setdefault((column, essence(name)), name)
            if first != name and self._code_case == "refuse":
                how = "case" if first.casefold() == name.casefold() else "punctuation, spacing or the form of letters"
                raise InputError(
                    f"{origin}: the codes {excerpts.masked(first)!r} and {excerpts.masked(name)!r} differ only in "
                    f"{how}. Pass --code_case merge if they are one code, or --code_case keep if they are two."
                )
            self._keys[column, spelling] = key_of(column, first if self._code_case == "merge" else name)
        return self._keys[column, spelling]
