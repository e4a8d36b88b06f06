"""Which of the drawn texts become rows."""

import collections
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import regex
from sklearn.feature_extraction.text import HashingVectorizer

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.evaluation.copying import TrainingText
from ctrl_ft.inference.labeller import Labeller
from ctrl_ft.inference.requests import Request
from ctrl_ft.privacy import stand_ins
from ctrl_ft.text import words

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_ALIKE = 0.75  # The cosine of two texts' sets of four characters in a row.
_LEAKS = "with an identifier from the training text"
_MISLABELLED = "attributed to another code"
_RARE = 0.02  # Of the real rows.
_ENOUGH_ROWS, _ENOUGH_HELD_OUT = 50, 10  # To know how long and how fluent real rows are.
_SCORED_ROWS, _SCORED_TOKENS = 100, 64
_SURE = 0.9  # The least probability of a row's own code.
_UNPRINTABLE = regex.compile("[\x00-\x08\x0b-\x1f\ufffd]")
_RUN_TOGETHER = regex.compile(r"\p{Ll}{2}[.!?]?[\p{Lu}¿¡]")  # As in "AllThe", where a model has begun its text again.
_SHINGLES = HashingVectorizer(analyzer="char", ngram_range=(4, 4), binary=True, alternate_sign=False)


def _shingles(texts: Sequence[str]) -> Any:
    """Case, punctuation and spacing make no difference."""
    bare = (words.folded(words.ascii_digits(stand_ins.blanked(text))) for text in texts)
    return _SHINGLES.transform([f"__{words.spaced_alike(text) or text}__" for text in bare])


def _opening(text: str) -> str:
    """The kind of its first character, such as a capital."""
    return unicodedata.category(text.lstrip()[0])


class Pool:
    """Texts that new ones must not resemble."""

    def __init__(self, texts: Sequence[str]) -> None:
        self._parts: list[Any] = []
        self.add(texts)

    def add(self, texts: Sequence[str]) -> None:
        if texts:
            self._parts.append(_shingles(texts))

    def resemble(self, texts: Sequence[str]) -> np.ndarray:
        new, found = _shingles(texts).T.tocsr(), np.zeros(len(texts), bool)
        for part in self._parts:
            found |= (part @ new).max(axis=0).toarray().ravel() >= _ALIKE
        return found


def copies(training: TrainingText, texts: Sequence[str]) -> list[str | None]:
    """Why each text is a copy, or None."""
    return [
        "copied from the training text" if match.is_verbatim else _LEAKS if match.identifiers else None
        for match in training.matches(texts)
    ]


class Filters:
    def __init__(
        self,
        engine: "Engine",
        training: TrainingText,
        real: Sequence[Labelled],
        kept: Sequence[str],
        held: Sequence[Labelled] = (),
    ) -> None:
        """`real` is a sample of the training rows. New rows should not be nearly one of those, either.

        Fluency is compared with `held`, the held-out rows, since the model may know the others by heart.
        """
        self._engine, self._training, self._known = engine, training, Pool([*(row.text for row in real), *kept])
        self._labeller = Labeller(engine.source, real, engine.score)
        openings = collections.Counter(_opening(row.text) for row in real if row.text)
        self._openings = {kind for kind, count in openings.items() if count > _RARE * len(real)}
        self._may_run_together = sum(bool(_RUN_TOGETHER.search(row.text)) for row in real) > _RARE * len(real)
        lengths = [len(words.letters(row.text)) for row in real]
        self._lengths = range(min(lengths), max(lengths) + 1) if len(real) >= _ENOUGH_ROWS else None
        scored = [row for row in held[:: 1 + len(held) // _SCORED_ROWS] if row.text]
        self._worst_loss = self._losses(scored).max() if len(scored) >= _ENOUGH_HELD_OUT else None

    def _losses(self, rows: Sequence[Labelled]) -> np.ndarray:
        """For each token, under the row's codes."""
        model = self._engine.source
        asked = [(model.codes.ordered(row.codes), model.tokenizer.encode(row.text)[:_SCORED_TOKENS]) for row in rows]
        return np.asarray(-self._engine.score(asked) / [len(ids) for _, ids in asked])

    def rejections(self, drawn: Sequence[tuple[Condition, Request]]) -> list[str | None]:
        """Why each is rejected, or None. The dearer tests see only what passed the others."""
        rejections = [self._form(request) for _, request in drawn]
        is_shaped = any(r.settings.stop or r.settings.min_tokens or r.constraint for _, r in drawn)  # As the user asks.
        like_real_rows = () if is_shaped else (self._length, self._fluency)
        for test in (self._copies, self._unsupported, *like_real_rows, self._mislabelled, self._repeats):
            if passed := [index for index, rejection in enumerate(rejections) if rejection is None]:
                conditions, texts = [drawn[i][0] for i in passed], [drawn[i][1].text.strip() for i in passed]
                for index, rejection in zip(passed, test(conditions, texts), strict=True):
                    rejections[index] = rejection
        return rejections

    def keep(self, texts: Sequence[str]) -> None:
        self._known.add(texts)

    def _form(self, request: Request) -> str | None:
        if not words.letters(request.text):
            return "empty"
        if request.finish_reason != "stop" or not request.is_valid:
            return "cut off"
        if _UNPRINTABLE.search(request.text) or (not self._may_run_together and _RUN_TOGETHER.search(request.text)):
            return "garbled"
        if self._openings and _opening(request.text) not in self._openings:
            return "with an unusual first character"
        return None

    def _copies(self, _: Sequence[Condition], texts: Sequence[str]) -> list[str | None]:
        return copies(self._training, texts)

    def _unsupported(self, conditions: Sequence[Condition], texts: Sequence[str]) -> list[str | None]:
        """The model is sure of nearly all that it writes, and would outvote the classifier. So that has a veto."""
        return [None if is_right else _MISLABELLED for is_right in self._labeller.supports(conditions, texts)]

    def _length(self, _: Sequence[Condition], texts: Sequence[str]) -> list[str | None]:
        fits = (not self._lengths or len(words.letters(text)) in self._lengths for text in texts)
        return [None if is_right else "longer or shorter than any real row" for is_right in fits]

    def _fluency(self, conditions: Sequence[Condition], texts: Sequence[str]) -> list[str | None]:
        if self._worst_loss is None:
            return [None] * len(texts)
        losses = self._losses(list(map(Labelled, conditions, texts)))
        return ["less fluent than any real row" if loss > self._worst_loss else None for loss in losses]

    def _mislabelled(self, conditions: Sequence[Condition], texts: Sequence[str]) -> list[str | None]:
        pairs = zip(self._labeller.beliefs(texts), conditions, strict=True)
        return [None if self._labeller.probability(*pair) >= _SURE else _MISLABELLED for pair in pairs]

    def _repeats(self, _: Sequence[Condition], texts: Sequence[str]) -> list[str | None]:
        new = _shingles(texts)
        found = self._known.resemble(texts) | np.tril((new @ new.T).toarray() >= _ALIKE, -1).any(axis=1)
        return ["a duplicate, or nearly" if is_repeat else None for is_repeat in found]
