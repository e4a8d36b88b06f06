"""A folder of records: TFRecord shards, a manifest, and an index that finds any token without a scan.

A record is a stretch of one document. The records of one code and split form a stream, and the index maps a
position in that stream to a place in a shard. It is SQLite, so neither writing nor reading holds it in memory.
"""

import contextlib
import dataclasses
import hashlib
import sqlite3
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers.base import Ids, Tokenizer

TRAIN, VALIDATION = "train", "validation"
_INDEX = "index.sqlite"
SHARD_BYTES = 128_000_000
_HEADER, _FOOTER = 12, 4  # TFRecord's framing: a length and its checksum before, a checksum after.


class Record(NamedTuple):
    code: str
    tokens: Ids
    prompt_length: int = 0  # This many tokens at the start do not count in the loss.
    position: int = 0


@dataclass
class CodeCounts:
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


class Writer:
    def __init__(self, folder: Path) -> None:
        self.counts: dict[str, CodeCounts] = {}
        self._tf = import_tensorflow()
        self._folder = folder
        self._open: dict[str, tuple[Any, int, int]] = {}  # For each split: a writer, its number, its bytes so far.
        self._digest = hashlib.sha256()
        self._index = sqlite3.connect(folder / _INDEX)
        self._index.executescript(
            """PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF;
            CREATE TABLE records (split TEXT, code TEXT, position INT, shard INT, start INT, size INT, crc INT,
                                  PRIMARY KEY (split, code, position)) WITHOUT ROWID;"""
        )

    def add(self, split: str, record: Record) -> None:
        example = self._tf.train.Example()
        feature = example.features.feature
        feature["code"].bytes_list.value.append(record.code.encode())
        feature["tokens"].bytes_list.value.append(record.tokens.astype("<i4").tobytes())
        feature["prompt_length"].int64_list.value.append(record.prompt_length)
        data = example.SerializeToString(deterministic=True)

        writer, number, written = self._open.get(split, (None, -1, SHARD_BYTES))
        if written >= SHARD_BYTES:
            if writer:
                writer.close()
            number, written = number + 1, 0
            writer = self._tf.io.TFRecordWriter(str(self._folder / _shard(split, number)))
        writer.write(data)
        self._open[split] = writer, number, written + _HEADER + len(data) + _FOOTER

        counts = self.counts.setdefault(record.code, CodeCounts())
        row = split, record.code, counts.tokens_in(split), number, written + _HEADER, len(data), zlib.crc32(data)
        self._index.execute("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?)", row)
        self._digest.update(repr(row).encode())
        counts.tokens += len(record.tokens)
        if split == VALIDATION:
            counts.validation_tokens += len(record.tokens)
            counts.validation_records += 1
        else:
            counts.train_records += 1

    def require_training_text(self, has_own_validation: bool = False) -> None:
        for code in (code for code, counts in self.counts.items() if not counts.tokens_in(TRAIN)):
            if has_own_validation:
                raise InputError(f"--validation_input has the code {code}, and --input has not. Check its spelling.")
            raise InputError(
                f"All the text of {code} repeats text that another code holds out for validation, so none is "
                "left to train on. Give it text of its own, or pass --validation_fraction 0."
            )

    def close(self) -> None:
        for writer, _, _ in self._open.values():
            writer.close()
        self._index.commit()
        self._index.close()

    def manifest(self) -> dict[str, Any]:
        return {
            "fingerprint": self._digest.hexdigest()[:16],
            "shards": {s: [_shard(s, i) for i in range(last + 1)] for s, (_, last, _) in sorted(self._open.items())},
            "codes": {code: dataclasses.asdict(counts) for code, counts in sorted(self.counts.items())},
        }


