"""Tokenize a stream of passages in order, on every core once there is enough text to pay for the processes."""

import array
import collections
import hashlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ctrl_ft.control.conditions import Condition
from ctrl_ft.data.passages import Passage, recut
from ctrl_ft.messages.errors import InputError
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.chat import Chat, Spans

BATCH_CHARACTERS = 500_000
SERIAL_BATCHES = 12
_WORTH_SENDING = 150  # Characters. Sending a shorter passage to a worker costs about as much as looking its words up.
_worker: dict[str, "_Encoder"] = {}


class Encoded(NamedTuple):
    codes: Condition
    tokens: bytes  # int32, which crosses between processes much faster than many small arrays.
    prompts: Spans
    unknown_tokens: int
    digest: int
    ends_document: bool
    characters: int


class _Encoder:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._chat = tokenizer, Chat(tokenizer)
        self._end = [] if tokenizer.end_of_text is None else [tokenizer.end_of_text]

    def _ids(self, passage: Passage) -> tuple[list[int], Spans]:
        if passage.turns:
            ids, prompts = self._chat.encode(passage.turns)
            return (ids if ids[-1:] == self._end else ids + self._end), prompts
        prompt = self._tokenizer.encode(passage.prompt).tolist() if passage.prompt else []
        text = self._tokenizer.encode(passage.text, passage.continues or bool(passage.prompt)).tolist()
        return prompt + text + self._end * passage.ends_document, ((0, len(prompt)),) if prompt else ()

    def _one(self, passage: Passage) -> Encoded:
        try:
            ids, prompts = self._ids(passage)
        except InputError as error:
            raise InputError(f"{passage.origin}: {error}") from None
        unknown = 0 if self._tokenizer.unknown is None else ids.count(self._tokenizer.unknown)
        words = " ".join(f"{passage.prompt} {passage.text}".split())  # Wrapped another way, it is the same text.
        digest = int.from_bytes(hashlib.blake2b(words.encode(), digest_size=8).digest(), signed=True)
        tokens = array.array("i", ids).tobytes()
        return Encoded(passage.codes, tokens, prompts, unknown, digest, passage.ends_document, len(passage.text))

    def __call__(self, batch: list[Passage]) -> list[Encoded]:
        return list(map(self._one, batch))


def _start_worker(tokenizer: Tokenizer) -> None:
    _worker["encoder"] = _Encoder(tokenizer)


def _encode_in_worker(batch: list[Passage]) -> list[Encoded]:
    return _worker["encoder"](batch)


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
    are_short = sum(map(len, head)) * _WORTH_SENDING > len(head) * BATCH_CHARACTERS
    if len(head) < SERIAL_BATCHES or (are_short and tokenizer.caches_words):
        yield from itertools.chain.from_iterable(map(_Encoder(tokenizer), itertools.chain(head, batches)))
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
