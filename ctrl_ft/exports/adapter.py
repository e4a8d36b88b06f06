"""What LoRA trained, without the base: a checkpoint that lacks the optimizer's state."""

from pathlib import Path

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import formats
from ctrl_ft.weights import checkpoint, folder, locations
from ctrl_ft.weights.opening import run_folder_of
from ctrl_ft.weights.pretrained import Pretrained


def find(model: Pretrained) -> Path:
    """The checkpoint that holds a model's adapters unmerged."""
    if model.history.get("settings", {}).get("method") != "lora":
        raise InputError(f"{model.name} has no adapter. Train with --method lora, or pass --format huggingface.")
    if formats.CHECKPOINT.is_in(Path(model.name)):
        return Path(model.name)
    run = run_folder_of(model)
    within = model.history.get("checkpoint") or checkpoint.path_of(Path(), model.history["steps"])
    if run is None or not checkpoint.is_whole(path := run / within):
        raise InputError(
            f"In {model.name} the adapter is merged, and its checkpoint of step {model.history['steps']} is not "
            "beside it. Export from the whole run folder, or pass --format huggingface."
        )
    return path


def write(model: Pretrained, path: Path, precision: str) -> None:
    source = find(model)
    trained, state = checkpoint.tensors(source, "weights"), formats.CHECKPOINT.read(source)
    tensors = {name: trained[name] for name in sorted(trained.names)}
    tensors["code_embedding"] = model.weights["code_embedding"]  # With the distilled codes, which came later.
    state |= folder.describe(model)
    narrowed = ((name, t.astype(precision) if ".lora_" in name else t) for name, t in tensors.items())
    checkpoint.write(path, narrowed, [], state | {"history": locations.shareable_history(state["history"], path)})
