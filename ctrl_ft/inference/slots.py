"""Which row of the pool holds which request, as requests join, leave and slide their windows."""

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ctrl_ft.inference.decoder import Decoder
from ctrl_ft.inference.padding import lengths, padded
from ctrl_ft.inference.sizes import Sizes
from ctrl_ft.model.architecture import Architecture


def numbers_kept(architecture: Architecture) -> tuple[int, int]:
    """What the pool holds for each token, and for each row whatever its length."""
    shapes = [shape for block in architecture.blocks for shape in architecture.states(block)]
    of_a_token = sum(heads * width for heads, length, width in shapes if length is None)
    return max(1, of_a_token), sum(heads * (length or 0) * width for heads, length, width in shapes)


class Slots:
    """The rows in use are the first ones. A request that joins takes the next, and nobody else's is copied."""

    def __init__(self, decoder: Decoder, sizes: Sizes, architecture: Architecture, most_tokens: int) -> None:
        self._decoder, self._sizes, self._context, self._most_tokens = decoder, sizes, architecture.context, most_tokens
        of_a_token, of_a_row = numbers_kept(architecture)
        self._running = math.ceil(2 * of_a_row / of_a_token)  # A row's states, in float32, as so many tokens.
        self.keys: list[Hashable] = []
        self.rows = self.capacity = 0

    def _size(self, rows: int, length: int) -> tuple[int, int]:
        return self._sizes.rows(rows), self._sizes.capacity(length, self._context)

    def fits(self, rows: int, length: int) -> bool:
        held, capacity = self._size(rows, length)
        return rows <= self._sizes.most_rows and held * (capacity + self._running) <= self._most_tokens

    def release(self) -> None:
        self.keys, self.rows, self.capacity = [], 0, 0
        self._decoder.pool.resize(0, 0)

    def arrange(self, windows: Mapping[Hashable, Sequence[int]], steps: int) -> None:
        """Give each key a row that holds all of its window but the last token, with room for `steps` more."""
        self._close_gaps(windows)
        rows, capacity = self._size(len(windows), max(map(len, windows.values())) + steps - 1)
        # Shrinking would copy the pool, and on a GPU compile anew. On a CPU, every slot of a row costs time.
        kept = max(rows, self.rows), max(capacity, self.capacity) if self._sizes.compiled else capacity
        size = kept if kept[0] * (kept[1] + self._running) <= self._most_tokens else (rows, capacity)
        if size != (self.rows, self.capacity):
            self._decoder.pool.resize(*size)
            self.rows, self.capacity = size

        by_text: dict[tuple[int, ...], list[Hashable]] = {}  # Samples of one prompt share its prefill.
        for key in itertools.filterfalse(set(self.keys).__contains__, windows):
            by_text.setdefault(tuple(windows[key][:-1]), []).append(key)
        texts, first = sorted(by_text, key=len, reverse=True), len(self.keys)
        self._prefill(texts, first)
        twins = [(row, key) for row, text in enumerate(texts, first) for key in by_text[text][1:]]
        self._copy([row for row, _ in twins], range(first + len(texts), len(windows)))
        self.keys += [*(by_text[text][0] for text in texts), *(key for _, key in twins)]

    def _close_gaps(self, staying: Mapping[Hashable, object]) -> None:
        """The last rows take the places of those that have left."""
        count = sum(key in staying for key in self.keys)
        gaps = [row for row, key in enumerate(self.keys[:count]) if key not in staying]
        last = [row for row, key in enumerate(self.keys[count:], count) if key in staying]
        self._copy(last, gaps)
        for gap, row in zip(gaps, last, strict=True):
            self.keys[gap] = self.keys[row]
        del self.keys[count:]

    def _copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        if sources:
            self._decoder.pool.copy(np.array(sources, np.int32), np.array(targets, np.int32))

    def _prefill(self, texts: Sequence[Sequence[int]], first: int) -> None:
        """The longest come first, and go in groups of bounded size."""
        at = 0
        while at < len(texts) and texts[at]:
            width = min(self._sizes.prefill_width(len(texts[at])), self.capacity)
            group = texts[at : at + max(1, self._sizes.prefill_tokens // width)]
            self._decoder.prefill(padded(group, width=width), lengths(group), first + at, self._sizes.prefill_chunk)
            at += len(group)
