"""What a count of all the rows says about their words. Records store it, and `names.py` reads texts by it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

_SETS = "common", "personal", "vocabulary"


@dataclass(frozen=True)
class Lexicon:
    common: frozenset[str] = frozenset()  # The terms that are in many rows.
    personal: frozenset[str] = frozenset()  # Those of them that are a person's name, street or reference all the same.
    names: tuple[str, ...] = ()  # The others of them that are names, as they are spelled, the commonest first.
    vocabulary: frozenset[str] = frozenset()  # Rare terms that are in a large share of a small table's rows.
    is_support_log: bool = False  # Whether its answers are replies to particular people, as `answers.py` defines.

    def __or__(self, other: "Lexicon") -> "Lexicon":
        """The lexicon for the rows of both."""
        return Lexicon(
            common=self.common | other.common,
            personal=self.personal | other.personal,
            vocabulary=self.vocabulary | other.vocabulary,
            names=tuple(dict.fromkeys(self.names + other.names)),
            is_support_log=self.is_support_log or other.is_support_log,
        )

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {name: sorted(getattr(self, name)) for name in _SETS}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        sets = {name: frozenset(stored[name]) for name in _SETS}
        return cls(**sets, names=tuple(stored["names"]), is_support_log=stored["is_support_log"])
