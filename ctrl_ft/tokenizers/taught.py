"""What training has taught a model about the layout of its text. Records note it, and the model keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

Form = Literal["text", "prompts", "conversations"]


@dataclass(frozen=True)
class Taught:
    form: Form = "text"  # Of a mixture, the one that is last in this list.
    special_tokens: tuple[int, ...] = ()  # Those that it reads and writes like any other token.
    rewrites: bool = False  # Whether its answer in a chat is a rewrite of the user's message.

    def __or__(self, other: "Taught") -> "Taught":
        form = max(self.form, other.form, key=get_args(Form).index)
        return Taught(form, tuple(sorted({*self.special_tokens, *other.special_tokens})))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["form"], tuple(stored["special_tokens"]), stored.get("rewrites", False))
