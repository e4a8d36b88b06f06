"""Write the model that a CPU runs by default, for LiteRT."""

from pathlib import Path

from ctrl_ft.model.litert.conversion import converted
from ctrl_ft.storage import files
from ctrl_ft.weights.pretrained import Pretrained


def write(model: Pretrained, path: Path, precision: str) -> None:
    codes = model.codes.for_writing
    ids = {name: codes.window((name,)) for name in codes.prefixes}
    with files.new_folder(path) as folder:
        (folder / "model.tflite").write_bytes(converted(model.architecture, model.weights))
        files.write_json(folder / "control_code_ids.json", {"": codes.window(codes.default), **ids})
        model.tokenizer.save(folder)
