"""The TensorFlow 1 checkpoints of the original CTRL."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np

from ctrl_ft.families import FAMILIES
from ctrl_ft.messages.errors import InputError
from ctrl_ft.runtime.process import import_tensorflow
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.weights.pretrained import Pretrained

_HEADS = 16  # Fixed in the original code, and not to be read from any shape.


def find_prefix(path: Path) -> Path | None:
    """People pass the folder, the prefix, or one of the files. In a folder, the latest step wins."""
    if path.is_dir():
        indexes = sorted(path.glob("*.index"), key=lambda index: (len(index.name), index.name))
        return indexes[-1].with_suffix("") if indexes else None
    return next((prefix for prefix in (path, path.with_suffix("")) if Path(f"{prefix}.index").is_file()), None)


def find_tokenizer(near: Path) -> Tokenizer:
    """The original keeps `vocab` and `codes` at the top of its repository, one folder above its checkpoints."""
    for folder in (near, near.absolute().parent, Path.cwd(), Path.cwd().parent):
        if (folder / "vocab").is_file() and (folder / "codes").is_file():
            return loading.load(folder)
    raise InputError(f"CTRL's files `vocab` and `codes` are not in {near} or the folder above it. Copy them there.")


def their_names(name: str, layers: int) -> list[str]:
    """Keras numbered the layers of each kind as it made them, and gave number 0 no suffix."""

    def numbered(kind: str, number: int) -> str:
        return f"{kind}_{number}" if number else kind

    if name in ("embedding", "softmax_bias"):
        return ["w" if name == "embedding" else "b"]
    *path, leaf = name.split(".")
    if path[-1].endswith("norm"):
        leaf = {"scale": "gamma", "bias": "beta"}[leaf]
    if path == ["final_norm"]:
        return [f"encoder/{numbered('layer_normalization', 2 * layers)}/{leaf}"]
    index, part = int(path[1]), path[2]
    block = f"encoder/{numbered('encoder_layer', index)}"
    if part.endswith("norm"):
        return [f"{block}/{numbered('layer_normalization', 2 * index + (part == 'mlp_norm'))}/{leaf}"]
    owner = numbered("multi_head_attention" if part in ("qkv", "out") else "sequential", index)
    places = {"qkv": [0, 1, 2], "out": [3], "up": [4], "down": [5]}[part]
    return [f"{block}/{owner}/{numbered('dense', 6 * index + place)}/{leaf}" for place in places]


def read(prefix: Path) -> Pretrained:
    tf = import_tensorflow()

    def damaged(why: object) -> InputError:
        return InputError(f"{prefix} is not a whole checkpoint of CTRL ({str(why)[:200]}). Download it again.")

    try:
        reader = tf.train.load_checkpoint(str(prefix))
        shapes = reader.get_variable_to_shape_map()
        vocabulary, width = shapes["w"]
        hidden = shapes[their_names("blocks.0.up.bias", 0)[0]][0]
    except (tf.errors.OpError, KeyError, ValueError, RuntimeError) as error:
        raise damaged(repr(error)) from None
    layers = next(n for n in itertools.count() if their_names(f"blocks.{n}.up.bias", 0)[0] not in shapes)
    context = 256 if "seqlen256" in str(prefix.resolve()) else 512

    def read_one(name: str) -> np.ndarray:
        try:
            parts: list[np.ndarray] = [reader.get_tensor(key) for key in their_names(name, layers)]
        except (tf.errors.OpError, IndexError, ValueError, RuntimeError) as error:
            raise damaged(error) from None
        tensor = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
        return tensor.T if name.endswith(".kernel") else tensor

    sized = FAMILIES["ctrl"].sized(vocabulary, context, layers, width, _HEADS)
    architecture = dataclasses.replace(sized, hidden=hidden, epsilon=1e-6)
    return Pretrained(str(prefix.resolve()), architecture, lambda: find_tokenizer(prefix.parent), lambda: read_one)
