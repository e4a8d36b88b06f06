"""Hashes of texts that are the same in every process."""

import hashlib
import re

from ctrl_ft.text import words

_RETWEET_PREFIX = r"^\s*(?:rt\s+(?:@\w+:?\s)?\s*)+"
_SHORT_LINK = r"https?://t\.co/\w+"
_RETWEET = re.compile(f"{_RETWEET_PREFIX}|{_SHORT_LINK}")


def digest(text: str) -> int:
    """A signed 64-bit hash of a text, which fits an SQLite key."""
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), signed=True)


def twin_digest(text: str) -> int:
    """A hash that is the same for texts that differ only by case, punctuation, spacing, or the marks of a retweet."""
    return digest(words.letters(_RETWEET.sub("", text.casefold())) or text.strip())
