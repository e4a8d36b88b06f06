"""Measure a tuned model: steering, perplexity, repetition, fluency and copying."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ctrl_ft.control.conditions import JOIN
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Record, Records
from ctrl_ft.evaluation import combinations, copying, leaks, scales, variety
from ctrl_ft.evaluation.judge import Judge, TextsByCode, Verdict
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import Given, make_requests
from ctrl_ft.messages import console
from ctrl_ft.settings import config
from ctrl_ft.text import identifiers, stand_ins, words
from ctrl_ft.tokenizers.base import Ids
from ctrl_ft.weights.pretrained import Pretrained

_JUDGE_PASSAGES = 1500
_WRONG_CODES = 3
_RARELY_LAST = 0.1


@dataclass(frozen=True)
class Example:
    """The text is cut in three around its longest copied run."""

    code: str
    prompt: str
    before: str
    copied: str
    after: str
    copied_tokens: int
    tokens: int
    is_copy: bool
    reference: str | None = None  # The real answer to a held-out prompt.

    @property
    def text(self) -> str:
        return self.before + self.copied + self.after


@dataclass(frozen=True)
class Reading:
    """The figures of one set of texts: real ones, or samples at one guidance."""

    control: Verdict | None
    distinct_pairs: float | None
    fluency: float | None
    longest_copy: int
    copies: int
    empty: int  # Samples without any text, which are not judged.
    samples: list[Example]


@dataclass(frozen=True)
class CodeFigures:
    train_tokens: int
    perplexity: float | None
    perplexity_before: float | None
    perplexity_wrong_code: float | None
    perplexity_per_byte: float | None  # Unlike the others, it can be compared between tokenizers.
    scored_tokens: int
    scored_bytes: int
    is_earlier: bool  # Whether the model had the code before its last run, which had no text of it.
    column: str | None
    same_text_as: str | None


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


class Cue(NamedTuple):
    """What a sample starts from."""

    prompt: Given
    text: str
    answer: str | None = None


def _held_out_cues(model: Pretrained, records: Records, name: str, count: int) -> list[Cue]:
    decode = model.tokenizer.decode
    return [Cue(tuple(ids.tolist()), decode(ids), decode(answer)) for ids, answer in records.exchanges(name, count)]


def perplexity(engine: Engine | None, texts: Sequence[Ids]) -> float | None:
    total = engine.score([(None, ids) for ids in texts]).sum() if engine else None
    return _per(sum(map(len, texts)), total)


def real_passages(
    model: Pretrained, records: Mapping[str, Records], split: str, names: Sequence[str], count: int, length: int
) -> TextsByCode:
    return {
        name: [
            model.tokenizer.decode(piece.tokens[piece.scored()])
            for piece in records[name].sample(split, name, count, length)
        ]
        for name in names
    }


def neutral_prompts(real: TextsByCode) -> list[str]:
    """In turns, no prompt and a word that begins texts under every code. English ones would not be neutral everywhere.

    A word that often ends a text is left out, since the sample after it would be empty.
    """
    split = [[words.tokens(text) for text in of_code if text.strip()] for of_code in real.values()]
    firsts = [collections.Counter(text[0] for text in of_code if text[0][0].isalpha()) for of_code in split]
    lasts = collections.Counter(text[-1] for of_code in split for text in of_code)
    uses = collections.Counter(word for of_code in split for text in of_code for word in text)
    shares = {word: min(count[word] / max(1, count.total()) for count in firsts) for word in firsts[0]}
    shared = [word for word in shares if shares[word] and lasts[word] <= _RARELY_LAST * uses[word]]
    return [prompt for word in sorted(shared, key=shares.__getitem__, reverse=True)[:7] for prompt in ("", word)] or [
        ""
    ]


def write_samples(engine: Engine, prompts: Mapping[str, Sequence[Given]], settings: config.Sampling) -> TextsByCode:
    """Each code gets its own draws: shared ones would make the codes' samples alike, and the interval too narrow."""
    requests = {
        name: make_requests(
            engine.source, [(prompt, name) for prompt in prompts[name]], dataclasses.replace(settings, seed=seed)
        )
        for seed, name in enumerate(prompts, (settings.seed or 0) * len(prompts) % 2**30)
    }
    everything = [request for of_code in requests.values() for request in of_code]
    with console.progress("Sampling", len(everything)) as progress:
        for done, _ in enumerate((r for r in engine.write(everything) if r.finish_reason), 1):
            progress(done, f"{done} of {len(everything)} samples")
    return {name: [request.text for request in of_code] for name, of_code in requests.items()}


