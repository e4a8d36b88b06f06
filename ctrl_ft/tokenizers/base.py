"""What every tokenizer offers."""

import abc
import functools
import hashlib
import itertools
import json
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from ctrl_ft.text import words

Ids = NDArray[np.int32]
Merges = Sequence[tuple[str, str]]


def digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


class Tokenizer(abc.ABC):
    kind: str
    beginning: tuple[int, ...] = ()  # What the model expects before every text.
    end_of_text: int | None = None  # What is put after a document.
    ends: tuple[int, ...] = ()  # Each of these ends a sample: the end of text, and the end of a turn.
    is_for_chat = False  # Whether it has a chat template, and its model's configs end a text where that ends a turn.
    added: tuple[str, ...] = ()  # The texts of its added tokens, special or not.
    special: Collection[int] = ()  # No text can spell these. Decoding leaves them out, but for the markers.
    markers: Collection[int] = ()  # The special tokens with which a chat model writes a thought or calls a tool.
    unknown: int | None = None
    newline: int | None = None  # Set where the repetition penalty spares it.
    banned: Sequence[int] = ()  # Never written.
    splits_before_space = True  # Whether a cut before white space leaves every token as it was.
    caches_words = True
    rules = ""  # A digest of what it does besides merging, unless that is the usual for its kind.
    spaced: Sequence[int] = ()  # The tokens that begin with a space.

    def __init__(self, vocabulary: dict[str, int], merges: Merges) -> None:
        self.settings: Mapping[str, Any] = {}  # tokenizer_config.json, with its tokens as plain text.
        self.vocabulary = vocabulary
        self.merges = merges
        self.pieces = [""] * (max(vocabulary.values()) + 1)
        for piece, index in vocabulary.items():
            self.pieces[index] = piece

    def __len__(self) -> int:
        return len(self.pieces)

    @abc.abstractmethod
    def encode(self, text: str, continues: bool = False) -> Ids:
        """Nothing in `text` can spell a special token or a new code. It `continues` if other text comes before it."""

    def encode_markup(self, text: str, continues: bool = False) -> list[int]:
        """Of a rendered chat template, in which special tokens are read as such."""
        return list(map(int, self.encode(text, continues)))

    def word_id(self, word: str) -> int | None:
        """The id of a word that is one token in the middle of a text, and None for any other word."""
        ids = self.encode(word if words.is_unspaced(word) else f" {word}", continues=True)
        return int(ids[0]) if len(ids) == 1 and ids[0] != self.unknown else None

    def within(self, size: int) -> Self:
        """Without the special tokens that a model of this many has no row for, as Gemma's token for images."""
        return self

    def teaching(self, special_tokens: Collection[int]) -> Self:
        """The tokenizer that reads and writes these special tokens like any other."""
        return self

    @abc.abstractmethod
    def decode(self, ids: Sequence[int] | Ids, after: str = "") -> str:
        """The text of `ids`, spaced so that it can be appended to `after`."""

    def decode_prompt(self, ids: Sequence[int] | Ids) -> str:
        """A line break stands for a special token that alone parts two words, such as a role and its message."""
        text = ""
        for part in filter(
            None, (self.decode(list(run)) for _, run in itertools.groupby(ids, self.special.__contains__))
        ):
            text += "\n" * bool(text[-1:].strip() and part[0].strip()) + part
        return text

    def token_bytes(self, index: int, previous: Sequence[int] = ()) -> bytes:
        """What one token adds to the text of the `previous` one. It may be part of a character."""
        return self.decode([*previous, index])[len(self.decode(previous)) :].encode()

    @abc.abstractmethod
    def spelling(self, index: int) -> bytes:
        """What a token stands for in the middle of a text, with the space that parts it from its neighbour."""

    @property
    def start(self) -> tuple[int, ...]:
        """Its BOS, or else its end of text."""
        return self.beginning or (() if self.end_of_text is None else (self.end_of_text,))

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of what the ids mean: the vocabulary and the merges."""
        return digest([self.kind, self.pieces[: max(self.vocabulary.values()) + 1], self.merges])

    def save(self, folder: Path) -> None:
        """Write its files in Hugging Face's layout."""
        (folder / "vocab.json").write_bytes(json.dumps(self.vocabulary, ensure_ascii=False).encode())
        merges = "".join(f"{left} {right}\n" for left, right in self.merges)
        (folder / "merges.txt").write_bytes(f"#version: 0.2\n{merges}".encode())
