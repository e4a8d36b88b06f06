"""Read a folder of records: TFRecord shards, a manifest, and an index that finds any token without a scan.

A record is a stretch of one document. The records of one code and split form a stream, and the index maps a
position in that stream to a place in a shard. It is SQLite, so neither writing nor reading holds it in memory.
A record with several codes is stored once, and is in the stream of each. There it lies beside the others that have the
same codes, so that those of a window can share one copy.

A code's name depends on the other columns' values, and so is known only at the end. Shards and index hold its key.

`writer.py` writes such a folder.
"""

import contextlib
import functools
import itertools
import math
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ctrl_ft.control.conditions import (
    Condition,
    columns_from_json,
    key_of,
    value_of,
)
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.privacy.lexicon import Lexicon
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers.base import Ids, Tokenizer
from ctrl_ft.tokenizers.layout import Spans
from ctrl_ft.tokenizers.taught import Taught

TRAIN = "train"
VALIDATION = "validation"
UNLABELLED = ""  # The stream of the records that have no code.
FEEDBACK_COLUMN = "feedback"  # It follows the others, where rated rows have codes of their own.
INDEX_FILE = "index.sqlite"
_PROMPTED_STRETCH = 1024  # Tokens that are searched for each prompt that is wanted.
_OTHER_FAKE_VALUES = 0.02  # The share by which an older release's fake values can change the count of tokens.


class Record(NamedTuple):
    """A stretch of one document as token ids, with its codes."""

    codes: Condition  # Names when it is read, and keys when it is written.
    tokens: Ids
    prompts: Spans = ()  # They do not count in the loss.
    position: int = 0  # Of its first token, in the stream that it was read from.

    def scored(self) -> np.ndarray:
        """Whether each token counts in the loss, as all do that are not in a prompt."""
        scored = np.ones(len(self.tokens), bool)
        for start, end in self.prompts:
            scored[start:end] = False
        return scored

    def answers(self) -> list[tuple[int, int]]:
        """The start and end of the answer that follows each prompt."""
        bounds = [*itertools.chain(*self.prompts), len(self.tokens)]
        return list(zip(bounds[1::2], bounds[2::2], strict=True))

    def exchange(self) -> tuple[Ids, Ids]:
        """The last prompt with all that comes before it, and its answer."""
        end = self.prompts[-1][1] if self.prompts else 0
        return self.tokens[:end], self.tokens[end:]


@dataclass
class CodeCounts:
    """How much text one code has, as the manifest stores it."""

    documents: int = 0
    tokens: int = 0
    unknown_tokens: int = 0
    duplicates: int = 0
    validation_tokens: int = 0
    train_records: int = 0
    validation_records: int = 0
    token: int | None = None  # In the original scripts' records, a code is this one word of the vocabulary.

    def tokens_in(self, split: str) -> int:
        return self.validation_tokens if split == VALIDATION else self.tokens - self.validation_tokens


def shard_name(split: str, number: int) -> str:
    return f"{split}-{number:05}.tfrecords"


def stored_prompts(prompts: Spans) -> list[int]:
    """The bounds of the prompts as a shard stores them: flattened, without the 0 at which the first is taken to start.

    If it starts later, an empty prompt comes before it.
    """
    bounds = [bound for span in prompts for bound in span]
    return bounds[1:] if bounds[:1] == [0] else [0, *bounds]


def _prompts_from(stored: Sequence[int]) -> Spans:
    """The prompts' spans, from what `stored_prompts` gave."""
    bounds = [0, *stored]
    return tuple((start, end) for start, end in zip(bounds[::2], bounds[1::2], strict=True) if end)


