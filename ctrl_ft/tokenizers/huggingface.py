"""The tokenizer that a model's tokenizer.json describes, run by the `tokenizers` library."""

import contextlib
import functools
import itertools
import json
import re
import sys
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import tokenizers

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files
from ctrl_ft.tokenizers import byte_level
from ctrl_ft.tokenizers.base import Ids, Merges, Tokenizer, digest
from ctrl_ft.tokenizers.calls import CallForm
from ctrl_ft.tokenizers.template import THOUGHTS, ChatTemplate

Json = dict[str, Any]
GPT2_SPLIT = [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]
SMOLLM_SPLIT = [{"type": "Digits", "individual_digits": True}, *GPT2_SPLIT]
_WORD = re.compile(r"\s*\S+(?:[^\S ]\s*\S*)*|\s+")  # It ends only where a space follows something else.
_CACHED_WORDS, _LONGEST_CACHED = 2**16, 64


def added_token(index: int, content: str, **flags: Any) -> Json:
    """An entry of `added_tokens`."""
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": index, "content": content} | {name: flags.get(name, value) for name, value in usual.items()}


def with_ordinary(description: Json, ids: Collection[int]) -> Json:
    """A tokenizer.json in which these added tokens are not special."""
    added = [token | {"special": False} if token["id"] in ids else token for token in description["added_tokens"]]
    return description | {"added_tokens": added}


def _words(text: str) -> list[str]:
    if text.isprintable() and "  " not in text:  # Most rows of a table, at a fraction of the pattern's cost.
        return text.replace(" ", "\n ").split("\n")
    return _WORD.findall(text)


def _library(description: Json, reads_special_tokens: bool = False) -> tuple[Callable[..., Any], Callable[..., str]]:
    """Its encode and decode. transformers pins `tokenizers` 0.x, and 1.0 has another API, so both are taken."""
    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
    if hasattr(loaded, "compile"):
        loaded = loaded.compile()
        return functools.partial(loaded.encode, encode_special_tokens=not reads_special_tokens), loaded.decode
    loaded.encode_special_tokens = not reads_special_tokens
    return loaded.encode, loaded.decode


