"""Find e-mail addresses, also those that are disguised as in "ada [at] sea [dot] org"."""

import re
from collections.abc import Container, Iterator

import phonenumbers
import regex

from ctrl_ft.privacy.kinds import Found
from ctrl_ft.text import words

_LONGEST_LOCAL_PART = 64  # By RFC 5321.
_CONTEXT = 80  # Characters on either side that may show an address to be something else.
_ENOUGH_SIGNS = 2  # That a loosely written address is one. "Contact support at shop.com" has one.

_OPENS = r"[ ]?[\[({<][ ]?"
_CLOSES = r"[ ]?[\])}>][ ]?"
# A loose sign may be plain English, or the @ of a handle. =40 is the @ of quoted-printable mail.
_AT = re.compile(rf"(?P<loose> @ ?|@ | (?:at|AT) |_at_|-at-|=40)|@|{_OPENS}(?:[Aa][Tt]|@){_CLOSES}")
_SPELLED_DOT = rf"{_OPENS}(?:dot|DOT|Dot|\.){_CLOSES}| (?:dot|DOT) |_dot_|-dot-"
_DOT = rf"(?:\.|{_SPELLED_DOT})"
_ANY_DOT = re.compile(rf"{_SPELLED_DOT}| \. ")
_IN_A_LOCAL_PART = rf"(?:{words.SPACED}|[\p{{M}}_+-])"
_LOCAL_PART = regex.compile(
    rf"{words.SPACED}(?:{_IN_A_LOCAL_PART}|(?:{_DOT}|[%'])(?={_IN_A_LOCAL_PART})){{0,63}}", regex.V1 | regex.REVERSE
)
_LABEL = rf"(?:{words.SPACED}|[\p{{M}}-]){{1,63}}"
_TOP_LEVEL = r"(?:[A-Za-z]{2,24}+|[\p{L}\p{M}--\p{Latin}]{2,24}+)"
_TOKENIZED_DOT = r" \. (?=(?:com|org|net|edu|gov|co|uk)\b)"  # Before any other word, it ends a sentence.
_DOMAIN = regex.compile(rf"(?:{_LABEL}(?:{_DOT}|{_TOKENIZED_DOT})){{1,8}}{_TOP_LEVEL}", regex.V1)
_NEXT_SENTENCE = re.compile(r"(?<=\.(?:com|org|net|edu|gov))\.[A-Z][a-z]{2,}\Z")  # As in "ada@sea.org.Thanks".

_DOT_IN_A_DOMAIN = re.compile(r"\.(?:[\w\])}>]|(?<= \.) )")

_COUNTRIES = {region.lower() for region in phonenumbers.SUPPORTED_REGIONS} | {"uk", "eu"}
_COMMON_TOP_LEVELS = _COUNTRIES | {"com", "org", "net", "edu", "gov", "mil", "info", "biz", "example"}
_PROVIDER = re.compile(r"(?:gmail|googlemail|yahoo|hotmail|outlook|icloud|aol|proton(?:mail)?|gmx|yandex|qq)\.")
_SAYS_MAIL = re.compile(r"\b(?:e-?mail|mail|write|contact|reach|address|send)", re.IGNORECASE)
_WORD_BEFORE_AT = re.compile(
    r"me|us|him|her|them|it|you|one|this|that|these|those|is|are|was|be|out|up|or|and|here|there|more|now|online"
    r"|(?:look|work|shop|account|order|site|website|page|job|address|email|sale)s?|available|found|bought|\w{3,}ed"
    r"|\w{4,}ing|\d+"
)

