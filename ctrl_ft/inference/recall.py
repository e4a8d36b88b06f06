"""Have a model write under its own codes, to stand in for training text that is gone."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ctrl_ft.data.records.store import Record
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.messages import console
from ctrl_ft.settings import config

if TYPE_CHECKING:
    from ctrl_ft.inference.engine import Engine

_SAMPLES, _MOST_FOR_A_CODE, _FEWEST_FOR_A_CODE = 512, 256, 4


def recall(
    engine: "Engine", names: Sequence[str], prompts: Sequence[tuple[int, ...]], length: int, seed: int
) -> Iterator[Record]:
    """Plain draws, with no guidance and no top-k, since learning those again leaves the model as it is."""
    model, count = engine.source, min(max(_SAMPLES // len(names), _FEWEST_FOR_A_CODE), _MOST_FOR_A_CODE)
    cues = list(itertools.islice(itertools.cycle(prompts or [()]), count))
    requests = [
        request
        for number, name in enumerate(names)
        for request in make_requests(
            model,
            [(cue, name) for cue in cues],
            config.Sampling(max_tokens=length, top_k=0, guidance=1, seed=(seed + number) % 2**31),
        )
    ]
    with console.progress("Writing under the earlier codes", len(requests)) as progress:
        for done, _ in enumerate((request for request in engine.write(requests) if request.finish_reason), 1):
            progress(done, f"{done} of {len(requests)} samples")
    for request in requests:
        spans = ((0, len(request.prompt_ids)),) if request.prompt_ids else ()
        yield Record((str(request.control_code),), np.array(request.prompt_ids + request.drawn, np.int32), spans)
