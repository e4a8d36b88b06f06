"""Have a model write what training needs of it: text and answers to replay, and pairs to learn rewriting from."""

import gc
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ctrl_ft.data.records import replay
from ctrl_ft.data.records.store import Record
from ctrl_ft.data.windows.blanks import Sentences
from ctrl_ft.data.windows.pairs import Pair
from ctrl_ft.inference import general_prompts
from ctrl_ft.inference.loading import Use, load_engine
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.messages import console
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.layout import Layout
from ctrl_ft.weights.pretrained import Pretrained

_SAMPLES, _MOST_FOR_A_CODE, _FEWEST_FOR_A_CODE = 512, 256, 4
_ROOM_FOR_CODES, _ROOM_FOR_AN_ANSWER = 20, 32
_TEMPERATURE = 0.5  # A small model rambles at 1, and what is kept should be what it does well.


def _free_memory() -> None:
    """Training needs what the model took."""
    gc.collect()
    process.keep_freed_memory(False)


class Recall:
    def __init__(self, settings: config.Train, model: Pretrained) -> None:
        self._settings, self._model = settings, model

    def _write(self, requests: Sequence[Request], use: Use, title: str) -> None:
        load_engine(self._model, self._settings, use).finish(requests, title)
        _free_memory()

    def pairs(self, sentences: Sentences, rounds: Sequence[range]) -> Iterator[list[Pair]]:
        """Not in 8 bits, in which a CPU reads prompts one by one."""
        engine = load_engine(self._model, self._settings, Use.MEASURING)
        from ctrl_ft.inference import pairing

        yield from pairing.pairs(engine, sentences, rounds, self._settings.seed)
        del engine
        _free_memory()

    def under_codes(self, names: Sequence[str], prompts: Sequence[tuple[int, ...]], length: int) -> Iterator[Record]:
        """Plain draws, with no guidance and no top-k, since learning those again leaves the model as it is."""
        count = min(max(_SAMPLES // len(names), _FEWEST_FOR_A_CODE), _MOST_FOR_A_CODE)
        cues, requests = list(itertools.islice(itertools.cycle(prompts or [()]), count)), list[Request]()
        for seed, name in enumerate(names, self._settings.seed):
            sampling = config.Sampling(max_tokens=length, top_k=0, guidance=1, seed=seed % 2**31)
            requests += make_requests(self._model, [(cue, name) for cue in cues], sampling)
        self._write(requests, Use.MEASURING, "Writing under the earlier codes")
        for request in requests:
            spans = ((0, len(request.prompt_ids)),) if request.prompt_ids else ()
            yield Record((str(request.control_code),), np.array(request.prompt_ids + request.drawn, np.int32), spans)

    def answers(self, count: int, layout: Layout) -> Iterator[Record]:
        """To general prompts, as the tuned model's `layout` has them. One that does not fit a window is cut."""
        chats = general_prompts.for_replay(layout, count)
        prompts = [layout.prompt(chat).ids for chat in chats]
        fitting = max(replay.WINDOW, max(map(len, prompts)) + _ROOM_FOR_CODES + _ROOM_FOR_AN_ANSWER)
        room = (self._settings.sequence_len or min(fitting, self._model.architecture.context)) - _ROOM_FOR_CODES
        sampling = config.Sampling(temperature=_TEMPERATURE, min_p=0, seed=self._settings.seed)
        requests = make_requests(self._model.with_rewriting(False), [(chat, "") for chat in chats], sampling)
        asked = {request: prompt for request, prompt in zip(requests, prompts, strict=True) if len(prompt) < room}
        if asked:
            self._write(list(asked), Use.WRITING, "Answering general prompts, to replay")
        if self._settings.sequence_len and len(asked) < len(chats):
            console.warn(
                f"{len(chats) - len(asked)} of {len(chats)} general prompts are too long to replay, so the model may "
                f"lose some of what its base could do, such as calling tools. Pass --sequence_len {fitting} or more."
            )
        for request, prompt in asked.items():
            yield Record((), np.array((prompt + request.drawn)[:room], np.int32), ((0, len(prompt)),))
