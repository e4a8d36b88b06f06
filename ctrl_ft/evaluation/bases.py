"""The models that a tuned one is compared with."""

from typing import NamedTuple

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.weights.opening import open_base, open_model
from ctrl_ft.weights.pretrained import Pretrained


class Bases(NamedTuple):
    """Each is None if it was not found."""

    direct: Pretrained | None  # What the last run started from.
    untuned: Pretrained | None  # What the first run started from. It has seen none of the training text.
    reference: Pretrained | None  # The judge of fluency.


def _base_of(model: Pretrained, moved_to: str | None) -> Pretrained | None:
    if not model.history:  # Either never tuned, or imported from a layout that does not say from what.
        return None if model.codes.no_code_is_learned else model
    try:
        return open_base(model.history, moved_to)
    except InputError as error:
        console.warn(f"The figures that need the base model are left out. {error}")
        return None


def find(model: Pretrained, settings: config.Evaluate) -> Bases:
    direct = _base_of(model, settings.base_model)
    untuned = direct
    while untuned and (untuned.history or untuned.codes.no_code_is_learned):
        untuned = _base_of(untuned, None)
    reference = open_model(settings.reference_model) if settings.reference_model else direct
    return Bases(direct, untuned, reference)
