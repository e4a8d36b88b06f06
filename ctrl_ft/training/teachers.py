"""Choose and open the teacher: the chat model that drafts the pairs which a run with `rewrite` learns."""

import dataclasses
from typing import TypeVar

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.model.architecture import Architecture
from ctrl_ft.planning import timing
from ctrl_ft.runtime.placement import Placement
from ctrl_ft.settings import config
from ctrl_ft.weights.default_bases import SIZES
from ctrl_ft.weights.opening import open_model
from ctrl_ft.weights.pretrained import Pretrained

_BUDGET_SHARE = 1 / 2  # The most of the time budget that drafting may take. A small teacher copies half its sentences.
_BYTES_PER_WEIGHT = 5  # With its KV cache.

_Train = TypeVar("_Train", bound=config.Train)


def peak_bytes(teacher: Architecture) -> int:
    """About the most memory that a run holds while its teacher drafts."""
    return _BYTES_PER_WEIGHT * teacher.parameters


def with_default(settings: _Train, sentence_tokens: int, placement: Placement) -> _Train:
    """The settings with the largest default teacher that can draft so many tokens in its share of time and memory."""
    seconds = _BUDGET_SHARE * 60 * settings.budget_minutes
    fitting = [
        size
        for size in SIZES
        if timing.drafting_seconds(sentence_tokens, size.architecture, placement) <= seconds
        and peak_bytes(size.architecture) <= placement.usual_memory
    ]
    chosen = fitting[0] if fitting else SIZES[-1]
    return dataclasses.replace(settings, teacher=chosen.named(is_for_chat=True))


def architecture_of(name: str) -> Architecture:
    """The shape of a teacher. That of a default one needs no network."""
    default = next((size for size in SIZES if size.named(is_for_chat=True) == name), None)
    return default.architecture if default else open_model(name).architecture


def open_teacher(settings: config.Train) -> Pretrained:
    """Open the run's teacher, and download its weights. Raises if it is no chat model."""
    name = settings.teacher or ""
    try:
        teacher = open_model(name)
        if not teacher.tokenizer.is_for_chat and teacher.taught.form != "conversations":
            raise InputError(f"{name} is no chat model.")
        with console.waiting(f"Downloading {name}"):
            teacher.open_weights()
    except Error as error:
        raise InputError(f"{error} Rewriting needs a chat model as its {flag('teacher')}.") from None
    return teacher.with_rewriting(False)
