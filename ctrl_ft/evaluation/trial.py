"""What a model is tried on: which codes, the real text of each, and what its samples start from."""

import collections
import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from ctrl_ft.data.records.store import TRAIN, VALIDATION, Record, Records
from ctrl_ft.evaluation.judge import TextsByCode
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import Given, Request, make_requests
from ctrl_ft.settings import config
from ctrl_ft.text import words
from ctrl_ft.weights.pretrained import Pretrained

_JUDGE_PASSAGES = 1500
_RARELY_LAST = 0.1


class Cue(NamedTuple):
    """What a sample starts from."""

    prompt: Given
    text: str
    answer: str | None = None


def _held_out_cues(model: Pretrained, records: Records, name: str, count: int) -> list[Cue]:
    decode = model.tokenizer.decode
    return [Cue(tuple(ids.tolist()), decode(ids), decode(answer)) for ids, answer in records.exchanges(name, count)]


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


def held_out_passages(records: Records, name: str, count: int, length: int) -> list[Record]:
    """All of a code's held-out text if the user chose it, and else a sample."""
    if records.manifest.get("validates_whole"):
        return list(records.stream(VALIDATION, name))
    return records.sample(VALIDATION, name, count, length)


def _to_judge(model: Pretrained, text: RealText, most: int) -> dict[str | None, list[str]]:
    """The codes of each column that have the most text. One with no rival is left out, unless all are such."""
    sizes = {name: records.codes[name].tokens for name, records in text.held_out.items()}
    chosen: dict[str | None, list[str]] = {}
    for column, names in model.codes.rivals.items():
        largest = sorted((name for name in sizes if name in names), key=lambda name: -sizes[name])
        if column_codes := sorted(largest[:most]):
            chosen[column] = column_codes
    return {column: column_codes for column, column_codes in chosen.items() if len(column_codes) > 1} or chosen


def write(
    engine: Engine, prompts: Mapping[str, Sequence[Given]], settings: config.Sampling
) -> dict[str, list[Request]]:
    """Each code gets its own draws: shared ones would make the codes' samples alike, and the interval too narrow."""
    requests = {
        name: make_requests(
            engine.source, [(prompt, name) for prompt in prompts[name]], dataclasses.replace(settings, seed=seed)
        )
        for seed, name in enumerate(prompts, (settings.seed or 0) * len(prompts) % 2**30)
    }
    engine.finish([request for of_code in requests.values() for request in of_code], "Sampling")
    return requests


def write_samples(engine: Engine, prompts: Mapping[str, Sequence[Given]], settings: config.Sampling) -> TextsByCode:
    return {name: [request.text for request in of_code] for name, of_code in write(engine, prompts, settings).items()}


@dataclass(frozen=True)
class Trial:
    text: RealText
    rivals: dict[str | None, list[str]]  # The codes that are judged, by column.
    held: dict[str, list[Record]]  # To score.
    for_the_judge: TextsByCode  # Real text that it learns from.
    held_texts: TextsByCode  # Real text that it is tried on.
    cues: dict[str, list[Cue]]
    sampling: config.Sampling  # With the guidance that is judged.

    @classmethod
    def of(cls, model: Pretrained, text: RealText, settings: config.Evaluate) -> Self:
        rivals, count, length = _to_judge(model, text, settings.max_codes), settings.samples, settings.max_tokens
        names = [name for column_codes in rivals.values() for name in column_codes]
        held = {name: held_out_passages(text.held_out[name], name, count, length) for name in names}
        if text.training.keys() >= set(names):
            real = real_passages(model, text.training, TRAIN, names, _JUDGE_PASSAGES, length)
            held_texts = real_passages(model, text.held_out, VALIDATION, names, count, length)
        else:  # The judge learns from one half of the held-out text, and is tried on the other.
            both = real_passages(model, text.held_out, VALIDATION, names, _JUDGE_PASSAGES, length)
            real, held_texts = ({name: each[half::2] for name, each in both.items()} for half in (0, 1))
        neutral = [Cue(prompt, prompt) for prompt in neutral_prompts(real)]
        offered = {name: _held_out_cues(model, text.held_out[name], name, count) or neutral for name in names}
        cues = {name: list(itertools.islice(itertools.cycle(each), count)) for name, each in offered.items()}
        sampling = config.Sampling(max_tokens=length, seed=settings.seed, guidance=settings.guidance)
        return cls(text, rivals, held, real, held_texts, cues, sampling)

    @property
    def prompts(self) -> dict[str, list[Given]]:
        return {name: [cue.prompt for cue in cues] for name, cues in self.cues.items()}

    def others(self, name: str) -> list[str]:
        """Its rivals, from the next one on."""
        column = next(names for names in self.rivals.values() if name in names)
        return column[column.index(name) + 1 :] + column[: column.index(name)]
