"""What the two tokenizers have in common: a vocabulary, ranked merges, and the files that hold them."""

import abc
import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int32]


class Tokenizer(abc.ABC):
    kind: str
    end_of_text: int | None = None
    unknown: int | None = None
    newline: int | None = None  # Set where the repetition penalty spares it.

    def __init__(self, vocabulary: dict[str, int], merges: Sequence[tuple[str, str]]) -> None:
        self.vocabulary = vocabulary
        self.merges = merges
        self.pieces = [""] * (max(vocabulary.values()) + 1)
        for piece, index in vocabulary.items():
            self.pieces[index] = piece

    def __len__(self) -> int:
        return len(self.pieces)

    def __reduce__(self) -> tuple[Any, ...]:
        """Worker processes get the tables, and build their own caches."""
        return type(self), (self.vocabulary, self.merges)

    @abc.abstractmethod
    def encode(self, text: str) -> Ids:
        """Text is only ever text: nothing in it can spell a special token or a new code."""

    @abc.abstractmethod
    def decode(self, ids: Sequence[int] | Ids, after: str = "") -> str:
        """The text of `ids`, spaced so that it can be appended to `after`."""

    @property
    def start(self) -> tuple[int, ...]:
        """What precedes a new code. GPT-2 spends position 0 as an attention sink, and would ignore a code there."""
        return () if self.end_of_text is None else (self.end_of_text,)

    @property
    def opening(self) -> int:
        """What to condition on when there is neither a code nor a prompt."""
        return self.end_of_text if self.end_of_text is not None else int(self.encode("\n")[0])

    @functools.cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps([self.kind, self.pieces, self.merges]).encode()).hexdigest()[:16]

    def save(self, folder: Path) -> None:
        """Write the two files in Hugging Face's layout."""
        (folder / "vocab.json").write_bytes(json.dumps(self.vocabulary, ensure_ascii=False).encode())
        merges = "".join(f"{left} {right}\n" for left, right in self.merges)
        (folder / "merges.txt").write_bytes(f"#version: 0.2\n{merges}".encode())
