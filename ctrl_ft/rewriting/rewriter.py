"""Rewrite texts under a code, sentence by sentence, and check that each took the code and kept its content."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ctrl_ft.control.conditions import JOIN, Condition
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.labelling.labeller import EVEN, Belief, Labeller
from ctrl_ft.labelling.perplexity import Score
from ctrl_ft.labelling.questions import ABSENT
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.rewriting import edits
from ctrl_ft.settings import config
from ctrl_ft.text import words
from ctrl_ft.tokenizers import conversation
from ctrl_ft.weights.pretrained import Pretrained

_TAKEN = 0.5  # The least probability of the code in a rewrite.
_SURE = 0.8  # The least in a text that is left as it is, and in a rewrite that is not resampled.
_RETRIES = 4
_RETRY = {"temperature": 0.8, "guidance": 2.0}  # At least.
# Weights in a draft's score, beside the log-probability of its code.
_KEEPING = 2.0
_FLUENCY = 0.5

Asked = tuple[str, Condition]  # A text, and the codes to rewrite it under.
Write = Callable[[Sequence[Request]], None]  # Generates the requests to their end.


class Draft(NamedTuple):
    """One candidate rewrite of a sentence, and how good it is."""

    text: str
    probability: float  # Of the codes that were asked for.
    score: float
    fault: str | None  # How it fails to keep the content.

    @property
    def rank(self) -> tuple[float, ...]:
        """A sort key, under which the better draft is the greater."""
        return not self.fault, self.probability >= _SURE, self.probability >= _TAKEN, self.score


class Rewrite(NamedTuple):
    """A rewritten text, and the ways in which it fails."""

    text: str
    faults: list[tuple[str | None, str]]  # Each after its source sentence, or after None if it is the whole text's.

    @property
    def fault(self) -> str | None:
        """The first way in which it fails, if any."""
        return self.faults[0][1] if self.faults else None


def condition_for(model: Pretrained, control_code: Any) -> Condition:
    """The codes that `control_code` names. Raises if the model cannot rewrite under them."""
    if not model.taught.rewrites:
        raise InputError(
            f"{model.name} has not learned to rewrite. Run its train command again with {flag('rewrite', True)}."
        )
    condition = model.codes.condition(None if control_code == "" else control_code)
    if not condition:
        raise InputError(f"Pass {flag('control_code')}, the code to rewrite under.")
    numbers = model.codes.numbers.keys() & map(model.codes.column_of.get, condition)
    if numbers:
        raise InputError(
            f"{numbers.pop()} is a column of numbers, under which no model learns to rewrite. Name another code."
        )
    return condition


def generate_rewrites(
    model: Pretrained, write: Write, asked: Sequence[Asked], sampling: config.Sampling
) -> list[Request]:
    """Generate one unchecked rewrite of each text, and return the finished requests.

    Each is cut off at about twice the length of its source, since by then it has lost its way.
    """
    chats = [(conversation.of(text), JOIN.join(condition)) for text, condition in asked]
    requests = make_requests(model, chats, sampling)
    for request in requests:
        most = max(sampling.min_tokens, min(sampling.max_tokens, 2 * len(request.prompt_ids) + 8))
        request.settings = dataclasses.replace(request.settings, max_tokens=most)
    write(requests)
    return requests


def _changed_column(columns: Mapping[str | None, Sequence[str]], before: Belief, after: Belief) -> str | None:
    """A fault that names the first of `columns` whose likeliest code a rewrite has lost, if there is one."""
    for column, names in columns.items():
        likeliest = max(names, key=before.probabilities.__getitem__)
        if after.probabilities[likeliest] < before.probabilities[likeliest] - _TAKEN:
            return f"it changes the {column} too"
    return None


def _on_one_line(sentence: str) -> str:
    return " ".join(sentence.split())


def _assembled(parts: Sequence[str], codes: Condition, best: Mapping[Asked, Draft]) -> Rewrite:
    """Put a text together from its `parts`, with each sentence replaced by its best draft.

    Not every sentence of a long text need show the codes, so that is asked of their mean probability.
    """
    drafts = {at: best[_on_one_line(part), codes] for at, part in enumerate(parts) if words.letters(part)}
    changed = {at: draft.text for at, draft in drafts.items() if draft.text.split() != parts[at].split()}
    faults: list[tuple[str | None, str]] = [(parts[at], draft.fault) for at, draft in drafts.items() if draft.fault]
    if drafts and np.mean([draft.probability for draft in drafts.values()]) < _TAKEN:
        faults.append((None, f"it does not read as {JOIN.join(codes)}"))
    text = "".join(changed.get(at, part) for at, part in enumerate(parts))
    return Rewrite(text, faults)


class Rewriter:
    """Rewrites texts one sentence at a time, and has a labeller judge each draft."""

    def __init__(self, model: Pretrained, labeller: Labeller, write: Write, score: Score) -> None:
        self._model = model
        self._labeller = labeller
        self._write = write
        self._score = score

    def _losses(self, conditions: Sequence[Condition], texts: Sequence[str]) -> dict[Asked, float]:
        """The model's mean loss for a token of each text, under its condition."""
        distinct = list(dict.fromkeys(zip(texts, conditions, strict=True)))
        scored = [(condition, self._model.tokenizer.encode(text)) for text, condition in distinct]
        losses = -self._score(scored) / [max(1, len(ids)) for _, ids in scored]
        return dict(zip(distinct, losses.tolist(), strict=True))

    def _open_columns(self, condition: Condition) -> dict[str | None, Sequence[str]]:
        """The codes of each column, other than one of numbers, that the condition says nothing about."""
        columns: dict[str | None, list[str]] = {}
        for question in self._labeller.questions:
            if not question.values:
                columns.setdefault(question.column, []).extend(code for code in question.options if code != ABSENT)
        return {column: names for column, names in columns.items() if set(names).isdisjoint(condition)}

    def judged(self, asked: Sequence[Asked], requests: Sequence[Request]) -> list[Draft]:
        """Score each finished request as a rewrite of what was asked, and find its fault if it has one.

        In each column that its condition leaves open, it must keep the likeliest code of its source.
        """
        texts = [request.text.strip() for request in requests]
        left_open = [self._open_columns(condition) for _, condition in asked]
        sources = [source for (source, _), columns in zip(asked, left_open, strict=True) if columns]
        distinct = list(dict.fromkeys([*texts, *sources]))
        beliefs = dict(zip(distinct, self._labeller.beliefs(distinct, EVEN), strict=True))
        losses = self._losses([condition for _, condition in asked], texts)
        drafts = []
        for (source, condition), request, text, columns in zip(asked, requests, texts, left_open, strict=True):
            fault: str | None = "it does not end"
            if request.finish_reason != "length":
                fault = request.fault or edits.lost(source, text)
            if columns and not fault:
                fault = _changed_column(columns, beliefs[source], beliefs[text])
            probability = self._labeller.probability(beliefs[text], condition)
            score = math.log(probability + 1e-9) + _KEEPING * math.log(edits.share_kept(source, text) + 1e-9)
            drafts.append(Draft(text, probability, score - _FLUENCY * losses[text, condition], fault))
        return drafts

    def _best(self, asked: Sequence[Asked], sampling: config.Sampling) -> list[Draft]:
        """The best draft of each sentence. One whose first fails, or is in doubt, is resampled with guidance."""
        drafts = self.judged(asked, generate_rewrites(self._model, self._write, asked, sampling))
        failed = [at for at, draft in enumerate(drafts) if draft.fault or draft.probability < _SURE] * _RETRIES
        again = [asked[at] for at in failed]
        bolder: dict[str, Any] = {name: max(value, getattr(sampling, name) or 0) for name, value in _RETRY.items()}
        requests = generate_rewrites(self._model, self._write, again, dataclasses.replace(sampling, **bolder))
        for at, draft in zip(failed, self.judged(again, requests), strict=True):
            drafts[at] = max(drafts[at], draft, key=lambda each: each.rank)
        return drafts

    def _already_there(self, asked: Sequence[Asked]) -> dict[Asked, Draft]:
        """The sentences that surely have their codes already, each as its own draft."""
        beliefs = self._labeller.beliefs([text for text, _ in asked], EVEN)
        drafts = {}
        for (text, codes), belief in zip(asked, beliefs, strict=True):
            probability = self._labeller.probability(belief, codes)
            if probability >= _SURE:
                drafts[text, codes] = Draft(text, probability, 0, None)
        return drafts

    def __call__(self, asked: Sequence[Asked], sampling: config.Sampling) -> list[Rewrite]:
        """Rewrite each text under its codes. A sentence that occurs several times is rewritten once."""
        split = [(edits.sentences(text), condition) for text, condition in asked]
        occurrences = [(_on_one_line(part), codes) for parts, codes in split for part in parts if words.letters(part)]
        sentences = list(dict.fromkeys(occurrences))
        best = self._already_there(sentences)
        others = [sentence for sentence in sentences if sentence not in best]
        best.update(zip(others, self._best(others, sampling), strict=True))
        return [_assembled(parts, codes, best) for parts, codes in split]
