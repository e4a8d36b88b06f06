"""Which tokens a JSON schema, a regular expression or a list of banned texts allows next, as llguidance works out."""

import functools
import json
import re
from collections.abc import Sequence

import llguidance
import numpy as np

from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.base import Tokenizer

_SPECIAL = b"\xff"  # llguidance's mark for a token that no text can match.
# With free white space, a small model can go on writing it for ever.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


class Lexicon:
    """A tokenizer as llguidance reads one. An extra token stands for the end, since a model has several or none."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.eos_token_id = tokenizer, len(tokenizer)
        unwritten = {*tokenizer.banned, *tokenizer.ends}
        spellings = (b"" if index in unwritten else tokenizer.spelling(index) for index in range(len(tokenizer)))
        self.tokens = [spelling or _SPECIAL + b"<%d>" % index for index, spelling in enumerate([*spellings, b""])]
        self.continues_a_word = np.array([token[:1].isalnum() for token in self.tokens[:-1]]) & bool(tokenizer.spaced)
        # CTRL's tokens say whether a word ends with them, where all others' say whether one begins.
        self.allows_a_word = np.array([token[-1:].isspace() for token in self.tokens[:-1]]) | bool(tokenizer.spaced)
        self.compiled = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self))

    def __call__(self, text: str) -> list[int]:
        if not isinstance(text, str):  # That is how llguidance asks whether bytes are taken.
            raise TypeError
        return list(map(int, self.tokenizer.encode(text, continues=True)))


lexicon_of = functools.lru_cache(2)(Lexicon)


class Grammar:
    """The state of one sample under one grammar."""

    def __init__(self, lexicon: Lexicon, lark: str, flag: str) -> None:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(lexicon.compiled, lark, log_level=0, limits=limits)
        self._ends = list(lexicon.tokenizer.ends)
        if self._matcher.is_error():
            reason = re.sub(r"^at \d+\(\d+\): |\n +\d+ \|.*", "", self._matcher.get_error())
            raise InputError(f"--{flag} cannot be enforced: {' '.join(reason.split())[:300]}. Fix or simplify it.")

    def allowed(self) -> np.ndarray:
        """Whether each token may come next."""
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
        mask[self._ends] = mask[-1]
        return mask[:-1]

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)

    @property
    def is_complete(self) -> bool:
        """Whether the text matches, and nothing more could."""
        return self._matcher.is_stopped() and not self._matcher.is_error()


def _pattern(regex: str) -> str:
    return f"/{llguidance.regex_to_lark(regex)}/"


def of_schema(lexicon: Lexicon, schema: str, after_a_space: bool) -> Grammar:
    body = json.dumps({"x-guidance": _ONE_LINE} | json.loads(schema))
    return Grammar(lexicon, "start: " + '" " ' * after_a_space + f"body\nbody: %json {body}", "json_schema")


def of_regex(lexicon: Lexicon, regex: str, after_a_space: bool) -> Grammar:
    return Grammar(lexicon, "start: TEXT\nTEXT: " + '" " ' * after_a_space + _pattern(regex), "regex")


def without(lexicon: Lexicon, banned: Sequence[str]) -> Grammar:
    any_one = "|".join("".join(f"\\x{{{ord(letter):x}}}" for letter in text) for text in banned)
    return Grammar(lexicon, f"start: TEXT\nTEXT: /(?s:.*)/ & ~/(?is:.*({any_one}).*)/", "ban")
