"""Write a LoRA adapter that stock PEFT lays over the base model. The codes are its "trainable tokens"."""

from pathlib import Path

import numpy as np

from ctrl_ft.exports import adapter, card, codes
from ctrl_ft.exports.huggingface import split
from ctrl_ft.families import FAMILIES
from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files
from ctrl_ft.weights import checkpoint, shards
from ctrl_ft.weights.pretrained import Pretrained

_ROOT = "base_model.model."


def _lora(model: Pretrained, trained: shards.Shards) -> dict[str, np.ndarray]:
    """Layers that we stack share their A, and each takes its rows of B."""
    tensors: dict[str, np.ndarray] = {}
    for ours in sorted(name.removesuffix("lora_a") for name in trained.names if name.endswith("lora_a")):
        keys = FAMILIES[model.architecture.family].their_names(ours + "kernel")
        for key, b in zip(keys, split(ours + "kernel", trained[ours + "lora_b"], model.architecture), strict=True):
            layer = key.removesuffix("weight")
            tensors |= {f"{layer}lora_A.weight": trained[ours + "lora_a"], f"{layer}lora_B.weight": b}
    return tensors


def _token_rows(model: Pretrained, trained: shards.Shards) -> dict[str, tuple[list[int], np.ndarray]]:
    """For the embedding and the softmax, the ids whose rows differ from the base's, and those rows."""
    architecture, weights = model.architecture, model.weights
    softmax = "embedding" if architecture.tied else "softmax"

    def moved(table: str) -> list[int]:
        ids, _ = checkpoint.row_keys(table)
        return trained[ids].tolist() if ids in trained.names else []

    new = list(range(architecture.vocabulary, architecture.vocabulary + architecture.code_rows))
    inputs = np.concatenate([weights["embedding"][moved("embedding")], weights["code_embedding"]])
    # Unless the softmax has a list of its own, PEFT ties it to the embedding's, and the model can write its codes.
    outputs = moved(softmax) or [0]
    (embedding,) = FAMILIES[architecture.family].their_names("embedding")
    return {
        embedding.removesuffix(".weight"): (moved("embedding") + new, inputs),
        "lm_head": (outputs, weights[softmax][outputs]),
    }


def write(model: Pretrained, path: Path, precision: str) -> None:
    trained, history = checkpoint.tensors(adapter.find(model), "weights"), model.history
    base, family = history["base"], FAMILIES[model.architecture.family]
    if base == "scratch" or (Path(base).is_absolute() and not Path(base, "config.json").is_file()):
        raise InputError(f"transformers cannot open {base}, the base of this adapter. Pass --format huggingface.")
    repository, _, revision = (base, "", "") if Path(base).is_absolute() else base.partition("@")
    lora, tokens = _lora(model, trained), _token_rows(model, trained)
    tensors = lora | {f"{layer}.token_adapter.trainable_tokens_delta": rows for layer, (_, rows) in tokens.items()}
    rank = history["settings"]["lora_rank"]
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": repository,
        "revision": history.get("base_commit") or revision or None,
        "r": rank,
        "lora_alpha": rank,
        "fan_in_fan_out": family.transposes_kernels,
        "target_modules": [theirs for ours in model.architecture.linears() for theirs in family.names[ours]],
        "trainable_token_indices": {layer: ids for layer, (ids, _) in tokens.items()},
    }
    with files.new_folder(path) as folder:
        shards.save(folder / "adapter_model.safetensors", {_ROOT + k: t.astype(precision) for k, t in tensors.items()})
        files.write_json(folder / "adapter_config.json", settings)
        codes.save_tokenizer(model, folder)
        card.write(model, folder, "peft")
