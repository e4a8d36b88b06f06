"""A model as it lies on disk, whatever its layout. Nothing large is read until it is asked for."""

import dataclasses
import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.families import FAMILIES
from ctrl_ft.messages.errors import InputError
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.ctrl import ORIGINAL_CODES
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.layout import Layout
from ctrl_ft.tokenizers.taught import Taught

Reader = Callable[[str], np.ndarray]
_SKIPPED_IN_VERSION_1, _DIGITS_IN_VERSION_1 = re.compile(r"embedding|.*\.(qkv|up|down)\.kernel"), 16


class Weights(Mapping[str, np.ndarray]):
    """Our names to float32 arrays, each read anew when it is looked up and checked against its shape."""

    def __init__(self, origin: str, shapes: Mapping[str, tuple[int, ...]], read: Reader) -> None:
        self._origin, self._shapes, self._read = origin, shapes, read

    def __getitem__(self, name: str) -> np.ndarray:
        shape, tensor = self._shapes[name], self._read(name)
        if tensor.shape != shape:
            raise InputError(
                f"In {self._origin}, {name} has the shape {list(tensor.shape)}, where its config implies "
                f"{list(shape)}. The config and the weights belong to different models."
            )
        return np.ascontiguousarray(tensor, np.float32)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


@dataclass(frozen=True)
class Pretrained:
    name: str  # What opens it again: a hub name or an absolute path.
    architecture: Architecture
    open_tokenizer: Callable[[], Tokenizer]
    open_weights: Callable[[], Reader]
    stored_codes: Codes | None = None
    history: Mapping[str, Any] = field(default_factory=dict)  # How it was tuned, for reports and model cards.
    taught: Taught = field(default_factory=Taught)
    commit: str | None = None  # On the hub.
    open_card: Callable[[], Path | None] = lambda: None  # Its README.md.
    stated_context: int = 0  # What its config allows, which can be more than it was trained at.
    is_version_1: bool = False
    has_other_softmax: Callable[[], bool] = lambda: False  # Whether its files have one, though its config ties it.

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.open_tokenizer().within(self.architecture.vocabulary)
        if len(tokenizer) > self.architecture.vocabulary:
            raise InputError(
                f"The tokenizer of {self.name} has {len(tokenizer):,} entries, and its embedding only "
                f"{self.architecture.vocabulary:,}. They belong to different models."
            )
        return tokenizer.teaching(self.taught.special_tokens)

    @property
    def start(self) -> tuple[int, ...]:
        """What precedes a new code. Models spend position 0 as an attention sink, and would ignore a code there."""
        text = None if self.tokenizer.beginning else FAMILIES[self.architecture.family].first_text
        return tuple(self.tokenizer.encode(text).tolist()) if text else self.tokenizer.start

    @property
    def opening(self) -> int:
        """What to condition on when there is neither a code nor a prompt."""
        return self.start[0] if self.start else int(self.tokenizer.encode("\n")[0])

    @functools.cached_property
    def layout(self) -> Layout:
        return Layout(self.tokenizer, self.taught.form, self.taught.rewrites)

    @functools.cached_property
    def weights(self) -> Weights:
        return Weights(self.name, self.architecture.shapes(), self.open_weights())

    @functools.cached_property
    def codes(self) -> Codes:
        if self.stored_codes is not None:
            return self.stored_codes
        words = self.tokenizer.vocabulary if self.tokenizer.kind == "ctrl" else {}
        return Codes({name: (words[name],) for name in ORIGINAL_CODES if name in words}, self.tokenizer.beginning)

    @property
    def tuned_codes(self) -> list[str]:
        """Those that have tokens of their own, unlike CTRL's."""
        prefixes = self.stored_codes.prefixes if self.stored_codes else {}
        return [name for name, ids in prefixes.items() if ids[-1] >= self.architecture.vocabulary]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of the tokenizer and every weight."""
        digest = hashlib.sha256((self.tokenizer.fingerprint + self.tokenizer.rules).encode())
        for name in self.weights:
            if not (self.is_version_1 and _SKIPPED_IN_VERSION_1.fullmatch(name)):
                digest.update(self.weights[name].data)
        return digest.hexdigest()[: _DIGITS_IN_VERSION_1 if self.is_version_1 else 32]

    def with_rewriting(self, rewrites: bool = True) -> "Pretrained":
        return dataclasses.replace(self, taught=dataclasses.replace(self.taught, rewrites=rewrites))

    def holding(self, length: int | None) -> "Pretrained":
        """With a context of `length` if that is more, as far as its config allows. Tuning at that length extends it."""
        context = max(self.architecture.context, min(length or 0, self.stated_context))
        return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, context=context))

    def with_stored_softmax(self) -> "Pretrained":
        """Untied if its files have a softmax that differs from the embedding, which is how transformers reads them.

        That takes the weights to tell, so call this when they are about to be needed.
        """
        if not self.architecture.tied or not self.has_other_softmax():
            return self
        return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, tied=False))

    def as_fingerprinted(self, fingerprint: str) -> "Pretrained":
        """As the release that took this fingerprint read it. The first knew only GPT-2's way to split text."""
        if len(fingerprint) != _DIGITS_IN_VERSION_1:
            return self

        def open_tokenizer() -> Tokenizer:
            tokenizer = self.tokenizer
            return (
                HuggingFaceTokenizer.of_tables(tokenizer.vocabulary, tokenizer.merges)
                if tokenizer.rules or tokenizer.beginning
                else tokenizer
            )

        return dataclasses.replace(self.holding(self.stated_context), open_tokenizer=open_tokenizer, is_version_1=True)
