"""`--model auto`: choose the largest default base whose whole run fits the memory and the time budget.

The choice follows from the text, the kind of processor and its total memory, so the same command gives the same run.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

from ctrl_ft.data.records.store import Records
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.messages.flags import flag, flags
from ctrl_ft.planning import timing
from ctrl_ft.planning.planner import Planner
from ctrl_ft.settings import config
from ctrl_ft.training import prepare
from ctrl_ft.weights import default_bases
from ctrl_ft.weights.default_bases import SIZES, DefaultBase
from ctrl_ft.weights.pretrained import Pretrained

_Train = TypeVar("_Train", bound=config.Train)


@dataclass(frozen=True)
class Candidate:
    """A base and a method, with what a run of them would take."""

    size: DefaultBase
    name: str
    method: str
    seconds: float
    fits: bool  # In memory.


def stand_in(is_for_chat: bool) -> str:
    """The name of a default base whose tokenizer can read the text, before any is chosen. A cached one is preferred."""
    from ctrl_ft.weights import hub

    names = [size.named(is_for_chat) for size in reversed(SIZES)]
    return next(filter(hub.is_cached, names), names[0])


def _methods(settings: config.Train, size: DefaultBase) -> tuple[str, ...]:
    """The methods to consider. A learning rate or a way to hold the weights is taken as meant for full tuning."""
    if settings.method != config.AUTO:
        return (settings.method,)
    if settings.learning_rate is not None or settings.half_weights:
        return ("full",)
    return size.methods


def _fits(planner: Planner) -> bool:
    """Whether the run fits, without a poorer optimizer or coarser weights than the user has asked for."""
    plan = planner.fitting()
    if plan is None:
        return False
    settings = planner.settings
    return plan.optimizer == (settings.optimizer or "adamw") and plan.half_weights == bool(settings.half_weights)


def _candidates(settings: config.Train, base: Pretrained, records: Records, outline: Planner) -> Iterator[Candidate]:
    """Yield each base and method, the best first."""
    sized, work = prepare.foresee(settings, base, records, outline.placement)
    placement = dataclasses.replace(outline.placement, memory=outline.placement.usual_memory)
    for size in SIZES:
        for method in _methods(settings, size):
            options = dataclasses.replace(sized, method=method)
            planner = Planner(size.architecture, options, placement, sized.sequence_len or 0, outline.replicas)
            phases = timing.seconds_by_phase(work, size.architecture, method, placement, outline.replicas)
            name = size.named(default_bases.is_for_chat(base.name))
            yield Candidate(size, name, method, sum(phases.values()), _fits(planner))


def _described(candidate: Candidate) -> str:
    return f"{candidate.name} with {'LoRA' if candidate.method == 'lora' else 'every weight tuned'}"


def _tell(chosen: Candidate, candidates: list[Candidate], minutes: float) -> None:
    """Say what was chosen, what must be downloaded, and what more time or memory would buy."""
    from ctrl_ft.weights import hub

    verdict = "the largest base that fits" if chosen.seconds <= 60 * minutes else "the quickest run, though it is over"
    console.say(
        f"Chose {_described(chosen)}: {verdict} {flag('time_budget', f'{minutes:g}')} (minutes). "
        f"It takes about {timing.spoken(chosen.seconds)}."
    )
    if not hub.is_cached(chosen.name):
        console.say(f"  Its weights are a download of {chosen.size.download_bytes / 1e9:.1f} GB, which is made once.")
    for size in reversed(SIZES[: SIZES.index(chosen.size)]):
        fitting = [each for each in candidates if each.size == size and each.fits]
        if not fitting:
            console.say(f"  {size.name} writes better text, and needs more memory.")
            continue
        quickest = min(fitting, key=lambda each: each.seconds)
        budget = flag("time_budget", math.ceil(quickest.seconds / 60))
        console.say(f"  {budget} would buy {_described(quickest)}, which writes better text.")


def choose(settings: _Train, base: Pretrained, records: Records, outline: Planner) -> _Train:
    """Return the settings with a base and a method, and say which. `base` is the `stand_in`."""
    candidates = list(_candidates(settings, base, records, outline))
    minutes = settings.budget_minutes
    in_memory = [each for each in candidates if each.fits] or candidates[-1:]
    in_time = [each for each in in_memory if each.seconds <= 60 * minutes]
    chosen = in_time[0] if in_time else min(in_memory, key=lambda each: each.seconds)
    _tell(chosen, candidates, minutes)
    return dataclasses.replace(settings, model=chosen.name, method=chosen.method)


def download(name: str) -> None:
    """Download a base that was chosen. If that fails, raise an error that names the bases in the cache."""
    from ctrl_ft.weights import hub

    try:
        with console.waiting(f"Downloading {name}"):
            hub.read(name).open_weights()
    except Error as error:
        cached = [each for size in SIZES if hub.is_cached(each := size.named(default_bases.is_for_chat(name)))]
        if not cached:
            raise
        choices = " or ".join(flags({"model": each}) for each in cached)
        raise InputError(f"{error} To train on a base that is in the cache, pass {choices}.") from None
