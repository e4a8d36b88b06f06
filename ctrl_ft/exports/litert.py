"""Export a model for LiteRT, in the int8 form in which ctrl-ft itself runs it on a CPU by default."""

import dataclasses
from pathlib import Path

import numpy as np

from ctrl_ft.exports import suppressed
from ctrl_ft.model.litert.whole import converted
from ctrl_ft.storage import files
from ctrl_ft.weights.pretrained import Pretrained, Weights


def write(model: Pretrained, path: Path, precision: str) -> None:
    """Write model.tflite, the tokenizer, and the token ids of each code. It is int8, whatever the `precision`."""
    codes = model.codes.for_generation
    ids = {name: codes.window((name,)) for name in codes.prefixes}
    # Whatever the family, the softmax gets a bias, which bans the suppressed tokens.
    biased = dataclasses.replace(model.architecture, biases=tuple({*model.architecture.biases, "softmax"}))
    bias = suppressed.bias(model)[: biased.vocabulary]  # Its logits leave out the codes.

    def read(name: str) -> np.ndarray:
        return bias if name == "softmax_bias" else model.weights[name]

    weights = Weights(model.name, biased.shapes(), read)
    with files.new_folder(path) as folder:
        (folder / "model.tflite").write_bytes(converted(biased, weights))
        files.write_json(folder / "control_code_ids.json", {"": codes.window(codes.default), **ids})
        model.tokenizer.save(folder)
