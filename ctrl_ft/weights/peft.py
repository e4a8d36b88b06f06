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
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers import loading
from ctrl_ft.tokenizers.taught import Taught
from ctrl_ft.weights import huggingface, locations
from ctrl_ft.weights.pretrained import Pretrained, Reader
from ctrl_ft.weights.shards import Shards
from ctrl_ft.weights.torch_pickle import TorchFiles

CONFIG, ROOT = "adapter_config.json", "base_model.model."
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"
_WRAPPER = re.compile(r"(\.token_adapter)?\.base_layer")
_PARTS = re.compile(r"(\.token_adapter)?(\.lora_[AB])?\.(weight|bias|trainable_tokens_delta)$")
_MERGE_IT = "Merge it with PEFT's merge_and_unload, and pass the saved model."
# The other ways to start (PiSSA, OLoRA, CorDA, LoftQ, LoRA-GA, Astra) change the base, and the folder does not say how.
_STARTS_FROM_THE_BASE = "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora"
_VARIANTS = "use_dora", "use_qalora", "use_bdlora", "arrow_config", "kasa_config", "alora_invocation_tokens"


class _Adapter:
    """Its tensors, by the names that the base's family gives its own."""

    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._config, pickled = folder, config, folder / "adapter_model.bin"
        self._file = TorchFiles([pickled]) if pickled.is_file() else Shards([folder / "adapter_model.safetensors"])
        self._keys = {nested.text_key(_WRAPPER.sub("", key.removeprefix(ROOT))): key for key in self._file.names}

    def require_only(self, layers: set[str]) -> None:
        if unknown := [key for key in self._keys if _PARTS.sub("", key) not in layers]:
            raise InputError(f"{self._folder} has {min(unknown)}, which ctrl-ft cannot apply to its base. {_MERGE_IT}")

    def unties(self, embedding: str) -> bool:
        """Whether it changes the softmax, or replaces the embedding and leaves the softmax as it was."""
        is_replaced = embedding in self._keys and not self._config.values.get("ensure_weight_tying")
        return is_replaced or any(key.startswith("lm_head.") for key in self._keys)

    def _get(self, key: str) -> np.ndarray | None:
        return self._file[self._keys[key]].astype(np.float32) if key in self._keys else None

    def applied(self, key: str, weight: np.ndarray) -> np.ndarray:
        """The base's `weight` as the adapter changes it. It grows by the rows of any new tokens."""
        layer, _, leaf = key.rpartition(".")
        weight = weight if (whole := self._get(key)) is None else whole
        if leaf != "weight":
            return weight
        if (rows := self._get(layer + TOKEN_ROWS)) is not None:
            listed = self._config.values["trainable_token_indices"]
            ids = (
                listed
                if isinstance(listed, list)
                else next(listed[name] for name in listed if layer.endswith(nested.text_key(name)))
            )
            weight = np.pad(weight, [(0, max(0, max(ids) + 1 - len(weight))), (0, 0)])
            weight[ids] = rows
        down, up = self._get(f"{layer}.lora_A.weight"), self._get(f"{layer}.lora_B.weight")
        if down is None or up is None:
            return weight
        divisor = math.sqrt(len(down)) if self._config.values.get("use_rslora") else len(down)
        return np.asarray(weight + self._config.number("lora_alpha", 8) / divisor * up @ down)


def _base_of(
    folder: Path, config: Config, ours: formats.Content, open_base: Callable[[str, str | None], Pretrained]
) -> Pretrained:
    name = locations.found(ours["base"], folder) if ours else config.values.get("base_model_name_or_path") or ""
    try:
        return open_base(name, config.values.get("revision"))
    except InputError as error:
        raise InputError(f"{folder} needs the model that it was tuned from. {error} Pass it as --base_model.") from None


def read(folder: Path, open_base: Callable[[str, str | None], Pretrained]) -> Pretrained:
    config = Config(str(folder), files.read_json(folder / CONFIG))
    config.require("peft_type", "LORA")
    for key in (*_VARIANTS, "alpha_pattern", "layer_replication", "lora_bias", "target_parameters"):
        if config.values.get(key):
            raise InputError(f"{folder} sets {key}, which ctrl-ft does not implement. {_MERGE_IT}")
    if str(start := config.values.get("init_lora_weights") or False).lower() not in _STARTS_FROM_THE_BASE:
        raise InputError(f"{folder} sets init_lora_weights to {start!r}, which changes its base too. {_MERGE_IT}")
    ours = formats.PEFT.read(folder) if formats.PEFT.is_in(folder) else {}
    if not ours and (folder / "control_codes.json").is_file():
        raise InputError(f"{folder} lacks {formats.PEFT.file}, which names its codes. Export it again from its run.")
    base, adapter = _base_of(folder, config, ours, open_base).with_stored_softmax(), _Adapter(folder, config)
    family, was = FAMILIES[base.architecture.family], base.architecture
    if ours:  # It unties the softmax only to keep the codes out of it, as ours always does.
        architecture = dataclasses.replace(was, code_rows=ours["code_rows"])
    else:
        architecture = dataclasses.replace(was, tied=was.tied and not adapter.unties(*family.their_names("embedding")))
    keys = (key for name in {*was.shapes(), "softmax"} - {"code_embedding"} for key in family.their_names(name))
    adapter.require_only({key.rpartition(".")[0] for key in keys})

    def read_one(name: str) -> np.ndarray:
        table = name.removeprefix("code_")
        weight = base.weights[table if table in was.shapes() else "embedding"]
        if table == "embedding" and was.code_rows:
            weight = np.concatenate([weight, base.weights["code_embedding"]])
        if name.endswith((".scale", ".taps")):
            ((key, theirs),) = family.split(name, family.to_theirs(name, weight), was).items()
            return family.from_theirs(name, adapter.applied(key, theirs))
        merged = np.concatenate([adapter.applied(*pair) for pair in family.split(table, weight, was).items()])
        if architecture.code_rows and table in ("embedding", "layer_embedding", "softmax", "softmax_bias"):
            return merged[was.vocabulary :] if name == "code_embedding" else merged[: was.vocabulary]
        return merged

    def open_weights() -> Reader:
        return huggingface.with_original_rows(folder, read_one)

    has_tokenizer = any((folder / layout[0]).is_file() for layout in loading.LAYOUTS)
    return Pretrained(
        str(folder.resolve()),
        architecture,
        functools.partial(loading.load, folder) if has_tokenizer else lambda: base.tokenizer,
        open_weights,
        Codes.from_json(ours["codes"]) if ours else base.stored_codes,
        taught=Taught.from_json(ours["taught"]) if ours else base.taught,
        stated_context=base.stated_context,
    )
