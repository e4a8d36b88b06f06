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
PREFERRED, REJECTED = FEEDBACK = "preferred", "rejected"  # The codes of rows that people have rated.
MAX_CODES = 10_000
MAX_NAME_LENGTH = 200
_MOST_BLENDED = 16

Blend = str | float | Mapping[str, float] | None
Asked = str | Condition | None  # A condition, or its spelling.


def clean_name(name: str) -> str:
    """One spelling for names that look the same: composed accents, and single spaces."""
    name = name.encode(errors="surrogateescape").decode(errors="replace")  # As an ASCII locale hands over a flag.
    return " ".join(unicodedata.normalize("NFC", name).split())


def plain_number(name: str) -> str:
    """1.0 as 1. A table that has passed through pandas often spells one label in both ways."""
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name)


def _as_name(given: Any) -> Any:
    return str(given) if isinstance(given, numbers.Real) and not isinstance(given, bool) else given


@dataclass(frozen=True)
class Codes:
    prefixes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    no_code: tuple[int, ...] = ()
    no_code_is_learned: bool = False
    columns: Columns = field(default_factory=dict)  # Only of codes that can be joined.
    default_guidance: float = 1.0
    default_plausibility: float = 0.0
    default: Condition = ()  # What to write under when no code is given.
    opposites: Mapping[str, str] = field(default_factory=dict)  # Guidance leans away from these, not from "no code".
    distilled: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # Prefixes that write as guidance does.
    distilled_min_p: float = 0.0  # The default min-p of the distilled codes.

    @functools.cached_property
    def for_writing(self) -> "Codes":
        """With the distilled prefixes in place of the plain ones, as every runtime writes by default."""
        return dataclasses.replace(self, prefixes={**self.prefixes, **self.distilled})

    def is_distilled(self, blend: Mapping[Condition, float]) -> bool:
        """Whether it can be written in one plain pass: it is no code, or one condition whose codes are distilled."""
        return list(blend.values()) in ([], [1]) and all(name in self.distilled for name in itertools.chain(*blend))

    @functools.cached_property
    def column_of(self) -> dict[str, str]:
        """In the order that the codes of a condition have."""
        return {code: name for name, column in self.columns.items() for code in column.codes}

    @functools.cached_property
    def rivals(self) -> dict[str | None, tuple[str, ...]]:
        """The codes of each column, and under None those that have no column."""
        alone = tuple(name for name in self.prefixes if name not in self.column_of)
        return {**{name: column.codes for name, column in self.columns.items()}, **({None: alone} if alone else {})}

    @functools.cached_property
    def numbers(self) -> dict[str, dict[float, str]]:
        """For each column of numbers, its codes by their values, from the least up."""
        return {
            name: dict(sorted((float(value_of(name, code)), code) for code in column.codes))
            for name, column in self.columns.items()
            if column.span
        }

    @functools.cached_property
    def _spellings(self) -> dict[str, str]:
        qualified = {f"{column}={value_of(column, code)}": code for code, column in self.column_of.items()}
        names = {plain_number(name): name for name in self.prefixes} | {name: name for name in self.prefixes}
        return qualified | names

    @functools.cached_property
    def _commas(self) -> re.Pattern[str]:
        """Matches the longest name that holds a comma, or else a comma between two parts of a blend."""
        names = sorted((name for name in (*self._spellings, *self.numbers) if "," in name), key=len, reverse=True)
        return re.compile(
            "|".join([*(rf"(?<![^,+]) ?{re.escape(name)}(?= ?([,:+=]|$))" for name in names), "(?P<cut>,)"])
        )

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {code: place for place, code in enumerate(self.column_of)}

    @functools.cached_property
    def longest(self) -> int:
        fullest = [
            code
            for column in self.columns.values()
            for code in sorted(column.codes, key=lambda code: len(self.prefixes[code]))[-column.most :]
        ]
        return max(map(len, (self.no_code, self.window(tuple(fullest)), *self.prefixes.values())))

    def own_ids(self, name: str) -> list[int]:
        """Without the start that all windows share."""
        return [index for index in self.prefixes[name] if index not in self.no_code]

    def window(self, asked: Asked, text: Sequence[int] = ()) -> list[int]:
        """Codes + text, as training, generation, scoring and the exports all lay it out."""
        condition = asked if isinstance(asked, tuple) else self.condition(asked)
        first = self.prefixes[condition[0]] if condition else self.no_code
        return [*first, *(index for name in condition[1:] for index in self.own_ids(name)), *text]

    def baseline(self, condition: Condition) -> Condition:
        """What guidance leans away from."""
        has_opposite = any(name in self.opposites for name in condition)
        return tuple(self.opposites.get(name, name) for name in condition) if has_opposite else ()

    def ordered(self, names: Sequence[str]) -> Condition:
        return tuple(sorted(set(names), key=lambda name: self._places.get(name, 0)))

    def find(self, name: str) -> str:
        """The stored spelling of one code."""
        if not isinstance(name, str):
            raise InputError(f"A control code is a name, not {reprlib.repr(name)}.")
        for spelling in (cleaned := clean_name(name), re.sub(r"[^=]+$", lambda value: plain_number(value[0]), cleaned)):
            if spelling in self._spellings:
                return self._spellings[spelling]
        if shared := [code for column in self.columns if (code := f"{column}={cleaned}") in self.prefixes]:
            raise InputError(f"Several columns have the code {name!r}. Write {' or '.join(shared)}.")
        hint = nearest(name, self.prefixes) if self.prefixes else "It has none: train adds them."
        raise InputError(f"The model has no control code {name!r}. {hint}")

    def condition(self, spelling: str | None) -> Condition:
        """Read `yelp+negative`. A name that itself holds a plus sign wins."""
        if spelling is None:
            return ()
        if not isinstance(spelling := _as_name(spelling), str):
            raise InputError(f"A control code is a name, not {reprlib.repr(spelling)}.")
        parts = self._split(spelling) or (spelling.split(JOIN) if self.columns else [spelling])
        condition = self.ordered(list(map(self.find, parts)))
        blend = f"To blend them, write {','.join(condition)}."
        for name in condition:
            if len(condition) > 1 and name not in self.column_of:
                raise InputError(f"{name} was never trained beside another code, so {JOIN} cannot join it. {blend}")
        for column, count in collections.Counter(map(self.column_of.get, condition)).items():
            if column and count > (most := self.columns[column].most):
                raise InputError(f"{spelling} has {count} codes of {column}, and no text had over {most}. {blend}")
        return condition

    def _split(self, spelling: str) -> list[str] | None:
        """Into known names, each as long as it can be."""
        parts = spelling.split(JOIN)
        widest = 1 + max((name.count(JOIN) for name in self._spellings), default=0) if len(parts) > 1 else 1
        splits: dict[int, list[str]] = {len(parts): []}  # Of what follows each part.
        for start in reversed(range(min(len(parts), MAX_NAME_LENGTH))):
            for end in range(start + 1, start + widest + 1):
                if end in splits and clean_name(name := JOIN.join(parts[start:end])) in self._spellings:
                    splits[start] = [name, *splits[end]]
        return splits.get(0)

    def weights(self, blend: Blend) -> dict[Condition, float]:
        """Read `Moby` or `Moby:0.7,Austen:0.3`. A name that itself holds a comma or a colon wins."""
        if blend is None and self.default:
            return {self.default: 1.0}
        if blend is None or blend == "":
            return {}
        if not isinstance(blend := _as_name(blend), str | Mapping):
            raise InputError(
                f"A control code is a name, or a mapping from names to weights, not {reprlib.repr(blend)}."
            )
        pairs = self._parse(blend) if isinstance(blend, str) else list(blend.items())
        weights: dict[Condition, float] = {}
        for name, weight in pairs:
            if not isinstance(weight, numbers.Real) or not math.isfinite(weight) or abs(weight) > 1e6:
                raise InputError(f"The weight of {name!r} must be an ordinary number, not {weight!r}.")
            for condition, share in self._interpolated(name).items():
                weights[condition] = weights.get(condition, 0.0) + weight * share
        return weights

    def _interpolated(self, spelling: str) -> dict[Condition, float]:
        """Read a condition such as `yelp+stars=4.5`. A value between two codes is their blend."""
        if not self.numbers or not isinstance(spelling, str):
            return {self.condition(spelling): 1.0}
        choices = [self._around(part) for part in spelling.split(JOIN)]
        if math.prod(map(len, choices)) > _MOST_BLENDED:
            raise InputError("Too many of these values lie between two codes. Give all but four a code's own value.")
        return {
            self.condition(JOIN.join(name for name, _ in chosen)): math.prod(share for _, share in chosen)
            for chosen in itertools.product(*choices)
        }

    def _around(self, part: str) -> list[tuple[str, float]]:
        column, _, written = clean_name(part).rpartition("=")
        if column not in self.numbers:
            return [(part, 1.0)]
        codes, (least, greatest) = self.numbers[column], self.columns[column].span
        if not re.fullmatch(r" ?-?(\d+\.?\d*|\.\d+)", written) or not least <= float(written) <= greatest:
            raise InputError(f"{column} takes a number from {spelled(least)} to {spelled(greatest)}, not {written!r}.")
        return [(codes[value], share) for value, share in neighbours(list(codes), float(written)).items()]

    def _parse(self, blend: str) -> list[tuple[str, float]]:
        if self._split(blend):
            return [(blend, 1.0)]
        blend = clean_name(blend)
        cuts = [-1, *(found.start() for found in self._commas.finditer(blend) if found["cut"]), len(blend)]
        parts = [blend[start + 1 : end] for start, end in itertools.pairwise(cuts)]
        named = [(part, *part.rpartition(":")[::2]) for part in parts]
        bare = 1 / len(parts)
        pairs = []
        for part, name, weight in named:
            if self._split(part) or not name or (self.numbers and "=" in weight):
                pairs.append((part, bare))
                continue
            try:
                pairs.append((name, float(weight)))
            except ValueError:
                raise InputError(f"In {part!r}, {weight!r} is not a number. Write CODE:0.7.") from None
        return pairs

    def adding(self, names: Sequence[str], start: tuple[int, ...], first_id: int, count: int) -> "Codes":
        """Give each new name, and "no code" unless it has them already, `count` new ids after `start`."""
        new: list[str | None] = [] if self.no_code_is_learned else [None]
        new += [name for name in names if name not in self.prefixes]
        ids = {name: (*start, *range(first_id + i * count, first_id + (i + 1) * count)) for i, name in enumerate(new)}
        prefixes = {**self.prefixes, **{name: ids[name] for name in new if name is not None}}
        return dataclasses.replace(
            self, prefixes=prefixes, no_code=ids.get(None, self.no_code), no_code_is_learned=True
        )

    def with_columns(self, columns: Columns) -> "Codes":
        """The old columns keep their order, and new ones follow."""
        merged = dict(self.columns)
        for name, column in ((name, column) for name, column in columns.items() if column.codes):
            for code in column.codes:
                if self.column_of.get(code, name) != name:
                    raise InputError(
                        f"The model has {code} in its column {self.column_of[code]}, and the text has it in {name}. "
                        "Rename the column or the code."
                    )
            old = merged.get(name, column)
            if bool(old.span) != bool(column.span):
                raise InputError(f"{name} holds numbers in only one of the model and the text. Rename the column.")
            span = (min(old.span + column.span), max(old.span + column.span)) if old.span else ()
            merged[name] = Column(tuple(dict.fromkeys(old.codes + column.codes)), max(old.most, column.most), span)
        return dataclasses.replace(self, columns=merged)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        prefixes = {name: tuple(ids) for name, ids in stored["prefixes"].items()}
        read = {
            "prefixes": prefixes,
            "distilled": {name: tuple(ids) for name, ids in stored.get("distilled", {}).items()},
            "no_code": tuple(stored["no_code"]),
            "columns": columns_from_json(stored["columns"]),
            "default": tuple(stored["default"]),
        }
        return cls(**{**stored, **read})