def _whole_texts(texts: TextsByCode, cues: Mapping[str, Sequence[Cue]]) -> list[tuple[str, Cue, str, str]]:
    """Each with its code, its cue, and the start of it that its cue gave. An answer stands apart from its prompt."""
    flat = (
        (code, cue, text) for code, of_code in texts.items() for cue, text in zip(cues[code], of_code, strict=False)
    )
    return [(code, cue, cue.text if cue.answer is None else "", text) for code, cue, text in flat]


def _masked(text: str) -> str:
    """A report gets passed on."""
    return identifiers.mask_in(text, identifiers.find(stand_ins.blanked(text)))


def _reading(
    texts: TextsByCode,
    cues: Mapping[str, Sequence[Cue]],
    model: Pretrained,
    training: copying.TrainingText,
    judge: Judge | None,
    reference: Engine | None,
) -> Reading:
    flat, encode, samples = _whole_texts(texts, cues), model.tokenizer.encode, []
    for (code, cue, begun, text), match in zip(flat, training.matches([a + b for *_, a, b in flat]), strict=True):
        start, end = (max(0, at - len(begun)) for at in (match.run.start, match.run.stop))
        counts = len(encode(text[start:end])), len(encode(text))
        text, prompt, answer = _masked(text), _masked(cue.text), cue.answer and _masked(cue.answer)
        samples.append(Example(code, prompt, text[:start], text[start:end], text[end:], *counts, match.is_copy, answer))
    written = {code: [text for text in of_code if text.strip()] for code, of_code in texts.items()}
    every = [text for of_code in written.values() for text in of_code]
    return Reading(
        control=judge.verdict(written) if judge else None,
        distinct_pairs=variety.within_each(every),
        fluency=perplexity(reference, list(map(reference.source.tokenizer.encode, every)) if reference else []),
        longest_copy=max((sample.copied_tokens for sample in samples), default=0),
        copies=sum(sample.is_copy for sample in samples),
        empty=len(samples) - len(every),
        samples=samples,
    )


def held_out_passages(records: Records, name: str, count: int, length: int) -> list[Record]:
    """All of a code's held-out text if the user chose it, and else a sample."""
    if records.manifest.get("validates_whole"):
        return list(records.stream(VALIDATION, name))
    return records.sample(VALIDATION, name, count, length)


def log_probability(engine: Engine, codes: Sequence[str | None], passages: Sequence[Record]) -> float:
    """Of all the passages, after their prompts, as a mean over the codes."""
    added = [p.tokens[:end] for p in passages for end in (len(p.tokens), *(start for start, _ in p.prompts))]
    taken = [p.tokens[:end] for p in passages for _, end in p.prompts]
    totals = [
        engine.score([(code, ids) for code in codes for ids in passages_ids]).sum() for passages_ids in (added, taken)
    ]
    return float(totals[0] - totals[1]) / len(codes)


def _per(count: int, log_probability: float | None) -> float | None:
    return math.exp(min(-log_probability / count, 700)) if count and log_probability is not None else None


def _to_judge(model: Pretrained, text: RealText, most: int) -> dict[str | None, list[str]]:
    """The codes of each column that have the most text. One with no rival is left out, unless all are such."""
    sizes = {name: records.codes[name].tokens for name, records in text.held_out.items()}
    chosen: dict[str | None, list[str]] = {}
    for column, names in model.codes.rivals.items():
        largest = sorted((name for name in sizes if name in names), key=lambda name: -sizes[name])
        if column_codes := sorted(largest[:most]):
            chosen[column] = column_codes
    return {column: column_codes for column, column_codes in chosen.items() if len(column_codes) > 1} or chosen


def _combined(
    engine: Engine,
    judge: Judge,
    rivals: Mapping[str | None, Sequence[str]],
    text: RealText,
    held: Mapping[str, Sequence[Record]],
    prompts: Mapping[str, Sequence[Given]],
    sampling: config.Sampling,
    most: int,
) -> dict[str, combinations.Joint]:
    columns = {column: names for column, names in rivals.items() if column}
    if len(columns) < 2:
        return {}
    trained = (condition for records in dict.fromkeys(text.training.values()) for condition in records.conditions())
    seen = combinations.choose(list(columns.values()), trained, most)
    written = write_samples(engine, {JOIN.join(c): prompts[c[0]] for c in seen}, sampling)
    real = collections.defaultdict(list)
    for passage in (passage for name in next(iter(columns.values())) for passage in held[name]):
        for condition in itertools.product(
            *([c for c in passage.codes if c in column_codes] for column_codes in columns.values())
        ):
            real[condition].append(engine.source.tokenizer.decode(passage.tokens[passage.scored()]))
    samples = {
        c: said
        for c, of_condition in zip(seen, written.values(), strict=True)
        if (said := list(filter(str.strip, of_condition)))
    }
    return combinations.judge_all(judge, list(columns), real, samples, seen if text.training else {})


