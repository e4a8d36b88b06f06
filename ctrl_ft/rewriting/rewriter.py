"""Rewrite texts under a code, sentence by sentence, and choose the best of several candidates for each."""

import dataclasses
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ctrl_ft.control.conditions import JOIN, Condition
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.labelling.labeller import Labeller
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.rewriting import edits, segments
from ctrl_ft.rewriting.judging import SURE, TAKEN, Candidate, Judge, Verdict
from ctrl_ft.settings import config
from ctrl_ft.tokenizers import conversation
from ctrl_ft.weights.pretrained import Pretrained

RETRY_TEMPERATURE = 0.7
_RETRIES = 6
_CLOSE = 0.75  # A first candidate that is sure of its codes, and this close to its source, is not resampled.
_NEUTRAL = 0.25  # Among other sentences, one whose probability of the codes is above this shows no competing code.
_SPARE_TOKENS = 8

Asked = tuple[str, Condition]  # A text, and the codes to rewrite it under.
Generate = Callable[[Sequence[Request]], None]  # Generates the requests to their end.


class Choice(NamedTuple):
    """A candidate for a sentence, with its verdict."""

    text: str
    verdict: Verdict


class Rewrite(NamedTuple):
    """A rewritten text, and the ways in which it fails."""

    parts: list[tuple[str, str]]  # Each sentence and each gap of the source, with what stands in its place.
    faults: list[tuple[str | None, str]]  # Each after its source sentence, or after None if it is the whole text's.

    @property
    def text(self) -> str:
        return "".join(after for _, after in self.parts)

    @property
    def changes(self) -> edits.Changes:
        return [change for before, after in self.parts for change in edits.changes(before, after)]

    @property
    def fault(self) -> str | None:
        """The first way in which it fails, if any."""
        return self.faults[0][1] if self.faults else None


def condition_for(model: Pretrained, control_code: Any) -> Condition:
    """The codes that `control_code` names, or else the model's only code. Raises if it cannot rewrite under them."""
    if not model.taught.rewrites:
        raise InputError(
            f"{model.name} has not learned to rewrite. Run its train command again with {flag('rewrite', True)}."
        )
    condition = model.codes.condition(None if control_code == "" else control_code)
    if not condition and len(model.tuned_codes) == 1:
        condition = tuple(model.tuned_codes)
    if not condition:
        raise InputError(f"Pass {flag('control_code')}, the code to rewrite under.")
    numbers = model.codes.numbers.keys() & map(model.codes.column_of.get, condition)
    if numbers:
        raise InputError(
            f"{numbers.pop()} is a column of numbers, under which no model learns to rewrite. Name another code."
        )
    return condition


def cut_off(request: Request, source_tokens: int) -> None:
    """Make a request end at about twice the length of its source, since by then it has lost its way."""
    settings = request.settings
    most = max(settings.min_tokens, min(settings.max_tokens, 2 * source_tokens + _SPARE_TOKENS))
    request.settings = dataclasses.replace(settings, max_tokens=most)


def generate_rewrites(
    model: Pretrained, generate: Generate, asked: Sequence[Asked], sampling: config.Sampling
) -> list[Request]:
    """Generate one unchecked rewrite of each sentence, and return the finished requests."""
    chats = [(conversation.of(text), JOIN.join(condition)) for text, condition in asked]
    requests = make_requests(model, chats, sampling)
    for request in requests:
        cut_off(request, len(request.prompt_ids))
    generate(sorted(requests, key=lambda request: request.length))  # Those of a batch then end together.
    return requests


def _to_rewrite(sentences: Sequence[Asked], probability_of: Mapping[Asked, float]) -> list[Asked]:
    """Those sentences of one text that must change: the ones that show a competing code, or else any that may.

    A fragment, such as a greeting, stays as it is unless the text has nothing else.
    """
    whole = [each for each in sentences if not segments.is_fragment(each[0])] or sentences
    competing = [each for each in whole if probability_of[each] < _NEUTRAL]
    return competing or [each for each in whole if probability_of[each] < SURE]


