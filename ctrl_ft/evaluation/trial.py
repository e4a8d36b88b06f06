"""What a model is tried on: which codes, the real text of each, and what its samples start from."""

import collections
import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from ctrl_ft.data.records.store import TRAIN, VALIDATION, Record, Records
from ctrl_ft.evaluation.judge import TextsByCode
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import Given, Request, make_requests
from ctrl_ft.settings import config
from ctrl_ft.text import words
from ctrl_ft.tokenizers.base import Ids
from ctrl_ft.weights.pretrained import Pretrained

_LONGEST_ROW = 512  # In tokens. Longer texts are documents, which are judged by passages.
_REAL_ROWS = 400  # Of all codes together, to compare samples with.
_JUDGE_TOKENS = 72_000  # Of each code, for the judge to learn from. More would take long to fit.
_JUDGE_ROWS = 100  # Of each code. With fewer held-out texts than this to learn from, the judge takes training texts.
_FEWEST_STRETCHES = 4  # Of a code's held-out text, to score.
_OPENING_WORDS = 7  # The most words to start samples from.
_RARELY_LAST = 0.1  # A word may end a text in this share of its uses, and still start a sample.
_NUMBER = re.compile(r"((?:(?<!\w)-)?\d+(?:\.\d+)?)")


class Cue(NamedTuple):
    """What a sample starts from."""

    prompt: Given
    text: str
    answer: str | None = None  # The real answer, if this is a held-out prompt.

    @property
    def opening(self) -> str:
        """The start of the sample's own text. A prompt that is answered is no part of that."""
        return self.text if self.answer is None else ""


NO_CUE = Cue("", "")


def natural_order(name: str) -> list[str | float]:
    """A sort key under which size=9 comes before size=10."""
    return [float(part) if index % 2 else part for index, part in enumerate(_NUMBER.split(name))]


def _held_out_cues(model: Pretrained, records: Records, name: str, count: int) -> list[Cue]:
    tokenizer = model.tokenizer
    return [
        Cue(tuple(prompt.tolist()), tokenizer.decode_prompt(prompt), tokenizer.decode(answer))
        for prompt, answer in records.exchanges(name, count)
    ]


def real_passages(
    model: Pretrained, records: Mapping[str, Records], split: str, names: Sequence[str], count: int, length: int
) -> TextsByCode:
    """For each code, the texts that begin in `count` stretches of `length` tokens, without their prompts."""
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
    shared.sort(key=shares.__getitem__, reverse=True)
    prompts = [prompt for word in shared[:_OPENING_WORDS] for prompt in ("", word)]
    return prompts or [""]


def held_out_passages(records: Records, name: str, count: int, length: int) -> list[Record]:
    """All of a code's held-out text if the user chose it, and else a sample."""
    if records.manifest.get("validates_whole"):
        return list(records.stream(VALIDATION, name))
    return records.sample(VALIDATION, name, count, length)


def _to_judge(model: Pretrained, text: RealText, most: int) -> dict[str | None, list[str]]:
    """The codes of each column that have the most text. One with no competing code is left out, unless all are such."""
    sizes = {name: records.codes[name].tokens for name, records in text.held_out.items()}
    chosen: dict[str | None, list[str]] = {}
    for column, names in model.codes.competing.items():
        largest = sorted((name for name in sizes if name in names), key=lambda name: -sizes[name])
        if largest:
            chosen[column] = sorted(largest[:most], key=natural_order)
    return {column: names for column, names in chosen.items() if len(names) > 1} or chosen


