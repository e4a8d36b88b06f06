"""Write the model that a CPU runs by default, for LiteRT."""

import dataclasses
from pathlib import Path

from ctrl_ft.exports import unwritten
from ctrl_ft.model.litert.conversion import converted
from ctrl_ft.storage import files
from ctrl_ft.weights.pretrained import Pretrained, Weights


def write(model: Pretrained, path: Path, precision: str) -> None:
    codes = model.codes.for_writing
    ids = {name: codes.window((name,)) for name in codes.prefixes}
    biased = dataclasses.replace(model.architecture, biases=tuple({*model.architecture.biases, "softmax"}))
    bias = unwritten.bias(model)[: biased.vocabulary]  # Its logits leave out the codes.
    weights = Weights(model.name, biased.shapes(), lambda name: bias if name == "softmax_bias" else model.weights[name])
    with files.new_folder(path) as folder:
        (folder / "model.tflite").write_bytes(converted(biased, weights))
        files.write_json(folder / "control_code_ids.json", {"": codes.window(codes.default), **ids})
        model.tokenizer.save(folder)