@contextlib.contextmanager
def writing(path: Path, tokenizer: Tokenizer, **notes: Any) -> Iterator[Writer]:
    with files.new_folder(path) as folder:
        try:
            with contextlib.closing(Writer(folder)) as writer:
                yield writer
        except (import_tensorflow().errors.OpError, sqlite3.OperationalError) as error:
            raise OSError(f"Cannot write {path} ({getattr(error, 'message', error)})") from None
        if tokenizer.kind != "ctrl":  # CTRL's files are larger than most people's records.
            tokenizer.save(folder)
        about = {"tokenizer": tokenizer.fingerprint, "tokenizer_rules": tokenizer.rules, **notes}
        formats.RECORDS.write(folder, about | writer.manifest())


class Reader:
    """For one thread. `opened` closes the shards."""

    def __init__(self, folder: Path, index: sqlite3.Connection, opened: contextlib.ExitStack) -> None:
        self._folder, self._index, self._opened = folder, index, opened
        self._shards: dict[str, BinaryIO] = {}

    def stream(self, split: str, code: str, position: int) -> Iterator[Record]:
        """The record that holds the token at `position`, and those after it."""
        query = """SELECT position, shard, start, size, crc FROM records WHERE split = :split AND code = :code
            AND position >= (
                SELECT max(position) FROM records WHERE split = :split AND code = :code AND position <= :at
            ) ORDER BY position"""
        for first, shard, *place in self._index.execute(query, {"split": split, "code": code, "at": position}):
            feature = self._read(_shard(split, shard), *place).features.feature
            tokens = np.frombuffer(feature["tokens"].bytes_list.value[0], "<i4")
            yield Record(code, tokens, feature["prompt_length"].int64_list.value[0], first)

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
    def __init__(self, folder: Path) -> None:
        if not formats.RECORDS.is_in(folder):
            problem = f"has no {formats.RECORDS.file}" if folder.exists() else "does not exist"
            raise InputError(f"{folder} {problem}. Pass a folder that build_records wrote, or use --input.")
        self.folder = folder
        self.manifest = formats.RECORDS.read(folder)
        self.codes = {code: CodeCounts(**counts) for code, counts in self.manifest["codes"].items()}
        for name in (_INDEX, *(shard for shards in self.manifest["shards"].values() for shard in shards)):
            if not (folder / name).is_file():
                raise InputError(f"{folder} lacks {name}. Copy the whole folder again, or build it again.")

    def require_tokenizer(self, tokenizer: Tokenizer, model: str) -> None:
        stored = self.manifest["tokenizer"], self.manifest.get("tokenizer_rules", tokenizer.rules)
        if stored != (tokenizer.fingerprint, tokenizer.rules):
            raise InputError(
                f"{self.folder} was made with another tokenizer than that of {model}. "
                f"Build the records again with --model {model}."
            )

    @contextlib.contextmanager
    def reading(self) -> Iterator[Reader]:
        """Opening costs more than reading a row does, so a whole batch shares one reader."""
        uri = f"{(self.folder / _INDEX).absolute().as_uri()}?immutable=1"
        try:
            with contextlib.ExitStack() as opened:
                yield Reader(
                    self.folder, opened.enter_context(contextlib.closing(sqlite3.connect(uri, uri=True))), opened
                )
        except sqlite3.DatabaseError as error:
            raise InputError(f"{self.folder / _INDEX} is damaged ({error}). Build the records again.") from None

    def stream(self, split: str, code: str, position: int = 0) -> Iterator[Record]:
        with self.reading() as reader:
            yield from reader.stream(split, code, position)

    def sample(self, split: str, code: str, count: int, length: int) -> list[Ids]:
        """Up to `count` stretches of up to `length` tokens that do not overlap, spread evenly over a stream."""
        total, stretches = self.codes[code].tokens_in(split), []
        stride = max(length, total // count)
        with self.reading() as reader:
            for position in range(0, total, stride)[:count]:
                record = next(reader.stream(split, code, position))
                stretches.append(record.tokens[position - record.position :][:length])
        return stretches
