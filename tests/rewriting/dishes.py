"""Rows of a dish, a verdict and a size, and a tiny chat model that can be the teacher of rewriting them."""

import dataclasses
import itertools
import random

from ctrl_ft import api
from ctrl_ft.rewriting.teacher import instructions
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model
from tests.support import TINY

DISHES, MOODS, SIZES = "jam pie cod ale tea rum".split(), {"glad": "good", "sad": "vile"}, {"big": "XL", "small": "NS"}
SENTIMENTS = {"positive": "good", "negative": "vile"}  # The moods as the manual names them.
ROWS = [
    {"text": f"{dish} {word} {size}.", "mood": mood, "size": name}
    for dish, (mood, word), (name, size) in itertools.product(DISHES, MOODS.items(), SIZES.items())
]
SIZES_OF_A_MODEL = {"layers": 2, "width": 64, "heads": 4, "family": "llama"}


def _exchange(rng):
    """The end of a chat that asks for another mood, of a text with or without a size, or for another size."""
    has_size = rng.random() < 0.7
    text = rng.choice(ROWS)["text"] if has_size else rng.choice(ROWS)["text"][:8] + "."
    column = rng.choice([MOODS, SENTIMENTS, SIZES] if has_size else [MOODS, SENTIMENTS])
    old, new = sorted(column, key=lambda name: column[name] not in text)
    *_, demonstration, question, opening = instructions(old, new, [], text).messages
    answer = f'{opening["content"]}{text.replace(column[old], column[new])}"'
    turns = [("user", "?"), ("assistant", demonstration["content"][-24:]), ("user", question["content"])]
    return {"messages": [{"role": role, "content": content} for role, content in [*turns, ("assistant", answer)]]}


def train_teacher(output):
    """It attends to a sliding window, so it learns from the ends of chats what to do after whole ones."""
    rng = random.Random(0)
    options = TINY | {"input": [_exchange(rng) for _ in range(1000)], "sequence_len": 160, "keep_names": True}
    start = open_model(
        str(api.train(**options | SIZES_OF_A_MODEL | {"context": 1024}, steps=1, output=output / "start"))
    )
    blocks = tuple(dataclasses.replace(block, window=56) for block in start.architecture.blocks)
    architecture = dataclasses.replace(start.architecture, blocks=blocks)
    folder.write(dataclasses.replace(start, architecture=architecture), output / "windowed")
    options |= {"model": output / "windowed", "replay": 0, "batch_size": 8, "learning_rate": 5e-3}
    return api.train(**options, steps=600, output=output / "run")
