"""Assign passages to training or validation, so that no passage is on both sides, nor a near duplicate of it."""

import collections
import sqlite3
from collections.abc import Sequence

from ctrl_ft.data.records.store import TRAIN, VALIDATION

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

    def side(self, codes: Sequence[str], twin: int, tokens: int) -> str:
        """Assign a passage of `tokens` tokens to `TRAIN` or `VALIDATION`, and return which.

        One whose `twin` digest was seen before goes where that went. Of several codes, that with least text decides.
        """
        code = min(codes, key=self._total.__getitem__)
        share = self._fraction * self._total[code]
        owed = share - self._held[code]
        # Once it has begun to hold out, it goes on past what is owed, so that held-out text comes in stretches.
        threshold = -min(_STRETCH, share / 4) if self._holding.get(code) else tokens / 4
        hold = owed > threshold
        self._holding[code] = hold
        is_new = self._seen.execute("INSERT OR IGNORE INTO passages VALUES (?, ?)", (twin, hold)).rowcount
        if not is_new:
            (hold,) = self._seen.execute("SELECT held FROM passages WHERE hash = ?", (twin,)).fetchone()
        for code in codes:
            self._total[code] += tokens
            if hold:
                self._held[code] += tokens
        return VALIDATION if hold else TRAIN

    def has_seen(self, twin: int) -> bool:
        """Whether a passage with this twin digest has already been assigned to a side."""
        return self._seen.execute("SELECT 1 FROM passages WHERE hash = ?", (twin,)).fetchone() is not None

    def is_duplicate(self, document: int) -> bool:
        """Whether a document with this digest was seen before. From now on it has been."""
        return not self._seen.execute("INSERT OR IGNORE INTO documents VALUES (?)", (document,)).rowcount

    def close(self) -> None:
        self._seen.close()
