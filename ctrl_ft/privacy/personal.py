"""Find e-mail addresses, phone numbers, card numbers and IBANs, with few enough false alarms to replace them all.

Each pattern is bounded in length, so a search is linear in the text.
"""

import re
from collections.abc import Callable, Container, Iterator
from typing import Literal, NamedTuple

import regex
from stdnum import luhn, numdb
from stdnum.iso7064 import mod_97_10

from ctrl_ft.privacy import phones
from ctrl_ft.text import words

Kind = Literal["e-mail address", "phone number", "card number", "IBAN"]

_LOCAL, _LABEL = rf"(?:{words.SPACED}|[\p{{M}}_+-])", rf"(?:{words.SPACED}|[\p{{M}}-])"
_BEFORE_THE_AT = regex.compile(rf"{words.SPACED}(?:{_LOCAL}|[.%'](?={_LOCAL})){{0,63}}", regex.V1 | regex.REVERSE)
_DOMAIN = regex.compile(
    rf"(?:{_LABEL}{{1,63}}\.){{1,8}}(?:[A-Za-z]{{2,24}}+|[\p{{L}}\p{{M}}--\p{{Latin}}]{{2,24}}+)", regex.V1
)
_NO_ADDRESS = re.compile(
    r"git@.*|.*@(?:self\.|np\.|torch\.).*|.*\.(?:png|jpe?g|gif|svg|webp|js|css|txt|weight|service)"
)
_BEFORE_A_PASSWORD = re.compile(r"://[^/\s]*$")
_MESSAGE_ID = re.compile(
    r"(?:(?:message.?id|content-id|in-reply-to|references)\W{0,6}<"
    r"""|(?:["'\t]|\\t|\d |\bid |\n +)<(?=(?:\D*\d){6}))[^\s<>]*$""",
    re.IGNORECASE,
)  # It is named so, or it has many digits and no person's name before it.

_PUNCTUATION = str.maketrans(
    "\xa0\u2009\u202f\u3000\u2010\u2011\u2012\u2013\u2212\uff0d\uff08\uff09\uff0b\uff20", "    ------()+@"
)
_SEVEN_DIGITS = re.compile(r"\d(?:\W{0,3}\d){6}|@|\uff20")
_NUMBER = re.compile(r"(?<![0-9A-Za-z_])(?<![0-9][.,:/-])(?=(?:\(?\+ ?)?\(?\d(?:\W{0,3}\d){6})", re.ASCII)
_PHONE = re.compile(rf"{phones.CANDIDATE}(?![0-9A-WYZa-wyz_]|[.:-]\d|/\d\d?/)")
_CARD = re.compile(
    r"[2-6]\d{3}([ .-]?)(?:\d{6}\1\d{4,5}|\d{4}\1\d{4}\1(?:\d{4}(?:\1\d{3})?|\d{1,3}))(?![0-9A-Za-z]|\.\d)"
)
_ISSUERS = re.compile(r"4(?:\d{12}|\d{15}|\d{18})|3\d{13,15}|(?:2[2-7]|5\d)\d{14}|6\d{15,18}")
_SAYS_CARD = regex.compile(
    r"card|visa|amex|karte|carte|tarjeta|карт|کارت|بطاق|कार्ड|卡|カード|카드|บัตร", regex.IGNORECASE
)
_IBAN = re.compile(r"(?<![0-9A-Za-z])[A-Za-z]{2}\d\d(?:[ -]?[0-9A-Za-z]){11,30}")
_SAME_NUMBER = 7  # Digits at the end. A phone number is the same with its country's code and without.
_LONGEST_DIALLED = 18  # Digits, with the prefix for a call abroad.


class Found(NamedTuple):
    start: int
    end: int
    kind: Kind
    key: str  # The same for every spelling of it.


def _bare(text: str) -> str:
    return re.sub(r"[\W_]", "", text).upper()


