"""Tokenize a stream of passages in order, on every core once there is enough text to pay for the processes."""

import collections
import itertools
from collections.abc import Iterable, Iterator

from ctrl_ft.data.reading.passages import Passage, recut
from ctrl_ft.data.records.encoder import Encoded, Encoder
from ctrl_ft.runtime import machine
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.base import Tokenizer

BATCH_CHARACTERS = 500_000
SERIAL_BATCHES = 12  # Fewer are not worth starting processes for.
_WORTH_SENDING = 150  # Characters. Sending a shorter passage to a worker costs about as much as looking its words up.
_worker: dict[str, Encoder] = {}


def _start_worker(tokenizer: Tokenizer, settings: config.Text) -> None:
    _worker["encoder"] = Encoder(tokenizer, settings)


def _encode_in_worker(batch: list[Passage]) -> list[Encoded]:
    return _worker["encoder"](batch)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    """Group passages into lists of about `BATCH_CHARACTERS` characters."""
    batch = []
    size = 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.prompt) + len(passage.text)
        if size >= BATCH_CHARACTERS:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _encode_in_parallel(
    batches: Iterable[list[Passage]], tokenizer: Tokenizer, settings: config.Text
) -> Iterator[Encoded]:
    # Unlike multiprocessing, loky neither forks a process that holds TensorFlow nor runs the caller's script again.
    from joblib.externals import loky

    workers = machine.usable_cores()
    rules = config.Text(special_tokens=settings.special_tokens, document_separator=settings.document_separator)
    with loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=(tokenizer, rules)) as pool:
        pending: collections.deque[loky.Future] = collections.deque()
        for batch in batches:
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def encode(passages: Iterable[Passage], tokenizer: Tokenizer, settings: config.Text) -> Iterator[Encoded]:
    """Tokenize the passages, in order. The first batches show whether worker processes would be faster."""
    if not tokenizer.splits_before_space:
        passages = recut(passages, tokenizer.added)
    batches = _batches(passages)
    head = list(itertools.islice(batches, SERIAL_BATCHES))
    are_short = sum(map(len, head)) * _WORTH_SENDING > len(head) * BATCH_CHARACTERS
    batches = itertools.chain(head, batches)
    if len(head) < SERIAL_BATCHES or (are_short and tokenizer.caches_words):
        yield from itertools.chain.from_iterable(map(Encoder(tokenizer, settings), batches))
    else:
        yield from _encode_in_parallel(batches, tokenizer, settings)
