"""The options of every command that generates text."""

from dataclasses import dataclass

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings.inputs import schema_text
from ctrl_ft.settings.options import Options, option
from ctrl_ft.text import words

_MOST_REQUIRED = 100  # Phrases.
_MOST_BANNED = 10_000  # Phrases.
_LONGEST_PHRASE = 1000  # Characters.


@dataclass(frozen=True, kw_only=True)
class Sampling(Options):
    """The options that say how tokens are sampled, and what a sample must or must not hold."""

    max_tokens: int = option(128, "The most tokens to add.", low=0)
    min_tokens: int = option(0, "The fewest tokens to add before a sample may end.", low=0)
    temperature: float = option(0.8, "Higher is more varied. 0 is greedy.", low=0, high=1000)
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
        """Whether a schema, a regular expression, or required or banned phrases restrict the samples."""
        return bool(self.json_schema or self.regex or self.must_include or self.ban)

    def __post_init__(self) -> None:
        if self.json_schema is not None:
            object.__setattr__(self, "json_schema", schema_text(self.json_schema))
        super().__post_init__()
        if self.json_schema and self.regex:
            raise InputError(f"Pass {flag('json_schema')} or {flag('regex')}, not both.")
        if (self.json_schema or self.regex) and (self.must_include or self.stop):
            raise InputError(
                f"A schema or a regex says all that a sample holds. Drop {flag('must_include')} and {flag('stop')}."
            )
        _require_few_and_short("must_include", self.must_include, _MOST_REQUIRED)
        _require_few_and_short("ban", self.ban, _MOST_BANNED)
        _require_not_banned(self.must_include, self.ban)
        if self.min_tokens > self.max_tokens:
            # The server sends this to its clients, and strips the dashes only of the flag that it begins with.
            raise InputError(
                f"{flag('min_tokens', self.min_tokens)} is over max_tokens, {self.max_tokens}. Raise that too."
            )


def _require_few_and_short(name: str, phrases: tuple[str, ...], most: int) -> None:
    if len(phrases) > most or any(len(phrase) > _LONGEST_PHRASE for phrase in phrases):
        raise InputError(f"{flag(name)} takes up to {most:,} phrases of {_LONGEST_PHRASE:,} characters each.")


def _require_not_banned(required: tuple[str, ...], banned: tuple[str, ...]) -> None:
    """Raise `InputError` if a required phrase holds a banned one, in any case."""
    folded = {phrase: words.folded(phrase) for phrase in required}
    for text in map(words.folded, banned):
        clashing = [phrase for phrase in folded if text in folded[phrase]]
        if clashing:
            raise InputError(
                f"{flag('must_include', clashing[0])} holds text that {flag('ban')} rules out. Drop one of them."
            )