class Reader:
    """Reads records through the index, for one thread. The stack `opened` closes the shards that it opens."""

    def __init__(self, records: "Records", index: sqlite3.Connection, opened: contextlib.ExitStack) -> None:
        self._folder = records.folder
        self._keys = records.keys
        self._names = records.names
        self._index = index
        self._opened = opened
        self._shards: dict[str, BinaryIO] = {}

    def stream(self, split: str, code: str, position: int) -> Iterator[Record]:
        """Yield the record that holds the token at `position` of a code's stream, and those after it."""
        query = """SELECT position, shard, start, size, crc FROM records WHERE split = :split AND code = :code
            AND position >= (
                SELECT max(position) FROM records WHERE split = :split AND code = :code AND position <= :at
            ) ORDER BY position"""
        asked = {"split": split, "code": self._keys[code], "at": position}
        for first, shard, *place in self._index.execute(query, asked):
            feature = self._read(shard_name(split, shard), *place).features.feature
            tokens = np.frombuffer(feature["tokens"].bytes_list.value[0], "<i4")
            codes = tuple(self._names[key.decode()] for key in feature["code"].bytes_list.value)
            prompts = _prompts_from(feature["prompt_length"].int64_list.value)
            yield Record(codes, tokens, prompts, first)

    def conditions(self) -> Iterator[Condition]:
        """Each set of several codes that the training text has."""
        for (keys,) in self._index.execute("SELECT codes FROM conditions"):
            yield tuple(self._names[key] for key in keys.split("\n"))

    def _read(self, shard: str, start: int, size: int, crc: int) -> Any:
        """Read the `tf.train.Example` at this place in a shard, and raise if its checksum is wrong."""
        if shard not in self._shards:
            self._shards[shard] = self._opened.enter_context((self._folder / shard).open("rb"))
        self._shards[shard].seek(start)
        data = self._shards[shard].read(size)
        if zlib.crc32(data) != crc:
            path = self._folder / shard
            raise InputError(f"{path} is damaged near byte {start:,}. Copy it again, or build the records again.")
        return import_tensorflow().train.Example.FromString(data)


