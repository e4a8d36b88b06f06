"""The end of a run: fit the labeller that its model will carry."""

import dataclasses
from typing import TYPE_CHECKING

from ctrl_ft.labelling import doubts, opening
from ctrl_ft.labelling.encoder_files import open_encoder
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.messages import console
from ctrl_ft.recovery import lineage
from ctrl_ft.settings import config
from ctrl_ft.training.prepare import Prepared
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:
    from ctrl_ft.labelling.fitting import Fit

_BYTES_PER_WEIGHT = 2  # Of the whole model, for half of it in float32.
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
        console.say(f"It doubts {doubtful:,} of their labels, the worst first in {prepared.run.path / doubts.FILE}.")


def _middle_layer(prepared: Prepared, model: Pretrained) -> MiddleLayer | None:
    """The model's middle layer, unless it was sharded because one device cannot hold it."""
    plan = prepared.resolved.plan
    if plan.sharded and _BYTES_PER_WEIGHT * model.architecture.parameters > plan.placement.memory:
        return None
    return MiddleLayer(model, prepared.resolved.settings)


def with_labeller(prepared: Prepared, model: Pretrained) -> Pretrained:
    """Fit a labeller to a run's training rows, and return the run's model with it."""
    settings = prepared.resolved.settings
    by_code = dict.fromkeys(prepared.records.codes, prepared.records)
    if not by_code.keys() >= set(model.tuned_codes):
        by_code = lineage.trace(prepared.base).by_code | by_code
    fit = None
    if settings.labeller and opening.can_fit(model, by_code):
        encoder = open_encoder(settings.encoder, base_is_pretrained=prepared.base.name != config.SCRATCH)
        fit = opening.fit_to(model, by_code, encoder, _middle_layer(prepared, model))
    if fit:
        doubtful = doubts.write(prepared.run.path, fit.labeller.questions, fit.left_out())
        _report(fit, doubtful, prepared)
    history = {**model.history, **prepared.resolved.encoder_entry}
    return opening.carrying(dataclasses.replace(model, history=history), fit.labeller if fit else None)
