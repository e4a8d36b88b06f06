"""Tell from its form alone whether a number is a phone number. libphonenumber knows each country's numbers."""

import functools
import re

import phonenumbers
import regex
from stdnum import isbn

_FEWEST_NATIONAL_DIGITS = 9  # With fewer, nearly any number is valid somewhere.
_SERIES = 4  # So many numbers around one make it a member of a series.

_NO_PHONE = re.compile(
    r"""
      \d{4} ([-/.]) \d\d? \1 \d\d? (?:[ ].*)?              # 2024-01-15
    | \d\d? ([-/. ]) \d\d? \2 (?:19|20)\d\d (?:[ ].*)?     # 15.01.2024
    | .* \b \d\d? / \d\d? \b .*                            # 01/15, among other numbers
    | (?:19|20)\d\d (?: [ /-]+ (?:19|20)\d\d )+            # Years
    | (?! \+\d{1,3}\.\d{8} ) [^.]+ \. [^.]+                # A decimal
    | \d{1,3} (?: \.\d{1,3} ){3} (?:[ /].*)?               # An IP address
    | \d{5}-\d{4}                                          # A US postcode
    | [1-9]\d* [ ]-[ ] \d+                                 # A difference
    | 0123456789 | .* \b\d[ ]\d[ ]\d\b .*                  # A list of digits
    """,
    re.VERBOSE,
)
_ISBN = re.compile(r"97[89][\d-]+|\d+-\d+-\d+-\d")
_NORTH_AMERICAN = re.compile(
    r"""
    (?: 1[ .-]? )?
    (?: \( [2-9]\d\d \) [ -]? \d{3} [ .-]?                 # (415) 555-0142
      | [2-9]\d\d ([.-]|[ ]-[ ]) \d{3} \1                  # 415-555-0142
      | [2-9]\d\d [ /] \d{3} -                             # 415 555-0142
    ) \d{4}
    """,
    re.VERBOSE,
)
_CALL_ABROAD = re.compile(r"\(?\+(?! )|\+ (?=\d{1,3} )|00(?=[1-9])")
_WITH_A_TRUNK_PREFIX = re.compile(r"\(?0[1-9].*|\(\d{2,4}\).*")
_RUSSIAN = re.compile(r"8[ -]?\(?\d{3}\)?[ -]\d{3}[ -]\d\d[ -]\d\d")
_NUMBERS_BEFORE = re.compile(r"(?: \d+)+ \Z")
_NUMBERS_AFTER = re.compile(r"\A(?: \d+)+ ")
_REGIONS_OF_GROUPS = {
    (3, 3, 4): ["US"],
    (5, 5): ["IN"],
    (3, 4, 4): ["CN"],
    (2, 3, 2, 2): ["ES", "PL"],
    (3, 2, 2, 2): ["ES"],
}
_REGIONS_OF_SCRIPTS = {
    regex.compile(r"\p{Han}"): ["CN"],
    regex.compile(r"\p{Devanagari}"): ["IN", "NP"],
    regex.compile(r"\p{Cyrillic}"): ["RU"],
    regex.compile(r"\p{Arabic}"): ["IR"],
}
_COMMON_REGIONS = "GB DE FR IT IR PK EG SA JP KR TH ID NG BD IN AU BR TR US".split()  # noqa: SIM905


@functools.lru_cache(4096)
def _parsed(number: str, region: str | None) -> phonenumbers.PhoneNumber:
    """Return the number as it is read in a region. It is empty if it cannot be read there."""
    try:
        return phonenumbers.parse(number, region)
    except phonenumbers.NumberParseException:
        return phonenumbers.PhoneNumber()


def _is_valid(number: str, regions: list[str]) -> bool:
    return any(phonenumbers.is_valid_number(_parsed(number, region)) for region in regions)


def is_something_else(number: str) -> bool:
    """Whether it has the form of a date, a decimal, an ISBN or the like, or is round."""
    if _NO_PHONE.fullmatch(number) or len(set(re.findall(r"\d", number))) < 3:
        return True
    return bool(_ISBN.fullmatch(number) and isbn.is_valid(number))


def is_north_american(number: str) -> bool:
    return bool(_NORTH_AMERICAN.fullmatch(number))


def is_international(number: str) -> bool:
    """Whether it is a country's code and a number there. After a plus and in groups, the right length is enough."""
    prefix = _CALL_ABROAD.match(number)
    if not prefix:
        return False
    rest = number[prefix.end() :]
    parsed = _parsed(f"+{rest}", None)
    if "+" in prefix[0] and not rest.isdigit():
        return phonenumbers.is_possible_number_with_reason(parsed) == phonenumbers.ValidationResult.IS_POSSIBLE
    return phonenumbers.is_valid_number(parsed)


def is_valid_in_a_common_region(number: str) -> bool:
    return sum(map(str.isdigit, number)) >= _FEWEST_NATIONAL_DIGITS and _is_valid(number, _COMMON_REGIONS)


def _is_in_a_series(lengths: tuple[int, ...], before: str, after: str) -> bool:
    """Whether numbers of other lengths surround it. Among those, some are grouped like a phone number by chance."""
    neighbours = "".join(_NUMBERS_BEFORE.findall(before) + _NUMBERS_AFTER.findall(after)).split()
    return len(neighbours) >= _SERIES and any(len(each) not in lengths for each in neighbours)


def is_national(number: str, before: str, after: str) -> bool:
    """Whether it is valid in a country that its grouping, its trunk prefix or the script around it points to."""
    groups = re.findall(r"\d+", number)
    lengths = tuple(map(len, groups))
    regions = list(_REGIONS_OF_GROUPS.get(lengths, []))
    if regions and number == " ".join(groups) and _is_in_a_series(lengths, before, after):
        regions = []
    fewest = _FEWEST_NATIONAL_DIGITS if len(groups) > 1 else _FEWEST_NATIONAL_DIGITS + 1
    around = before + after
    if _RUSSIAN.fullmatch(number):
        regions.append("RU")
    elif sum(lengths) >= fewest and _WITH_A_TRUNK_PREFIX.fullmatch(number):
        regions += _COMMON_REGIONS
    elif sum(lengths) > _FEWEST_NATIONAL_DIGITS and not around.isascii():
        for script, its_regions in _REGIONS_OF_SCRIPTS.items():
            if script.search(around):
                regions += its_regions
    return _is_valid(number, regions)
