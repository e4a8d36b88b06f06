"""The interface of a tokenizer, and the behaviour that all kinds share."""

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
    """A short, stable hash of any value that can be written as JSON."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


class Tokenizer(abc.ABC):
    """Turns text into token ids and back, and knows which ids have a special role."""

    kind: str
    beginning: tuple[int, ...] = ()  # The ids that the model expects before every text, such as BOS.
    end_of_text: int | None = None  # The id that is put after a document.
    ends: tuple[int, ...] = ()  # Each of these ends a sample: the end of text, and the end of a turn.
    is_for_chat = False  # Whether it has a chat template, and its model's configs end a text where that ends a turn.
    added: tuple[str, ...] = ()  # The texts of its added tokens, special or not.
    special: Collection[int] = ()  # No text can spell these. Decoding leaves them out, but for the markers.
    markers: Collection[int] = ()  # The special tokens with which a chat model marks a thought or a tool call.
    unknown: int | None = None
    newline: int | None = None  # Set where the repetition penalty spares it.
    banned: Sequence[int] = ()  # Never generated.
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
        """The token ids of `text`, in which nothing can spell a special token or a new control code.

        Pass `continues` if other text comes before it, so that it does not get the leading space of a first word.
        """

    def encode_markup(self, text: str, continues: bool = False) -> list[int]:
        """The token ids of a rendered chat template. Unlike `encode`, it reads special tokens as such."""
        return list(map(int, self.encode(text, continues)))

    def word_id(self, word: str) -> int | None:
        """The id of a word that is one token in the middle of a text, and None for any other word."""
        ids = self.encode(word if words.is_unspaced(word) else f" {word}", continues=True)
        return int(ids[0]) if len(ids) == 1 and ids[0] != self.unknown else None

    def within(self, size: int) -> Self:
        """This tokenizer without the special tokens whose ids are `size` or more.

        A model with `size` embeddings has no row for them. Gemma's image token is one.
        """
        return self

    def without_beginning(self) -> Self:
        """This tokenizer, changed to put no BOS token before a text."""
        return self

    def teaching(self, special_tokens: Collection[int]) -> Self:
        """This tokenizer, changed to encode and decode the given special tokens like ordinary ones."""
        return self

    @abc.abstractmethod
    def decode(self, ids: Sequence[int] | Ids, after: str = "") -> str:
        """The text of `ids`, spaced so that it can be appended to `after`."""

    def decode_prompt(self, ids: Sequence[int] | Ids) -> str:
        """The text of a prompt's ids, without its special tokens.

        Where only a special token separated two words, such as a role and its message, a line break takes its place.
        """
        text = ""
        for _, run in itertools.groupby(ids, self.special.__contains__):
            part = self.decode(list(run))
            if text[-1:].strip() and part[:1].strip():
                text += "\n"
            text += part
        return text

    def token_bytes(self, index: int, previous: Sequence[int] = ()) -> bytes:
        """The bytes that token `index` adds to the text after the `previous` token. They may be part of a character."""
        before = self.decode(previous)
        return self.decode([*previous, index])[len(before) :].encode()

    @abc.abstractmethod
    def spelling(self, index: int) -> bytes:
        """The bytes of a token in the middle of a text, with the space that separates it from its neighbour."""

    @property
    def start(self) -> tuple[int, ...]:
        """The ids to start a sequence with: the BOS token, or else the end-of-text token, or else none."""
        if self.beginning:
            return self.beginning
        return () if self.end_of_text is None else (self.end_of_text,)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the vocabulary and the merges. Tokenizers with the same one give their ids the same meaning."""
        return digest([self.kind, self.pieces[: max(self.vocabulary.values()) + 1], self.merges])

    def save(self, folder: Path) -> None:
        """Write the tokenizer's files into `folder`, in Hugging Face's layout."""
        (folder / "vocab.json").write_bytes(json.dumps(self.vocabulary, ensure_ascii=False).encode())
        merges = "".join(f"{left} {right}\n" for left, right in self.merges)
        (folder / "merges.txt").write_bytes(f"#version: 0.2\n{merges}".encode())
