"""Control codes: names, and the token ids that start every window."""

import collections
import dataclasses
import functools
import itertools
import math
import numbers
import re
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ctrl_ft.control.conditions import (
    JOIN,
    Column,
    Columns,
    Condition,
    columns_from_json,
    neighbours,
    spelled,
    value_of,
)
from ctrl_ft.messages.errors import InputError, nearest

DEFAULT_CODE = "default"  # Of prompted text that has no code. Alone in a model, it is also its "no code".
PREFERRED = "preferred"
REJECTED = "rejected"
FEEDBACK = PREFERRED, REJECTED  # The codes of rows that people have rated.
MAX_CODES = 10_000
MAX_NAME_LENGTH = 200
_MOST_BLENDED = 16  # Conditions. Each value between two codes doubles them, so four such values fit.
_LARGEST_WEIGHT = 1e6
_NUMBER = re.compile(r" ?-?(\d+\.?\d*|\.\d+)")

Blend = str | float | Mapping[str, float] | None
Asked = str | Condition | None  # A condition, or its spelling.


def clean_name(name: str) -> str:
    """Normalize a code's name to composed accents and single spaces, so that names which look the same are equal."""
    name = name.encode(errors="surrogateescape").decode(errors="replace")  # As an ASCII locale hands over a flag.
    return " ".join(unicodedata.normalize("NFC", name).split())


def plain_number(name: str) -> str:
    """Rewrite a name such as `1.0` as `1`, and leave any other as it is.

    A table that has passed through pandas often spells one label in both ways.
    """
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def _as_name(given: Any) -> Any:
    """A number as text, since it can name a code. Any other value is returned as it is."""
    return str(given) if isinstance(given, numbers.Real) and not isinstance(given, bool) else given


