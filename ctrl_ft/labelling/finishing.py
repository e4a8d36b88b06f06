"""The end of a run: fit the labeller that its model will carry."""

import dataclasses
import gc
import itertools
from typing import TYPE_CHECKING

from ctrl_ft.data.records.store import VALIDATION
from ctrl_ft.labelling import doubts, opening, rows
from ctrl_ft.labelling.encoder_files import open_encoder
from ctrl_ft.labelling.labeller import LinearLabeller
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.messages import console
from ctrl_ft.recovery import lineage
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.labelling.fitting import Fit

_HELD_OUT_ROWS = 500  # Whose labels are checked too.
_HELD_OUT_TOKENS = 256  # Of each.
_HEADROOM = 1.5  # On the estimate of the middle layer's memory. In int8, LiteRT makes copies of the weights.
_VIEWS = {"encoder": "the sentence encoder", "middle_layer": "the model's middle layer"}


def _report(fit: "Fit", doubtful: int, prepared: Prepared) -> None:
    labeller = fit.labeller
    figures = []
    for question, quality in zip(labeller.questions, fit.qualities, strict=True):
        if question.values:
            figures.append(f"{quality:.0%} of the variance of {question.column}")
        elif len(question.options) > 1:
            figures.append(f"the right {question.title} for {quality:.0%}")
    if not figures:
        return
    views = " and ".join(_VIEWS[probe.view.kind] for probe in labeller.probes)
    console.say(f"The labeller reads {views}. With each training row left out, it found {console.listing(figures, 6)}.")
    if doubtful:
        console.say(
            f"Labels that it disagrees with: {doubtful:,}, the surest first in {prepared.run.path / doubts.FILE}. "
            "Many will be its own mistakes."
        )


def _middle_layer(prepared: Prepared, model: Pretrained) -> MiddleLayer | None:
    """The model's middle layer, unless one device has too little memory for it.

    It is loaded at once. Loading needs the most memory, and the encoder would add to that.
    """
    plan = prepared.resolved.plan
    needed = _HEADROOM * prepared.footprint.middle_layer(plan)
    if needed > plan.placement.memory:
        console.say(f"The labeller does without the model's middle layer, which would need {needed / 1e9:.1f} GB.")
        return None
    middle_layer = MiddleLayer(model, prepared.resolved.settings)
    middle_layer.load()
    process.keep_freed_memory(False)
    return middle_layer


def _fitted(prepared: Prepared, model: Pretrained) -> LinearLabeller | None:
    """Fit a labeller to a run's training rows, list the labels that it doubts, and say how good it is."""
    settings = prepared.resolved.settings
    by_code = dict.fromkeys(prepared.records.codes, prepared.records)
    if not by_code.keys() >= set(model.tuned_codes):
        by_code = lineage.trace(prepared.base).by_code | by_code
    if not settings.labeller or not opening.can_fit(model, by_code):
        return None
    middle_layer = _middle_layer(prepared, model)
    encoder = open_encoder(settings.encoder, base_is_pretrained=prepared.base.name != config.SCRATCH)
    fit = opening.fit_to(model, by_code, encoder, middle_layer)
    if fit is None:
        return None
    held_out = rows.real_rows(model, by_code, VALIDATION, _HELD_OUT_TOKENS)[:_HELD_OUT_ROWS]
    of_held_out = zip(held_out, fit.labeller.beliefs([row.text for row in held_out]), strict=True)
    doubtful = doubts.write(prepared.run.path, fit.labeller.questions, itertools.chain(fit.left_out(), of_held_out))
    _report(fit, doubtful, prepared)
    return fit.labeller


def with_labeller(prepared: Prepared, model: Pretrained) -> Pretrained:
    """Return a run's model with a labeller that is fitted to its training rows."""
    history = {**model.history, **prepared.resolved.encoder_entry}
    finished = opening.carrying(dataclasses.replace(model, history=history), _fitted(prepared, model))
    gc.collect()  # The middle layer's graphs are in reference cycles, and writing the model needs their memory.
    process.keep_freed_memory(False)
    process.return_freed_memory()
    return finished
