"""Tokenize a stream of passages in order, on every core once there is enough text to pay for the processes."""

import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.passages import Passage, recut
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.base import Tokenizer

BATCH_CHARACTERS = 500_000
SERIAL_BATCHES = 12
_worker: dict[str, Tokenizer] = {}


class Encoded(NamedTuple):
    codes: Condition
    tokens: bytes  # int32, which crosses between processes much faster than many small arrays.
    prompt_length: int
    unknown_tokens: int
    digest: int
    ends_document: bool
    characters: int


def _encode(tokenizer: Tokenizer, passage: Passage) -> Encoded:
    try:
        parts = [tokenizer.encode(passage.prompt)] if passage.prompt else []
        parts.append(tokenizer.encode(passage.text, passage.continues or bool(passage.prompt)))
    except InputError as error:
        raise InputError(f"{passage.origin}: {error}") from None
    prompt_length = len(parts[0]) if passage.prompt else 0
    unknown = 0 if tokenizer.unknown is None else sum(int((part == tokenizer.unknown).sum()) for part in parts)
    if passage.ends_document and tokenizer.end_of_text is not None:
        parts.append(np.array([tokenizer.end_of_text], np.int32))
    words = " ".join(f"{passage.prompt} {passage.text}".split())  # Wrapped another way, it is the same text.
    digest = int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest(), signed=True)
    tokens = b"".join(part.tobytes() for part in parts)
    return Encoded(passage.codes, tokens, prompt_length, unknown, digest, passage.ends_document, len(passage.text))


def _start_worker(tokenizer: Tokenizer) -> None:
    _worker["tokenizer"] = tokenizer


def _encode_in_worker(batch: list[Passage]) -> list[Encoded]:
    return [_encode(_worker["tokenizer"], passage) for passage in batch]


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.prompt) + len(passage.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def encode(passages: Iterable[Passage], tokenizer: Tokenizer) -> Iterator[Encoded]:
    batches = _batches(passages if tokenizer.splits_before_space else recut(passages))
    head = list(itertools.islice(batches, SERIAL_BATCHES))
    if len(head) < SERIAL_BATCHES:
        yield from (_encode(tokenizer, passage) for batch in head for passage in batch)
        return

    # Unlike multiprocessing, loky neither forks a process that holds TensorFlow nor runs the caller's script again.
    from joblib.externals import loky

    workers = loky.cpu_count()
    with loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(tokenizer,)) as pool:
        pending: collections.deque[loky.Future] = collections.deque()
        for batch in itertools.chain(head, batches):
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()
