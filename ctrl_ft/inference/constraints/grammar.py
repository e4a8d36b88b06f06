"""Which tokens a JSON schema, a regular expression or a list of tools allows next, as llguidance works out."""

import functools
import json
import re

import llguidance
import numpy as np

from ctrl_ft.inference.constraints import call_grammar, schemas
from ctrl_ft.inference.constraints.escapes import Escapes
from ctrl_ft.inference.constraints.spellings import spellings
from ctrl_ft.inference.constraints.tools import Tools
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.layout import any_of

_SPECIAL = b"\xff"  # llguidance's mark for a token that no text can match.
# Ten times its defaults, which keep a mask under 15 ms and refuse ordinary schemas for that.
_LIMITS = llguidance.LLParserLimits(
    max_items_in_row=20_000, step_lexer_fuel=2_000_000, step_max_items=500_000, verbose_errors=False
)
_ERROR_POSITION = r"^at \d+\(\d+\): "
_QUOTED_GRAMMAR_LINE = r"\n +\d+ \|.*"


class _Lexicon:
    """A tokenizer as llguidance wants one. An extra, last token stands for the end: a model has several or none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = len(tokenizer)
        self._markers = {tokenizer.pieces[index]: index for index in tokenizer.markers}
        self.tokens = [token or _SPECIAL + b"<%d>" % index for index, token in enumerate([*spellings(tokenizer), b""])]

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # That is how llguidance asks whether bytes are taken.
            raise TypeError
        ids = []
        for part in re.split(f"({any_of(self._markers)})", text):
            if part in self._markers:
                ids.append(int(self._markers[part]))
            else:
                ids += self._tokenizer.encode(part, continues=True).tolist()
        return ids


@functools.lru_cache(2)
def _compiled(tokenizer: Tokenizer) -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Lexicon(tokenizer)))


def _lark(form: config.Sampling | Tools, after_a_space: bool) -> str:
    """Write tools, a regex or a JSON schema as a grammar in llguidance's Lark syntax."""
    space = '" " ' if after_a_space else ""
    if isinstance(form, Tools):
        return "\n".join([f"start: {space}body", *call_grammar.rules(form)])
    if form.regex:
        pattern = llguidance.regex_to_lark(schemas.with_ascii_digits(form.regex))
        return f"start: TEXT\nTEXT: {space}/{pattern}/"
    body = schemas.as_lark(json.loads(form.json_schema or ""))
    return f"start: {space}body\nbody: {body}"


def _name_in_errors(form: config.Sampling | Tools) -> str:
    if isinstance(form, Tools):
        return "A tool's schema"
    return flag("regex" if form.regex else "json_schema")


class Grammar:
    """Follows one sample through its grammar, and says which tokens may come next.

    `after_a_space` is for a first space that is in the tokens and not in the text.
    """

    def __init__(self, tokenizer: Tokenizer, form: config.Sampling | Tools, after_a_space: bool) -> None:
        if not tokenizer.spaced:
            raise InputError("This model's tokenizer does not keep white space, so it cannot follow a schema or regex.")
        self._ends = list(tokenizer.ends)
        lark = _lark(form, after_a_space)
        self._matcher = llguidance.LLMatcher(_compiled(tokenizer), lark, log_level=0, limits=_LIMITS)
        has_json = isinstance(form, Tools) or not form.regex
        self._escapes = Escapes(tokenizer, self._matcher) if has_json else None
        self.allowed()  # Some limits are only met when a mask is computed.
        if self.failure:
            raise InputError(f"{_name_in_errors(form)} cannot be enforced: {self.failure}. Fix or simplify it.")

    @property
    def failure(self) -> str:
        """llguidance's error on one short line, or "" if it has none.

        It never raises. At a limit it stays in an error state, in which it allows only the end token.
        """
        error = re.sub(f"{_ERROR_POSITION}|{_QUOTED_GRAMMAR_LINE}", "", self._matcher.get_error())
        return " ".join(error.split())[:300]

    def allowed(self) -> np.ndarray:
        """Return the `[vocabulary]` mask of the tokens that may come next. After a failure, none may."""
        if self._escapes and self._escapes.is_open:
            return self._escapes.allowed()
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        mask[self._ends] = mask[-1]  # The extra token stands for them all.
        if self._matcher.is_error():
            mask[:] = False
        return mask[:-1]

    def advance(self, token: int, text: str) -> None:
        if self._escapes:
            self._escapes.advance(token)
        else:
            self._matcher.consume_token(token)

    @property
    def is_complete(self) -> bool:
        """Whether the text matches, and nothing more could."""
        return self._matcher.is_stopped() and not self._matcher.is_error()
