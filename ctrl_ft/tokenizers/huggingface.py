"""The tokenizer that a model's tokenizer.json describes, run by the `tokenizers` library."""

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
_CACHED_WORDS = 2**16
_LONGEST_CACHED = 64  # Characters in a word.
_SPACE_MARKS = "\u0120", "\u2581"  # How byte-level BPE and SentencePiece spell a space.
_PROBE = "<|probe|>"


def added_token(index: int, content: str, **flags: Any) -> Json:
    """Build an entry of tokenizer.json's `added_tokens`. It is a special token unless `flags` say otherwise."""
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": index, "content": content} | {name: flags.get(name, value) for name, value in usual.items()}


def with_ordinary(description: Json, ids: Collection[int]) -> Json:
    """A copy of a tokenizer.json's content in which the added tokens with these ids are not special."""
    added = [token | {"special": False} if token["id"] in ids else token for token in description["added_tokens"]]
    return description | {"added_tokens": added}


def _words(text: str) -> list[str]:
    """Cut a text before each space that follows a word. The parts add up to the text."""
    if text.isprintable() and "  " not in text:  # Most rows of a table, at a fraction of the pattern's cost.
        return text.replace(" ", "\n ").split("\n")
    return _WORD.findall(text)


def encode_and_decode(
    description: Json, reads_special_tokens: bool = False
) -> tuple[Callable[..., Any], Callable[..., str]]:
    """Load a tokenizer.json's content with the `tokenizers` library, and return its encode and decode functions.

    transformers pins `tokenizers` 0.x, and 1.0 has another API, so both are supported.
    """
    loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(description | {"truncation": None, "padding": None}))
    if hasattr(loaded, "compile"):
        loaded = loaded.compile()
        return functools.partial(loaded.encode, encode_special_tokens=not reads_special_tokens), loaded.decode
    loaded.encode_special_tokens = not reads_special_tokens
    return loaded.encode, loaded.decode


def _tables(model: Json) -> tuple[dict[str, int], Merges]:
    """The vocabulary and the merges in the `model` entry of a tokenizer.json."""
    vocabulary = model["vocab"]
    if not isinstance(vocabulary, dict):  # Unigram lists pieces with their scores.
        vocabulary = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model.get("merges", []))
    return vocabulary, [(sys.intern(left), sys.intern(right)) for left, right in pairs]


