"""The few sizes in which the pool is allocated. Every new shape costs a compilation, or memory in a library's pools."""

import math
from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """The shapes that a KV cache and its prefills may take. Rows and capacities grow from their least by `factor`."""

    least_rows: int
    most_rows: int
    least_capacity: int  # Tokens in a row.
    factor: int
    prefill_tokens: int  # Over several prompts that are prefilled together.
    prefill_chunk: int  # Attention over a long prompt holds this many rows of scores at once.
    compiled: bool  # Whether XLA compiles the decoder for each size.
    shrinks: bool  # Whether rows get shorter when they can. That pays only where every slot of a row costs time.

    def rows(self, needed: int) -> int:
        """Round a number of rows up to an allowed size."""
        return self._grown(self.least_rows, needed)

    def capacity(self, needed: int, context: int) -> int:
        """Round a row's length in tokens up to an allowed size, but not past the model's context."""
        return min(self._grown(self.least_capacity, needed), context)

    def prefill_width(self, needed: int) -> int:
        """Round a prompt's length up to one of four sizes for each power of two."""
        next_power_of_two = 1 << needed.bit_length()
        step = max(4, next_power_of_two // 8)
        return math.ceil(needed / step) * step

    def _grown(self, size: int, needed: int) -> int:
        while size < needed:
            size *= self.factor
        return size


# On a GPU, padding costs next to nothing, and compiling takes seconds. Tensor cores take rows in eights.
COMPILED = Sizes(
    least_rows=8,
    most_rows=128,
    least_capacity=256,
    factor=4,
    prefill_tokens=2048,
    prefill_chunk=1024,
    compiled=True,
    shrinks=False,
)
# On a CPU, only the rows in use are computed. More of them at once are no faster, since the cache must be copied.
PLAIN = Sizes(
    least_rows=1,
    most_rows=32,
    least_capacity=32,
    factor=2,
    prefill_tokens=512,
    prefill_chunk=128,
    compiled=False,
    shrinks=True,
)
# With LiteRT the cache is never copied, and is read only as far as the longest text.
IN_LITERT = replace(PLAIN, most_rows=64, shrinks=False)