@dataclass(frozen=True)
class Codes:
    """A model's control codes: each one's prefix of token ids, how they combine, and their defaults for generation."""

    prefixes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    no_code: tuple[int, ...] = ()
    no_code_is_learned: bool = False
    columns: Columns = field(default_factory=dict)  # Only for codes that can be combined, as in `yelp+negative`.
    default_guidance: float = 1.0
    default_plausibility: float = 0.0
    default: Condition = ()  # What to generate under when no code is given.
    opposites: Mapping[str, str] = field(default_factory=dict)  # Guidance leans away from these, not from "no code".
    distilled: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # Prefixes that imitate guidance.
    distilled_min_p: float = 0.0  # The default min-p of the distilled codes.
    least_tokens: Mapping[str, int] = field(default_factory=dict)  # In a text, for the codes that tell its length.

    @functools.cached_property
    def for_generation(self) -> "Codes":
        """These codes with the distilled prefixes in place of the plain ones, as every runtime generates by default."""
        return dataclasses.replace(self, prefixes={**self.prefixes, **self.distilled})

    def is_distilled(self, blend: Mapping[Condition, float]) -> bool:
        """Whether a blend is empty, or is one condition at weight 1 whose codes are all distilled.

        Such a blend can be generated in one forward pass, without guidance.
        """
        is_single = list(blend.values()) in ([], [1])
        return is_single and all(name in self.distilled for name in itertools.chain(*blend))

    @functools.cached_property
    def column_of(self) -> dict[str, str]:
        """The name of each code's column. The codes are in the order that they have within a condition."""
        return {code: name for name, column in self.columns.items() for code in column.codes}

    @functools.cached_property
    def competing(self) -> dict[str | None, tuple[str, ...]]:
        """The groups of competing codes, by column. Codes that have no column form the group None."""
        groups: dict[str | None, tuple[str, ...]] = {name: column.codes for name, column in self.columns.items()}
        without_column = tuple(name for name in self.prefixes if name not in self.column_of)
        if without_column:
            groups[None] = without_column
        return groups

    @functools.cached_property
    def numbers(self) -> dict[str, dict[float, str]]:
        """For each numeric column, a mapping from values to their codes, in ascending order."""
        return {
            name: dict(sorted((float(value_of(name, code)), code) for code in column.codes))
            for name, column in self.columns.items()
            if column.span
        }

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        """Each accepted spelling of a code, with the code's stored name. An exact name wins over any other."""
        qualified = {f"{column}={value_of(column, code)}": code for code, column in self.column_of.items()}
        whole_numbers = {plain_number(name): name for name in self.prefixes}
        exact = {name: name for name in self.prefixes}
        return qualified | whole_numbers | exact

    @functools.cached_property
    def _commas(self) -> re.Pattern[str]:
        """Matches the longest name that holds a comma, or else, as the group `cut`, a comma between a blend's parts."""
        with_commas = [name for name in (*self._spellings, *self.numbers) if "," in name]
        with_commas.sort(key=len, reverse=True)
        start_of_a_name = r"(?<![^,+]) ?"
        end_of_a_name = r"(?= ?([,:+=]|$))"
        names = [start_of_a_name + re.escape(name) + end_of_a_name for name in with_commas]
        return re.compile("|".join([*names, "(?P<cut>,)"]))

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {code: place for place, code in enumerate(self.column_of)}

    @functools.cached_property
    def longest(self) -> int:
        """The most tokens that any condition puts before a text."""
        fullest: list[str] = []
        for column in self.columns.values():
            by_length = sorted(column.codes, key=lambda code: len(self.prefixes[code]))
            fullest += by_length[-column.most :]
        return max(map(len, (self.no_code, self.window(tuple(fullest)), *self.prefixes.values())))

    def own_ids(self, name: str) -> list[int]:
        """The token ids of a code's prefix, without the start, such as BOS, that all windows share."""
        return [index for index in self.prefixes[name] if index not in self.no_code]

    def window(self, asked: Asked, text: Sequence[int] = ()) -> list[int]:
        """The token ids of a condition's codes, followed by `text`.

        Training, generation, scoring and the exports all lay a window out with this.
        """
        condition = asked if isinstance(asked, tuple) else self.condition(asked)
        first = self.prefixes[condition[0]] if condition else self.no_code
        return [*first, *(index for name in condition[1:] for index in self.own_ids(name)), *text]

    def baseline(self, condition: Condition) -> Condition:
        """The condition that guidance leans away from: this one with each code's opposite, or "no code" if none has."""
        has_opposite = any(name in self.opposites for name in condition)
        return tuple(self.opposites.get(name, name) for name in condition) if has_opposite else ()

    def ordered(self, names: Sequence[str]) -> Condition:
        """The condition of these codes: each once, in the order of the columns."""
        return tuple(sorted(set(names), key=lambda name: self._places.get(name, 0)))

    def find(self, name: str) -> str:
        """The stored name of the one code that a user means by `name`. Raises `InputError` if there is none."""
        if not isinstance(name, str):
            raise InputError(f"A control code is a name, not {reprlib.repr(name)}.")
        cleaned = clean_name(name)
        with_plain_number = re.sub(r"[^=]+$", lambda value: plain_number(value[0]), cleaned)
        for spelling in (cleaned, with_plain_number):
            if spelling in self._spellings:
                return self._spellings[spelling]
        qualified = [f"{column}={cleaned}" for column in self.columns]
        shared = [code for code in qualified if code in self.prefixes]
        if shared:
            raise InputError(f"Several columns have the code {name!r}. Write {' or '.join(shared)}.")
        hint = nearest(name, self.prefixes) if self.prefixes else "It has none: train adds them."
        raise InputError(f"The model has no control code {name!r}. {hint}")

    def condition(self, spelling: str | None) -> Condition:
        """Parse text such as `yelp+negative` into a condition. A name that itself holds a plus sign is kept whole.

        Raises `InputError` for an unknown code, and for codes that were never trained together.
        """
        if spelling is None:
            return ()
        spelling = _as_name(spelling)
        if not isinstance(spelling, str):
            raise InputError(f"A control code is a name, not {reprlib.repr(spelling)}.")
        parts = self._split(spelling)
        if not parts:
            parts = spelling.split(JOIN) if self.columns else [spelling]
        condition = self.ordered([self.find(part) for part in parts])

        hint = f"To blend them, write {','.join(condition)}."
        alone = [name for name in condition if name not in self.column_of]
        if alone and len(condition) > 1:
            raise InputError(f"{alone[0]} was never trained beside another code, so {JOIN} cannot join it. {hint}")
        for column, count in collections.Counter(map(self.column_of.get, condition)).items():
            if not column:
                continue
            most = self.columns[column].most
            if count > most:
                raise InputError(f"{spelling} has {count} codes of {column}, and no text had over {most}. {hint}")
        return condition

    def _split(self, spelling: str) -> list[str] | None:
        """Split text at plus signs into known names, each as long as it can be. None if that is not possible."""
        parts = spelling.split(JOIN)
        widest = 1  # The most parts in one name.
        if len(parts) > 1:
            widest += max((name.count(JOIN) for name in self._spellings), default=0)
        splits: dict[int, list[str]] = {len(parts): []}  # For each start, the names that `parts[start:]` make up.
        for start in reversed(range(min(len(parts), MAX_NAME_LENGTH))):
            for end in range(start + 1, start + widest + 1):
                if end not in splits:
                    continue
                name = JOIN.join(parts[start:end])
                if clean_name(name) in self._spellings:
                    splits[start] = [name, *splits[end]]
        return splits.get(0)

    def weights(self, blend: Blend) -> dict[Condition, float]:
        """Parse a blend, such as `Moby`, `Moby:0.7,Austen:0.3` or a mapping, into the weight of each condition.

        None gives the model's default, and "" gives no code. A name that itself holds a comma or a colon is kept whole.
        """
        if blend is None and self.default:
            return {self.default: 1.0}
        if blend is None or blend == "":
            return {}
        blend = _as_name(blend)
        if not isinstance(blend, str | Mapping):
            raise InputError(
                f"A control code is a name, or a mapping from names to weights, not {reprlib.repr(blend)}."
            )
        pairs = self._parse(blend) if isinstance(blend, str) else list(blend.items())
        weights: dict[Condition, float] = {}
        for name, weight in pairs:
            if not isinstance(weight, numbers.Real) or not math.isfinite(weight) or abs(weight) > _LARGEST_WEIGHT:
                raise InputError(f"The weight of {name!r} must be an ordinary number, not {weight!r}.")
            for condition, share in self._interpolated(name).items():
                weights[condition] = weights.get(condition, 0.0) + weight * share
        return weights

    def _interpolated(self, spelling: str) -> dict[Condition, float]:
        """Parse text such as `yelp+stars=4.5` into weighted conditions. A value between two codes is their blend."""
        if not self.numbers or not isinstance(spelling, str):
            return {self.condition(spelling): 1.0}
        choices = [self._around(part) for part in spelling.split(JOIN)]
        if math.prod(map(len, choices)) > _MOST_BLENDED:
            raise InputError("Too many of these values lie between two codes. Give all but four a code's own value.")
        weights = {}
        for chosen in itertools.product(*choices):
            names, shares = zip(*chosen, strict=True)
            weights[self.condition(JOIN.join(names))] = math.prod(shares)
        return weights

    def _around(self, part: str) -> list[tuple[str, float]]:
        """The codes on either side of a value such as `stars=4.5`, with their weights. Any other name has weight 1."""
        column, _, written = clean_name(part).rpartition("=")
        if column not in self.numbers:
            return [(part, 1.0)]
        codes = self.numbers[column]
        least, greatest = self.columns[column].span
        if not _NUMBER.fullmatch(written) or not least <= float(written) <= greatest:
            raise InputError(f"{column} takes a number from {spelled(least)} to {spelled(greatest)}, not {written!r}.")
        return [(codes[value], share) for value, share in neighbours(list(codes), float(written)).items()]

    def _parse(self, blend: str) -> list[tuple[str, float]]:
        """Split `Moby:0.7,Austen:0.3` into names and weights. Of n parts, one without a weight gets 1/n."""
        if self._split(blend):
            return [(blend, 1.0)]
        blend = clean_name(blend)
        commas = [found.start() for found in self._commas.finditer(blend) if found["cut"]]
        parts = [blend[start + 1 : end] for start, end in itertools.pairwise([-1, *commas, len(blend)])]
        pairs = []
        for part in parts:
            name, _, weight = part.rpartition(":")
            if self._split(part) or not name or (self.numbers and "=" in weight):  # Any colon is part of a name.
                pairs.append((part, 1 / len(parts)))
                continue
            try:
                pairs.append((name, float(weight)))
            except ValueError:
                raise InputError(f"In {part!r}, {weight!r} is not a number. Write CODE:0.7.") from None
        return pairs

    def with_new_codes(self, names: Sequence[str], start: tuple[int, ...], first_id: int, count: int) -> "Codes":
        """A copy in which each new name has a prefix: `start`, and then `count` new ids, numbered from `first_id`.

        "No code" gets the first such prefix, unless it has a learned one already.
        """

        def prefix_from(first: int) -> tuple[int, ...]:
            return (*start, *range(first, first + count))

        no_code = self.no_code
        if not self.no_code_is_learned:
            no_code = prefix_from(first_id)
            first_id += count
        new_names = [name for name in names if name not in self.prefixes]
        added = {name: prefix_from(first_id + index * count) for index, name in enumerate(new_names)}
        return dataclasses.replace(self, prefixes={**self.prefixes, **added}, no_code=no_code, no_code_is_learned=True)

    def with_columns(self, columns: Columns) -> "Codes":
        """A copy with these columns merged into the model's. The old columns keep their order, and new ones follow."""
        merged = dict(self.columns)
        for name, column in columns.items():
            if not column.codes:
                continue
            moved = [code for code in column.codes if self.column_of.get(code, name) != name]
            if moved:
                raise InputError(
                    f"The model has {moved[0]} in its column {self.column_of[moved[0]]}, and the text has it in "
                    f"{name}. Rename the column or the code."
                )
            old = merged.get(name, column)
            if bool(old.span) != bool(column.span):
                raise InputError(f"{name} holds numbers in only one of the model and the text. Rename the column.")
            bounds = old.span + column.span
            merged[name] = Column(
                codes=tuple(dict.fromkeys(old.codes + column.codes)),
                most=max(old.most, column.most),
                span=(min(bounds), max(bounds)) if bounds else (),
            )
        return dataclasses.replace(self, columns=merged)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        read = {
            "prefixes": {name: tuple(ids) for name, ids in stored["prefixes"].items()},
            "distilled": {name: tuple(ids) for name, ids in stored.get("distilled", {}).items()},
            "no_code": tuple(stored["no_code"]),
            "columns": columns_from_json(stored["columns"]),
            "default": tuple(stored["default"]),
        }
        return cls(**{**stored, **read})
