"""Find e-mail addresses, phone numbers, card numbers and IBANs, with few enough false alarms to replace them all.

Each pattern is bounded in length, so a search is linear in the text.
"""

import re
from collections.abc import Sequence, Set

from ctrl_ft.privacy import addresses, captions, cards, ibans, phones
from ctrl_ft.privacy.escapes import Decoded
from ctrl_ft.privacy.kinds import Found

_SEVEN_DIGITS = re.compile(r"\d(?:\W{0,3}\d){6}")
# An at sign, an escape or seven digits. It begins with one class of characters, for which `re` searches quickly.
_HINT = re.compile(r"[\d@\uff20\ufe6b%&\\](?:(?<!\d)|(?:\W{0,3}\d){6})")
_TAKEN = "\0"  # In place of an identifier that is found, so that no part of it is found again as another kind.


def _search(decoded: Decoded, context: str, known: Set[str]) -> list[Found]:
    """Return the identifiers of one text, in their order and at their places in the text as it is spelled."""
    text = decoded.text
    found = list(addresses.find(text, known))
    if _SEVEN_DIGITS.search(text):
        for finder in (ibans.find, cards.find, phones.find):  # The surer kinds come first.
            found = sorted([*found, *finder(_without(found, text), context, known)])
    return [Found(*decoded.spelled_span(each.start, each.end), each.kind, each.key) for each in found]


def _without(found: list[Found], text: str) -> str:
    """Return the text with these identifiers blotted out. Each character keeps its place."""
    parts = []
    place = 0
    for each in found:
        parts += [text[place : each.start], _TAKEN * (each.end - each.start)]
        place = each.end
    return "".join(parts) + text[place:]


def may_hold_one(text: str) -> bool:
    """Whether a text is worth searching. Most are not."""
    return bool(_HINT.search(text)) or addresses.may_hold_one(text)


def find_in_all(texts: Sequence[str], contexts: Sequence[str], known: Set[str] = frozenset()) -> list[list[Found]]:
    """Return the identifiers of each of some texts that belong together, such as the turns of a conversation.

    Each text has a context, which is the text just before it. An identifier that is recognized in one place, or whose
    key is `known`, needs no other sign anywhere else.
    """
    if not any(map(may_hold_one, texts)):
        return [[] for _ in texts]
    decoded = [Decoded(text if may_hold_one(text) else "") for text in texts]
    contexts = [context[-captions.CONTEXT :] for context in contexts]
    found = [_search(text, context, known) for text, context in zip(decoded, contexts, strict=True)]
    keys = {each.key for in_one_text in found for each in in_one_text}
    if keys <= known:
        return found
    keys |= known
    return [_search(text, context, keys) for text, context in zip(decoded, contexts, strict=True)]


def find(text: str, context: str = "", known: Set[str] = frozenset()) -> list[Found]:
    """Return the identifiers of a text in their order. `context` is the text just before it."""
    return find_in_all([text], [context], known)[0]
