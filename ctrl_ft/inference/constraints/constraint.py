"""All the constraints on one sample. Before each call of the decoder, they say which tokens may come next."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ctrl_ft.inference.constraints import checking, notation
from ctrl_ft.inference.constraints.bans import bans_of
from ctrl_ft.inference.constraints.required import RequiredWords
from ctrl_ft.inference.constraints.tools import Tools
from ctrl_ft.messages.errors import needs_extra
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    from ctrl_ft.inference.constraints.grammar import Grammar

_STEPS_UNDER_BANS = 4  # Tokens in a call of the decoder. Those after one that is taken back are wasted.


def _grammar(tokenizer: Tokenizer, form: config.Sampling | Tools, prompt: str, is_healed: bool) -> "Grammar":
    """Build the grammar of a schema, a regex or tools. Only this needs the optional packages."""
    for package in ("llguidance", "jsonschema_rs"):
        needs_extra(package, "constraints", "A schema, a regex or a tool")
    from ctrl_ft.inference.constraints.grammar import Grammar

    drops_a_space = not tokenizer.decode(tokenizer.encode(" a", continues=True), prompt).startswith(" ")
    return Grammar(tokenizer, form, after_a_space=is_healed or drops_a_space)


class Constraint:
    """The state of all the constraints on one sample. `allowed` is the `[vocabulary]` mask of its next token."""

    def __init__(
        self, tokenizer: Tokenizer, settings: config.Sampling, prompt: str, is_healed: bool, tools: Tools | None = None
    ) -> None:
        self.tools = tools
        self._grammar = None
        if settings.json_schema or settings.regex or tools:
            self._grammar = _grammar(tokenizer, tools or settings, prompt, is_healed)
        self._required = None
        if settings.must_include:
            self._required = RequiredWords(tokenizer, settings.must_include, settings.max_tokens, is_healed)
        self._matcher = self._grammar or self._required  # The settings allow only one of them.
        self._bans = bans_of(tokenizer, settings.ban) if settings.ban else None
        self._unbanned = self._bans.allowed if self._bans else np.ones(len(tokenizer), bool)
        self._check = checking.checker(settings)
        self._has_escapes = bool(settings.json_schema or tools)
        self._ends = tokenizer.ends
        self._text = ""
        self.rejections = 0  # How often the next token has been taken back.
        self.is_stuck = False  # Whether no token can come next.
        self.allowed = self._next_allowed()

    def _next_allowed(self) -> np.ndarray:
        if not self._matcher:
            return self._unbanned
        return np.asarray(self._unbanned & self._matcher.allowed())

    def steps(self, most: int) -> int:
        """Return how many tokens, up to `most`, may be sampled before `allowed` must be read again."""
        if self._matcher or self.rejections:
            return 1
        return min(most, _STEPS_UNDER_BANS)

    def biases(self) -> list[tuple[int, float]]:
        """Return (token, amount) pairs to add to the next logits."""
        return self._required.biases() if self._required else []

    def _banned(self, token: int, text: str) -> np.ndarray | None:
        """Return the tokens to mask if `token` has completed a banned phrase, even by an escape. Otherwise None."""
        if not self._bans:
            return None
        masked = self._bans.to_mask(self._text, token, text)
        if masked is None and self._has_escapes and "\\" in text:
            return self._bans.to_mask(notation.unescaped(self._text), token, notation.unescaped(text))
        return masked

    def accept(self, tokens: list[int], text_after: Callable[[list[int]], str]) -> list[int]:
        """Move past these tokens, up to the first that breaks a constraint, and return the ones that stay.

        `text_after` gives the sample's whole text once some of the tokens are added.
        """
        for at, token in enumerate(tokens):
            if token >= len(self.allowed) or not self.allowed[token]:  # Only if every token was masked.
                self.is_stuck = True
                return tokens[:at]
            if token in self._ends:
                return tokens[: at + 1]
            text = text_after(tokens[: at + 1])
            masked = self._banned(token, text)
            if masked is not None:
                self.allowed = self.allowed & ~masked  # Not in place, since samples share the mask of their bans.
                self.rejections += 1
                return tokens[:at]
            if self._matcher:
                self._matcher.advance(token, text)
            self._text = text
            self.rejections = 0
            self.allowed = self._next_allowed()
        return tokens

    @property
    def is_complete(self) -> bool:
        """Whether the text matches its grammar, and no further token could."""
        return self._grammar is not None and self._grammar.is_complete

    def protected_length(self, text: str) -> int:
        """Return how many leading characters of the text no stop string may cut, since required words lie there."""
        return self._required.end(text) if self._required else 0

    def fault(self, text: str, finish_reason: str) -> str | None:
        """Return why a finished sample is not valid, or None if it is.

        One that was cut short may fit its grammar by chance, and is not valid.
        """
        if self._grammar and self._grammar.failure:
            return f"its schema or regex is too complex to enforce ({self._grammar.failure}). Simplify it"
        if self.is_stuck:
            return "its constraints left no token that could come next. Loosen them"
        fault = self._check(text)
        if not fault and self.tools:
            fault = self.tools.fault(text)
        if finish_reason == "length" and (fault or self._grammar):
            return "it ran out of tokens"
        return fault