_FILE = re.compile(r"\.(?:png|jpe?g|gif|svg|webp|js|css|txt|weight|service)\Z")
_MODULE = re.compile(r"(?:self|np|torch)\.(?!(?:com|org|edu|gov|ac|co)\b)")  # As in the matrix product x@self.w.
_GOES_ON_AS_CODE = re.compile(r"_[0-9A-Za-z]|\((?![^\W\d_]{3}[\w ]*\))")  # But "(work)" is a remark.
_IN_A_URL = re.compile(r"(?<!mailto)://[\w.~%+-]*(?::[^/\s?#,\"]*)?\Z")  # Before its host stand a user and a password.
_PATH = re.compile(r":(?:~|/[\w.~]|[\w.-]+/|[\w.-]+\.git\b)")
_LOGS_IN = re.compile(r"\b(?:ssh|sftp|mosh|ssh-copy-id)(?: -\w+(?: [^\s-]\S*)?)* \Z")
_COPIES = re.compile(r"\b(?:scp|rsync) .*\Z")
_MESSAGE_ID = re.compile(
    r"""
    (?: (?: message.?id | content-id | in-reply-to | references ) \W{0,6} <  # It is called one,
      | (?: ["'\t] | \d[ ] | \bid[ ] | \n[ ]+ ) < (?=(?:\D*\d){6})  # or has many digits and no name before it.
    ) [^\s<>]* \Z
    """,
    re.VERBOSE | re.IGNORECASE,
)


def _has_a_common_top_level(domain: str) -> bool:
    return domain.rpartition(".")[2] in _COMMON_TOP_LEVELS


def _is_code(domain: str, after: str) -> bool:
    """Whether it is a file's name, as icon@2x.png is, or a product of matrices."""
    if _FILE.search(domain) or _MODULE.match(domain):
        return True
    return bool(_GOES_ON_AS_CODE.match(after)) and not _has_a_common_top_level(domain)


def _is_a_login(local: str, before: str, after: str) -> bool:
    """Whether it is a user on a host, as in deploy@host.org:/srv."""
    if local == "git" or _PATH.match(after):
        return True
    if after.startswith(":") and _COPIES.search(before):
        return True
    return bool(_IN_A_URL.search(before) or _LOGS_IN.search(before))


def _is_disguised(local: str, domain: str, spelled: str, before: str) -> bool:
    """Whether words such as "ada at sea dot org" are an address, as "look at sea.org" is not."""
    if _WORD_BEFORE_AT.fullmatch(local) or domain.startswith("www.") or not _has_a_common_top_level(domain):
        return False
    if re.search(_SPELLED_DOT, spelled):
        return True
    signs = [re.search(r"[._\d]", local), _PROVIDER.match(domain), _SAYS_MAIL.search(before), " at " not in spelled]
    return sum(map(bool, signs)) >= _ENOUGH_SIGNS


def _around(text: str, sign: re.Match[str], known: Container[str]) -> Found | None:
    """Return the address that has this at sign, if there is one."""
    domain_match = _DOMAIN.match(text, sign.end())
    if not domain_match:
        return None
    local_match = _LOCAL_PART.match(text, max(0, sign.start() - _LONGEST_LOCAL_PART), sign.start())
    if not local_match:
        return None
    spelled_domain = _NEXT_SENTENCE.sub("", domain_match[0])
    start = local_match.start()
    end = sign.end() + len(spelled_domain)
    local = words.folded(_ANY_DOT.sub(".", local_match[0]))
    domain = words.folded(_ANY_DOT.sub(".", spelled_domain))
    found = Found(start, end, "e-mail address", f"{local}@{domain}")
    if found.key in known:
        return found

    before = text[max(0, start - _CONTEXT) : start]
    after = text[end : end + _CONTEXT]
    if sign["loose"] and not _is_disguised(local, domain, text[start:end], before):
        return None
    if _is_code(domain, after) or _is_a_login(local, before, after) or _MESSAGE_ID.search(before + local):
        return None
    return found


def may_hold_one(text: str) -> bool:
    """Whether a text without escapes has a dot that could be a domain's. This is far quicker than a search."""
    return bool(_DOT_IN_A_DOMAIN.search(text)) or "dot" in text or "DOT" in text or "Dot" in text


def find(text: str, known: Container[str]) -> Iterator[Found]:
    """Yield the addresses in a decoded text. One whose key is `known` counts wherever it stands."""
    if not may_hold_one(text):
        return
    end = 0
    for sign in _AT.finditer(text):
        found = _around(text, sign, known)
        if found and sign.start() > end:
            yield found._replace(start=max(found.start, end))
            end = found.end
