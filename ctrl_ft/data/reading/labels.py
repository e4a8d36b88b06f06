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
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.reading.tables.cells import truth
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.privacy import excerpts
from ctrl_ft.settings import config
from ctrl_ft.text import words

Cell = str | list[str]
_MOST_NUMBERS = 20  # A code column with more different numbers is probably a measurement.
_TITLE_OF_CLASSES = re.compile(r"code|label|class|category|intent|(^|[\W_])id$", re.IGNORECASE)
# A list as JSON, Python or NumPy prints it.
_ITEM = re.compile(r"""(?:np\.\w+\()?("(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|-?\d[\d.e-]*+|[Tt]rue|[Ff]alse)\)?""")
_LIST = re.compile(rf"""\s*(?:\[|[({{](?=\s*['"]))\s*(?:{_ITEM.pattern}[\s,]*+)*+[\])}}]\s*""")
_INCIDENTAL = regex.compile(r"""^["']+|["'.,;:!?\u3002\u3001\u0964]+$|(?<=\p{L})[ _-](?=\p{L})""")


def _unquoted(item: str) -> str:
    """Return the text of an item in a printed list, which JSON or Python may have quoted."""
    if item[0] not in "'\"":
        return item
    is_json = item[0] == '"' and r"\x" not in item
    try:
        return str(json.loads(item) if is_json else ast.literal_eval(item))
    except (SyntaxError, ValueError):
        return item[1:-1]


def listed(cell: Cell, separator: str | None) -> list[str]:
    """Return the items of a cell: those of a list, of a printed list, or between separators."""
    if isinstance(cell, list):
        return cell
    if _LIST.fullmatch(cell):
        return list(map(_unquoted, _ITEM.findall(cell)))
    return cell.split(separator) if separator else [cell]


def essence(name: str) -> str:
    """Return a label without its slips of typing: case, width, a closing stop, and the mark between two words."""
    visible = regex.sub(r"\p{Cf}", "", unicodedata.normalize("NFKC", name))
    return _INCIDENTAL.sub("", words.folded(words.ascii_digits(visible))) or name


def _is_a_bit(item: str) -> bool:
    return truth(item.rstrip(".")) is not None and item.lower() not in ("", "yes", "no")