class HuggingFaceTokenizer(Tokenizer):
    """`description` is tokenizer.json, and `settings` is tokenizer_config.json with its tokens as plain text.

    `stated_ends` are the end tokens that its model's configs list. `taught` are special tokens to treat as ordinary.
    """

    kind = "gpt2"

    def __init__(
        self, description: Json, settings: Json, stated_ends: Sequence[int] = (), taught: Collection[int] = ()
    ) -> None:
        self.description, self._stated_ends, self.taught = description, stated_ends, frozenset(taught)
        self._encode, self._decode = _library(with_ordinary(description, self.taught))
        model, added = description["model"], description["added_tokens"]
        entries = model["vocab"]  # Unigram lists pieces with their scores.
        vocabulary = entries if isinstance(entries, dict) else {piece: i for i, (piece, _) in enumerate(entries)}
        pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", []))
        super().__init__(vocabulary, [(sys.intern(left), sys.intern(right)) for left, right in pairs])
        self.settings = settings
        for token in added:
            self.pieces += [""] * (token["id"] + 1 - len(self.pieces))
            self.pieces[token["id"]] = token["content"]

        ids = vocabulary | {token["content"]: token["id"] for token in added}
        self.end_of_text, self.unknown = ids.get(settings.get("eos_token")), ids.get(model.get("unk_token"))
        self.added = tuple(token["content"] for token in added)
        self.special = {token["id"] for token in added if token["special"]} - self.taught
        ends = self.end_of_text, self._end_of_turn(), *stated_ends
        self.is_for_chat = "chat_template" in settings and ends[1] in (None, self.end_of_text, *stated_ends)
        self.ends = tuple(dict.fromkeys(index for index in ends if index is not None and 0 <= index < len(self)))
        self.markers = self._markers() if self.is_for_chat else frozenset()
        self.banned = sorted(self.special.difference(self.ends, self.markers))
        if self.markers:
            _, self._decode = _library(with_ordinary(description, self.taught | self.markers))
        self.spaced = [index for piece, index in vocabulary.items() if piece.startswith(("\u0120", "\u2581"))]
        framed, bare = self._encode("a").ids, self._ids("a")
        self.beginning = tuple(framed[: framed.index(bare[0])]) if bare else ()
        self.splits_before_space = self.is_plain_bpe and self.split == GPT2_SPLIT
        # Looking words up is several times as fast as a call to the library for a short text.
        self.caches_words = self.is_plain_bpe and self.split in (GPT2_SPLIT, SMOLLM_SPLIT) and not self.taught
        self._word = functools.lru_cache(_CACHED_WORDS)(lambda word: np.array(self._ids(word), np.int32).tobytes())
        if not self.splits_before_space or self.end_of_text != vocabulary.get(byte_level.END_OF_TEXT):
            ordinary = [token for token in added if not token["special"]]
            self.rules = digest([description.get("normalizer"), self.split, ordinary, self.end_of_text])

    @classmethod
    def of_tables(cls, vocabulary: dict[str, int], merges: Merges) -> Self:
        """GPT-2's, with this vocabulary."""
        description, end = byte_level.describe(vocabulary, merges), byte_level.END_OF_TEXT
        if end not in vocabulary:
            return cls(description, {})
        return cls(description | {"added_tokens": [added_token(vocabulary[end], end)]}, {"eos_token": end})

    @classmethod
    def of_bytes(cls) -> Self:
        return cls.of_tables(
            {piece: i for i, piece in enumerate([*byte_level.BYTE_SPELLING, byte_level.END_OF_TEXT])}, []
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.description, self.settings, self._stated_ends, self.taught)

    def within(self, size: int) -> Self:
        added = [token for token in self.description["added_tokens"] if token["id"] < size or not token["special"]]
        if len(added) == len(self.added):
            return self
        return type(self)(
            self.description | {"added_tokens": added}, dict(self.settings), self._stated_ends, self.taught
        )

    def teaching(self, special_tokens: Collection[int]) -> Self:
        if self.taught.issuperset(special_tokens):
            return self
        return type(self)(self.description, dict(self.settings), self._stated_ends, self.taught.union(special_tokens))

    def _end_of_turn(self) -> int | None:
        """The token that the chat template puts after an answer. A base model's configs often leave it out."""
        with contextlib.suppress(InputError):  # A broken template is reported when a conversation needs it.
            after = ChatTemplate(self.settings).after_an_answer().lstrip() if "chat_template" in self.settings else ""
            found = (token["id"] for token in self.description["added_tokens"] if after.startswith(token["content"]))
            return max(found, key=lambda index: len(self.pieces[index]), default=None)
        return None

    def _markers(self) -> frozenset[int]:
        calls = CallForm.of(ChatTemplate(self.settings), [self.pieces[index] for index in self.ends])
        markup = " ".join([*itertools.chain(*THOUGHTS), calls.markup if calls else ""])
        return frozenset(index for index in self.special if self.pieces[index] in markup).difference(self.ends)

    @functools.cached_property
    def split(self) -> list[Json]:
        """The steps of the pre-tokenizer, with only what decides the ids."""
        whole = self.description.get("pre_tokenizer") or {"pretokenizers": []}
        return [
            GPT2_SPLIT[0] | {key: step[key] for key in GPT2_SPLIT[0] if key in step}
            if step["type"] == "ByteLevel"
            else step
            for step in whole.get("pretokenizers", [whole])
        ]

    @property
    def is_plain_bpe(self) -> bool:
        """Whether text is only split and merged."""
        model, added = self.description["model"], self.description["added_tokens"]
        extras = "ignore_merges", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"
        has_extras = self.description.get("normalizer") or any(map(model.get, extras))
        return "merges" in model and not has_extras and all(token["special"] for token in added)

    def stripping(self, side: Literal["lstrip", "rstrip"]) -> list[str]:
        """The added tokens that swallow the white space on their left, or on their right."""
        return [token["content"] for token in self.description["added_tokens"] if token.get(side)]

    @functools.cached_property
    def _encode_markup(self) -> Callable[..., Any]:
        return _library(self.description, reads_special_tokens=True)[0]

    def _ids(self, text: str, continues: bool = False, is_markup: bool = False) -> list[int]:
        if continues and not self.splits_before_space:  # After a stand-in, it does not get the space of a first word.
            for stand_in in "\na" if text[:1].isalnum() else "a\n":
                before, both = (self._ids(part, is_markup=is_markup) for part in (stand_in, stand_in + text))
                if both[: len(before)] == before:
                    return both[len(before) :]
        whole = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")  # The library refuses half a pair.
        ids: list[int] = (self._encode_markup if is_markup else self._encode)(whole, add_special_tokens=False).ids
        return ids

    def encode_markup(self, text: str, continues: bool = False) -> list[int]:
        return self._ids(text, continues, is_markup=True)

    def encode(self, text: str, continues: bool = False) -> Ids:
        if self.caches_words and max(map(len, words := _words(text)), default=0) <= _LONGEST_CACHED:
            return np.frombuffer(b"".join(map(self._word, words)), np.int32)
        return np.array(self._ids(text, continues), np.int32)

    def decode(self, ids: Sequence[int] | Ids, after: str = "") -> str:
        before = self._ids("a") if after else []  # SentencePiece drops the space of a first word.
        return self._decode([*before, *map(int, ids)])[len(self._decode(before)) :]

    def token_bytes(self, index: int, previous: Sequence[int] = ()) -> bytes:
        piece = self.pieces[index] if index < len(self) else ""
        if index in self.special or index in self.taught or piece not in self.vocabulary:
            return piece.encode()
        if any(step["type"] == "ByteLevel" for step in self.split):
            return byte_level.piece_bytes(piece)
        is_byte = re.fullmatch(r"<0x[0-9A-F]{2}>", piece)
        return bytes.fromhex(piece[3:5]) if is_byte else self.decode([index], "a" * len(previous)).encode()

    def spelling(self, index: int) -> bytes:
        return self.token_bytes(index, previous=[index])

    @functools.cached_property
    def adds_space(self) -> Literal["never", "first", "always"]:
        """Where it puts a space before a word, as SentencePiece does: first in a text, or after special tokens too."""
        alone, token = self._ids("It"), added_token(len(self), "<|probe|>")
        if alone == self._ids("It", continues=True):
            return "never"
        encode, _ = _library(self.description | {"added_tokens": [*self.description["added_tokens"], token]}, True)
        return "always" if encode("<|probe|>It", add_special_tokens=False).ids[1:] == alone else "first"

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_bytes(json.dumps(self.description, ensure_ascii=False).encode())
        # transformers' classes for particular models rebuild parts of tokenizer.json, and the general one does not.
        kind = "PreTrainedTokenizerFast" if self.rules or self.beginning else "GPT2Tokenizer"
        files.write_json(folder / "tokenizer_config.json", {**self.settings, "tokenizer_class": kind})
        if set(self._stated_ends) - {self.end_of_text}:
            files.write_json(folder / "generation_config.json", {"eos_token_id": self._stated_ends})
        if not self.rules:
            super().save(folder)
