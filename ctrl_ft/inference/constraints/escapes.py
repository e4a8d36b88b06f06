r"""Let a model spell any character of a JSON string as a `\u` escape.

In a string with a pattern, and before its release 1.8 in every string, llguidance allows that escape only for control
characters. A model that has begun `M\u00e1laga` would be forced on to `M\u0000`. So such an escape is held back from
the matcher until it is whole, and the matcher is then given the character itself.
"""

import functools
import json
import re
from typing import TYPE_CHECKING

import numpy as np

from ctrl_ft.inference.constraints.spellings import spellings
from ctrl_ft.tokenizers.base import Tokenizer

if TYPE_CHECKING:
    import llguidance

_WHOLE = re.compile(rb"\\u(?:d[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(?!d[89a-f])[0-9a-f]{4})", re.IGNORECASE)
_LETTER = rb"\u0041"
_CONTROLS = [rb"\u%04x" % code for code in (*range(0x20), 0x7F)]
_EXAMPLES = (_LETTER, rb"\ud83d\udc33")  # The rest of one of them completes any start of an escape.
_BEGUN = re.compile(rb"(?<!\\)(?:\\\\)*(\\u[0-9a-fA-F]{0,3})\Z")
_REMEMBERED_TOKENS = 8  # Enough to hold the start of an escape, and the backslashes before it.


@functools.lru_cache(2)
def _byte_tokens(tokenizer: Tokenizer) -> dict[int, int]:
    """Return the token for each single byte that has one."""
    return {spelling[0]: token for token, spelling in enumerate(spellings(tokenizer)) if len(spelling) == 1}


@functools.lru_cache(2)
def _continuations(tokenizer: Tokenizer) -> list[tuple[int, bytes]]:
    """Return each token that could go on from the middle of an escape, with its bytes."""
    start = re.compile(rb"[0-9a-fA-F]|\\u|\\\Z|u\Z|u[dD]")
    return [(token, spelling) for token, spelling in enumerate(spellings(tokenizer)) if start.match(spelling)]


def _is_unfinished(text: bytes) -> bool:
    """Whether a text is the start of an escape, or of a surrogate pair of them."""
    return any(len(text) < len(example) and _WHOLE.fullmatch(text + example[len(text) :]) for example in _EXAMPLES)


def _decoded(text: bytes) -> tuple[bytes, bytes] | None:
    """Split a text that starts with escapes into what the matcher is given, and an unfinished escape at its end.

    Returns None if an escape is malformed.
    """
    given = b""
    while whole := _WHOLE.match(text):
        character = json.loads(b'"%s"' % whole[0])
        given += json.dumps(character, ensure_ascii=False)[1:-1].encode()
        text = text[whole.end() :]
    if not given or text.startswith(rb"\u"):
        return (given, text) if _is_unfinished(text) else None
    return given + text, b""


class Escapes:
    """Passes a sample's tokens to its matcher, and takes over within an escape that the matcher would distort."""

    def __init__(self, tokenizer: Tokenizer, matcher: "llguidance.LLMatcher") -> None:
        self._tokenizer = tokenizer
        self._spellings = spellings(tokenizer)
        self._matcher = matcher
        self._recent: list[int] = []  # The last tokens that the matcher has consumed.
        self._held = b""

    @property
    def is_open(self) -> bool:
        """Whether an escape is being held back, so that `allowed` takes the place of the matcher's mask."""
        return bool(self._held)

    def _tokens(self, text: bytes) -> list[int]:
        tokens = _byte_tokens(self._tokenizer)
        return [tokens[byte] for byte in text]

    def _takes(self, text: bytes) -> bool:
        """Whether the matcher would accept this text next."""
        try:
            return self._matcher.validate_tokens(self._tokens(text)) == len(text)
        except KeyError:  # The vocabulary lacks one of its bytes.
            return False

    def _consume(self, tokens: list[int]) -> None:
        self._matcher.consume_tokens(tokens)
        self._recent = (self._recent + tokens)[-_REMEMBERED_TOKENS:]

    def _take_over_if_distorted(self) -> None:
        """If the text ends in an escape that the matcher allows only for control characters, take it back."""
        begun = _BEGUN.search(b"".join(self._spellings[token] for token in self._recent))
        if not begun:
            return
        escape = begun[1]
        takes_a_letter = self._takes(_LETTER[len(escape) :])
        takes_a_control = any(self._takes(control[len(escape) :]) for control in _CONTROLS)
        if takes_a_letter or not takes_a_control:  # Any escape is allowed here, or this is text that has none.
            return
        taken_back = b""
        while len(taken_back) < len(escape):
            taken_back = self._spellings[self._recent.pop()] + taken_back
            self._matcher.rollback(1)
        self._consume(self._tokens(taken_back.removesuffix(escape)))
        self._held = escape

    def advance(self, token: int) -> None:
        """Move past a token that was allowed."""
        if not self._held:
            self._consume([token])
        elif decoded := _decoded(self._held + self._spellings[token]):
            given, self._held = decoded
            self._consume(self._tokens(given))
        if not self._held:
            self._take_over_if_distorted()

    def allowed(self) -> np.ndarray:
        """Return the `[vocabulary]` mask of the tokens that go on with the held escape, or finish it as is allowed."""
        mask = np.zeros(len(self._spellings), bool)
        for token, spelling in _continuations(self._tokenizer):
            decoded = _decoded(self._held + spelling)
            if decoded:
                given, _ = decoded
                mask[token] = not given or self._takes(given)
        return mask
