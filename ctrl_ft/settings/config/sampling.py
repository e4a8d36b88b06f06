"""The options of every command that generates text."""

from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings.inputs import schema_text
from ctrl_ft.settings.options import Options, option
from ctrl_ft.text import words

_MOST_REQUIRED = 100
_MOST_BANNED = 10_000
_LONGEST_PHRASE = 1000  # Characters.


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    max_tokens: int = option(128, "The most tokens to add.", low=0)
    min_tokens: int = option(0, "The fewest tokens to add before a sample may end.", low=0)
    temperature: float = option(1.0, "Higher is more varied. 0 is greedy.", low=0, high=1000)
    top_k: int = option(40, "Draw from this many likeliest tokens. 0 is off.", low=0)
    top_p: float = option(
        1.0, "Draw from the likeliest tokens that hold this much probability. 1 is off.", low=0, high=1
    )
    min_p: float | None = option(
        None,
        "Draw only tokens at least this share as likely as the likeliest. Default: that of the distilled codes, or 0.",
        low=0,
        high=1,
    )
    penalty: float = option(
        1.0, "Discourage tokens that are already in the window. 1 is off, and so is 0.", low=0, high=100
    )
    guidance: float | None = option(
        None,
        "How hard to lean towards the code. 1 is off. Default: write from the distilled codes.",
        low=0,
        high=100,
    )
    plausibility: float | None = option(
        None,
        "Guide only among tokens at least this share as likely as the likeliest. Default: the model's own.",
        low=0,
        high=1,
    )
    seed: int | None = option(None, "Fixes the draws. Default: new ones each time.", low=-(2**31))
    stop: tuple[str, ...] = option((), "End a sample before this text. Repeatable.")
    json_schema: str | None = option(None, "Write only JSON that fits this schema: a file, or the schema itself.")
    regex: str | None = option(None, "Write only text that this regular expression matches as a whole.")
    must_include: tuple[str, ...] = option((), "A word or a phrase that every sample must have. Repeatable.")
    ban: tuple[str, ...] = option((), "Text that no sample may hold, in any case, even inside a word. Repeatable.")

    @property
    def is_constrained(self) -> bool:
        return bool(self.json_schema or self.regex or self.must_include or self.ban)

    def __post_init__(self) -> None:
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", schema_text(self.json_schema))
        super().__post_init__()
        if self.json_schema and self.regex:
            raise InputError("Pass --json_schema or --regex, not both.")
        if (self.json_schema or self.regex) and (self.must_include or self.stop):
            raise InputError("A schema or a regex says all that a sample holds. Drop --must_include and --stop.")
        for name, most in (("must_include", _MOST_REQUIRED), ("ban", _MOST_BANNED)):
            if len(phrases := getattr(self, name)) > most or max(map(len, phrases), default=0) > _LONGEST_PHRASE:
                raise InputError(f"--{name} takes up to {most:,} phrases of {_LONGEST_PHRASE:,} characters each.")
        required = {word: words.folded(word) for word in self.must_include}
        if both := [word for text in map(words.folded, self.ban) for word in required if text in required[word]]:
            raise InputError(f"--must_include {both[0]!r} holds text that --ban rules out. Drop one of them.")
        if self.min_tokens > self.max_tokens:
            raise InputError(f"--min_tokens {self.min_tokens} is over max_tokens, {self.max_tokens}. Raise that too.")
