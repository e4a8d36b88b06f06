"""CTRL's word-level BPE. fastBPE makes it faster where it is installed, and the ids are the same without it."""

import functools
import importlib.util
import itertools
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.streams import native_stderr_silenced
from ctrl_ft.tokenizers.base import Ids, Merges, Tokenizer

END_OF_WORD = "</w>"
CONTINUES = "@@"
MAX_WORD_LENGTH = 10_000  # Merging is quadratic in it.
_WORD = re.compile(r"\S+", re.ASCII)  # To fastBPE, the spaces of Unicode are letters like any other.
_CACHED_WORDS = 500_000
_WORDS_WORTH_FASTBPE = 20_000  # Loading it takes as long as this many words take in Python.

# The codes that CTRL was trained with. Each is one ordinary word of its vocabulary.
ORIGINAL_CODES = """
Alone Ask Ass Atheism Books Christianity Computing Confession Confessions Conspiracy Diet Event Explain Extract
Feminism Finance Fitness Funny Gaming Horror Human India Joke Joker Learned Legal Links Movies multilingual Narcissus
Netflix News Norman Notion Opinion Politics Pregnancy Questions Relationship Relationships Retail Reviews Running
Saving Scary Science Support Technologies Teenage Thoughts Tip Translation Weight Wikipedia Writing
""".split()  # noqa: SIM905


class CtrlTokenizer(Tokenizer):
    """CTRL's tokenizer. It splits text at white space and merges within words. A piece that ends in `@@` continues."""

    kind = "ctrl"
    unknown: int
    newline: int

    def __init__(self, vocabulary: dict[str, int], merges: Merges) -> None:
        super().__init__(vocabulary, merges)
        self.unknown = vocabulary["<unk>"]
        self.newline = vocabulary["\n"]
        self.banned = [self.unknown]
        self._cache: dict[str, bytes] = {}
        self._may_use_fastbpe = importlib.util.find_spec("fastBPE") is not None
        self._words_merged = 0

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the vocabulary and the merges. A worker process builds its own caches."""
        return type(self), (self.vocabulary, self.merges)

    @functools.cached_property
    def _ranks(self) -> dict[tuple[str, str], int]:
        return {pair: rank for rank, pair in enumerate(self.merges)}

    @functools.cached_property
    def _halves(self) -> dict[str, tuple[str, str]]:
        """For each merged symbol, the two symbols that it is made from."""
        return {pair[0] + pair[1]: pair for pair in self.merges}

    def encode(self, text: str, continues: bool = False) -> Ids:
        lines = list(map(_WORD.findall, text.split("\n")))
        if len(self._cache) > _CACHED_WORDS:
            self._cache = {}
        cache = self._cache
        new_words = set(itertools.chain.from_iterable(lines)).difference(cache)
        if new_words:
            cache.update(self._encode_words(new_words))
        encoded_lines = [b"".join(map(cache.__getitem__, line)) for line in lines]
        newline = np.int32(self.newline).tobytes()
        return np.frombuffer(newline.join(encoded_lines), np.int32)

    def spelling(self, index: int) -> bytes:
        piece = self.pieces[index]
        if piece.endswith((CONTINUES, "\n")):
            return piece.removesuffix(CONTINUES).encode()
        return f"{piece} ".encode()

    def decode(self, ids: Sequence[int] | Ids, after: str = "") -> str:
        parts = []
        after_word = bool(after) and not after[-1].isspace()
        for piece in (self.pieces[index] for index in ids):
            if after_word and piece != "\n":
                parts.append(" ")
            parts.append(piece.removesuffix(CONTINUES))
            after_word = piece != "\n" and not piece.endswith(CONTINUES)
        return "".join(parts)

    def symbol_ids(self, symbol: str) -> list[int]:
        """The token ids of a BPE symbol. One that the vocabulary lacks is split back into the two it was made from."""
        piece = symbol.removesuffix(END_OF_WORD) if symbol.endswith(END_OF_WORD) else symbol + CONTINUES
        if piece in self.vocabulary or symbol not in self._halves:
            return [self.vocabulary.get(piece, self.unknown)]
        return [index for half in self._halves[symbol] for index in self.symbol_ids(half)]

    def _encode_words(self, words: set[str]) -> dict[str, bytes]:
        """The token ids of each word, as the bytes of an int32 array."""
        longest = max(words, key=len)
        if len(longest) > MAX_WORD_LENGTH:
            raise InputError(
                f"{longest[:20]!r}... goes on for over {MAX_WORD_LENGTH:,} characters without a space, which is "
                "too long a word for CTRL's tokenizer. Remove it or break it up."
            )
        self._words_merged += len(words)
        ids: dict[str, list[int]] = {}
        if self._may_use_fastbpe and self._words_merged > _WORDS_WORTH_FASTBPE:
            safe = [word for word in words if word.isprintable()]  # fastBPE stops at a NUL.
            for word, pieces in zip(safe, self._fastbpe.apply(safe), strict=True):
                ids[word] = [self.vocabulary.get(piece, self.unknown) for piece in pieces.split(" ")]
        for word in words.difference(ids):
            ids[word] = [index for symbol in self._merge(word) for index in self.symbol_ids(symbol)]
        return {word: np.array(indices, np.int32).tobytes() for word, indices in ids.items()}

    def _merge(self, word: str) -> list[str]:
        """Split a word into characters and apply the merges, lowest rank first. Returns the symbols that are left."""
        symbols = [*word[:-1], word[-1] + END_OF_WORD]
        while ranks := [self._ranks[pair] for pair in itertools.pairwise(symbols) if pair in self._ranks]:
            left, right = self.merges[min(ranks)]
            merged: list[str] = []
            for symbol in symbols:
                if symbol == right and merged and merged[-1] == left:
                    merged[-1] += right
                else:
                    merged.append(symbol)
            symbols = merged
        return symbols

    @functools.cached_property
    def _fastbpe(self) -> Any:
        """A fastBPE instance with this vocabulary and these merges.

        fastBPE exits the process on a malformed file, so it only ever reads files that we wrote.
        """
        import fastBPE

        with tempfile.TemporaryDirectory() as folder, native_stderr_silenced():
            codes = Path(folder, "codes")
            vocab = Path(folder, "vocab")
            halves = self._halves.values()
            codes.write_bytes("".join(f"{left} {right} 1\n" for left, right in halves).encode())
            vocab.write_bytes("".join(f"{piece} 1\n" for piece in self.vocabulary if piece.strip("\n")).encode())
            return fastBPE.fastBPE(str(codes), str(vocab))