def _real_rows(text: RealText, name: str, count: int) -> list[Ids]:
    """Some texts of a code, without their prompts: held-out ones, and where those are few, training ones too."""
    sampled = [text.held_out[name].sample(VALIDATION, name, count, _LONGEST_ROW)]
    if name in text.training:
        sampled.append(text.training[name].sample(TRAIN, name, count, _LONGEST_ROW))
    spread = [piece for pieces in sampled for piece in pieces[:: max(1, len(pieces) // count)]]
    return [piece.exchange()[1] for piece in spread[:count]]


def _room_for_a_row(rows: Sequence[Ids], ends: Sequence[int]) -> int | None:
    """The tokens that a sample needs to end as real rows do. It is None if most texts are long documents."""
    lengths = [len(row) for row in rows if len(row) and row[-1] in ends]
    if 2 * len(lengths) <= len(rows):
        return None
    longest = int(np.quantile(lengths, 0.95))
    return longest + min(longest, _LONGEST_ROW // 2)


def write(
    engine: Engine, prompts: Mapping[str, Sequence[Given]], settings: config.Sampling
) -> dict[str, list[Request]]:
    """Generate a sample for each prompt of each code.

    Each code gets its own seed. A shared one would make the codes' samples alike, and the interval too narrow.
    """
    first_seed = (settings.seed or 0) * len(prompts) % 2**30
    requests = {}
    for seed, name in enumerate(prompts, first_seed):
        asked = [(prompt, name) for prompt in prompts[name]]
        requests[name] = make_requests(engine.source, asked, dataclasses.replace(settings, seed=seed))
    engine.finish([request for of_code in requests.values() for request in of_code], "Sampling")
    return requests


def write_samples(engine: Engine, prompts: Mapping[str, Sequence[Given]], settings: config.Sampling) -> TextsByCode:
    return {name: [request.text for request in of_code] for name, of_code in write(engine, prompts, settings).items()}


@dataclass(frozen=True)
class Trial:
    text: RealText
    competing: dict[str | None, list[str]]  # The codes that are judged, by column.
    held: dict[str, list[Record]]  # To score.
    for_the_judge: TextsByCode  # Real text that it learns from.
    held_texts: TextsByCode  # Real text that it is tried on.
    real_rows: TextsByCode  # Real text that whole samples are compared with.
    are_rows: bool  # False if the real texts are passages of long documents, whose lengths and openings say nothing.
    cues: dict[str, list[Cue]]
    sampling: config.Sampling  # With the guidance that is judged, and room for a whole row.

    @classmethod
    def of(cls, model: Pretrained, text: RealText, settings: config.Evaluate) -> Self:
        rivals = _to_judge(model, text, settings.max_codes)
        names = [name for column_codes in rivals.values() for name in column_codes]
        count = settings.samples

        rows = {name: _real_rows(text, name, max(count, _REAL_ROWS // len(names))) for name in names}
        room = _room_for_a_row(list(itertools.chain(*rows.values())), model.tokenizer.ends)
        cut = None if room else settings.max_tokens
        real_rows = {name: [model.tokenizer.decode(row[:cut]) for row in rows[name]] for name in names}

        length = max(room or 0, settings.max_tokens)
        scored_stretches = max(count * settings.max_tokens // length, min(count, _FEWEST_STRETCHES))
        held = {name: held_out_passages(text.held_out[name], name, scored_stretches, length) for name in names}
        judge_stretches = max(1, _JUDGE_TOKENS // length)
        held_out = real_passages(model, text.held_out, VALIDATION, names, judge_stretches, length)
        has_few_held_out = min(map(len, held_out.values())) < 2 * _JUDGE_ROWS
        if has_few_held_out and text.training.keys() >= set(names):
            for_the_judge = real_passages(model, text.training, TRAIN, names, judge_stretches, length)
            held_texts = real_passages(model, text.held_out, VALIDATION, names, count, length)
        else:  # The judge learns from one half of the held-out text, and is tried on the other.
            for_the_judge = {name: texts[::2] for name, texts in held_out.items()}
            held_texts = {name: texts[1::2] for name, texts in held_out.items()}

        neutral = [Cue(prompt, prompt) for prompt in neutral_prompts(for_the_judge)]
        cues = {}
        for name in names:
            offered = _held_out_cues(model, text.held_out[name], name, count) or neutral
            cues[name] = list(itertools.islice(itertools.cycle(offered), count))
        sampling = config.Sampling(
            max_tokens=room or settings.max_tokens, seed=settings.seed, guidance=settings.guidance
        )
        return cls(text, rivals, held, for_the_judge, held_texts, real_rows, room is not None, cues, sampling)

    @property
    def prompts(self) -> dict[str, list[Given]]:
        return {name: [cue.prompt for cue in cues] for name, cues in self.cues.items()}

    def others(self, name: str) -> list[str]:
        """The codes that compete with this one, from the next one on."""
        column = next(names for names in self.competing.values() if name in names)
        return column[column.index(name) + 1 :] + column[: column.index(name)]
