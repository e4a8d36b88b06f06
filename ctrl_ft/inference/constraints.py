"""What a sample must be and must hold. The decoder is given the tokens that may come next, one step at a time."""

import re

import numpy as np

from ctrl_ft.inference import grammar
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.base import Tokenizer

_URGE = 0.5  # Added to a missing word's logit for each token that has passed without one.
_PATIENCE = 24  # Tokens. A word that is still not drawn is under the floor on plausibility, which no urging lifts.
_ALPHANUMERIC = "[A-Za-z0-9]"  # Only these make a word longer, so that scripts without spaces need no boundary.


def _whole(word: str) -> re.Pattern[str]:
    before, after = (bool(re.match(_ALPHANUMERIC, edge)) for edge in (word[0], word[-1]))
    return re.compile(f"(?<!{_ALPHANUMERIC})" * before + re.escape(word) + f"(?!{_ALPHANUMERIC})" * after)


class Constraint:
    """The state of one sample.

    A mask alone would only keep a sample from ending without its required words. So each grows likelier while it is
    missing, and is forced after a while, or once the tokens that are left just hold it.
    """

    def __init__(self, tokenizer: Tokenizer, settings: config.Sampling, prompt: str, is_healed: bool) -> None:
        lexicon = self._lexicon = grammar.lexicon_of(tokenizer)
        self._left, self._waited, self._text = settings.max_tokens, 0, ""
        self._words = {_whole(word): lexicon(f" {word}") for word in settings.must_include}
        self._forced: list[int] = []  # The rest of a required word that has begun.
        if (needed := sum(map(len, self._words.values()))) > self._left:
            raise InputError(f"The words of --must_include take {needed} tokens. Raise --max_tokens to that or more.")
        if (settings.json_schema or settings.regex) and not tokenizer.spaced:
            raise InputError("This model's tokenizer does not keep white space, so it cannot follow a schema or regex.")

        # The first space is then in the tokens and not in the text.
        drops_a_space = is_healed or not tokenizer.decode(lexicon(" a"), prompt).startswith(" ")
        self._form = None
        if settings.json_schema:
            self._form = grammar.of_schema(lexicon, settings.json_schema, drops_a_space)
        elif settings.regex:
            self._form = grammar.of_regex(lexicon, settings.regex, drops_a_space)
        self._grammars = list(
            filter(None, [self._form, grammar.without(lexicon, settings.ban) if settings.ban else None])
        )
        self.allowed = self._next_allowed()

    def _missing(self) -> list[list[int]]:
        return [ids for word, ids in self._words.items() if not word.search(self._text)]

    def _next_allowed(self) -> np.ndarray:
        allowed, missing = np.ones(len(self._lexicon.tokenizer), bool), self._missing()
        for each in self._grammars:
            allowed &= each.allowed()
        if missing:
            allowed[list(self._lexicon.tokenizer.ends)] = False
        if missing and not self._forced:
            spare = min(self._left - sum(map(len, missing)), _PATIENCE - self._waited)
            self._forced = missing[0] if spare <= 0 else []
            allowed &= self._lexicon.allows_a_word | (spare != 1)
        if self._forced:
            allowed &= np.arange(len(allowed)) == self._forced[0]
        elif any((found := word.search(self._text)) and found.end() == len(self._text) for word in self._words):
            allowed &= ~self._lexicon.continues_a_word
        return allowed

    def urges(self) -> list[tuple[int, float]]:
        """Tokens, and what to add to their logits."""
        return [(first, _URGE * self._waited) for first in {ids[0] for ids in self._missing()}]

    def advance(self, token: int, text: str) -> None:
        """`text` is all that has been written, this token included."""
        begun = self._forced or next((ids for ids in self._missing() if ids[0] == token), [])
        self._forced, self._waited = begun[1:], 0 if begun else self._waited + 1
        self._left, self._text = self._left - 1, text
        for each in self._grammars:
            each.advance(token)
        self.allowed = self._next_allowed()

    @property
    def is_complete(self) -> bool:
        return self._form is not None and self._form.is_complete

    def uncut(self, text: str) -> int:
        """How much of the text no stop string may take."""
        found = [word.search(text) for word in self._words]
        return len(text) if None in found else max((each.end() for each in found if each), default=0)

    def holds(self, text: str, finish_reason: str | None) -> bool:
        """Of a sample that has ended. One that was cut short may match its form by chance, and does not count."""
        return (self._form is None or finish_reason == "stop") and all(word.search(text) for word in self._words)
