"""Can it still do what its base could? Under no code, it is asked general prompts that training never replays."""

import operator
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ctrl_ft.data.records.store import Record
from ctrl_ft.evaluation.advice import Advice, Remedy
from ctrl_ft.evaluation.answers import Answer
from ctrl_ft.evaluation.perplexities import log_probability
from ctrl_ft.inference import general_prompts
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained

QUESTION = "Can it still do what its base could?"

_SAMPLING = config.Sampling(max_tokens=96, temperature=0)
_HIGHER_LOSS = 1.25  # Times the base's loss on its own answers.
_SHORTER = 0.75  # Times the length of the base's answers.
_CALLS_ALIKE = 0.75  # The share of chats with a tool in which it must do as its base does.
_NEGLIGIBLE = 0.02  # A loss near 0 can double, and the model be no worse.


class BaseAnswers(NamedTuple):
    tokens: list[list[int]]
    loss: float
    calls: list[bool]


@dataclass(frozen=True)
class Retention:
    is_kept: bool
    prompts: int
    loss: float  # On the base's answers, for each token.
    base_loss: float
    tokens: float  # The mean length of its own answers.
    base_tokens: float
    tool_chats: int
    calls_alike: int  # Of those, the ones in which it calls the tool if its base does, and only then.


def applies(model: Pretrained, base: Pretrained) -> bool:
    return base is not model and not model.taught.rewrites and "chat_template" in base.tokenizer.settings


def _answered(engine: Engine) -> list[Request]:
    requests = make_requests(engine.source, [(chat, "") for chat in general_prompts.plain(held_out=True)], _SAMPLING)
    engine.finish(requests, "Answering general prompts")
    return requests


def _calls(engine: Engine) -> list[bool]:
    """Whether it answers each chat that offers a tool with a call."""
    layout = engine.source.layout
    if not (layout.calls and (chats := general_prompts.with_a_tool(layout, held_out=True))):
        return []
    requests = make_requests(engine.source, [(chat, "") for chat in chats], _SAMPLING)
    engine.finish(requests, "Answering chats that offer a tool")
    return [layout.calls.opening in request.text for request in requests]


def _loss(engine: Engine, asked: Sequence[Request], answers: Sequence[list[int]]) -> float:
    pairs = zip((request.prompt_ids for request in asked), answers, strict=True)
    records = [Record((), np.array(prompt + answer), ((0, len(prompt)),)) for prompt, answer in pairs]
    return -log_probability(engine, [None], records) / sum(map(len, answers))


def answers_of(base: Engine) -> BaseAnswers:
    asked = _answered(base)
    tokens = [request.sampled_ids for request in asked]
    return BaseAnswers(tokens, _loss(base, asked, tokens), _calls(base))


def measure(engine: Engine, base: BaseAnswers) -> Retention:
    asked = _answered(engine)
    loss, length = _loss(engine, asked, base.tokens), statistics.fmean(len(request.sampled_ids) for request in asked)
    base_length, alike = statistics.fmean(map(len, base.tokens)), list(map(operator.eq, _calls(engine), base.calls))
    is_kept = loss <= _HIGHER_LOSS * base.loss + _NEGLIGIBLE and length >= _SHORTER * base_length
    is_kept &= sum(alike) >= _CALLS_ALIKE * len(alike)
    return Retention(is_kept, len(asked), loss, base.loss, length, base_length, len(alike), sum(alike))


def answer(found: Retention) -> Answer:
    text = (
        f"With no code, its loss on the base's answers to {found.prompts} general prompts is {found.loss:.2f}, and "
        f"the base's own is {found.base_loss:.2f}. Its answers have {found.tokens:.0f} tokens, and the base's "
        f"{found.base_tokens:.0f}."
    )
    if found.tool_chats:
        text += f" In {found.calls_alike} of {found.tool_chats} chats with a tool, it does as the base does."
    if found.is_kept:
        return Answer(QUESTION, "Yes", "good", text, "It still answers general prompts as its base did.")
    gist = "It has lost some of what its base could do."
    return Answer(QUESTION, "No", "bad", text, gist, (Advice(gist, Remedy.MORE_REPLAY),))
