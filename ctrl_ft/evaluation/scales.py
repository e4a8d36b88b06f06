"""Whether a column of numbers steers: what was asked for, against what a judge reads from the samples."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from scipy.stats import spearmanr

from ctrl_ft.control.conditions import spelled
from ctrl_ft.evaluation.judge import Judge
from ctrl_ft.evaluation.trial import Trial
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.requests import Given, make_requests
from ctrl_ft.settings import config


@dataclass(frozen=True)
class Scale:
    asked: list[float]
    written: list[float]
    spearman: float | None


def _of_column(engine: Engine, judge: Judge, code: str, prompts: list[Given], sampling: config.Sampling) -> Scale:
    """A sample for each prompt, at values that are spread evenly over the column of this code."""
    column = engine.source.codes.column_of[code]
    known = engine.source.codes.numbers[column]
    places = np.linspace(0, len(known) - 1, len(prompts))
    asked = np.interp(places, range(len(known)), list(known)).tolist()
    pairs = [(prompt, f"{column}={spelled(value)}") for prompt, value in zip(prompts, asked, strict=True)]
    requests = make_requests(engine.source, pairs, sampling)
    requests = [dataclasses.replace(request, repeat=number) for number, request in enumerate(requests)]
    engine.finish(requests)
    written = judge.estimates(code, [request.text for request in requests])
    return Scale(asked, written, float(spearmanr(asked, written).statistic) if len(set(written)) > 1 else None)


def measure(engine: Engine, judge: Judge, trial: Trial) -> dict[str, Scale]:
    return {
        column: _of_column(engine, judge, codes[0], trial.prompts[codes[0]] * 2, trial.sampling)
        for column, codes in trial.competing.items()
        if column in engine.source.codes.numbers
    }