def _assembled(text: str, codes: Condition, chosen: Mapping[str, Choice]) -> Rewrite:
    """Put a text together, with what was chosen for some of its sentences in their place."""
    parts = []
    faults: list[tuple[str | None, str]] = []
    for part in segments.split(text):
        sentence = segments.on_one_line(part)
        choice = chosen.get(sentence)
        is_changed = choice and choice.text != sentence
        parts.append((part, segments.wrapped_like(part, choice.text) if choice and is_changed else part))
        if choice and choice.verdict.fault:
            faults.append((part, choice.verdict.fault))
    if chosen and statistics.fmean(choice.verdict.probability for choice in chosen.values()) < TAKEN:
        faults.append((None, f"it does not read as {JOIN.join(codes)}"))
    return Rewrite(parts, faults)


class Rewriter:
    """Rewrites texts one sentence at a time, and has a labeller judge each candidate."""

    def __init__(self, model: Pretrained, labeller: Labeller, generate: Generate) -> None:
        self._model = model
        self._labeller = labeller
        self._generate = generate

    def _attempts(self, judge: Judge, asked: Sequence[Asked], sampling: config.Sampling) -> list[Choice]:
        """Generate and judge one candidate for each sentence."""
        requests = generate_rewrites(self._model, self._generate, asked, sampling)
        texts = [segments.on_one_line(request.text) for request in requests]
        verdicts = judge([Candidate(*each, text) for each, text in zip(asked, texts, strict=True)])
        choices = []
        for request, text, verdict in zip(requests, texts, verdicts, strict=True):
            fault = "it does not end" if request.finish_reason == "length" else request.fault or verdict.fault
            choices.append(Choice(text, verdict._replace(fault=fault)))
        return choices

    def _best(self, judge: Judge, asked: Sequence[Asked], sampling: config.Sampling) -> dict[Asked, Choice]:
        """The best candidate for each sentence. Where the first fails or is in doubt, more are sampled."""
        best = dict(zip(asked, self._attempts(judge, asked, sampling), strict=True))
        again = []
        for each, (_, verdict) in best.items():
            if verdict.fault or verdict.probability < SURE or verdict.closeness < _CLOSE:
                again += [each] * _RETRIES
        warmer = dataclasses.replace(sampling, temperature=max(sampling.temperature, RETRY_TEMPERATURE))
        for each, choice in zip(again, self._attempts(judge, again, warmer), strict=True):
            best[each] = max(best[each], choice, key=lambda candidate: candidate.verdict.rank)
        return best

    def _is_too_long(self, sentence: str, sampling: config.Sampling) -> bool:
        return len(self._model.tokenizer.encode(sentence)) > sampling.max_tokens

    def __call__(self, asked: Sequence[Asked], sampling: config.Sampling) -> list[Rewrite]:
        """Rewrite each text under its codes. A sentence that occurs several times is rewritten once."""
        judge = Judge(self._labeller, self._model.taught, self._labeller.entailment)
        of_texts = [[(sentence, codes) for sentence in segments.sentences(text)] for text, codes in asked]
        distinct = list(dict.fromkeys(each for sentences in of_texts for each in sentences))
        probability_of = dict(zip(distinct, judge.probabilities(distinct), strict=True))
        if len(self._model.tuned_codes) == 1:  # Every text would seem to have the only code.
            probability_of = dict.fromkeys(distinct, 0.0)
        to_change = [_to_rewrite(sentences, probability_of) for sentences in of_texts]

        wanted = list(dict.fromkeys(each for sentences in to_change for each in sentences))
        best = {}
        for sentence, codes in wanted:
            if self._is_too_long(sentence, sampling):
                fault = f"a sentence is longer than {flag('max_tokens', sampling.max_tokens)}"
                best[sentence, codes] = Choice(sentence, Verdict(probability_of[sentence, codes], 1, fault))
        best |= self._best(judge, [each for each in wanted if each not in best], sampling)
        return [
            _assembled(text, codes, {sentence: best[sentence, codes] for sentence, _ in sentences})
            for (text, codes), sentences in zip(asked, to_change, strict=True)
        ]
