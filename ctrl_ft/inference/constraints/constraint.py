"""All the constraints on one sample. Before each call of the decoder, they say which tokens may come next."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from ctrl_ft.inference.constraints import checking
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
    for package in ("llguidance", "jsonschema_rs"):
        needs_extra(package, "constraints", "A schema, a regex or a tool")
    from ctrl_ft.inference.constraints.grammar import Grammar

    drops_a_space = not tokenizer.decode(tokenizer.encode(" a", continues=True), prompt).startswith(" ")
    return Grammar(tokenizer, form, after_a_space=is_healed or drops_a_space)


class Constraint:
    def __init__(
        self, tokenizer: Tokenizer, settings: config.Sampling, prompt: str, is_healed: bool, tools: Tools | None = None
    ) -> None:
        phrases, has_form, self.tools = settings.must_include, settings.json_schema or settings.regex or tools, tools
        self._grammar = _grammar(tokenizer, tools or settings, prompt, is_healed) if has_form else None
        self._required = RequiredWords(tokenizer, phrases, settings.max_tokens, is_healed) if phrases else None
        self._matcher = self._grammar or self._required  # The settings allow only one of them.
        self._bans = bans_of(tokenizer, settings.ban) if settings.ban else None
        self._check, self._ends, self._text = checking.checker(settings), tokenizer.ends, ""
        self._unbanned = self._bans.allowed if self._bans else np.ones(len(tokenizer), bool)
        self.redraws = 0  # Of the next token.
        self.is_stuck = False  # Whether no token can come next.
        self.allowed = self._next_allowed()

    def _next_allowed(self) -> np.ndarray:
        return self._unbanned & self._matcher.allowed() if self._matcher else self._unbanned

    def steps(self, most: int) -> int:
        """How many tokens may be drawn under `allowed`."""
        return 1 if self._matcher or self.redraws else min(most, _STEPS_UNDER_BANS)

    def biases(self) -> list[tuple[int, float]]:
        return self._required.biases() if self._required else []

    def accept(self, tokens: list[int], text_after: Callable[[list[int]], str]) -> list[int]:
        """Move past these tokens, up to the first that breaks a constraint, and return the ones that stay."""
        for at, token in enumerate(tokens):
            if token >= len(self.allowed) or not self.allowed[token]:  # Only if every token was masked.
                self.is_stuck = True
                return tokens[:at]
            if token in self._ends:
                return tokens[: at + 1]
            text = text_after(tokens[: at + 1])
            if self._bans and (masked := self._bans.to_mask(self._text, token, text)) is not None:
                self.allowed, self.redraws = self.allowed & ~masked, self.redraws + 1
                return tokens[:at]
            if self._matcher:
                self._matcher.advance(token, text)
            self._text, self.redraws, self.allowed = text, 0, self._next_allowed()
        return tokens

    @property
    def is_complete(self) -> bool:
        return self._grammar is not None and self._grammar.is_complete

    def uncut(self, text: str) -> int:
        """How much of the text no stop string may take."""
        return self._required.end(text) if self._required else 0

    def fault(self, text: str, finish_reason: str) -> str | None:
        """Why a sample that has ended is not valid. One that was cut short may fit its form by chance, and is not."""
        if self._grammar and self._grammar.failure:
            return f"its schema or regex is too complex to enforce ({self._grammar.failure}). Simplify it"
        if self.is_stuck:
            return "its constraints left no token that could come next. Loosen them"
        fault = self._check(text) or (self.tools.fault(text) if self.tools else None)
        return "it ran out of tokens" if finish_reason == "length" and (fault or self._grammar) else fault
