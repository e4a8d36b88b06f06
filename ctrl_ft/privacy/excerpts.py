"""Quote a user's text in a message, without the personal identifiers in it. Messages end up in shared logs."""

import re

from ctrl_ft.messages import console
from ctrl_ft.privacy import identifiers, personal

_MARGIN = 300  # Characters that are searched beyond the excerpt, whose ends may cut an identifier.
_LONG_NUMBER = re.compile(r"\d{9,}")  # Alone in a cell, a phone number has no word beside it to be known by.


def masked(text: str, most: int = 80, start: int = 0) -> str:
    """Return at most `most` characters from `start` on, on one line and with stars for identifiers."""
    first = max(0, start - _MARGIN)
    near = text[first : start + most + _MARGIN]
    spelled = [near[found.start : found.end] for found in personal.find(near)]
    near = identifiers.mask_in(near, spelled + _LONG_NUMBER.findall(near))
    return console.excerpt(near[start - first :], most)
