"""Read a PEFT folder, ours or another tool's: a LoRA adapter, which is merged into its base as the weights are read."""

import dataclasses
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ctrl_ft.control.codes import Codes
from ctrl_ft.families import FAMILIES, nested
from ctrl_ft.families.family import Config
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.model.architecture import LAYER_EMBEDDING, Architecture
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import huggingface, labeller_file, locations
from ctrl_ft.weights.pretrained import Pretrained, Reader
from ctrl_ft.weights.shards import Shards
from ctrl_ft.weights.torch_pickle import TorchFiles

CONFIG = "adapter_config.json"
ROOT = "base_model.model."  # PEFT puts this before the name of every tensor.
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"  # After a table's name: the rows of its trainable tokens.

# What PEFT inserts into the name of a layer that it wraps.
_WRAPPER = re.compile(r"(\.token_adapter)?\.base_layer")
# What follows the layer's name in that of a tensor.
_TENSOR_SUFFIX = re.compile(r"(\.token_adapter)?(\.lora_[AB])?\.(weight|bias|trainable_tokens_delta)$")
_MERGE_IT = "Merge it with PEFT's merge_and_unload, and pass the saved model."
# The values of `init_lora_weights` that leave the base as it is.
# The others (PiSSA, OLoRA, CorDA, LoftQ, LoRA-GA, Astra) change it, and the folder does not say how.
_PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")
_UNIMPLEMENTED = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "kasa_config",
    "alora_invocation_tokens",
    "alpha_pattern",
    "layer_replication",
    "lora_bias",
    "target_parameters",
)


def _base_key(key: str) -> str:
    """The name of an adapter's tensor without what PEFT, or a model that also reads images, has added to it."""
    unwrapped = _WRAPPER.sub("", key.removeprefix(ROOT))
    return nested.text_key(unwrapped)


class _Adapter:
    """The tensors of a PEFT adapter, looked up by the names that the base's family gives its own."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder = folder
        self._config = config
        pickled = folder / "adapter_model.bin"
        self._file = TorchFiles([pickled]) if pickled.is_file() else Shards([folder / "adapter_model.safetensors"])
        self._keys = {_base_key(key): key for key in self._file.names}

    def require_only(self, layers: set[str]) -> None:
        """Refuse an adapter that has a tensor for any layer but these."""
        unknown = [key for key in self._keys if _TENSOR_SUFFIX.sub("", key) not in layers]
        if unknown:
            raise InputError(f"{self._folder} has {min(unknown)}, which ctrl-ft cannot apply to its base. {_MERGE_IT}")

    def unties(self, embedding: str) -> bool:
        """Whether the adapter unties the softmax: it changes the softmax, or replaces only the embedding."""
        is_replaced = embedding in self._keys and not self._config.values.get("ensure_weight_tying")
        return is_replaced or any(key.startswith("lm_head.") for key in self._keys)

    def _get(self, key: str) -> np.ndarray | None:
        return self._file[self._keys[key]].astype(np.float32) if key in self._keys else None

    def _trainable_token_ids(self, layer: str) -> list[int]:
        """The ids of the rows that the adapter replaces in a table. PEFT lists them once, or for each table."""
        listed: list[int] | dict[str, list[int]] = self._config.values["trainable_token_indices"]
        if isinstance(listed, list):
            return listed
        return next(ids for name, ids in listed.items() if layer.endswith(nested.text_key(name)))

    def changes(self, key: str, rows: int) -> bool:
        """Whether the adapter changes any of the first `rows` rows of the base's table `key`."""
        layer = key.removesuffix(".weight")
        own_keys = [own for own in self._keys if _TENSOR_SUFFIX.sub("", own) == layer]
        if own_keys == [layer + TOKEN_ROWS]:
            return min(self._trainable_token_ids(layer)) < rows
        return bool(own_keys)

    def applied(self, key: str, weight: np.ndarray) -> np.ndarray:
        """The base's tensor `key` with the adapter merged into it. A table grows by the rows of any new tokens."""
        layer, _, leaf = key.rpartition(".")
        replacement = self._get(key)
        if replacement is not None:
            weight = replacement
        if leaf != "weight":
            return weight

        rows = self._get(layer + TOKEN_ROWS)
        if rows is not None:
            ids = self._trainable_token_ids(layer)
            new_rows = max(0, max(ids) + 1 - len(weight))
            weight = np.pad(weight, [(0, new_rows), (0, 0)])
            weight[ids] = rows

        down = self._get(f"{layer}.lora_A.weight")
        up = self._get(f"{layer}.lora_B.weight")
        if down is None or up is None:
            return weight
        rank = len(down)
        divisor = math.sqrt(rank) if self._config.values.get("use_rslora") else rank
        scale = self._config.number("lora_alpha", 8) / divisor
        return np.asarray(weight + scale * up @ down)


