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
from ctrl_ft.storage import bands
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.ctrl import ORIGINAL_CODES
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.tokenizers.layout import Layout
from ctrl_ft.tokenizers.taught import Taught

Reader = Callable[[str], np.ndarray]  # Reads a weight by our name for it.

_FINGERPRINT_DIGITS = 32
# Runs of format version 1 store a shorter fingerprint of their base, which leaves out its largest weights.
_DIGITS_IN_VERSION_1 = 16
_SKIPPED_IN_VERSION_1 = re.compile(r"embedding|.*\.(qkv|up|down)\.kernel")


class Weights(Mapping[str, np.ndarray]):
    """A lazy mapping from our weight names to float32 arrays. Each lookup reads the weight and checks its shape.

    Gemma 4's per-layer embedding is too large for that. It comes as a `bands.LazyMatrix`, to be read with `bands.of`.
    """

    def __init__(self, origin: str, shapes: Mapping[str, tuple[int, ...]], read: Reader) -> None:
        self._origin = origin
        self._shapes = shapes
        self._read = read

    def __getitem__(self, name: str) -> np.ndarray:
        shape = self._shapes[name]
        tensor = self._read(name)
        if tensor.shape != shape:
            raise InputError(
                f"In {self._origin}, {name} has the shape {list(tensor.shape)}, where its config implies "
                f"{list(shape)}. The config and the weights belong to different models."
            )
        if bands.is_lazy(tensor):
            return tensor.astype(np.float32)
        return np.ascontiguousarray(tensor, np.float32)

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)


@dataclass(frozen=True)
class Pretrained:
    """A stored model: its architecture and codes, and the means to read its tokenizer and weights on first use."""

    name: str  # What opens it again: a hub name or an absolute path.
    architecture: Architecture
    open_tokenizer: Callable[[], Tokenizer]
    open_weights: Callable[[], Reader]
    stored_codes: Codes | None = None
    history: Mapping[str, Any] = field(default_factory=dict)  # How it was tuned, for reports and model cards.
    taught: Taught = field(default_factory=Taught)
    commit: str | None = None  # On the hub.
    open_card: Callable[[], Path | None] = lambda: None  # Its README.md.
    open_labeller: Callable[[], bytes | None] = lambda: None  # The content of its labeller's file.
    stated_context: int = 0  # What its config allows, which can be more than it was trained at.
    is_version_1: bool = False  # Whether `fingerprint` is computed as format version 1 did.
    has_other_softmax: Callable[[], bool] = lambda: False  # Whether its files have one, though its config ties it.

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = self.open_tokenizer().within(self.architecture.vocabulary)
        if len(tokenizer) > self.architecture.vocabulary:
            raise InputError(
                f"The tokenizer of {self.name} has {len(tokenizer):,} entries, and its embedding only "
                f"{self.architecture.vocabulary:,}. They belong to different models."
            )
        codes = self.stored_codes
        if codes and codes.no_code_is_learned and codes.no_code[: len(tokenizer.beginning)] != tokenizer.beginning:
            tokenizer = tokenizer.without_beginning()  # It was tuned with no BOS before its codes, and is used so.
        return tokenizer.teaching(self.taught.special_tokens)

    @property
    def start(self) -> tuple[int, ...]:
        """The token ids that precede a new control code.

        Models spend position 0 as an attention sink, and would ignore a code there.
        """
        text = None if self.tokenizer.beginning else FAMILIES[self.architecture.family].first_text
        return tuple(self.tokenizer.encode(text).tolist()) if text else self.tokenizer.start

    @property
    def opening(self) -> int:
        """The id of the token to condition on when there is neither a code nor a prompt."""
        return self.start[0] if self.start else int(self.tokenizer.encode("\n")[0])

    @functools.cached_property
    def layout(self) -> Layout:
        """What turns this model's prompts and conversations into token ids."""
        return Layout(self.tokenizer, self.taught.form, self.taught.rewrites)

    @functools.cached_property
    def weights(self) -> Weights:
        return Weights(self.name, self.architecture.shapes(), self.open_weights())

    @functools.cached_property
    def codes(self) -> Codes:
        """The model's control codes: those stored with it, or else the original CTRL's if it has that vocabulary."""
        if self.stored_codes is not None:
            return self.stored_codes
        words = self.tokenizer.vocabulary if self.tokenizer.kind == "ctrl" else {}
        prefixes = {name: (words[name],) for name in ORIGINAL_CODES if name in words}
        return Codes(prefixes, self.tokenizer.beginning)

    @property
    def tuned_codes(self) -> list[str]:
        """The names of the codes that tuning added. They have tokens of their own, while CTRL's are ordinary words."""
        prefixes = self.stored_codes.prefixes if self.stored_codes else {}
        return [name for name, ids in prefixes.items() if ids[-1] >= self.architecture.vocabulary]

    @functools.cached_property
    def fingerprint(self) -> str:
        """A hash of the tokenizer and every weight, which tells whether a base is still the one that was tuned."""
        digest = hashlib.sha256((self.tokenizer.fingerprint + self.tokenizer.rules).encode())
        for name in self.weights:
            if self.is_version_1 and _SKIPPED_IN_VERSION_1.fullmatch(name):
                continue
            for band in bands.of(self.weights[name]):
                digest.update(band.data)
        digits = _DIGITS_IN_VERSION_1 if self.is_version_1 else _FINGERPRINT_DIGITS
        return digest.hexdigest()[:digits]

    def with_rewriting(self, rewrites: bool = True) -> "Pretrained":
        """A copy of the model that is marked as trained to rewrite, or as not, which changes how chats are laid out."""
        return dataclasses.replace(self, taught=dataclasses.replace(self.taught, rewrites=rewrites))

    def with_context(self, length: int | None) -> "Pretrained":
        """A copy of the model with its context raised to `length` tokens, as far as its config allows.

        The context is never lowered. Tuning at the new length is what extends the model to it.
        """
        context = max(self.architecture.context, min(length or 0, self.stated_context))
        return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, context=context))

    def with_stored_softmax(self) -> "Pretrained":
        """The model, untied if its files have a softmax that differs from the embedding, as transformers reads them.

        Telling that takes reading the weights, so call this when they are about to be needed.
        """
        if not self.architecture.tied or not self.has_other_softmax():
            return self
        return dataclasses.replace(self, architecture=dataclasses.replace(self.architecture, tied=False))

    def as_fingerprinted(self, fingerprint: str) -> "Pretrained":
        """The model as the release that computed `fingerprint` would read it, so that the two fingerprints compare.

        Only version 1 differs. It knew only GPT-2's way to split text, and used the whole context that a config states.
        """
        if len(fingerprint) != _DIGITS_IN_VERSION_1:
            return self

        def open_tokenizer() -> Tokenizer:
            tokenizer = self.tokenizer
            if tokenizer.rules or tokenizer.beginning:
                return HuggingFaceTokenizer.of_tables(tokenizer.vocabulary, tokenizer.merges)
            return tokenizer

        return dataclasses.replace(
            self.with_context(self.stated_context), open_tokenizer=open_tokenizer, is_version_1=True
        )
