"""Go through passages twice. A pipe can be read only once, and memory may not hold them, so they wait in a file."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator

from ctrl_ft.data.reading.passages import Passage

_BATCH = 256  # Passages that are pickled at once.


def after_a_first_pass(passages: Iterable[Passage], look_at: Callable[[Passage], None]) -> Iterator[Passage]:
    """The same passages, once `look_at` has been called with every one of them."""
    with tempfile.TemporaryFile() as file:
        batches = 0
        batch = []
        for passage in passages:
            look_at(passage)
            batch.append(passage)
            if len(batch) == _BATCH:
                pickle.dump(batch, file)
                batches += 1
                batch = []
        file.seek(0)
        for _ in range(batches):
            yield from pickle.load(file)
        yield from batch