class Records:
    """A folder of records, opened for reading. With `keep_names`, it withholds no names from training."""

    replayed: frozenset[str] = frozenset()  # The codes whose text is there only so that they are not forgotten.

    def __init__(self, folder: Path, keep_names: bool = False) -> None:
        if not formats.RECORDS.is_in(folder):
            problem = f"has no {formats.RECORDS.file}" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {problem}. Pass a folder that build_records wrote, or use {flag('input')}.")
        self.folder = folder
        self.manifest = formats.RECORDS.read(folder)
        self.codes = {code: CodeCounts(**counts) for code, counts in self.manifest["codes"].items()}
        self.fingerprint: str = self.manifest["fingerprint"]
        self.taught = Taught.from_json(self.manifest["taught"])
        stored_lexicon = None if keep_names else self.manifest["lexicon"]
        self.lexicon = Lexicon.from_json(stored_lexicon) if stored_lexicon else None
        unlabelled = self.manifest["unlabelled"]
        self.streams: dict[str, CodeCounts] = dict(self.codes)
        if unlabelled:
            self.streams[UNLABELLED] = CodeCounts(**unlabelled)
        self.columns = columns_from_json(self.manifest["columns"])
        self.keys = {name: name for name in self.streams}
        for index, (title, column) in enumerate(self.columns.items()):
            for code in column.codes:
                self.keys[code] = key_of(index, value_of(title, code))
        self.names = {key: name for name, key in self.keys.items()}
        shards = itertools.chain.from_iterable(self.manifest["shards"].values())
        missing = [name for name in (INDEX_FILE, *shards) if not (folder / name).is_file()]
        if missing:
            raise InputError(f"{folder} lacks {missing[0]}. Copy the whole folder again, or build it again.")

    @property
    def competing(self) -> list[tuple[str, ...]]:
        """The groups of competing codes: one for each column, or a single one if there are no columns."""
        groups = [column.codes for column in self.columns.values() if column.codes]
        return groups or [tuple(self.codes)]

    @property
    def without_replay(self) -> "Records":
        """The run's own records, without any that are mixed in for replay. A plain folder has none of those."""
        return self

    @property
    def has_pairs(self) -> bool:
        """Whether the texts have prompts. For rewriting, those are their sources, and no teacher is needed."""
        return self.without_replay.taught.form == "prompts"

    def withholds_names(self, stream: str) -> bool:
        """Whether rare names in this stream are withheld from training."""
        return self.lexicon is not None

    @functools.cached_property
    def overlap(self) -> float:
        """The mean number of streams that hold a training token. It is above 1 where records have several codes."""
        total = sum(counts.tokens_in(TRAIN) for counts in self.streams.values())
        return float(total / self.manifest["train_tokens"]) if total else 1.0

    def has_same_text_as(self, stored: "Records") -> bool:
        """Whether these records were built from the same text as `stored`.

        Records in an older format were laid out in another way, so for those only the counts are compared.
        """
        if self.fingerprint == stored.fingerprint:
            return True
        version = files.read_json(stored.folder / formats.RECORDS.file)["format_version"]
        if version == formats.RECORDS.version or len(self.codes) != len(stored.codes):
            return False
        documents, tokens = self._sorted_counts()
        old_documents, old_tokens = stored._sorted_counts()
        tolerance = _OTHER_FAKE_VALUES if stored.manifest.get("has_stand_ins") else 0
        has_prompts = bool(self.manifest["prompted_lengths"])
        return np.array_equal(documents, old_documents) and (has_prompts or np.allclose(tokens, old_tokens, tolerance))

    def _sorted_counts(self) -> np.ndarray:
        """Each code's documents and tokens, `[2, codes]`, in an order that does not depend on the codes' names."""
        return np.transpose(sorted((counts.documents, counts.tokens) for counts in self.codes.values()))

    def require_tokenizer(self, tokenizer: Tokenizer, model: str) -> None:
        """Raise unless the records were made with this tokenizer. `model` is its model's name, for the message."""
        stored = self.manifest["tokenizer"], self.manifest.get("tokenizer_rules", tokenizer.rules)
        if stored != (tokenizer.fingerprint, tokenizer.rules):
            raise InputError(
                f"{self.folder} was made with another tokenizer than that of {model}. "
                f"Build the records again with {flag('model', model)}."
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        """Open a reader for one thread. Share it over a whole batch, since opening costs more than reading a row."""
        uri = f"{(self.folder / INDEX_FILE).absolute().as_uri()}?immutable=1"
        try:
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as index, contextlib.ExitStack() as opened:
                yield Reader(self, index, opened)
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.folder / INDEX_FILE} is damaged ({error}). Build the records again.") from None

    def stream(self, split: str, code: str, position: int = 0) -> Iterator[Record]:
        """Yield a code's records, from the one that holds the token at `position`, through a reader of their own."""
        with self.reading() as reader:
            yield from reader.stream(split, code, position)

    def each(self, split: str) -> Iterator[Record]:
        """Yield every record of a split once, though one with several codes is in the stream of each."""
        for name in self.streams:
            for record in self.stream(split, name):
                if not record.codes or record.codes[0] == name:
                    yield record

    def exchanges(self, code: str, count: int) -> list[tuple[Ids, Ids]]:
        """Some held-out prompts, each with its answer. Where nothing is held out, they are from the training text."""
        split = VALIDATION if self.codes[code].validation_tokens else TRAIN
        pieces = self.sample(split, code, count, _PROMPTED_STRETCH) if self.manifest["prompted_lengths"] else []
        prompted = [piece.exchange() for piece in pieces if piece.prompts]
        stride = max(1, len(prompted) // count)
        return prompted[::stride][:count]

    def conditions(self) -> Iterator[Condition]:
        """Each set of several codes that the training text has."""
        if self.columns:
            with self.reading() as reader:
                yield from reader.conditions()

    def sample(self, split: str, code: str, count: int, length: int) -> list[Record]:
        """Sample a code's texts: those that begin in `count` stretches of `length` tokens, spread over its stream.

        A short or prompted record stays whole. A long one gives passages of that length, and no leftover.
        """
        total = self.streams[code].tokens_in(split)
        stride = max(length, total // count)
        starts = range(0, total, stride)[:count]
        pieces = []
        with self.reading() as reader:
            for start in starts:
                for record in reader.stream(split, code, start):
                    if record.position >= start + length:
                        break
                    if len(record.tokens) <= length or record.prompts:
                        if record.position >= start:
                            pieces.append(record)
                        continue
                    at = max(0, math.ceil((start - record.position) / length)) * length
                    if at + length <= len(record.tokens):
                        pieces.append(Record(record.codes, record.tokens[at : at + length]))
        return pieces
