"""The few sizes in which the pool is allocated. Every new shape costs a compilation, or memory in a library's pools."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Sizes:
    """Rows and capacities grow from their least by `factor` at a time."""

    least_rows: int
    most_rows: int
    least_capacity: int
    factor: int
    prefill_tokens: int  # Of several prompts, read together.
    prefill_chunk: int  # Attention over a long prompt holds this many rows of scores at once.
    compiled: bool

    def rows(self, needed: int) -> int:
        return self._grown(self.least_rows, needed)

    def capacity(self, needed: int, context: int) -> int:
        return min(self._grown(self.least_capacity, needed), context)

    def prefill_width(self, needed: int) -> int:
        """Round up to one of four sizes for each power of two."""
        step = max(4, 1 << needed.bit_length() >> 3)
        return -(-needed // step) * step

    def _grown(self, size: int, needed: int) -> int:
        while size < needed:
            size *= self.factor
        return size


# On a GPU, padding costs next to nothing, and compiling takes seconds. Tensor cores take rows in eights.
COMPILED = Sizes(
    least_rows=8, most_rows=128, least_capacity=256, factor=4, prefill_tokens=2048, prefill_chunk=1024, compiled=True
)
# On a CPU, only the rows in use are computed.
PLAIN = Sizes(
    least_rows=1, most_rows=64, least_capacity=32, factor=2, prefill_tokens=512, prefill_chunk=128, compiled=False
)
