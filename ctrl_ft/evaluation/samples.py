"""The samples that the questions of the report share."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ctrl_ft.evaluation.trial import NO_CUE, Cue, Trial, write
from ctrl_ft.inference.engine import Engine
from ctrl_ft.settings import config


class Sample(NamedTuple):
    code: str
    cue: Cue
    text: str  # What the model added.
    is_ended: bool = True  # False if it ran out of room.

    @property
    def whole(self) -> str:
        """The text with the opening word that it was given, if any."""
        return self.cue.opening + self.text


class Samples(NamedTuple):
    unguided: list[Sample]  # One for each cue.
    guided: list[Sample]  # One for each cue, as `generate` writes by default.
    free: list[Sample]  # More guided ones, from no prompt, so that each code has `--samples` of those in all.

    @property
    def every(self) -> list[Sample]:
        """All that are not empty."""
        return [sample for sample in (*self.unguided, *self.guided, *self.free) if sample.text.strip()]

    @property
    def like_rows(self) -> list[Sample]:
        """The guided ones that compare with real rows: answers to prompts, or else texts from no prompt."""
        answers = [sample for sample in self.guided if sample.cue.answer is not None]
        answered = {sample.code for sample in answers}
        unprompted = [sample for sample in (*self.guided, *self.free) if sample.cue == NO_CUE]
        return answers + [sample for sample in unprompted if sample.code not in answered]


def texts_by_code(samples: Iterable[Sample], codes: Iterable[str]) -> dict[str, list[str]]:
    """The texts of each of these codes, without the empty ones."""
    texts: dict[str, list[str]] = {code: [] for code in codes}
    for sample in samples:
        if sample.code in texts and sample.text.strip():
            texts[sample.code].append(sample.text)
    return texts


def _generated(engine: Engine, cues: Mapping[str, Sequence[Cue]], sampling: config.Sampling) -> Iterator[list[Sample]]:
    """Yield the samples of each code."""
    prompts = {code: [cue.prompt for cue in of_code] for code, of_code in cues.items()}
    for code, requests in write(engine, prompts, sampling).items():
        pairs = zip(cues[code], requests, strict=True)
        yield [Sample(code, cue, request.text, request.finish_reason == "stop") for cue, request in pairs]


def generate(engine: Engine, trial: Trial) -> Samples:
    samples = Samples([], [], [])
    for of_code in _generated(engine, trial.cues, dataclasses.replace(trial.sampling, guidance=1.0)):
        samples.unguided.extend(of_code)
    with_free = {code: cues + [NO_CUE] * (len(cues) - cues.count(NO_CUE)) for code, cues in trial.cues.items()}
    for cues, of_code in zip(trial.cues.values(), _generated(engine, with_free, trial.sampling), strict=True):
        samples.guided.extend(of_code[: len(cues)])
        samples.free.extend(of_code[len(cues) :])
    return samples
