"""A workbook's numbers and dates as the sheet shows them, except that no digit is rounded away and dates are ISO."""

import datetime
import decimal
import re
from typing import Any

from ctrl_ft.data.reading.tables.cells import Formatted, as_text, plain

# Quoted text, a bracket such as [Red] or [$€-407], a mark with the character that it applies to, or one character.
_TOKEN = re.compile(r'"[^"]*"|\[[^\]]*\]|[\\_*].|.', re.DOTALL)
_CURRENCY = re.compile(r"\[\$([^-\]]*)")
_DIGITS = frozenset("0#?")
_NUMERAL = re.compile(r"(?P<whole>[0#?,]*[0#?])?(\.(?P<fraction>[0#?]*))?")
_UNSUPPORTED = frozenset("Ee@")  # Exponents, "General", and text.
_CONDITION = re.compile(r"\[[<>=]")
_PRECISION = 15  # The significant digits that a spreadsheet keeps.


def formatted(value: Any, number_format: str | None) -> Any:
    """Return a cell's value, as a `Formatted` if it is a date or a number with a format."""
    number_format = number_format or "General"
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return _moment(value, number_format)
    if type(value) not in (int, float) or number_format in ("General", "@"):
        return value
    return _number(value, number_format) or Formatted(value, number_format, as_text(plain(value)))


def _moment(value: datetime.date | datetime.time | datetime.timedelta, number_format: str) -> Formatted:
    """Spell a date, a time or a duration, without the zeros that its format does not show."""
    fields = set(_TOKEN.findall(number_format.lower()))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time() and fields.isdisjoint("hs"):
        value = value.date()
    text = str(value)
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        sign = "-" if value.days < 0 else ""
        text = f"{sign}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if "s" not in fields:
        text = text.removesuffix(":00")
    return Formatted(value, number_format, text)


def _literal(token: str) -> str:
    """Return the text that a token of a format shows. Colours and padding show none."""
    if currency := _CURRENCY.match(token):
        return currency[1]
    if token[0] in "[_*":
        return ""
    return token[1:] if token[0] == "\\" else token.strip('"')


def _section(value: float, tokens: list[str]) -> list[str]:
    """Return the part of a format that applies to a value. A second part, after a semicolon, is for negative ones."""
    sections: list[list[str]] = [[]]
    for token in tokens:
        if token == ";":
            sections.append([])
        else:
            sections[-1].append(token)
    if value >= 0:
        return sections[0]
    return sections[1] if len(sections) > 1 else ["-", *sections[0]]


def _number(value: float, number_format: str) -> Formatted | None:
    """Spell a number in its format, or return None if that is one of the rare kinds, such as a fraction."""
    section = _section(value, _TOKEN.findall(number_format))
    places = [place for place, token in enumerate(section) if token in _DIGITS]
    if not places or not _UNSUPPORTED.isdisjoint(section) or _CONDITION.search(number_format):
        return None
    before = section[: places[0]]
    pattern = section[places[0] : places[-1] + 1]
    after = section[places[-1] + 1 :]
    is_a_fraction = "/" in pattern and "?" in pattern
    is_in_thousands = "," in after
    if is_a_fraction or is_in_thousands or "." in before:
        return None

    number = decimal.Decimal(str(abs(value)) if isinstance(value, int) else f"{abs(value):.{_PRECISION}g}")
    if "%" in section:
        number *= 100
    if numeral := _NUMERAL.fullmatch("".join(pattern)):
        digits = _numeral(number, numeral["whole"] or "", numeral["fraction"] or "")
        is_an_identifier = (numeral["whole"] or "").count("0") > 1 and not numeral["fraction"]
    elif number == int(number):
        digits = _masked(int(number), pattern)
        is_an_identifier = True
    else:
        return None
    text = "".join([*map(_literal, before), digits, *map(_literal, after)])
    return Formatted(value, number_format, text.strip(), is_an_identifier)


def _numeral(number: decimal.Decimal, whole_pattern: str, fraction_pattern: str) -> str:
    """Spell a number with at least the zeros of a pattern such as #,##0.00, and with its separators of thousands."""
    whole, _, fraction = f"{number:f}".partition(".")
    if "," in whole_pattern:
        whole = f"{int(whole):,}"
    whole = whole.zfill(whole_pattern.count("0"))
    fraction = fraction.rstrip("0").ljust(fraction_pattern.count("0"), "0")
    return f"{whole}.{fraction}" if fraction else whole


def _masked(number: int, pattern: list[str]) -> str:
    """Fill a mask such as 000-00-0000 with a number's digits, from the right."""
    digits = list(str(number))
    shown = []
    for token in reversed(pattern):
        if token not in _DIGITS:
            shown.append(_literal(token))
        elif digits:
            shown.append(digits.pop())
        elif token == "0":
            shown.append("0")
    return "".join([*digits, *reversed(shown)])
