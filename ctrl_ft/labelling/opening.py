"""Get a model's labeller: the one that it carries, or one fitted to its records, or else its perplexities."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING

from ctrl_ft.control.codes import DEFAULT_CODE
from ctrl_ft.data.records.store import Records
from ctrl_ft.labelling import rows, storing
from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.entailment import Entailment
from ctrl_ft.labelling.labeller import Labeller, LinearLabeller
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.labelling.perplexity import PerplexityLabeller, Score
from ctrl_ft.labelling.questions import questions_of
from ctrl_ft.messages import console
from ctrl_ft.recovery import lineage
from ctrl_ft.settings import config
from ctrl_ft.training import recipe
from ctrl_ft.weights.pretrained import Pretrained

if TYPE_CHECKING:  # Labelling starts sooner without SciPy and ONNX, which only fitting needs.
    from ctrl_ft.labelling.fitting import Fit


def stored(model: Pretrained, hardware: config.Hardware) -> LinearLabeller | None:
    """The labeller that the model carries, if it has one."""
    content = model.open_labeller()
    return storing.from_bytes(content, MiddleLayer(model, hardware), model.name) if content else None


def _named_encoder(model: Pretrained) -> Encoder | None:
    """The encoder that the model's run asks for, or else the default one."""
    from ctrl_ft.labelling.encoder_files import open_encoder

    run = lineage.run_of(model)
    option = run.read()["settings"].get("encoder") if run else None
    return open_encoder(option, base_is_pretrained=model.history.get("base") != config.SCRATCH)


def encoder_of(model: Pretrained, hardware: config.Hardware) -> Encoder | None:
    """The sentence encoder that goes with a model, for another labeller than its own."""
    labeller = stored(model, hardware)
    return labeller.encoder if labeller else _named_encoder(model)


def _needed_entailment(model: Pretrained) -> Entailment | None:
    """The entailment model, if the rewrites of this model are checked with it."""
    from ctrl_ft.labelling.encoder_files import open_entailment

    return open_entailment() if model.taught.adds_nothing or model.taught.omits_nothing else None


def entailment_of(model: Pretrained, hardware: config.Hardware) -> Entailment | None:
    """The entailment model that goes with a model, for another labeller than its own."""
    labeller = stored(model, hardware)
    return labeller.entailment if labeller else _needed_entailment(model)


def can_fit(model: Pretrained, by_code: Mapping[str, Records]) -> bool:
    """Whether these records have the text of all the model's tuned codes, and those codes are worth a labeller.

    One new code beside the original CTRL's is not, since it would get every text.
    """
    names = by_code.keys() & model.codes.prefixes.keys()
    if names <= {DEFAULT_CODE} or not names >= set(model.tuned_codes):
        return False
    return len(names) > 1 or len(model.codes.prefixes) == 1


def fit_to(
    model: Pretrained, by_code: Mapping[str, Records], encoder: Encoder | None, middle_layer: MiddleLayer | None
) -> "Fit | None":
    """Fit a labeller to the training text of each code. Return None if there is no text, or no view to read it."""
    from ctrl_ft.labelling import fitting

    training_rows = rows.training_rows(model, by_code)
    if not training_rows or not (encoder or middle_layer):
        return None
    tuning = model.history.get("settings", {})
    tuned_tokens = model.history.get("steps", 0) * tuning.get("batch_size", 0) * tuning.get("sequence_len", 0)
    views = fitting.Views(encoder, middle_layer, recipe.labeller_tokens(tuned_tokens))
    questions = questions_of(model, list(by_code))
    fit = fitting.fit(training_rows, questions, views, rows.training_odds(by_code, questions))
    fit.labeller.entailment = _needed_entailment(model)
    return fit


def _fitted_now(model: Pretrained, hardware: config.Hardware) -> LinearLabeller | None:
    """A labeller fitted to the records behind a model, if they are still there."""
    by_code = lineage.trace(model).by_code
    if not can_fit(model, by_code):
        return None
    console.say("This model carries no labeller, so one is fitted to its records.")
    fit = fit_to(model, by_code, _named_encoder(model), MiddleLayer(model, hardware))
    return fit.labeller if fit else None


def labeller_of(model: Pretrained, hardware: config.Hardware, score: Score) -> Labeller:
    """The labeller of a model. `score` is called only for a model that has neither a stored one nor its records."""
    linear = stored(model, hardware) or _fitted_now(model, hardware)
    if linear:
        return linear
    by_perplexity = PerplexityLabeller(model, score)
    by_perplexity.entailment = _needed_entailment(model)
    return by_perplexity


def carrying(model: Pretrained, labeller: LinearLabeller | None) -> Pretrained:
    """The model with this labeller, or with none, to be written with it."""
    content = storing.to_bytes(labeller) if labeller else None
    return dataclasses.replace(model, open_labeller=lambda: content)


def for_export(model: Pretrained, hardware: config.Hardware) -> Pretrained:
    """The model with a labeller fitted to its records, if it carries none. An export has no records to fit one to."""
    run = lineage.run_of(model)
    is_wanted = run is not None and run.read()["settings"].get("labeller", True)
    if model.open_labeller() or not is_wanted:
        return model
    return carrying(model, _fitted_now(model, hardware))
