"""A folder of records: TFRecord shards, a manifest, and an index that finds any token without a scan.

A record is a stretch of one document. The records of one code and split form a stream, and the index maps a
position in that stream to a place in a shard. It is SQLite, so neither writing nor reading holds it in memory.
A record with several codes is stored once, and is in the stream of each. There it lies beside the others that have the
same codes, so that those of a window can share one copy.

A code's name depends on the other columns' values, and so is known only at the end. Shards and index hold its key.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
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
    Column,
    Condition,
    column_and_value,
    columns_from_json,
    key_of,
    name_codes,
    span_of,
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
_PROMPTED_STRETCH = 1024  # Tokens that are searched for each prompt that is wanted.
_INDEX = "index.sqlite"
_INDEXED_AT_ONCE = 1024  # Rows.
_OTHER_FAKE_VALUES = 0.02  # The share by which an older release's fake values can change the count of tokens.
SHARD_BYTES = 128_000_000
_HEADER = 12  # Bytes before each TFRecord: its length, and the checksum of that.
_FOOTER = 4  # Bytes after it: its checksum.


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


def _shard(split: str, number: int) -> str:
    return f"{split}-{number:05}.tfrecords"


def _stored_prompts(prompts: Spans) -> list[int]:
    """The bounds of the prompts as a shard stores them: flattened, without the 0 at which the first is taken to start.

    If it starts later, an empty prompt comes before it.
    """
    bounds = [bound for span in prompts for bound in span]
    return bounds[1:] if bounds[:1] == [0] else [0, *bounds]


def _prompts_from(stored: Sequence[int]) -> Spans:
    """The prompts' spans, from what `_stored_prompts` gave."""
    bounds = [0, *stored]
    return tuple((start, end) for start, end in zip(bounds[::2], bounds[1::2], strict=True) if end)


@dataclass
class _OpenShard:
    writer: Any
    number: int
    size: int = 0  # Bytes so far.


