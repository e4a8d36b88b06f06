"""Check a SavedModel against the live model that it was made from, on a few fixed prompts."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import tensorflow as tf

from ctrl_ft.control.conditions import JOIN
from ctrl_ft.exports.saved_model.signatures import SCALARS, names_for
from ctrl_ft.inference.engine import Engine
from ctrl_ft.inference.padding import padded
from ctrl_ft.inference.requests import make_requests
from ctrl_ft.settings import config
from ctrl_ft.weights.pretrained import Pretrained

_PROMPTS = ["It was", "", "Zürich’s 42 <|endoftext|>\n\n  東京"]  # noqa: RUF001
_SETTINGS = {
    "max_tokens": 6,
    "top_k": 40,
    "seed": 1,
    "temperature": 0.9,
    "top_p": 0.95,
    "penalty": 1.2,
    "guidance": 2.0,
}
_FLOAT32_TOLERANCE = 1e-3
_HALF_TOLERANCE = 2e-2


class Answers(NamedTuple):
    """What a model gives for each of the prompts."""

    texts: list[str]  # Its continuation.
    scores: npt.ArrayLike  # The log probability of the prompt itself.


def _codes(source: Pretrained) -> list[str | None]:
    """A control code for each prompt. Among them are no code, and a combination if the model has attributes."""
    names = [*source.codes.prefixes, None][-len(_PROMPTS) :]
    if source.codes.columns:
        names[0] = JOIN.join(column.codes[0] for column in source.codes.columns.values() if column.codes)
    return [names[index % len(names)] for index in range(len(_PROMPTS))]


def _prompt_ids(source: Pretrained) -> list[list[int]]:
    return [source.tokenizer.encode(prompt).tolist() for prompt in _PROMPTS]


def of_live_model(engine: Engine) -> Answers:
    """Continue and score the prompts with the library's own engine."""
    source = engine.source
    codes = _codes(source)
    requests = make_requests(source, list(zip(_PROMPTS, codes, strict=True)), config.Sampling.of(**_SETTINGS))
    engine.finish(requests)
    scores = engine.score(list(zip(codes, _prompt_ids(source), strict=True)))
    return Answers([request.text for request in requests], scores)


def of_saved_model(folder: Path, source: Pretrained, on_text: bool) -> Answers:
    """Load the SavedModel that was made from `source`, and continue and score the prompts through its signatures."""
    with tf.device("/CPU:0"):
        loaded = tf.saved_model.load(str(folder))
    names = names_for(on_text)
    prompts = tf.constant(_PROMPTS if on_text else padded(_prompt_ids(source), fill=-1))
    codes = tf.constant([code or "" for code in _codes(source)])
    scalars = {name: tf.constant(_SETTINGS[name], dtype) for name, dtype in SCALARS.items()}
    generated = loaded.signatures[names.generate](**{names.prompt: prompts}, control_code=codes, **scalars)
    scored = loaded.signatures[names.score](**{names.text: prompts}, control_code=codes)

    texts = []
    for new, prompt in zip(generated[names.text].numpy(), _PROMPTS, strict=True):
        if on_text:
            texts.append(new.decode())
        else:
            texts.append(source.tokenizer.decode(new[new >= 0], prompt).rstrip("\ufffd"))
    return Answers(texts, scored["log_probability"].numpy())


def agree(saved: Answers, live: Answers, precision: str) -> bool:
    """Whether the scores are close and, in float32, the texts equal. In half precision rounding can change a sample."""
    is_float32 = precision == "float32"
    if is_float32 and saved.texts != live.texts:
        return False
    tolerance = _FLOAT32_TOLERANCE if is_float32 else _HALF_TOLERANCE
    return np.allclose(saved.scores, live.scores, rtol=tolerance, atol=tolerance)
