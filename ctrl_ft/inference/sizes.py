"""The few sizes in which a cache is allocated. Every new shape costs a compilation, or memory in a library's pools."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """Rows and capacities grow from their least by `factor` at a time."""

    least_rows: int
    least_capacity: int
    factor: int
    prefill_chunk: int  # Attention over a long prompt holds this many rows of scores at once.
    compiled: bool

    def rows(self, needed: int) -> int:
        return self._grown(self.least_rows, needed) if self.compiled else needed

    def capacity(self, needed: int, context: int) -> int:
        return min(self._grown(self.least_capacity, needed), context)

    def _grown(self, size: int, needed: int) -> int:
        while size < needed:
            size *= self.factor
        return size


# On a GPU, padding costs next to nothing, and compiling takes seconds.
COMPILED = Sizes(4, 256, 4, 1024, compiled=True)
# On a CPU, every row costs its share, and XLA would speed up only a single one.
PLAIN = Sizes(1, 32, 2, 128, compiled=False)
