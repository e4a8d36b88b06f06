"""Which row of the pool holds which request, as requests join, leave and slide their windows."""

import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ctrl_ft.inference.decoder import Decoder
from ctrl_ft.inference.padding import lengths, padded
from ctrl_ft.inference.prefixes import Ids, Prefixes, shared_length
from ctrl_ft.inference.sizes import Sizes
from ctrl_ft.model.architecture import Architecture

_PREFIX_SHARE = 1 / 4  # Of the tokens that the pool may hold.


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
        # A running state cannot be cut back to the tokens that two prompts share.
        prefix_tokens = 0 if architecture.has_running_state else int(_PREFIX_SHARE * most_tokens)
        self._prefixes = Prefixes(decoder.pool, prefix_tokens)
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
        # Shrinking would copy the pool, and on a GPU compile anew.
        kept_rows = max(rows, self.rows)
        kept_capacity = capacity if self._sizes.shrinks else max(capacity, self.capacity)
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
        keys_by_text: dict[Ids, list[Hashable]] = {}
        for key, window in windows.items():
            if key not in known:
                keys_by_text.setdefault(tuple(window[:-1]), []).append(key)
        first_row = len(self.keys)
        texts: list[Ids] = []  # In the order of their rows.
        waiting = sorted(keys_by_text, key=len, reverse=True)
        while waiting:
            batch = self._next_batch(waiting)
            self._prefill(batch, first_row + len(texts))
            texts += batch
            waiting = [text for text in waiting if text not in batch]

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

    def _width(self, longest: Ids, start: int) -> int:
        """The length to which a batch is padded, if its first `start` tokens need no prefill."""
        return min(start + self._sizes.prefill_width(len(longest) - start), self.capacity)

    def _next_batch(self, waiting: Sequence[Ids]) -> list[Ids]:
        """Choose the longest of some texts, which are sorted so, and others that can be prefilled with it.

        A text that starts as one of the batch does is left for a later batch, which finds that start in the cache.
        """
        prefixes = self._prefixes
        longest, *others = waiting
        start = prefixes.known_length(longest)
        most = self._sizes.prefill_tokens // max(1, self._width(longest, start) - start)
        batch = [longest]
        for text in others:
            if len(batch) >= most:
                break
            shared = max(shared_length(text, other) for other in batch)
            is_alike = bool(text) and prefixes.known_length(text) == start
            if is_alike and not prefixes.is_worth_keeping(text[:shared], start):
                batch.append(text)
        return batch

    def _prefill(self, batch: Sequence[Ids], first: int) -> None:
        """Prefill a batch of texts, the longest first, into the rows from `first` on."""
        start = self._prefixes.known_length(batch[0])
        if start:
            for row, text in enumerate(batch, first):
                self._prefixes.restore(text, row)
        if start < len(batch[0]):
            ids = padded(batch, width=self._width(batch[0], start))
            self._decoder.prefill(ids, lengths(batch), first, self._sizes.prefill_chunk, start)
        for row, text in enumerate(batch, first):
            self._prefixes.keep(text, row)
