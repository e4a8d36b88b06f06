"""The layout of the text that a model was trained on. Records note it, and the model keeps it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

Form = Literal["text", "prompts", "conversations"]


@dataclass(frozen=True)
class Taught:
    """The form of a model's training text, and the special tokens that the text used as ordinary ones."""

    form: Form = "text"  # For a mixture of forms, the one that comes last in `Form`.
    special_tokens: tuple[int, ...] = ()  # Those that the model reads and generates like any other token.
    rewrites: bool = False  # Whether its answer in a chat is a rewrite of the user's message.
    style_codes: tuple[str, ...] | None = None  # Under which a rewrite must keep the meaning. None if not measured.
    adds_nothing: tuple[str, ...] = ()  # Those of them under which a rewrite must follow from its source.
    omits_nothing: tuple[str, ...] = ()  # Those under which the source must follow from the rewrite.

    def __or__(self, other: "Taught") -> "Taught":
        """The form and the special tokens of a model that was trained on both texts. `rewrites` is not kept."""
        form = max(self.form, other.form, key=get_args(Form).index)
        return Taught(form, tuple(sorted({*self.special_tokens, *other.special_tokens})))

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        rewrites = stored.get("rewrites", False)
        names = stored.get("style_codes")
        style_codes = None if names is None else tuple(names)
        adds_nothing = tuple(stored.get("adds_nothing", ()))
        omits_nothing = tuple(stored.get("omits_nothing", ()))
        return cls(stored["form"], tuple(stored["special_tokens"]), rewrites, style_codes, adds_nothing, omits_nothing)
