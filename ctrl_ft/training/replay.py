"""Gather what a new run replays, so that its base forgets neither its earlier codes nor how to answer.

Where the text of an earlier code is gone, and for a chat model's answers, the base generates it.
"""

import gc
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ctrl_ft.data.records import details, replay
from ctrl_ft.data.records.store import TRAIN, Record, Records
from ctrl_ft.inference import general_prompts
from ctrl_ft.inference.loading import Use, load_engine
from ctrl_ft.inference.requests import Request, make_requests
from ctrl_ft.messages import console
from ctrl_ft.recovery import lineage
from ctrl_ft.recovery.run import Run
from ctrl_ft.runtime import process
from ctrl_ft.settings import config
from ctrl_ft.tokenizers.layout import Layout
from ctrl_ft.training import recipe
from ctrl_ft.weights.pretrained import Pretrained

_SAMPLES = 512  # Over all the codes whose text is gone.
_FEWEST_FOR_A_CODE = 4
_MOST_FOR_A_CODE = 256
_SAMPLE_TOKENS = 128
_PROMPTS = 256  # Of the new text, for a base that answers prompts.

_TOKENS_FOR_AN_ANSWER = 128  # One general answer is replayed for so many tokens of the run's own text.
_FEWEST_ANSWERS = 128
_MOST_ANSWERS = 2048
_ROOM_FOR_CODES = 20  # Tokens.
_ROOM_FOR_AN_ANSWER = 32  # Tokens.
_TEMPERATURE = 0.5  # A small model rambles at 1, and what is kept should be what it does well.


def _generate(base: Pretrained, settings: config.Train, requests: Sequence[Request], use: Use, title: str) -> None:
    """Finish the requests, and free the memory that the model took, since training needs it."""
    load_engine(base, settings, use).finish(requests, title)
    gc.collect()
    process.keep_freed_memory(False)


def _samples_under(
    base: Pretrained, settings: config.Train, codes: Sequence[str], records: Records
) -> Iterator[Record]:
    """Generate records to replay under each of these codes.

    They are sampled with no guidance and no top-k, since training on such samples leaves the model as it is.
    """
    console.say(f"The text of {console.listing(codes, 8)} is not with the model, so it generates some to replay.")
    count = min(max(_SAMPLES // len(codes), _FEWEST_FOR_A_CODE), _MOST_FOR_A_CODE)
    known_prompts = replay.prompts_for(records, _PROMPTS) if base.taught.form != "text" else []
    prompts = list(itertools.islice(itertools.cycle(known_prompts or [()]), count))
    length = settings.sequence_len or _SAMPLE_TOKENS
    requests: list[Request] = []
    for seed, code in enumerate(codes, settings.seed):
        sampling = config.Sampling(max_tokens=length, temperature=1, top_k=0, guidance=1, seed=seed % 2**31)
        requests += make_requests(base, [(prompt, code) for prompt in prompts], sampling)
    _generate(base, settings, requests, Use.SCORING, "Generating under the earlier codes")
    for request in requests:
        spans = ((0, len(request.prompt_ids)),) if request.prompt_ids else ()
        yield Record((str(request.control_code),), np.array(request.prompt_ids + request.sampled_ids, np.int32), spans)


def _answer_count(records: Records) -> int:
    return int(np.clip(records.manifest["train_tokens"] // _TOKENS_FOR_AN_ANSWER, _FEWEST_ANSWERS, _MOST_ANSWERS))


def _general_answers(base: Pretrained, settings: config.Train, records: Records) -> Iterator[Record]:
    """A chat model's answers to general prompts, laid out as the tuned model will see them, and cut to a window."""
    layout = Layout(base.tokenizer, (base.taught | records.taught).form)
    chats = general_prompts.for_replay(layout, _answer_count(records))
    prompts = [layout.prompt(chat).ids for chat in chats]
    fitting = max(replay.WINDOW, max(map(len, prompts)) + _ROOM_FOR_CODES + _ROOM_FOR_AN_ANSWER)
    length = settings.sequence_len or min(fitting, base.architecture.context)
    room = length - _ROOM_FOR_CODES

    sampling = config.Sampling(temperature=_TEMPERATURE, min_p=0, seed=settings.seed)
    requests = make_requests(base.with_rewriting(False), [(chat, "") for chat in chats], sampling)
    asked = {request: prompt for request, prompt in zip(requests, prompts, strict=True) if len(prompt) < room}
    if asked:
        _generate(base, settings, list(asked), Use.GENERATING, "Answering general prompts, to replay")
    if settings.sequence_len and len(asked) < len(chats):
        console.warn(
            f"{len(chats) - len(asked)} of {len(chats)} general prompts are too long to replay, so the model may "
            f"lose some of what its base could do, such as calling tools. Pass --sequence_len {fitting} or more."
        )
    for request, prompt in asked.items():
        tokens = prompt + request.sampled_ids
        yield Record((), np.array(tokens[:room], np.int32), ((0, len(prompt)),))


def _pieces(
    base: Pretrained, settings: config.Train, records: Records, earlier: Mapping[str, Records | None]
) -> Iterator[tuple[str, Record]]:
    """Each record to replay, with its split. `earlier` has the records of the base's other codes, where found."""
    yield from replay.kept({code: found for code, found in earlier.items() if found})
    gone = [code for code, found in earlier.items() if not found]
    if gone:
        yield from ((TRAIN, record) for record in _samples_under(base, settings, gone, records))
    if base.tokenizer.is_for_chat and settings.steps != 0:
        yield from ((TRAIN, record) for record in _general_answers(base, settings, records))


def foresee(settings: config.Train, base: Pretrained, records: Records) -> tuple[float, int]:
    """The share of a new run's windows that will be replayed, and about how many tokens the base generates for them."""
    has_earlier_codes = any(code not in records.codes for code in base.tuned_codes)
    has_answers = base.tokenizer.is_for_chat and settings.steps != 0
    if settings.replay == 0 or not (has_earlier_codes or has_answers):
        return 0.0, 0
    share = settings.replay or (recipe.REPLAY_OF_CODES if has_earlier_codes else recipe.REPLAY_OF_ANSWERS)
    return share, _answer_count(records) * _SAMPLE_TOKENS if has_answers else 0


def write(run: Run, settings: config.Train, base: Pretrained, records: Records) -> None:
    """Give the run its own copy of what it replays, so that it resumes whatever becomes of the earlier runs."""
    if settings.replay == 0:
        return
    codes = [code for code in base.tuned_codes if code not in records.codes]
    found = lineage.trace(base).by_code if codes else {}
    earlier = {code: found.get(code) for code in codes}
    pieces = _pieces(base, settings, records, earlier)
    first = next(pieces, None)
    if first:
        folders = list(dict.fromkeys(filter(None, earlier.values())))
        lexicon = details.joint_lexicon(folders, base.tokenizer)
        replay.write(itertools.chain([first], pieces), base.tokenizer, lexicon, run.replay)
