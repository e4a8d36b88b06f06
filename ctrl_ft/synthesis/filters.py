"""Decide which samples become rows, and give a reason for each that does not."""

import collections
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import regex

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.inference.requests import Request
from ctrl_ft.labelling.labeller import EVEN, Labeller
from ctrl_ft.privacy.copies import TrainingText
from ctrl_ft.synthesis.duplicates import KnownTexts
from ctrl_ft.text import words

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_RARE_SHARE = 0.02  # A trait that at most this share of the real rows have is a fault in a sample.
_ENOUGH_ROWS = 50  # To know how long real rows are.
_ENOUGH_HELD_OUT = 10  # To know how fluent real rows are.
_SCORED_ROWS = 100  # At most so many held-out rows are scored for fluency.
_SCORED_TOKENS = 64  # Of each text.
_LEAST_SUPPORT = 0.75  # Of the probability that the labeller gives to the codes of a usual real row.
_UNPRINTABLE = regex.compile("[\x00-\x08\x0b-\x1f\ufffd]")
_RUN_TOGETHER = regex.compile(r"\p{Ll}{2}[.!?]?[\p{Lu}¿¡]")  # As in "AllThe", where a model has begun its text again.


def _opening(text: str) -> str:
    """Return the Unicode category of a text's first character, such as that of capitals."""
    return unicodedata.category(text.lstrip()[0])


def _is_constrained(request: Request) -> bool:
    """Return whether the user has shaped this sample, so that its length and fluency may differ from real rows'."""
    return bool(request.settings.stop or request.settings.min_tokens or request.constraint)


def copies(training: TrainingText, texts: Sequence[str]) -> list[str | None]:
    """Return, for each text, the reason to reject it as a copy of the training text, or None if it is no copy."""
    rejections: list[str | None] = []
    for match in training.matches(texts):
        if match.is_verbatim:
            rejections.append("copied from the training text")
        elif match.identifiers:
            rejections.append("with an identifier from the training text")
        else:
            rejections.append(None)
    return rejections


class Filters:
    """Rejects samples that are malformed, copied, mislabelled, duplicates, or unlike the real rows.

    `real` is a sample of the training rows, and `kept` holds the texts of the synthetic rows so far. A new row must be
    no near-duplicate of either. Fluency is compared with the `held_out` rows, since the model may have memorized the
    others.
    """

    def __init__(
        self,
        engine: "Engine",
        labeller: Labeller,
        training: TrainingText,
        real: Sequence[Labelled],
        kept: Sequence[str],
        held_out: Sequence[Labelled] = (),
    ) -> None:
        self._engine = engine
        self._training = training
        real_texts = [row.text for row in real]
        self._known = KnownTexts([*real_texts, *kept])
        self._labeller = labeller

        rare_count = _RARE_SHARE * len(real)
        openings = collections.Counter(_opening(text) for text in real_texts if text)
        self._usual_openings = {kind for kind, count in openings.items() if count > rare_count}
        run_together = [text for text in real_texts if _RUN_TOGETHER.search(text)]
        self._may_run_together = len(run_together) > rare_count

        lengths = [len(words.letters(text)) for text in real_texts]
        self._lengths = range(min(lengths), max(lengths) + 1) if len(real) >= _ENOUGH_ROWS else None

        stride = 1 + len(held_out) // _SCORED_ROWS
        scored = [row for row in held_out[::stride] if row.text]
        self._worst_loss = self._losses(scored).max() if len(scored) >= _ENOUGH_HELD_OUT else None

    def rejections(self, sampled: Sequence[tuple[Condition, Request]]) -> list[str | None]:
        """Return the reason to reject each sample, or None to keep it.

        Each check sees only the samples that passed those before it, and the costlier checks come later.
        """
        checks = [self._copies, self._mislabelled]
        if not any(_is_constrained(request) for _, request in sampled):
            checks += [self._unusual_lengths, self._disfluent]
        checks.append(self._duplicates)

        rejections = [self._malformed(request) for _, request in sampled]
        rows = [Labelled(condition, request.text.strip()) for condition, request in sampled]
        for check in checks:
            passed = [index for index, rejection in enumerate(rejections) if rejection is None]
            if not passed:
                break
            verdicts = check([rows[index] for index in passed])
            for index, rejection in zip(passed, verdicts, strict=True):
                rejections[index] = rejection
        return rejections

    def keep(self, texts: Sequence[str]) -> None:
        """Remember texts that have become rows, so that their near-duplicates are rejected from now on."""
        self._known.add(texts)

    def _losses(self, rows: Sequence[Labelled]) -> np.ndarray:
        """Return the mean loss per token of the start of each row's text, under the row's codes."""
        model = self._engine.source
        asked = [(model.codes.ordered(row.codes), model.tokenizer.encode(row.text)[:_SCORED_TOKENS]) for row in rows]
        token_counts = [len(ids) for _, ids in asked]
        return np.asarray(-self._engine.score(asked) / token_counts)

    def _malformed(self, request: Request) -> str | None:
        """Return the reason to reject a sample that shows in its form alone, or None."""
        if not words.letters(request.text):
            return "empty"
        if request.finish_reason != "stop" or not request.is_valid:
            return "cut off"
        if _UNPRINTABLE.search(request.text) or (not self._may_run_together and _RUN_TOGETHER.search(request.text)):
            return "garbled"
        if self._usual_openings and _opening(request.text) not in self._usual_openings:
            return "with an unusual first character"
        return None

    def _copies(self, rows: Sequence[Labelled]) -> list[str | None]:
        return copies(self._training, [row.text for row in rows])

    def _unusual_lengths(self, rows: Sequence[Labelled]) -> list[str | None]:
        if self._lengths is None:
            return [None] * len(rows)
        lengths = [len(words.letters(row.text)) for row in rows]
        return [None if length in self._lengths else "longer or shorter than any real row" for length in lengths]

    def _disfluent(self, rows: Sequence[Labelled]) -> list[str | None]:
        if self._worst_loss is None:
            return [None] * len(rows)
        return ["less fluent than any real row" if loss > self._worst_loss else None for loss in self._losses(rows)]

    def _mislabelled(self, rows: Sequence[Labelled]) -> list[str | None]:
        beliefs = self._labeller.beliefs([row.text for row in rows], EVEN)
        supports = map(self._labeller.support, beliefs, [row.codes for row in rows])
        return [None if support >= _LEAST_SUPPORT else "attributed to another code" for support in supports]

    def _duplicates(self, rows: Sequence[Labelled]) -> list[str | None]:
        are_duplicates = self._known.duplicates([row.text for row in rows])
        return ["a duplicate, or nearly" if is_duplicate else None for is_duplicate in are_duplicates]
