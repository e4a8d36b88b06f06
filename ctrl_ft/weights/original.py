"""Read the TensorFlow 1 checkpoints of the original CTRL."""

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
# Each block has two norms and six dense layers. These are the places among them of each of our layers.
_NORMS_IN_A_BLOCK = 2
_DENSE_IN_A_BLOCK = 6
_DENSE_PLACES = {"qkv": [0, 1, 2], "out": [3], "up": [4], "down": [5]}


def find_prefix(path: Path) -> Path | None:
    """The prefix of the TensorFlow checkpoint at `path`, or None if there is none.

    People pass the folder, the prefix, or one of the files. In a folder, the latest step wins.
    """
    if path.is_dir():
        indexes = sorted(path.glob("*.index"), key=lambda index: (len(index.name), index.name))
        return indexes[-1].with_suffix("") if indexes else None
    for prefix in (path, path.with_suffix("")):
        if Path(f"{prefix}.index").is_file():
            return prefix
    return None


def find_tokenizer(near: Path) -> Tokenizer:
    """Load CTRL's `vocab` and `codes` from the folder `near`, the working folder, or the parent of either.

    The original keeps them at the top of its repository, one folder above its checkpoints.
    """
    for folder in (near, near.absolute().parent, Path.cwd(), Path.cwd().parent):
        if (folder / "vocab").is_file() and (folder / "codes").is_file():
            return loading.load(folder)
    raise InputError(f"CTRL's files `vocab` and `codes` are not in {near} or the folder above it. Copy them there.")


def _numbered(kind: str, number: int) -> str:
    """Keras's name for a layer. It numbered those of each kind as it made them, and gave number 0 no suffix."""
    return f"{kind}_{number}" if number else kind


def their_names(name: str, layers: int) -> list[str]:
    """The names of the original's variables that make up our weight `name`, in a model of `layers` blocks."""
    if name == "embedding":
        return ["w"]
    if name == "softmax_bias":
        return ["b"]
    *path, leaf = name.split(".")
    if path[-1].endswith("norm"):
        leaf = {"scale": "gamma", "bias": "beta"}[leaf]
    if path == ["final_norm"]:
        norm = _numbered("layer_normalization", _NORMS_IN_A_BLOCK * layers)
        return [f"encoder/{norm}/{leaf}"]
    index = int(path[1])
    part = path[2]
    block = f"encoder/{_numbered('encoder_layer', index)}"
    if part.endswith("norm"):
        place = 1 if part == "mlp_norm" else 0
        norm = _numbered("layer_normalization", _NORMS_IN_A_BLOCK * index + place)
        return [f"{block}/{norm}/{leaf}"]
    owner = _numbered("multi_head_attention" if part in ("qkv", "out") else "sequential", index)
    dense_layers = [_numbered("dense", _DENSE_IN_A_BLOCK * index + place) for place in _DENSE_PLACES[part]]
    return [f"{block}/{owner}/{dense}/{leaf}" for dense in dense_layers]


def _mlp_bias_name(block: int) -> str:
    """The original's name for the bias of a block's first MLP layer."""
    return their_names(f"blocks.{block}.up.bias", layers=0)[0]


def read(prefix: Path) -> Pretrained:
    """Open a checkpoint of the original CTRL. It has no config, so its sizes come from its shapes and its path."""
    tf = import_tensorflow()

    def damaged(why: object) -> InputError:
        return InputError(f"{prefix} is not a whole checkpoint of CTRL ({str(why)[:200]}). Download it again.")

    try:
        reader = tf.train.load_checkpoint(str(prefix))
        shapes = reader.get_variable_to_shape_map()
        vocabulary, width = shapes["w"]
        hidden = shapes[_mlp_bias_name(0)][0]
    except (tf.errors.OpError, KeyError, ValueError, RuntimeError) as error:
        raise damaged(repr(error)) from None
    layers = next(block for block in itertools.count() if _mlp_bias_name(block) not in shapes)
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
