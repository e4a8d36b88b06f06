"""The longest run of each sample that stands verbatim in the training text, found in one pass over the records."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ctrl_ft.data.records import TRAIN, Records
from ctrl_ft.tokenizers.base import Ids

_BLOCK_TOKENS = 1_000_000
_BASE = np.uint64(0x9E3779B97F4A7C15)


def _blocks(training: Mapping[str, Records]) -> Iterator[list[Ids]]:
    """Records stay in order within a code, so a run that crosses from one into the next is found too."""
    block, size = [], 0
    for code, records in training.items():
        for record in records.stream(TRAIN, code):
            block.append(record.tokens)
            size += len(record.tokens)
            if size > _BLOCK_TOKENS:
                yield block
                block, size = [record.tokens], len(record.tokens)
        block.append(np.array([-1], np.int32))
    yield block


def longest_runs(samples: Sequence[Ids], training: Mapping[str, Records]) -> list[slice]:
    """Grow every run of the training text a token at a time, keeping those whose hash some sample shares."""
    longest = max(map(len, samples), default=0)
    table = np.full((len(samples), longest), -2, np.int64)
    for row, sample in zip(table, samples, strict=True):
        row[: len(sample)] = sample
    hashes = [(table + 3).astype(np.uint64)]  # hashes[n][sample, start] is that of the run of n + 1 tokens.
    for n in range(1, longest):
        hashes.append(hashes[-1][:, :-1] * _BASE + hashes[0][:, n:])

    runs = [slice(0, 0)] * len(samples)
    for block in _blocks(training):
        text = (np.concatenate([*block, np.full(longest, -1)]) + 3).astype(np.uint64)
        starts = np.arange(len(text) - longest)
        running = np.zeros(len(starts), np.uint64)
        for n, wanted in enumerate(hashes[:longest]):
            running = running * _BASE + text[starts + n]
            shared = np.isin(running, wanted)
            starts, running = starts[shared], running[shared]
            found = np.isin(wanted, running)
            for index in np.flatnonzero(found.any(axis=1)):
                if n >= runs[index].stop - runs[index].start:
                    start = int(found[index].argmax())
                    runs[index] = slice(start, start + n + 1)
    return runs
