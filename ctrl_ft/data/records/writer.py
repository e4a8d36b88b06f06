"""Write a new folder of records: its shards, its index and its manifest. `store.py` describes the format."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.control.conditions import (
    Column,
    Condition,
    column_and_value,
    key_of,
    name_codes,
    span_of,
)
from ctrl_ft.data.records.store import (
    FEEDBACK_COLUMN,
    INDEX_FILE,
    TRAIN,
    UNLABELLED,
    VALIDATION,
    CodeCounts,
    Record,
    shard_name,
    stored_prompts,
)
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.privacy.lexicon import Lexicon
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.layout import Spans
from ctrl_ft.tokenizers.taught import Taught

SHARD_BYTES = 128_000_000  # A shard is closed once it has this many.
_INDEXED_AT_ONCE = 1024  # Rows.
_HEADER = 12  # Bytes before each TFRecord: its length, and the checksum of that.
_FOOTER = 4  # Bytes after it: its checksum.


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
        self._index = sqlite3.connect(folder / INDEX_FILE)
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
        feature["prompt_length"].int64_list.value.extend(stored_prompts(prompts))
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
        writer = self._tf.io.TFRecordWriter(str(self._folder / shard_name(split, number)))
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
        places = (row[:-2] for row in rows)  # Without the codes and the length, which only serve to sort the index.
        self._digest.update("".join(map(repr, places)).encode())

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
        """Return the manifest's entries for the records that were written. This is where codes get their names."""
        labels = sorted(column_and_value(key) for key in self.counts if key)
        titles = list(self._columns)
        if any(at >= len(titles) for at, _ in labels):
            titles.append(FEEDBACK_COLUMN)
        values = {title: [value for at, value in labels if at == index] for index, title in enumerate(titles)}
        names = name_codes(values, self.number_columns)
        spans = {title: span_of(names[title]) for title in self.number_columns}
        columns = {}
        for at, title in enumerate(names):
            codes = tuple(names[title].values())
            most_codes = self._most_codes[at] or 1
            columns[title] = vars(Column(codes, most_codes, spans.get(title, ())))
        has_multiple_attributes = self._most_codes or len(columns) > 1
        shards = {
            split: [shard_name(split, number) for number in range(self._open[split].number + 1)]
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
