"""Deal passages to training or validation, so that no passage is on both sides."""

import collections
import sqlite3
from collections.abc import Sequence

from ctrl_ft.data.records import TRAIN, VALIDATION

_STRETCH = 512  # Validation takes about this many tokens at a time, to have whole windows.


class Splitter:
    """Holds out stretches from all along each code's text. What it has seen is kept on disk, not in memory."""

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._total: collections.Counter[str] = collections.Counter()
        self._held: collections.Counter[str] = collections.Counter()
        self._holding: dict[str, bool] = {}
        self._seen = sqlite3.connect("")
        self._seen.executescript(
            """PRAGMA journal_mode = OFF; PRAGMA cache_size = -16000;
            CREATE TABLE passages (hash INTEGER PRIMARY KEY, held INT);
            CREATE TABLE documents (hash INTEGER PRIMARY KEY);"""
        )

    def side(self, codes: Sequence[str], digest: int, tokens: int) -> str:
        """Of several codes, the one with the least text decides."""
        code = min(codes, key=self._total.__getitem__)
        share = self._fraction * self._total[code]
        owed = share - self._held[code]
        hold = owed > (-min(_STRETCH, share / 4) if self._holding.get(code) else tokens / 4)
        self._holding[code] = hold
        if not self._seen.execute("INSERT OR IGNORE INTO passages VALUES (?, ?)", (digest, hold)).rowcount:
            (hold,) = self._seen.execute("SELECT held FROM passages WHERE hash = ?", (digest,)).fetchone()
        for code in codes:
            self._total[code] += tokens
            self._held[code] += tokens * hold
        return VALIDATION if hold else TRAIN

    def has_dealt(self, digest: int) -> bool:
        return self._seen.execute("SELECT 1 FROM passages WHERE hash = ?", (digest,)).fetchone() is not None

    def is_duplicate(self, document: int) -> bool:
        return not self._seen.execute("INSERT OR IGNORE INTO documents VALUES (?)", (document,)).rowcount

    def close(self) -> None:
        self._seen.close()
