"""Which row of the pool holds which request, as requests join, leave and slide their windows."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ctrl_ft.inference.decoder import Decoder
from ctrl_ft.inference.padding import lengths, padded
from ctrl_ft.inference.sizes import Sizes
from ctrl_ft.model.architecture import Architecture


def cache_elements(architecture: Architecture) -> tuple[int, int]:
    """Return how many elements the KV cache holds for each token, and for each row whatever its length."""
    shapes = [shape for block in architecture.blocks for shape in architecture.states(block)]
    per_token = sum(heads * width for heads, length, width in shapes if length is None)
    per_row = sum(heads * length * width for heads, length, width in shapes if length is not None)
    return max(1, per_token), per_row


class Slots:
    """Assigns the rows of the KV cache to keys, and keeps the cache sized and prefilled for them.

    The rows in use are the first ones. A key that joins takes the next, so no other row is copied.
    """

    def __init__(self, decoder: Decoder, sizes: Sizes, architecture: Architecture, most_tokens: int) -> None:
        self._decoder = decoder
        self._sizes = sizes
        self._context = architecture.context
        self._most_tokens = most_tokens
        per_token, per_row = cache_elements(architecture)
        # A row's running states take the memory of so many tokens. They count twice, being in float32.
        self._state_tokens = math.ceil(2 * per_row / per_token)
        self.keys: list[Hashable] = []  # Of the rows in use, in order.
        self.rows = 0
        self.capacity = 0

    def _rounded_size(self, rows: int, length: int) -> tuple[int, int]:
        return self._sizes.rows(rows), self._sizes.capacity(length, self._context)

    def _is_within_memory(self, rows: int, capacity: int) -> bool:
        return rows * (capacity + self._state_tokens) <= self._most_tokens

    def fits(self, rows: int, length: int) -> bool:
        """Whether the pool may grow to hold `rows` rows of `length` tokens."""
        return rows <= self._sizes.most_rows and self._is_within_memory(*self._rounded_size(rows, length))

    def release(self) -> None:
        """Drop every row, and free the pool's memory."""
        self.keys = []
        self.rows = 0
        self.capacity = 0
        self._decoder.pool.resize(0, 0)

    def arrange(self, windows: Mapping[Hashable, Sequence[int]], steps: int) -> None:
        """Give each key a row that holds all of its window but the last token, with room for `steps` more."""
        self._close_gaps(windows)
        longest = max(map(len, windows.values()))
        self._resize(len(windows), longest + steps - 1)
        self._add_new_rows(windows)

    def _close_gaps(self, staying: Mapping[Hashable, object]) -> None:
        """Drop the rows whose keys are not in `staying`, and move the last rows into their places."""
        count = sum(key in staying for key in self.keys)
        gaps = [row for row, key in enumerate(self.keys[:count]) if key not in staying]
        last = [row for row, key in enumerate(self.keys[count:], count) if key in staying]
        self._copy(last, gaps)
        for gap, row in zip(gaps, last, strict=True):
            self.keys[gap] = self.keys[row]
        del self.keys[count:]

    def _resize(self, rows: int, length: int) -> None:
        """Make the pool hold at least `rows` rows of `length` tokens."""
        rows, capacity = self._rounded_size(rows, length)
        # Shrinking would copy the pool, and on a GPU compile anew. On a CPU, every slot of a row costs time.
        kept_rows = max(rows, self.rows)
        kept_capacity = max(capacity, self.capacity) if self._sizes.compiled else capacity
        if self._is_within_memory(kept_rows, kept_capacity):
            rows = kept_rows
            capacity = kept_capacity
        if (rows, capacity) != (self.rows, self.capacity):
            self._decoder.pool.resize(rows, capacity)
            self.rows = rows
            self.capacity = capacity

    def _add_new_rows(self, windows: Mapping[Hashable, Sequence[int]]) -> None:
        """Fill a row for each key that has none yet. Equal texts, as of one prompt's samples, share a prefill."""
        known = set(self.keys)
        keys_by_text: dict[tuple[int, ...], list[Hashable]] = {}
        for key, window in windows.items():
            if key not in known:
                keys_by_text.setdefault(tuple(window[:-1]), []).append(key)
        texts = sorted(keys_by_text, key=len, reverse=True)
        first_row = len(self.keys)
        self._prefill(texts, first_row)

        prefilled_keys = []
        copied_keys = []
        sources = []
        for row, text in enumerate(texts, first_row):
            key, *duplicates = keys_by_text[text]
            prefilled_keys.append(key)
            copied_keys += duplicates
            sources += [row] * len(duplicates)
        self._copy(sources, range(first_row + len(texts), len(windows)))
        self.keys += prefilled_keys + copied_keys

    def _copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if sources:
            self._decoder.pool.copy(np.array(sources, np.int32), np.array(targets, np.int32))

    def _prefill(self, texts: Sequence[Sequence[int]], first: int) -> None:
        """Prefill texts, sorted longest first, into the rows from `first` on, in batches of bounded size."""
        at = 0
        while at < len(texts) and texts[at]:
            width = min(self._sizes.prefill_width(len(texts[at])), self.capacity)
            count = max(1, self._sizes.prefill_tokens // width)
            batch = texts[at : at + count]
            self._decoder.prefill(padded(batch, width=width), lengths(batch), first + at, self._sizes.prefill_chunk)
            at += len(batch)
