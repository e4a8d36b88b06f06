"""Whether a finished text meets its constraints, judged apart from the matchers that enforced them."""

import functools
import json
import re
from collections.abc import Callable

import regex

from ctrl_ft.inference.constraints import schemas
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError, needs_extra
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.text import words

Check = Callable[[str], str | None]  # What is wrong with a text, if anything.
_MOST_SECONDS = 2  # For one match of a regex, which could otherwise backtrack for ever.
_ESCAPE = re.compile(
    r"""
    \\ [xuU] \{ (\w+) \}  # A code point in braces, as Rust writes it and Python does not.
    | \\ .                # Any other escape, taken whole so that an escaped backslash starts no new one.
    """,
    re.VERBOSE,
)


@functools.lru_cache(256)
def schema_check(schema: str, what: str | None = None) -> Check:
    """Return a check of JSON text against a schema. `what` names the schema in errors, if it is not the option's."""
    needs_extra("jsonschema_rs", "constraints", "A schema")
    import jsonschema_rs

    try:
        validator = jsonschema_rs.validator_for(json.loads(schema), validate_formats=True, offline=True)
    except ValueError as error:
        reason = str(error).splitlines()[0][:300]
        raise InputError(f"{what or flag('json_schema')} cannot be checked: {reason}. Fix it.") from None

    def check(text: str) -> str | None:
        try:
            validator.validate(json.loads(text))
        except (ValueError, RecursionError) as error:
            return f"it does not fit the schema ({console.excerpt(str(error).splitlines()[0], 200)})"
        return None

    return check


@functools.lru_cache(8)
def _regex_check(pattern: str) -> Check:
    """Return a check that a whole text matches a regex, which is in the syntax that llguidance takes."""

    def in_python(escape: re.Match[str]) -> str:
        return f"\\U{escape[1]:0>8}" if escape[1] else escape[0]

    try:
        respelled = _ESCAPE.sub(in_python, schemas.with_ascii_digits(pattern))
        compiled = regex.compile(respelled, regex.VERSION1)
    except regex.error as error:
        raise InputError(f"{flag('regex')} cannot be checked: {error}. Fix or simplify it.") from None

    def check(text: str) -> str | None:
        try:
            return None if compiled.fullmatch(text, timeout=_MOST_SECONDS) else "it does not match the regex"
        except TimeoutError:
            return f"the regex took over {_MOST_SECONDS} seconds to check. Simplify it"

    return check


def checker(settings: config.Sampling) -> Check:
    """Return a check of a text against all the constraints of `settings`.

    Raises `InputError` if the schema or the regex is one that cannot be checked.
    """
    check_form = None
    if settings.json_schema:
        check_form = schema_check(settings.json_schema)
    elif settings.regex:
        check_form = _regex_check(settings.regex)

    def check(text: str) -> str | None:
        folded = words.folded(text)
        for phrase in settings.ban:
            if words.folded(phrase) in folded:
                return f"it holds the banned {phrase!r}"
        for phrase in settings.must_include:
            if not words.alone(phrase).search(text):
                return f"it lacks {phrase!r}"
        return check_form(text) if check_form else None

    return check