def _addresses(text: str) -> Iterator[Found]:
    for at in (sign.start() for sign in re.finditer("@", text)):
        local, domain = _BEFORE_THE_AT.match(text[max(0, at - 64) : at]), _DOMAIN.match(text, at + 1)
        if local and domain:
            start, end = at - len(local[0]), domain.end()
            before = text[max(0, start - 80) : start]
            is_other = _BEFORE_A_PASSWORD.search(before) or _MESSAGE_ID.search(before + local[0])
            if not is_other and not _NO_ADDRESS.fullmatch(text, start, end) and text[end : end + 1] not in ("(", "_"):
                yield Found(start, end, "e-mail address", words.folded(text[start:end]))


def _iban_length(bare: str) -> int:
    """Each country's have one length. Those that the registry lacks, such as Iran, have only digits."""
    parts = re.findall(r"\d+", numdb.get("iban").info(bare[:2])[0][1].get("bban", ""))
    unregistered = re.match(r"..\d{20,28}", bare)
    return 4 + sum(map(int, parts)) if parts else unregistered.end() if unregistered else 0


def _ibans(text: str) -> Iterator[Found]:
    """One that is mistyped counts too, if it is called an IBAN."""
    at = 0
    while match := _IBAN.search(text, at):
        at, bare = match.start() + 1, _bare(match[0])
        is_named = "iban" in text[max(0, match.start() - phones.CONTEXT) : match.start()].lower()
        if 0 < (length := _iban_length(bare)) <= len(bare):
            end = match.start() + [place.end() for place in re.finditer(r"\w", match[0])][length - 1]
            if not re.match("[0-9A-Za-z]", text[end : end + 1]) and (is_named or is_an_iban(bare[:length])):
                yield Found(match.start(), at := end, "IBAN", bare[:length])


def is_an_iban(spelled: str) -> bool:
    """By its check digits."""
    bare = _bare(words.ascii_digits(spelled))
    return bool(mod_97_10.is_valid(bare[4:] + bare[:4]))


def _shorter_and_shorter(match: re.Match[str] | None) -> Iterator[str]:
    """A number that follows after a space may be no part of it."""
    number = match[0] if match else ""
    while number:
        yield number
        number = number.rpartition(" ")[0].rstrip(" -")


def _number_at(text: str, start: int, before: str, is_known: Callable[[str], bool]) -> Found | None:
    for number in _shorter_and_shorter(_CARD.match(text, start)):
        digits = _bare(number)
        if _ISSUERS.fullmatch(digits) and (is_known(digits) or luhn.is_valid(digits) or _SAYS_CARD.search(before)):
            return Found(start, start + len(number), "card number", digits)
    for number in _shorter_and_shorter(_PHONE.match(text, start)):
        end, key = start + len(number), (digits := _bare(number))[-_SAME_NUMBER:]
        after = text[end : end + phones.CONTEXT]
        if (is_known(key) and len(digits) <= _LONGEST_DIALLED) or phones.is_phone(number, before, after):
            return Found(start, end, "phone number", key)
    return None


def _numbers(text: str, context: str, known: Container[str]) -> Iterator[Found]:
    at, earlier = 0, set[str]()
    while match := _NUMBER.search(text, at):
        start = match.start()
        before = (context + text[max(0, start - phones.CONTEXT) : start])[-phones.CONTEXT :]
        found = _number_at(text, start, before, lambda key: key in known or key in earlier)
        at = found.end if found else start + 1
        if found:
            earlier.add(found.key)
            yield found


def find(text: str, context: str = "", known: Container[str] = ()) -> list[Found]:
    """In their order. `context` is the text just before. A `known` or repeated number needs no other sign."""
    if not _SEVEN_DIGITS.search(text):
        return []
    plain = text if text.isascii() else words.ascii_digits(text).translate(_PUNCTUATION)
    found: list[Found] = []
    for each in sorted([*_addresses(plain), *_ibans(plain), *_numbers(plain, context, known)], key=_by_place):
        if not found or each.start >= found[-1].end:
            found.append(each)
    return found


def _by_place(found: Found) -> tuple[int, int]:
    return found.start, -found.end