class Writer:
    """Writes the shards and the index of a new folder of records, and counts what goes into its manifest."""

    def __init__(self, folder: Path, columns: Sequence[str]) -> None:
        self.counts: dict[str, CodeCounts] = collections.defaultdict(CodeCounts)  # By key.
        self.taught = Taught()
        self.lexicon: Lexicon | None = None
        self.number_columns = set[str]()
        self._columns = columns
        self._most_codes = collections.Counter[int]()  # For each column, the most that one record has of it.
        self._train_tokens = 0
        self._prompted_lengths = collections.Counter[int]()
        self._tf = import_tensorflow()
        self._folder = folder
        self._open: dict[str, _OpenShard] = {}  # By split.
        self._template = functools.lru_cache(self._new_template)
        self._unindexed: list[tuple[str | int, ...]] = []
        self._digest = hashlib.sha256()
        self._index = sqlite3.connect(folder / _INDEX)
        self._index.executescript(
            """PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
            CREATE TABLE records (split TEXT, code TEXT, position INT, shard INT, start INT, size INT, crc INT,
                                  PRIMARY KEY (split, code, position)) WITHOUT ROWID;
            CREATE TEMPORARY TABLE unsorted (split, code, position, shard, start, size, crc, codes, tokens);
            CREATE TABLE conditions (codes TEXT PRIMARY KEY) WITHOUT ROWID;"""
        )

    def _new_template(self, codes: Condition, prompts: Spans) -> tuple[Any, list[bytes]]:
        """A reusable `tf.train.Example` with these codes and prompts, and the list in it that takes the tokens.

        Making one costs more than all else that a short record needs.
        """
        example = self._tf.train.Example()
        feature = example.features.feature
        feature["code"].bytes_list.value.extend(key.encode() for key in codes)
        feature["tokens"].bytes_list.value.append(b"")
        feature["prompt_length"].int64_list.value.extend(_stored_prompts(prompts))
        return example, feature["tokens"].bytes_list.value

    def _shard_with_room(self, split: str) -> _OpenShard:
        """The split's open shard, or the next one if that is full."""
        shard = self._open.get(split)
        if shard and shard.size < SHARD_BYTES:
            return shard
        number = 0
        if shard:
            shard.writer.close()
            number = shard.number + 1
        writer = self._tf.io.TFRecordWriter(str(self._folder / _shard(split, number)))
        self._open[split] = _OpenShard(writer, number)
        return self._open[split]

    def add(self, split: str, record: Record) -> None:
        """Write a record once, and index it in the stream of each of its codes, which are given as keys."""
        example, tokens = self._template(record.codes, record.prompts)
        tokens[0] = np.asarray(record.tokens, "<i4").tobytes()
        data = example.SerializeToString(deterministic=True)

        shard = self._shard_with_room(split)
        shard.writer.write(data)
        place = shard.number, shard.size + _HEADER, len(data), zlib.crc32(data)
        shard.size += _HEADER + len(data) + _FOOTER

        length = len(record.tokens)
        codes = "\n".join(record.codes)
        for key in record.codes or [UNLABELLED]:
            counts = self.counts[key]
            self._unindexed.append((split, key, counts.tokens_in(split), *place, codes, length))
            counts.tokens += length
            if split == VALIDATION:
                counts.validation_tokens += length
                counts.validation_records += 1
            else:
                counts.train_records += 1
        if split == TRAIN:
            self._train_tokens += length
        if record.prompts:
            self._prompted_lengths[length] += 1
        if len(record.codes) > 1:
            self._most_codes |= collections.Counter(column_and_value(key)[0] for key in record.codes)
            if split == TRAIN:
                self._index.execute("INSERT OR IGNORE INTO conditions VALUES (?)", [codes])
        if len(self._unindexed) >= _INDEXED_AT_ONCE:
            self._update_index()

    def _update_index(self) -> None:
        """Move the waiting rows into the index, and add them to the fingerprint."""
        rows = self._unindexed
        self._unindexed = []
        self._index.executemany("INSERT INTO unsorted VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
        self._digest.update("".join(repr(row[:-2]) for row in rows).encode())

    def require_training_text(self, has_own_validation: bool = False) -> None:
        """Raise unless there is a code, and each code has some text to train on."""
        if not any(self.counts):
            raise InputError(f"No row has a code. Check that {flag('code_column')} names the column of labels.")
        untrained = [key for key, counts in self.counts.items() if key and not counts.tokens_in(TRAIN)]
        if not untrained:
            return
        _, code = column_and_value(untrained[0])
        if has_own_validation:
            raise InputError(
                f"{flag('validation_input')} has the code {code}, and {flag('input')} has not. Check its spelling."
            )
        raise InputError(
            f"All the text of {code} repeats text that another code holds out for validation, so none is "
            f"left to train on. Give it text of its own, or pass {flag('validation_fraction', 0)}."
        )

    def close(self) -> None:
        """Close the shards and finish the index, in which a stream's records with the same codes lie together."""
        for shard in self._open.values():
            shard.writer.close()
        self._update_index()
        self._index.execute(
            """INSERT INTO records SELECT split, code,
                sum(tokens) OVER (PARTITION BY split, code ORDER BY codes, position ROWS UNBOUNDED PRECEDING) - tokens,
                shard, start, size, crc FROM unsorted"""
        )
        self._index.commit()
        self._index.close()

    def manifest(self) -> dict[str, Any]:
        """What the manifest says of the records that were written. This is where codes get their names."""
        labels = sorted(column_and_value(key) for key in self.counts if key)
        titles = list(self._columns)
        if any(at >= len(titles) for at, _ in labels):
            titles.append(FEEDBACK_COLUMN)
        values = {title: [value for at, value in labels if at == index] for index, title in enumerate(titles)}
        names = name_codes(values, self.number_columns)
        spans = {title: span_of(names[title]) for title in self.number_columns}
        columns = {
            title: vars(Column(tuple(names[title].values()), self._most_codes[at] or 1, spans.get(title, ())))
            for at, title in enumerate(names)
        }
        has_multiple_attributes = self._most_codes or len(columns) > 1
        shards = {
            split: [_shard(split, number) for number in range(self._open[split].number + 1)]
            for split in sorted(self._open)
        }
        counts = {key: dataclasses.asdict(count) for key, count in self.counts.items()}
        return {
            "fingerprint": self._digest.hexdigest()[:16],
            "shards": shards,
            "codes": {names[titles[at]][value]: counts[key_of(at, value)] for at, value in labels},
            "columns": columns if has_multiple_attributes else {},
            "unlabelled": counts.get(UNLABELLED),
            "train_tokens": self._train_tokens,
            "prompted_lengths": sorted(self._prompted_lengths.items()),
            "taught": dataclasses.asdict(self.taught),
            "lexicon": self.lexicon.to_json() if self.lexicon else None,
        }


@contextlib.contextmanager
def writing(path: Path, tokenizer: Tokenizer, columns: Sequence[str], **notes: Any) -> Iterator[Writer]:
    """Yield a writer for a new folder of records, and then write its tokenizer and its manifest, with the `notes`."""
    with files.new_folder(path) as folder:
        try:
            with contextlib.closing(Writer(folder, columns)) as writer:
                yield writer
        except (import_tensorflow().errors.OpError, sqlite3.OperationalError) as error:
            raise OSError(f"Cannot write {path} ({getattr(error, 'message', error)})") from None
        if tokenizer.kind != "ctrl":  # CTRL's files are larger than most people's records.
            tokenizer.save(folder)
        about = {"tokenizer": tokenizer.fingerprint, "tokenizer_rules": tokenizer.rules, **notes}
        formats.RECORDS.write(folder, about | writer.manifest())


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
            feature = self._read(_shard(split, shard), *place).features.feature
            tokens = np.frombuffer(feature["tokens"].bytes_list.value[0], "<i4")
            codes = tuple(self._names[key.decode()] for key in feature["code"].bytes_list.value)
            prompts = _prompts_from(feature["prompt_length"].int64_list.value)
            yield Record(codes, tokens, prompts, first)

    def conditions(self) -> Iterator[Condition]:
        """Each set of several codes that the training text has."""
        for (keys,) in self._index.execute("SELECT codes FROM conditions"):
            yield tuple(self._names[key] for key in keys.split("\n"))

    def _read(self, shard: str, start: int, size: int, crc: int) -> Any:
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
        missing = [name for name in (_INDEX, *shards) if not (folder / name).is_file()]
        if missing:
            raise InputError(f"{folder} lacks {missing[0]}. Copy the whole folder again, or build it again.")

    @property
    def rivals(self) -> list[tuple[str, ...]]:
        """The groups of competing codes: one for each column, or a single one if there are no columns."""
        return [column.codes for column in self.columns.values() if column.codes] or [tuple(self.codes)]

    @property
    def without_replay(self) -> "Records":
        return self

    def withholds_names(self, stream: str) -> bool:
        """Whether rare names in this stream are withheld from training."""
        return self.lexicon is not None

    @functools.cached_property
    def overlap(self) -> float:
        """In how many streams a token of the training text is, on average."""
        total = sum(counts.tokens_in(TRAIN) for counts in self.streams.values())
        return float(total / self.manifest["train_tokens"]) if total else 1.0

    def holds_the_text_of(self, stored: "Records") -> bool:
        """Whether these records were built from the same text as `stored`.

        Records in an older format were laid out in another way, so for those only the counts are compared.
        """
        if self.fingerprint == stored.fingerprint:
            return True
        version = files.read_json(stored.folder / formats.RECORDS.file)["format_version"]
        if version == formats.RECORDS.version or len(self.codes) != len(stored.codes):
            return False
        documents, tokens = np.transpose(sorted((each.documents, each.tokens) for each in self.codes.values()))
        old_documents, old_tokens = np.transpose(sorted((old.documents, old.tokens) for old in stored.codes.values()))
        tolerance = _OTHER_FAKE_VALUES if stored.manifest.get("has_stand_ins") else 0
        has_prompts = bool(self.manifest["prompted_lengths"])
        return np.array_equal(documents, old_documents) and (has_prompts or np.allclose(tokens, old_tokens, tolerance))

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
        uri = f"{(self.folder / _INDEX).absolute().as_uri()}?immutable=1"
        try:
            with contextlib.closing(sqlite3.connect(uri, uri=True)) as index, contextlib.ExitStack() as opened:
                yield Reader(self, index, opened)
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.folder / _INDEX} is damaged ({error}). Build the records again.") from None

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
        return prompted[:: max(1, len(prompted) // count)][:count]

    def conditions(self) -> Iterator[Condition]:
        """Each set of several codes that the training text has."""
        if self.columns:
            with self.reading() as reader:
                yield from reader.conditions()

    def sample(self, split: str, code: str, count: int, length: int) -> list[Record]:
        """The texts that begin in `count` stretches of `length` tokens, spread over a stream.

        A short or prompted record stays whole. A long one gives passages of that length, and no leftover.
        """
        total = self.streams[code].tokens_in(split)
        starts = range(0, total, max(length, total // count))[:count]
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