class Labels:
    """Turns cells into the keys of codes, and checks each spelling of a code once."""

    def __init__(self, settings: config.Text) -> None:
        schema = Schema.of(vars(settings))
        self._code_case = settings.code_case
        self._takes_any_number = settings.numbers_as_codes
        self._separator = schema.code_separator
        self._titles = schema.attributes
        self._may_be_empty = len(schema.attributes) > 1 or bool(self._separator)
        self._numeric = set(map(schema.attributes.index, schema.number_column))
        self._vector_names = [name.strip() for name in (schema.label_names or "").split(",") if name.strip()]
        self._keys: dict[tuple[int, str], str] = {}
        self._first_spellings: dict[tuple[int, str], str] = {}  # By column and essence.
        self._number_counts = collections.Counter[int]()
        self._columns_with_words = set[int]()

    def __call__(self, cells: Sequence[Cell], origin: str) -> Condition:
        """Return the keys of a row's codes. A plain ValueError means that only this row is bad."""
        keys: list[str] = []
        for column, cell in enumerate(cells):
            if column in self._numeric:
                keys += self._number_keys(column, cell)
            else:
                keys += self._label_keys(column, cell, origin)
        return tuple(keys)

    def split(self, column: int, cell: Cell, origin: str) -> list[str]:
        """Return the labels in a cell. A vector such as [1, 0, 1] gives the names of its ones."""
        items = listed(cell, self._separator)
        is_a_list = isinstance(cell, list) or _LIST.fullmatch(cell)
        if is_a_list and self._is_a_vector(column, items):
            return self._names_of_ones(items, origin)
        return items

    def _label_keys(self, column: int, cell: Cell, origin: str) -> list[str]:
        if isinstance(cell, str) and (column, cell) in self._keys and not self._separator:
            return [self._keys[column, cell]]
        if isinstance(cell, str) and not cell.strip() and not self._may_be_empty:
            raise ValueError("has text but no code. Give it one")
        labels = [label for label in self.split(column, cell, origin) if label.strip()]
        return sorted({self._key(column, label, origin) for label in labels})

    def _number_keys(self, column: int, cell: Cell) -> list[str]:
        if isinstance(cell, str) and numbers.is_missing(cell):
            return []
        if not numbers.readings(str(cell)):
            raise ValueError(
                f'has "{excerpts.masked(str(cell), 30)}" as its "{self._titles[column]}". Make it a number'
            )
        return [key_of(column, " ".join(str(cell).split()))]

    def _is_a_vector(self, column: int, items: list[str]) -> bool:
        """Return whether a list has a 0 or a 1 for each label. A list of class numbers has none twice, and ascends."""
        if len(items) < 2 or not all(map(_is_a_bit, items)):
            return False
        if self._vector_names or sorted(items) != ["0", "1"]:
            return True
        has_other_classes = self._number_counts[column] > 2 or (column, "2") in self._first_spellings
        return items[0] == "1" and not has_other_classes

    def _names_of_ones(self, items: list[str], origin: str) -> list[str]:
        if len(items) != len(self._vector_names):
            example = console.listing([f"label{place}" for place in range(1, len(items) + 1)], 8).replace(" ", "")
            raise InputError(
                f"{origin}, has a list with a 0 or a 1 for each of {len(items)} labels. Name them all in their order, "
                f"as in {flag('label_names', example)}."
            )
        return [name for name, item in zip(self._vector_names, items, strict=True) if truth(item.rstrip("."))]

    def _key(self, column: int, spelling: str, origin: str) -> str:
        if (column, spelling) not in self._keys:
            self._keys[column, spelling] = key_of(column, self._checked_name(column, spelling, origin))
        return self._keys[column, spelling]

    def _checked_name(self, column: int, spelling: str, origin: str) -> str:
        """Return the name of the code that a new spelling stands for, or raise if it cannot be one."""
        name = plain_number(clean_name(spelling))
        is_new = (column, essence(name)) not in self._first_spellings
        if len(name) > MAX_NAME_LENGTH or (is_new and len(self._first_spellings) >= MAX_CODES):
            raise InputError(
                f"{origin}: there can be {MAX_CODES:,} codes of up to {MAX_NAME_LENGTH} characters, and "
                f"{excerpts.masked(name, 40)!r} is beyond that. "
                f"Check that {flag('code_column')} names the column of labels."
            )
        if is_new:
            self._refuse_a_measurement(column, name, origin)
        first = self._first_spellings.setdefault((column, essence(name)), name)
        if first != name and self._code_case == "refuse":
            how = "case" if first.casefold() == name.casefold() else "punctuation, spacing or the form of letters"
            raise InputError(
                f"{origin}: the codes {excerpts.masked(first)!r} and {excerpts.masked(name)!r} differ only in "
                f"{how}. Pass {flag('code_case', 'merge')} if they are one code, "
                f"or {flag('code_case', 'keep')} if they are two."
            )
        return first if self._code_case == "merge" else name

    def _refuse_a_measurement(self, column: int, name: str, origin: str) -> None:
        """Count a column's new code, and raise once the column seems to hold lengths, prices or the like.

        A column whose title speaks of labels may number any count of classes.
        """
        title = self._titles[column] if column < len(self._titles) else ""
        if not numbers.readings(name):
            self._columns_with_words.add(column)
        elif not (name.isdigit() and _TITLE_OF_CLASSES.search(title)):
            self._number_counts[column] += 1
        is_a_measurement = self._number_counts[column] > _MOST_NUMBERS and column not in self._columns_with_words
        if is_a_measurement and not self._takes_any_number:
            raise InputError(
                f'{origin}: "{title}" has over {_MOST_NUMBERS} different numbers, which would be as many unrelated '
                f"codes. Pass {flag('number_column', title)} to learn it as a scale, "
                f"or {flag('numbers_as_codes', True)} if they are names."
            )
