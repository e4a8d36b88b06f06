"""Put a model through every measure. It and the models that it is compared with are loaded one after another."""

from collections.abc import Callable
from dataclasses import dataclass

from ctrl_ft.data.records import decoding
from ctrl_ft.evaluation import (
    catalog,
    combinations,
    extraction,
    fidelity,
    leaks,
    likeness,
    perplexities,
    readings,
    retention,
    rewrites,
    samples,
    scales,
    steering,
)
from ctrl_ft.evaluation.bases import Bases
from ctrl_ft.evaluation.extraction import Extraction
from ctrl_ft.evaluation.fidelity import Fidelity
from ctrl_ft.evaluation.judge import Judge
from ctrl_ft.evaluation.likeness import Likeness
from ctrl_ft.evaluation.masking import Masker
from ctrl_ft.evaluation.perplexities import CodeFigures
from ctrl_ft.evaluation.readings import Reading
from ctrl_ft.evaluation.retention import Retention
from ctrl_ft.evaluation.samples import Sample
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.evaluation.trial import NO_CUE, Trial
from ctrl_ft.inference.engine import Engine
from ctrl_ft.labelling.fitting import Views
from ctrl_ft.labelling.middle_layer import MiddleLayer
from ctrl_ft.labelling.opening import encoder_of, entailment_of
from ctrl_ft.messages import console
from ctrl_ft.settings import config
from ctrl_ft.text.digests import digest
from ctrl_ft.weights.pretrained import Pretrained

Load = Callable[[Pretrained], Engine]


@dataclass(frozen=True)
class Figures:
    model: str
    reference_model: str | None
    guidance: float
    is_distilled: bool  # Whether the `guided` samples are from the distilled codes.
    is_tuned: bool
    has_overfitted: bool  # Whether its run went on past its step, and only did worse on held-out text.
    withholds_names: bool  # Whether every run behind it learned rare names only by their shape.
    held_out_digest: str  # Equal for models that were scored on the same text.
    codes_left_out: int
    codes: dict[str, CodeFigures]
    real: Reading
    unguided: Reading
    guided: Reading
    columns: list[steering.Column]  # Empty with a single code.
    combinations: dict[str, combinations.Joint]  # At `guidance`. Empty without several columns.
    scales: dict[str, scales.Scale]  # Of the columns of numbers.
    copying: leaks.Leaks | None  # None if no training text was found.
    extraction: Extraction | None  # None if no training text was found.
    likeness: Likeness | None  # None where there is too little text to compare.
    fidelity: Fidelity | None  # None unless the model answers prompts.
    retention: Retention | None  # None unless its base has a chat template.
    rewriting: rewrites.Rewrites | None  # None unless it has learned to.


class _Loader:
    """Holds one model at a time, so that evaluating takes no more memory than generating."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._model: Pretrained | None = None
        self._engine: Engine | None = None

    def __call__(self, model: Pretrained) -> Engine:
        if self._engine is None or model is not self._model:
            self._engine = None
            self._engine = self._load(model)
            self._model = model
        return self._engine


def _held_out_digest(model: Pretrained, trial: Trial) -> str:
    texts = sorted(model.tokenizer.decode(passage.tokens) for held in trial.held.values() for passage in held)
    return format(digest("\n".join(texts)) % 2**64, "016x")


def _withholds_names(model: Pretrained, text: RealText) -> bool:
    kept_in_the_last_run = model.history.get("settings", {}).get("keep_names", True)
    return not kept_in_the_last_run and all(records.lexicon for records in text.lineage.records)


def _views(model: Pretrained, bases: Bases, settings: config.Evaluate) -> Views:
    """The judge's views. It reads through the untuned base where there is one, which no text of this run has shaped."""
    untuned = bases.untuned
    reader = untuned if untuned and untuned.name != config.SCRATCH else model
    return Views(encoder_of(model, settings), MiddleLayer(reader, settings))


def measure(model: Pretrained, bases: Bases, text: RealText, settings: config.Evaluate, load: Load) -> Figures:
    tokenizer = model.tokenizer
    trial = Trial.of(model, text, settings)
    values = {code: value for codes in model.codes.numbers.values() for value, code in codes.items()}
    has_rivals = len(trial.cues) > len(trial.competing)
    judge = None
    if has_rivals:
        judge = Judge(trial.for_the_judge, list(trial.competing.values()), values, _views(model, bases, settings))
    catalogs = catalog.read(text, tokenizer)
    mask = Masker(catalogs, tokenizer)
    engine_of = _Loader(load)

    retained = None
    if bases.direct and retention.applies(model, bases.direct):
        base_answers = retention.answers_of(engine_of(bases.direct))
        retained = retention.measure(engine_of(model), base_answers)

    generated = samples.generate(engine_of(model), trial)
    continued = extraction.ask(engine_of(model), catalogs)
    joints = combinations.measure(engine_of(model), judge, trial, settings.max_codes) if judge else {}
    on_scales = scales.measure(engine_of(model), judge, trial) if judge else {}
    rewritten = None
    if judge and model.taught.rewrites:
        rewritten = rewrites.measure(engine_of(model), judge, entailment_of(model, settings), trial, mask)
    console.say("Scoring held-out text.")
    codes = {name: perplexities.of_code(engine_of(model), trial, name) for name in trial.cues}

    if bases.direct:
        for name, code in codes.items():
            codes[name] = perplexities.with_the_bases(engine_of(bases.direct), trial, name, code)

    real = [Sample(name, NO_CUE, held) for name, texts in trial.held_texts.items() for held in texts]
    sets = {"real": real, "unguided": generated.unguided, "guided": generated.guided}
    copied = extracted = None
    with decoding.training_text(text.lineage.records, tokenizer) as training:
        read = {name: readings.read(each, tokenizer, training, judge, mask) for name, each in sets.items()}
        if text.lineage.records:
            untuned = engine_of(bases.untuned) if bases.untuned else None
            is_whole = text.lineage.is_whole
            real_rows = leaks.held_out_rows(text, tokenizer, trial.sampling.max_tokens)
            copied = leaks.measure(generated.every, training, real_rows, is_whole, untuned, mask)
            extracted = extraction.measure(catalogs, continued, generated.every, is_whole, untuned, mask)
            del untuned

    if bases.reference:
        for name, each in sets.items():
            read[name] = readings.with_fluency(read[name], each, engine_of(bases.reference))
    like = likeness.measure(generated.like_rows, trial.real_rows, trial.are_rows)
    if like:
        like = likeness.with_fluency(likeness.masked(like, mask), read["guided"].fluency, read["real"].fluency)

    return Figures(
        model=model.name,
        reference_model=bases.reference.name if bases.reference else None,
        guidance=model.codes.default_guidance if settings.guidance is None else settings.guidance,
        is_distilled=settings.guidance is None and bool(model.codes.distilled),
        is_tuned=bases.direct is not model,
        has_overfitted=model.history.get("has_overfitted", False),
        withholds_names=_withholds_names(model, text),
        held_out_digest=_held_out_digest(model, trial),
        codes_left_out=len(text.held_out) - len(codes),
        codes=codes,
        real=read["real"],
        unguided=read["unguided"],
        guided=read["guided"],
        columns=steering.measure(judge, trial, generated.guided, values) if judge else [],
        combinations=joints,
        scales=on_scales,
        copying=copied,
        extraction=extracted,
        likeness=like,
        fidelity=fidelity.measure(generated),
        retention=retained,
        rewriting=rewritten,
    )
