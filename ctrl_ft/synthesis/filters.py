"""Decide which samples become rows, and give a reason for each that does not."""

import functools
from collections.abc import Callable, Sequence

from ctrl_ft.control.conditions import Condition, Labelled
from ctrl_ft.inference.requests import Request
from ctrl_ft.labelling.labeller import EVEN, Belief, Labeller
from ctrl_ft.privacy.copies import TrainingText
from ctrl_ft.synthesis.duplicates import KnownTexts
from ctrl_ft.synthesis.form import Form
from ctrl_ft.text import words

COPIED = "copied from the training text"
DUPLICATE = "a duplicate, or nearly"
MISLABELLED = "attributed to another code"
_TRUSTED = 0.8  # The probability that the labeller must give to a code in its usual real row, to be relied on alone.
_ENOUGH_ROWS = 50  # To know how long real rows are.
_LEAST_SUPPORT = 0.9  # Of the probability that the labeller gives to the codes of a usual real row.

_Check = Callable[[Sequence[Labelled]], list[str | None]]  # Gives the reason to reject each row, or None.


def _is_constrained(request: Request) -> bool:
    """Return whether the user has shaped this sample, so that its length and its kind may differ from real rows'."""
    return bool(request.settings.stop or request.settings.min_tokens or request.constraint)


def copies(training: TrainingText, texts: Sequence[str]) -> list[str | None]:
    """Return, for each text, the reason to reject it as a copy of the training text, or None if it is no copy."""
    rejections: list[str | None] = []
    for match in training.matches(texts):
        if match.is_verbatim:
            rejections.append(COPIED)
        elif match.identifiers:
            rejections.append("with an identifier from the training text")
        else:
            rejections.append(None)
    return rejections


class Filters:
    """Rejects samples that are malformed, copied, mislabelled, duplicates, or unlike the real rows.

    `real` is a sample of the training rows, and `kept` holds the texts of the synthetic rows so far. A new row must be
    no near-duplicate of either.
    """

    def __init__(
        self,
        labeller: Labeller,
        training: TrainingText,
        real: Sequence[Labelled],
        kept: Sequence[str],
    ) -> None:
        self._training = training
        real_texts = [row.text for row in real]
        self._known = KnownTexts([*real_texts, *kept])
        self._labeller = labeller

        self._form = Form(real)

        lengths = [len(words.letters(text)) for text in real_texts]
        self._lengths = range(min(lengths), max(lengths) + 1) if len(real) >= _ENOUGH_ROWS else None

    def rejections(self, sampled: Sequence[tuple[Condition, Request]]) -> list[str | None]:
        """Return the reason to reject each sample, or None to keep it.

        Each check sees only the samples that passed those before it, and the costliest comes last.
        """
        is_free = not any(_is_constrained(request) for _, request in sampled)
        checks: list[_Check] = [self._copies]
        if is_free:
            checks.append(self._unusual_lengths)
        checks += [self._duplicates, functools.partial(self._mislabelled, checks_kind=is_free)]

        # A sample that was given up for its length is left to that check, and not called cut off.
        rejections = [
            None if self.is_too_long(request) else self._form.fault(condition, request)
            for condition, request in sampled
        ]
        rows = [Labelled(condition, request.text.strip()) for condition, request in sampled]
        for check in checks:
            passed = [index for index, rejection in enumerate(rejections) if rejection is None]
            if not passed:
                break
            verdicts = check([rows[index] for index in passed])
            for index, rejection in zip(passed, verdicts, strict=True):
                rejections[index] = rejection
        return rejections

    def is_too_long(self, request: Request) -> bool:
        """Whether a sample, finished or not, is already too long to be kept."""
        if self._lengths is None or _is_constrained(request):
            return False
        return len(words.letters(request.text)) >= self._lengths.stop

    def can_verify(self, condition: Condition) -> bool:
        """Whether the labeller tells each code of a condition well. It checks no number."""
        return all(self._labeller.typical.get(code, 0) >= _TRUSTED for code in condition)

    def keep(self, texts: Sequence[str]) -> None:
        """Remember texts that have become rows, so that their near-duplicates are rejected from now on."""
        self._known.add(texts)

    def _copies(self, rows: Sequence[Labelled]) -> list[str | None]:
        return copies(self._training, [row.text for row in rows])

    def _unusual_lengths(self, rows: Sequence[Labelled]) -> list[str | None]:
        if self._lengths is None:
            return [None] * len(rows)
        lengths = [len(words.letters(row.text)) for row in rows]
        return [None if length in self._lengths else "longer or shorter than any real row" for length in lengths]

    def _mislabelled(self, rows: Sequence[Labelled], checks_kind: bool) -> list[str | None]:
        beliefs = self._labeller.beliefs([row.text for row in rows], EVEN)
        return [self._objection(belief, row.codes, checks_kind) for belief, row in zip(beliefs, rows, strict=True)]

    def _objection(self, belief: Belief, condition: Condition, checks_kind: bool) -> str | None:
        if self._labeller.support(belief, condition) < _LEAST_SUPPORT:
            return MISLABELLED
        return "unlike the real rows" if checks_kind and belief.is_unlike else None

    def _duplicates(self, rows: Sequence[Labelled]) -> list[str | None]:
        are_duplicates = self._known.duplicates([row.text for row in rows])
        return [DUPLICATE if is_duplicate else None for is_duplicate in are_duplicates]