def measure(
    model: Pretrained,
    base: Pretrained | None,
    reference: Pretrained | None,
    text: RealText,
    settings: config.Evaluate,
    load: Callable[[Pretrained], Engine],
) -> Figures:
    """The models are loaded one after another."""
    rivals, length = _to_judge(model, text, settings.max_codes), settings.max_tokens
    names = [name for column_codes in rivals.values() for name in column_codes]
    held = {name: held_out_passages(text.held_out[name], name, settings.samples, length) for name in names}
    if text.training.keys() >= set(names):
        real = real_passages(model, text.training, TRAIN, names, _JUDGE_PASSAGES, length)
        held_texts = real_passages(model, text.held_out, VALIDATION, names, settings.samples, length)
    else:  # The judge learns from one half of the held-out text, and is tried on the other.
        both = real_passages(model, text.held_out, VALIDATION, names, _JUDGE_PASSAGES, length)
        real, held_texts = ({name: each[half::2] for name, each in both.items()} for half in (0, 1))
    neutral = [Cue(prompt, prompt) for prompt in neutral_prompts(real)]
    offered = {name: _held_out_cues(model, text.held_out[name], name, settings.samples) or neutral for name in names}
    cues = {name: list(itertools.islice(itertools.cycle(each), settings.samples)) for name, each in offered.items()}
    prompts = {name: [cue.prompt for cue in each] for name, each in cues.items()}
    guidance = model.codes.default_guidance if settings.guidance is None else settings.guidance

    tuned = load(model)
    sampling = config.Sampling(max_tokens=length, seed=settings.seed)
    written = [
        write_samples(tuned, prompts, dataclasses.replace(sampling, guidance=g)) for g in (1.0, settings.guidance)
    ]
    values = {code: value for codes in model.codes.numbers.values() for value, code in codes.items()}
    judge = Judge(real, list(rivals.values()), values) if len(names) > len(rivals) else None
    guided = dataclasses.replace(sampling, guidance=settings.guidance)
    on_scales = {
        column: scales.measure(tuned, judge, codes[0], prompts[codes[0]] * 2, guided)
        for column, codes in rivals.items()
        if judge and column in model.codes.numbers
    }
    joint = _combined(tuned, judge, rivals, text, held, prompts, guided, settings.max_codes) if judge else {}
    unprompted = {name: [""] * settings.samples for name in names if "" not in prompts[name]}
    from_nothing = [text for each in write_samples(tuned, unprompted, sampling).values() for text in each]
    console.say("Scoring held-out text.")
    after = {name: log_probability(tuned, [name], held[name]) for name in names}
    others = {
        name: column_codes[i + 1 :] + column_codes[:i]
        for column_codes in rivals.values()
        for i, name in enumerate(column_codes)
    }
    wrong = {name: log_probability(tuned, others[name][:_WRONG_CODES] or [None], held[name]) for name in names}
    del tuned

    engine, before = load(base) if base else None, {}
    if base and engine:
        before = {n: log_probability(engine, [n if n in base.codes.prefixes else None], held[n]) for n in names}
    if reference is not base:
        del engine
        engine = load(reference) if reference else None

    def of_code(name: str) -> CodeFigures:
        scored = [passage.tokens[passage.scored()] for passage in held[name]]
        tokens, size = sum(map(len, scored)), sum(len(model.tokenizer.decode(ids).encode()) for ids in scored)
        trained = text.training[name].codes[name].tokens_in(TRAIN) if name in text.training else 0
        right, old, other = (_per(tokens, total) for total in (after[name], before.get(name), wrong[name]))
        twins = (other for other in others[name] if 2 * len(set(real[name]) & set(real[other])) > len(set(real[name])))
        origin = name in text.earlier, model.codes.column_of.get(name), next(twins, None)
        return CodeFigures(trained, right, old, other, _per(size, after[name]), tokens, size, *origin)

    no_cues = dict.fromkeys(names, [Cue("", "")] * len(max(held_texts.values(), key=len)))
    every = [
        begun + rest for by_code_texts in written for *_, begun, rest in _whole_texts(by_code_texts, cues)
    ] + from_nothing
    with copying.training_text(text.lineage.records, model.tokenizer) as training:
        return Figures(
            model=model.name,
            reference_model=reference.name if reference else None,
            guidance=guidance,
            is_distilled=settings.guidance is None and bool(model.codes.distilled),
            codes_left_out=len(text.held_out) - len(names),
            codes={name: of_code(name) for name in names},
            real=_reading(held_texts, no_cues, model, training, judge, engine),
            unguided=_reading(written[0], cues, model, training, judge, engine),
            guided=_reading(written[1], cues, model, training, judge, engine),
            combinations=joint,
            scales=on_scales,
            copying=leaks.measure(every, training, text, model.tokenizer, length) if text.lineage.records else None,
        )
