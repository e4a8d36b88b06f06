"""Which row of the KV cache holds which request, as requests join, leave and slide their windows."""

import functools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from ctrl_ft.inference.decoder import Decoder, Tensors
from ctrl_ft.inference.padding import lengths, padded
from ctrl_ft.inference.sizes import Sizes

_PREFILL_TOKENS = 2048


class Slots:
    def __init__(self, decoder: Decoder, sizes: Sizes, context: int) -> None:
        self._decoder, self._sizes, self._context = decoder, sizes, context
        self._keys: list[Hashable] = []
        self.cache: Tensors = []
        self.rows = self.capacity = 0

    def arrange(self, windows: Mapping[Hashable, Sequence[int]], steps: int) -> None:
        """Give each key a row, in order, that holds all of its window but the last token, with room for `steps` more.

        A key that had a row keeps what is in it, and the others are prefilled.
        """
        rows = self._sizes.rows(len(windows))
        capacity = self._sizes.capacity(max(map(len, windows.values())) + steps - 1, self._context)
        if self._sizes.compiled:  # A smaller size would save less than it costs to compile.
            rows, capacity = max(rows, self.rows), max(capacity, self.capacity)
        if (list(windows), rows, capacity) == (self._keys, self.rows, self.capacity):
            return

        places = {key: place for place, key in enumerate(self._keys) if key in windows}
        parts, first_fresh = ([self.cache], self.rows) if places else ([], 0)
        self.cache = []
        fresh: dict[tuple[int, ...], int] = {}  # Samples of one prompt share its prefill.
        for key, window in windows.items():
            if key not in places:
                places[key] = first_fresh + fresh.setdefault(tuple(window[:-1]), len(fresh))
        whole = functools.reduce(self._decoder.join, parts + self._prefill(list(fresh)))
        order = np.resize(np.array([places[key] for key in windows], np.int32), rows)
        self.cache = self._decoder.resize(whole, order, capacity)
        self._keys, self.rows, self.capacity = list(windows), rows, capacity

    def _prefill(self, texts: Sequence[Sequence[int]]) -> list[Tensors]:
        """Caches with a row for each text, in groups of bounded size and of a few lengths."""
        length = min(1 << (max([1, *map(len, texts)]) - 1).bit_length(), self._context)
        count, chunk = max(1, _PREFILL_TOKENS // length), self._sizes.prefill_chunk
        groups = (texts[at : at + count] for at in range(0, len(texts), count))
        return [self._decoder.prefill(padded(group, width=length), lengths(group), chunk) for group in groups]
