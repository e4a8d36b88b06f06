"""Put a model through every measure. It, its base and the judge of fluency are loaded one after another."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from ctrl_ft.evaluation import (
    combinations,
    copying,
    fidelity,
    leaks,
    likeness,
    perplexities,
    readings,
    retention,
    rewrites,
    scales,
)
from ctrl_ft.evaluation.fidelity import Fidelity
from ctrl_ft.evaluation.judge import Judge
from ctrl_ft.evaluation.likeness import Likeness
from ctrl_ft.evaluation.perplexities import CodeFigures
from ctrl_ft.evaluation.readings import Reading
from ctrl_ft.evaluation.retention import Retention
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.evaluation.trial import Cue, Trial, write_samples
from ctrl_ft.inference.engine import Engine
from ctrl_ft.messages import console
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained


@dataclass(frozen=True)
class Figures:
    model: str
    reference_model: str | None
    guidance: float
    is_distilled: bool  # Whether the `guided` samples are from the distilled codes.
    codes_left_out: int
    codes: dict[str, CodeFigures]
    real: Reading
    unguided: Reading
    guided: Reading
    combinations: dict[str, combinations.Joint]  # At `guidance`. Empty without several columns.
    scales: dict[str, scales.Scale]  # Of the columns of numbers.
    copying: leaks.Leaks | None  # None if no training text was found.
    likeness: Likeness | None = None  # None where there is too little text to compare.
    fidelity: Fidelity | None = None  # None unless the model answers prompts.
    retention: Retention | None = None  # None unless its base has a chat template.
    rewriting: rewrites.Rewrites | None = None  # None unless it has learned to.


def _judge(model: Pretrained, trial: Trial) -> Judge | None:
    values = {code: value for codes in model.codes.numbers.values() for value, code in codes.items()}
    has_rivals = len(trial.cues) > len(trial.rivals)
    return Judge(trial.for_the_judge, list(trial.rivals.values()), values) if has_rivals else None


def measure(
    model: Pretrained,
    base: Pretrained | None,
    reference: Pretrained | None,
    text: RealText,
    settings: config.Evaluate,
    load: Callable[[Pretrained], Engine],
) -> Figures:
    trial = Trial.of(model, text, settings)
    judge, prompts = _judge(model, trial), trial.prompts
    of_base = retention.answers_of(load(base)) if base and retention.applies(model, base) else None

    engine = load(model)
    unguided, guided = (
        write_samples(engine, prompts, dataclasses.replace(trial.sampling, guidance=g))
        for g in (1.0, settings.guidance)
    )
    whole = likeness.write_whole(engine, trial)
    kept = fidelity.measure(engine, trial, whole)
    retained = retention.measure(engine, of_base) if of_base else None
    joint, on_scales = (
        (combinations.measure(engine, judge, trial, settings.max_codes), scales.measure(engine, judge, trial))
        if judge
        else ({}, {})
    )
    rewritten = rewrites.measure(engine, judge, trial) if judge and model.taught.rewrites else None
    unprompted = {name: [""] * settings.samples for name in prompts if "" not in prompts[name]}
    every = [text for each in write_samples(engine, unprompted, trial.sampling).values() for text in each]
    every += [begun + rest for *_, begun, rest in readings.whole_texts(unguided, trial.cues)]
    every += [begun + rest for *_, begun, rest in readings.whole_texts(guided, trial.cues) if begun]
    every += [request.text for each in whole.samples.values() for request in each]  # These had room for a whole row.
    console.say("Scoring held-out text.")
    codes = {name: perplexities.of_code(engine, trial, name) for name in prompts}

    del engine
    if fluent := load(base) if base else None:
        codes = {name: perplexities.with_the_bases(fluent, trial, name, code) for name, code in codes.items()}
    if reference is not base:
        del fluent
        fluent = load(reference) if reference else None
    no_cues = {name: [Cue("", "")] * len(texts) for name, texts in trial.held_texts.items()}
    with copying.training_text(text.lineage.records, model.tokenizer) as training:
        return Figures(
            model=model.name,
            reference_model=reference.name if reference else None,
            guidance=model.codes.default_guidance if settings.guidance is None else settings.guidance,
            is_distilled=settings.guidance is None and bool(model.codes.distilled),
            codes_left_out=len(text.held_out) - len(codes),
            codes=codes,
            real=readings.read(trial.held_texts, no_cues, model, training, judge, fluent),
            unguided=readings.read(unguided, trial.cues, model, training, judge, fluent),
            guided=readings.read(guided, trial.cues, model, training, judge, fluent),
            combinations=joint,
            scales=on_scales,
            copying=leaks.measure(every, training, text, model.tokenizer, settings.max_tokens)
            if text.lineage.records
            else None,
            likeness=likeness.measure(whole),
            fidelity=kept,
            retention=retained,
            rewriting=rewritten,
        )
