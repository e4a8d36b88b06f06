"""Control codes: names, and the token ids that start every window."""

import math
import numbers
import reprlib
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ctrl_ft.messages.errors import InputError, nearest

DEFAULT_GUIDANCE = 1.5
MAX_CODES = 10_000
MAX_NAME_LENGTH = 200

Blend = str | Mapping[str, float] | None


def clean_name(name: str) -> str:
    """One spelling for names that look the same: composed accents, and single spaces."""
    name = name.encode(errors="surrogateescape").decode(errors="replace")  # As an ASCII locale hands over a flag.
    return " ".join(unicodedata.normalize("NFC", name).split())


@dataclass(frozen=True)
class Codes:
    prefixes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    no_code: tuple[int, ...] = ()
    no_code_is_learned: bool = False

    @property
    def default_guidance(self) -> float:
        return DEFAULT_GUIDANCE if self.no_code_is_learned else 1.0

    @property
    def longest(self) -> int:
        return max(map(len, (self.no_code, *self.prefixes.values())))

    def find(self, name: str) -> str:
        """The stored spelling of a name."""
        if not isinstance(name, str):
            raise InputError(f"A control code is a name, not {reprlib.repr(name)}.")
        if clean_name(name) not in self.prefixes:
            hint = nearest(name, self.prefixes) if self.prefixes else "It has none: train adds them."
            raise InputError(f"The model has no control code {name!r}. {hint}")
        return clean_name(name)

    def window(self, name: str | None, text: Sequence[int] = ()) -> list[int]:
        """Code + text, as training, generation, scoring and the exports all lay it out."""
        return [*(self.no_code if name is None else self.prefixes[self.find(name)]), *text]

    def weights(self, blend: Blend) -> dict[str, float]:
        """Read `Moby` or `Moby:0.7,Austen:0.3`. A name that itself holds a comma or a colon wins."""
        if blend is None or blend == "":
            return {}
        if not isinstance(blend, str | Mapping):
            raise InputError(
                f"A control code is a name, or a mapping from names to weights, not {reprlib.repr(blend)}."
            )
        pairs = self._parse(blend) if isinstance(blend, str) else list(blend.items())
        weights: dict[str, float] = {}
        for name, weight in pairs:
            if not isinstance(weight, numbers.Real) or not math.isfinite(weight) or abs(weight) > 1e6:
                raise InputError(f"The weight of {name!r} must be an ordinary number, not {weight!r}.")
            weights[self.find(name)] = weights.get(self.find(name), 0.0) + weight
        return weights

    def _parse(self, blend: str) -> list[tuple[str, float]]:
        if clean_name(blend) in self.prefixes:
            return [(blend, 1.0)]
        parts = blend.split(",")
        named = [(part, *part.rpartition(":")[::2]) for part in parts]
        bare = 1 / len(parts)
        pairs = []
        for part, name, weight in named:
            if clean_name(part) in self.prefixes or not name:
                pairs.append((part, bare))
                continue
            try:
                pairs.append((name, float(weight)))
            except ValueError:
                raise InputError(f"In {part!r}, {weight!r} is not a number. Write CODE:0.7.") from None
        return pairs

    def mixture(self, blend: Blend, guidance: float | None) -> dict[str | None, float]:
        """The weight of each code's logits in `none + guidance * sum(weight * (code - none))`."""
        guidance = self.default_guidance if guidance is None else guidance
        mixture: dict[str | None, float] = {name: guidance * weight for name, weight in self.weights(blend).items()}
        mixture[None] = 1 - sum(mixture.values())
        return {name: weight for name, weight in mixture.items() if abs(weight) > 1e-9}

    def adding(self, names: Sequence[str], start: tuple[int, ...], first_id: int, count: int) -> "Codes":
        """Give each new name, and "no code" unless it has them already, `count` new ids after `start`."""
        new: list[str | None] = [] if self.no_code_is_learned else [None]
        new += [name for name in names if name not in self.prefixes]
        ids = {name: (*start, *range(first_id + i * count, first_id + (i + 1) * count)) for i, name in enumerate(new)}
        prefixes = {**self.prefixes, **{name: ids[name] for name in new if name is not None}}
        return Codes(prefixes, ids.get(None, self.no_code), no_code_is_learned=True)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        prefixes = {name: tuple(ids) for name, ids in stored["prefixes"].items()}
        return cls(prefixes, tuple(stored["no_code"]), stored["no_code_is_learned"])
