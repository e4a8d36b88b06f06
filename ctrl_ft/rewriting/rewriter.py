"""Rewrite texts under a code, sentence by sentence, and check that each took the code and kept its content."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from ctrl_ft.control.conditions import JOIN, Condition
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.messages.errors import InputError
from ctrl_ft.rewriting import edits
from ctrl_ft.settings import config
from ctrl_ft.text import words
from ctrl_ft.tokenizers import conversation
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine
    from ctrl_ft.inference.labeller import Labeller

_TAKEN, _SURE = 0.5, 0.8  # The least probability of the code in a rewrite, and in a text that is left as it is.
_RETRIES, _RETRY = 4, {"temperature": 0.8, "guidance": 2.0}
_KEEPING, _FLUENCY = 2.0, 0.5  # In a draft's merit, beside the log-probability of its code.

Asked = tuple[str, Condition]
Write = Callable[[Sequence[Request]], None]


class Draft(NamedTuple):
    text: str
    probability: float  # Of the codes that were asked for.
    merit: float
    fault: str | None  # How it fails to keep the content.

    @property
    def rank(self) -> tuple[float, ...]:
        return not self.fault, self.probability >= _SURE, self.probability >= _TAKEN, self.merit


class Rewrite(NamedTuple):
    text: str
    fault: str | None


def condition_for(model: Pretrained, control_code: Any) -> Condition:
    if not model.taught.rewrites:
        raise InputError(f"{model.name} has not learned to rewrite. Run its train command again with --rewrite.")
    if not (condition := model.codes.condition(None if control_code == "" else control_code)):
        raise InputError("Pass --control_code, the code to rewrite under.")
    for column in model.codes.numbers.keys() & map(model.codes.column_of.get, condition):
        raise InputError(f"{column} is a column of numbers, under which no model learns to rewrite. Name another code.")
    return condition


def written(model: Pretrained, write: Write, asked: Sequence[Asked], sampling: config.Sampling) -> list[Request]:
    """One plain pass for each. A rewrite that runs to twice the length of its source has lost its way."""
    chats = [(conversation.of(text), JOIN.join(condition)) for text, condition in asked]
    requests = make_requests(model, chats, sampling)
    for request in requests:
        most = max(sampling.min_tokens, min(sampling.max_tokens, 2 * len(request.prompt_ids) + 8))
        request.settings = dataclasses.replace(request.settings, max_tokens=most)
    write(requests)
    return requests


class Rewriter:
    def __init__(self, model: Pretrained, labeller: "Labeller", write: Write) -> None:
        self._model, self._labeller, self._write = model, labeller, write

    @classmethod
    def of(cls, engine: "Engine") -> Self:
        from ctrl_ft.inference.labeller import Labeller

        return cls(engine.source, Labeller.of(engine.source, engine.score), engine.finish)

    def judged(self, asked: Sequence[Asked], requests: Sequence[Request]) -> list[Draft]:
        """The columns that a condition leaves open must keep the likeliest code of the source."""
        codes, texts = self._model.codes, [request.text.strip() for request in requests]
        left_open = [
            {
                key: names
                for key, names in codes.rivals.items()
                if key not in codes.numbers and not {*names} & {*condition}
            }
            for _, condition in asked
        ]
        read = list(dict.fromkeys([*texts, *(text for (text, _), some in zip(asked, left_open, strict=True) if some)]))
        beliefs, drafts = dict(zip(read, self._labeller.beliefs(read), strict=True)), []
        for (source, condition), request, text, columns in zip(asked, requests, texts, left_open, strict=True):
            fault = (
                "it does not end" if request.finish_reason == "length" else request.fault or edits.lost(source, text)
            )
            for column, names in columns.items():
                was = max(names, key=beliefs[source].probabilities.__getitem__)
                if beliefs[text].probabilities[was] < beliefs[source].probabilities[was] - _TAKEN:
                    fault = fault or f"it changes the {column} too"
            probability = self._labeller.probability(beliefs[text], condition)
            merit = math.log(probability + 1e-9) + _KEEPING * math.log(edits.share_kept(source, text) + 1e-9)
            drafts.append(Draft(text, probability, merit - _FLUENCY * beliefs[text].loss, fault))
        return drafts

    def _best(self, asked: Sequence[Asked], sampling: config.Sampling) -> list[Draft]:
        """A sentence whose first rewrite fails, or is in doubt, is drawn a few times more, with guidance."""
        drafts = self.judged(asked, written(self._model, self._write, asked, sampling))
        failed = [at for at, draft in enumerate(drafts) if draft.fault or draft.probability < _SURE] * _RETRIES
        again = [asked[at] for at in failed]
        bolder: dict[str, Any] = {name: max(value, getattr(sampling, name) or 0) for name, value in _RETRY.items()}
        requests = written(self._model, self._write, again, dataclasses.replace(sampling, **bolder))
        for at, draft in zip(failed, self.judged(again, requests), strict=True):
            drafts[at] = max(drafts[at], draft, key=lambda each: each.rank)
        return drafts

    def _already_there(self, asked: Sequence[Asked]) -> dict[Asked, Draft]:
        """A sentence that surely has the code is its own rewrite. The classifier must agree, with no help."""
        if not asked:
            return {}
        agreed = self._labeller.supports([codes for _, codes in asked], [text for text, _ in asked])
        likely = list(itertools.compress(asked, agreed))
        beliefs = self._labeller.beliefs([text for text, _ in likely])
        found = (self._labeller.probability(belief, codes) for belief, (_, codes) in zip(beliefs, likely, strict=True))
        return {each: Draft(each[0], p, 0, None) for each, p in zip(likely, found, strict=True) if p >= _SURE}

    def __call__(self, asked: Sequence[Asked], sampling: config.Sampling) -> list[Rewrite]:
        """Not every sentence of a long text need show the code, so that is asked of their mean."""
        split = [(edits.sentences(text), condition) for text, condition in asked]
        sentences = list(
            dict.fromkeys(
                (" ".join(part.split()), codes) for parts, codes in split for part in parts if words.letters(part)
            )
        )
        best, rewrites = self._already_there(sentences), []
        others = [sentence for sentence in sentences if sentence not in best]
        best.update(zip(others, self._best(others, sampling), strict=True))
        for parts, codes in split:
            own = {at: best[" ".join(part.split()), codes] for at, part in enumerate(parts) if words.letters(part)}
            changed = {at: draft.text for at, draft in own.items() if draft.text.split() != parts[at].split()}
            faults = [draft.fault for draft in own.values() if draft.fault]
            if own and np.mean([draft.probability for draft in own.values()]) < _TAKEN:
                faults.append(f"it does not read as {JOIN.join(codes)}")
            rewrites.append(
                Rewrite("".join(changed.get(at, part) for at, part in enumerate(parts)), next(iter(faults), None))
            )
        return rewrites