class HuggingFaceTokenizer(Tokenizer):
    """A tokenizer that the `tokenizers` library runs.

    `description` is the content of tokenizer.json, and `settings` that of tokenizer_config.json, with its tokens as
    plain text. `stated_ends` are the end tokens that the model's configs list. `taught` are special tokens to treat
    as ordinary ones.
    """

    kind = "gpt2"

    def __init__(
        self, description: Json, settings: Json, stated_ends: Sequence[int] = (), taught: Collection[int] = ()
    ) -> None:
        self.description = description
        self.taught = frozenset(taught)
        self._stated_ends = stated_ends
        self._encode, self._decode = encode_and_decode(with_ordinary(description, self.taught))
        super().__init__(*_tables(description["model"]))
        self.settings = settings
        self._read_added_tokens()
        self._read_chat_tokens()
        if self.markers:
            _, self._decode = encode_and_decode(with_ordinary(description, self.taught | self.markers))
        self.banned = sorted(self.special.difference(self.ends, self.markers))
        self.spaced = [index for piece, index in self.vocabulary.items() if piece.startswith(_SPACE_MARKS)]
        self.beginning = self._leading_ids()
        self.splits_before_space = self.is_plain_bpe and self.split == GPT2_SPLIT
        # Looking words up is several times as fast as a call to the library for a short text.
        self.caches_words = self.is_plain_bpe and self.split in (GPT2_SPLIT, SMOLLM_SPLIT) and not self.taught
        self._word = functools.lru_cache(_CACHED_WORDS)(lambda word: np.array(self._ids(word), np.int32).tobytes())
        if not self.splits_before_space or self.end_of_text != self.vocabulary.get(byte_level.END_OF_TEXT):
            ordinary = [token for token in description["added_tokens"] if not token["special"]]
            self.rules = digest([description.get("normalizer"), self.split, ordinary, self.end_of_text])

    def _read_added_tokens(self) -> None:
        """Put the added tokens among the pieces, and set which ids are special, the end of text, and unknown."""
        added = self.description["added_tokens"]
        for token in added:
            self.pieces += [""] * (token["id"] + 1 - len(self.pieces))
            self.pieces[token["id"]] = token["content"]
        ids = self.vocabulary | {token["content"]: token["id"] for token in added}
        self.end_of_text = ids.get(self.settings.get("eos_token"))
        self.unknown = ids.get(self.description["model"].get("unk_token"))
        self.added = tuple(token["content"] for token in added)
        self.special: set[int] = {token["id"] for token in added if token["special"]} - self.taught

    def _read_chat_tokens(self) -> None:
        """Set whether this is a chat model's tokenizer, which ids end a sample, and which mark thoughts and calls."""
        end_of_turn = self._end_of_turn()
        stops_after_a_turn = end_of_turn in (None, self.end_of_text, *self._stated_ends)
        self.is_for_chat = "chat_template" in self.settings and stops_after_a_turn
        ends = dict.fromkeys([self.end_of_text, end_of_turn, *self._stated_ends])
        self.ends = tuple(index for index in ends if index is not None and 0 <= index < len(self))
        self.markers: frozenset[int] = self._markers() if self.is_for_chat else frozenset()

    def _leading_ids(self) -> tuple[int, ...]:
        """The ids that the tokenizer's post-processor puts before every text."""
        framed = self._encode("a").ids
        bare = self._ids("a")
        return tuple(framed[: framed.index(bare[0])]) if bare else ()

    @classmethod
    def of_tables(cls, vocabulary: dict[str, int], merges: Merges) -> Self:
        """A tokenizer that works as GPT-2's does, with this vocabulary and these merges."""
        description = byte_level.describe(vocabulary, merges)
        end = byte_level.END_OF_TEXT
        if end not in vocabulary:
            return cls(description, {})
        return cls(description | {"added_tokens": [added_token(vocabulary[end], end)]}, {"eos_token": end})

    @classmethod
    def of_bytes(cls) -> Self:
        """A tokenizer without merges: one token for each byte, and one for the end of a text."""
        pieces = [*byte_level.BYTE_SPELLING, byte_level.END_OF_TEXT]
        return cls.of_tables({piece: index for index, piece in enumerate(pieces)}, [])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.description, self.settings, self._stated_ends, self.taught)

    def within(self, size: int) -> Self:
        added = [token for token in self.description["added_tokens"] if token["id"] < size or not token["special"]]
        if len(added) == len(self.added):
            return self
        description = self.description | {"added_tokens": added}
        return type(self)(description, dict(self.settings), self._stated_ends, self.taught)

    def without_beginning(self) -> Self:
        if not self.beginning:
            return self
        description = self.description | {"post_processor": None}
        return type(self)(description, dict(self.settings), self._stated_ends, self.taught)

    def teaching(self, special_tokens: Collection[int]) -> Self:
        if self.taught.issuperset(special_tokens):
            return self
        return type(self)(self.description, dict(self.settings), self._stated_ends, self.taught.union(special_tokens))

    def _end_of_turn(self) -> int | None:
        """The token that the chat template puts after an answer. A base model's configs often leave it out."""
        after = ""
        if "chat_template" in self.settings:
            try:
                after = ChatTemplate(self.settings).after_an_answer().lstrip()
            except InputError:  # A broken template is reported when a conversation needs it.
                return None
        found = (token["id"] for token in self.description["added_tokens"] if after.startswith(token["content"]))
        return max(found, key=lambda index: len(self.pieces[index]), default=None)

    def _markers(self) -> frozenset[int]:
        """The special tokens that occur in the markup of thoughts and tool calls, except those that end a sample."""
        calls = CallForm.of(ChatTemplate(self.settings), [self.pieces[index] for index in self.ends])
        markup = " ".join([*itertools.chain(*THOUGHTS), calls.markup if calls else ""])
        return frozenset(index for index in self.special if self.pieces[index] in markup).difference(self.ends)

    @functools.cached_property
    def split(self) -> list[Json]:
        """The steps of the pre-tokenizer. A byte-level step keeps only the keys that decide the ids."""
        pre_tokenizer = self.description.get("pre_tokenizer")
        if not pre_tokenizer:
            return []
        steps = []
        for step in pre_tokenizer.get("pretokenizers", [pre_tokenizer]):
            if step["type"] == "ByteLevel":
                step = {key: step.get(key, default) for key, default in GPT2_SPLIT[0].items()}
            steps.append(step)
        return steps

    @property
    def is_plain_bpe(self) -> bool:
        """Whether it only splits text and merges pairs, with no normalizer, ordinary added token or other extra."""
        model = self.description["model"]
        extras = "ignore_merges", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"
        has_extras = self.description.get("normalizer") or any(model.get(key) for key in extras)
        adds_only_special = all(token["special"] for token in self.description["added_tokens"])
        return "merges" in model and not has_extras and adds_only_special

    def stripping(self, side: Literal["lstrip", "rstrip"]) -> list[str]:
        """The added tokens that swallow the white space on their left, or on their right."""
        return [token["content"] for token in self.description["added_tokens"] if token.get(side)]

    @functools.cached_property
    def _encode_markup(self) -> Callable[..., Any]:
        return encode_and_decode(self.description, reads_special_tokens=True)[0]

    def _ids(self, text: str, continues: bool = False, is_markup: bool = False) -> list[int]:
        if continues and not self.splits_before_space:
            # Encoded after a dummy character, the text does not get the leading space of a first word.
            dummies = ("\n", "a") if text[:1].isalnum() else ("a", "\n")
            for dummy in dummies:
                before = self._ids(dummy, is_markup=is_markup)
                both = self._ids(dummy + text, is_markup=is_markup)
                if both[: len(before)] == before:
                    return both[len(before) :]
        # The library refuses half of a surrogate pair.
        valid = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        encode = self._encode_markup if is_markup else self._encode
        ids: list[int] = encode(valid, add_special_tokens=False).ids
        return ids

    def encode_markup(self, text: str, continues: bool = False) -> list[int]:
        return self._ids(text, continues, is_markup=True)

    def encode(self, text: str, continues: bool = False) -> Ids:
        if self.caches_words:
            words = _words(text)
            if max(map(len, words), default=0) <= _LONGEST_CACHED:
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
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        return self.decode([index], after="a" if len(previous) else "").encode()

    def spelling(self, index: int) -> bytes:
        return self.token_bytes(index, previous=[index])

    @functools.cached_property
    def adds_space(self) -> Literal["never", "first", "always"]:
        """Where the tokenizer inserts a space before a word, as SentencePiece does.

        "first" is only at the start of a text, and "always" is after each special token too.
        """
        alone = self._ids("It")
        if alone == self._ids("It", continues=True):
            return "never"
        added = [*self.description["added_tokens"], added_token(len(self), _PROBE)]
        encode, _ = encode_and_decode(self.description | {"added_tokens": added}, reads_special_tokens=True)
        after_a_special_token = encode(f"{_PROBE}It", add_special_tokens=False).ids[1:]
        return "always" if after_a_special_token == alone else "first"

    def save(self, folder: Path) -> None:
        (folder / "tokenizer.json").write_bytes(json.dumps(self.description, ensure_ascii=False).encode())
        # transformers' classes for particular models rebuild parts of tokenizer.json, and the general one does not.
        kind = "PreTrainedTokenizerFast" if self.rules or self.beginning else "GPT2Tokenizer"
        files.write_json(folder / "tokenizer_config.json", {**self.settings, "tokenizer_class": kind})
        if set(self._stated_ends) - {self.end_of_text}:
            files.write_json(folder / "generation_config.json", {"eos_token_id": self._stated_ends})
        if not self.rules:
            super().save(folder)
