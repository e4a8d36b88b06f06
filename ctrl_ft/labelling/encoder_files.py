"""Open a sentence encoder or the entailment model, from a folder or from the Hugging Face hub."""

import functools
from collections.abc import Callable
from pathlib import Path

from ctrl_ft.labelling import bert
from ctrl_ft.labelling.encoder import Encoder
from ctrl_ft.labelling.entailment import Entailment
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.storage import files
from ctrl_ft.weights import hub
from ctrl_ft.weights.shards import Shards

ENTAILMENT_MODEL = "cross-encoder/nli-MiniLM2-L6-H768"
_ONNX_FILES = "onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx"  # In order of preference.

_Find = Callable[[str], Path | None]  # The path of one of an encoder's files, or None if it has no such file.


def _in_folder(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).is_file() else None


def _graph(find: _Find) -> bytes | None:
    """The encoder as an ONNX model: converted if it is a BERT, and else as it is published."""
    config_file = find("config.json")
    settings = files.read_json(config_file) if config_file else {}
    weights = find("model.safetensors") if bert.is_bert(settings) else None
    if weights:
        return bert.to_onnx(settings, Shards([weights]))
    published = next(filter(None, map(find, _ONNX_FILES)), None)
    return published.read_bytes() if published else None


def _open(name: str) -> Encoder:
    folder = Path(name).expanduser()
    is_local = folder.is_dir()
    find: _Find = functools.partial(_in_folder, folder) if is_local else functools.partial(hub.download, name)
    try:
        graph = _graph(find)
        tokenizer = find("tokenizer.json")
    except hub.Unreachable:
        raise InputError(
            f"The encoder {name} is not a folder here, is not in the cache, and could not be fetched from the hub. "
            f"Check the name and the network, or pass {flag('encoder', config.NO_ENCODER)}."
        ) from None
    if graph is None or tokenizer is None:
        raise InputError(
            f"{name} is no sentence encoder that ctrl-ft can run. That needs a tokenizer.json, and either a BERT in "
            f"model.safetensors or any model in onnx/model.onnx. Pass one such as {config.DEFAULT_ENCODER}."
        )
    encoder = Encoder(folder.resolve().name if is_local else name, graph, tokenizer.read_bytes())
    try:
        encoder(["A trial."])
    except Exception as error:  # ONNX Runtime's errors have no common base.
        raise InputError(
            f"The encoder {name} does not run ({console.excerpt(str(error), 200)}). Pass another {flag('encoder')}."
        ) from None
    return encoder


def open_encoder(option: str | None, base_is_pretrained: bool) -> Encoder | None:
    """Open the encoder that the option `encoder` names, or else the default one. Return None to do without.

    Only an encoder that was asked for by name is required, so that training needs no network.
    """
    if option == config.NO_ENCODER:
        return None
    if option:
        return _open(option)
    if not base_is_pretrained:
        return None
    try:
        return _open(config.DEFAULT_ENCODER)
    except Error:
        console.say(f"{config.DEFAULT_ENCODER} cannot be downloaded, so the labeller does without a sentence encoder.")
        return None


def open_entailment() -> Entailment | None:
    """Open the entailment model. Return None if it cannot be downloaded, so that training needs no network."""
    names = "config.json", "model.safetensors", "tokenizer.json"
    try:
        settings, weights, tokenizer = (hub.download(ENTAILMENT_MODEL, name) for name in names)
    except Error:
        settings = weights = tokenizer = None
    if not (settings and weights and tokenizer):
        console.warn(f"{ENTAILMENT_MODEL} cannot be downloaded, so more rewrites that change the meaning will pass.")
        return None
    graph = bert.classifier_to_onnx(files.read_json(settings), Shards([weights]), "entailment")
    return Entailment(ENTAILMENT_MODEL, graph, tokenizer.read_bytes())