def _require_plain_lora(folder: Path, config: Config) -> None:
    config.require("peft_type", "LORA")
    unimplemented = [key for key in _UNIMPLEMENTED if config.values.get(key)]
    if unimplemented:
        raise InputError(f"{folder} sets {unimplemented[0]}, which ctrl-ft does not implement. {_MERGE_IT}")
    initialization = config.values.get("init_lora_weights") or False
    if str(initialization).lower() not in _PLAIN_INITIALIZATIONS:
        raise InputError(
            f"{folder} sets init_lora_weights to {initialization!r}, which changes its base too. {_MERGE_IT}"
        )


def _base_of(
    folder: Path, config: Config, ours: formats.Content, open_base: Callable[[str, str | None], Pretrained]
) -> Pretrained:
    """Open the base that an adapter names. `ours` is our own metadata, which is empty for another tool's adapter."""
    stated = config.values.get("base_model_name_or_path") or ""
    name = locations.found(ours["base"], folder) if ours else stated
    try:
        return open_base(name, config.values.get("revision"))
    except InputError as error:
        raise InputError(
            f"{folder} needs the model that it was tuned from. {error} Pass it as {flag('base_model')}."
        ) from None


def _layers_of(architecture: Architecture) -> set[str]:
    """The family's names for all the layers of a model, with the softmax even if that is tied."""
    family = FAMILIES[architecture.family]
    names = {*architecture.shapes(), "softmax"} - {"code_embedding"}
    keys = [key for name in names for key in family.their_names(name)]
    return {key.rpartition(".")[0] for key in keys}


def _merged_weight(base: Pretrained, adapter: _Adapter, code_rows: int, name: str) -> np.ndarray:
    """Read our weight `name` from the base, and merge the adapter into it. `code_rows` is that of the merged model."""
    architecture = base.architecture
    family = FAMILIES[architecture.family]
    stored_as = name.removeprefix("code_")
    # A softmax that the adapter unties starts as the embedding.
    weight = base.weights[stored_as if stored_as in architecture.shapes() else "embedding"]
    if stored_as == "embedding" and architecture.code_rows:
        weight = np.concatenate([weight, base.weights["code_embedding"]])
    if name == LAYER_EMBEDDING and not adapter.changes(family.their_names(name)[0], len(weight)):
        return weight  # It stays unread.
    if name.endswith((".scale", ".taps")):
        ((key, theirs),) = family.split(name, family.to_theirs(name, weight), architecture).items()
        return family.from_theirs(name, adapter.applied(key, theirs))
    parts = family.split(stored_as, weight, architecture)
    merged = np.concatenate([adapter.applied(key, part) for key, part in parts.items()])
    if name == "code_embedding" and code_rows:
        return merged[architecture.vocabulary :]
    if name in huggingface.TOKEN_TABLES and code_rows:
        return merged[: architecture.vocabulary]
    return merged


def read(folder: Path, open_base: Callable[[str, str | None], Pretrained]) -> Pretrained:
    """Open a PEFT folder as its base with the adapter merged in. `open_base` takes the base's name and revision."""
    config = Config(str(folder), files.read_json(folder / CONFIG))
    _require_plain_lora(folder, config)
    ours = formats.PEFT.read(folder) if formats.PEFT.is_in(folder) else {}
    if not ours and (folder / "control_codes.json").is_file():
        raise InputError(f"{folder} lacks {formats.PEFT.file}, which names its codes. Export it again from its run.")

    base = _base_of(folder, config, ours, open_base).with_stored_softmax()
    adapter = _Adapter(folder, config)
    if ours:  # It unties the softmax only to keep the codes out of it, as our own forward pass always does.
        architecture = dataclasses.replace(base.architecture, code_rows=ours["code_rows"])
    else:
        (embedding,) = FAMILIES[base.architecture.family].their_names("embedding")
        stays_tied = base.architecture.tied and not adapter.unties(embedding)
        architecture = dataclasses.replace(base.architecture, tied=stays_tied)
    adapter.require_only(_layers_of(base.architecture))

    def open_weights() -> Reader:
        read_merged = functools.partial(_merged_weight, base, adapter, architecture.code_rows)
        return huggingface.with_original_rows(folder, read_merged)

    has_tokenizer = any((folder / layout[0]).is_file() for layout in loading.LAYOUTS)
    return Pretrained(
        name=str(folder.resolve()),
        architecture=architecture,
        open_tokenizer=lambda: loading.load(folder) if has_tokenizer else base.tokenizer,
        open_weights=open_weights,
        stored_codes=Codes.from_json(ours["codes"]) if ours else base.stored_codes,
        taught=Taught.from_json(ours["taught"]) if ours else base.taught,
        open_labeller=functools.partial(labeller_file.read, folder),
        stated_context=base.stated_context,
    )
