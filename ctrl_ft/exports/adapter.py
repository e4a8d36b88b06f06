"""Export what LoRA trained, without the base, as a checkpoint that lacks the optimizer's state."""

from pathlib import Path

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.storage import files, formats
from ctrl_ft.weights import checkpoint, folder, labeller_file, locations
from ctrl_ft.weights.opening import run_folder_of
from ctrl_ft.weights.pretrained import Pretrained


def find(model: Pretrained) -> Path:
    """The checkpoint that holds a model's LoRA adapters unmerged. Raise InputError if there is none."""
    history = model.history
    if history.get("settings", {}).get("method") != "lora":
        raise InputError(
            f"{model.name} has no adapter. Train with {flag('method', 'lora')}, "
            f"or pass {flag('format', 'huggingface')}."
        )
    if formats.CHECKPOINT.is_in(Path(model.name)):
        return Path(model.name)
    run = run_folder_of(model)
    within_run = history.get("checkpoint") or checkpoint.path_of(Path(), history["steps"])
    if run is None or not checkpoint.is_intact(run / within_run):
        raise InputError(
            f"In {model.name} the adapter is merged, and its checkpoint of step {history['steps']} is not "
            f"beside it. Export from the whole run folder, or pass {flag('format', 'huggingface')}."
        )
    return run / within_run


def write(model: Pretrained, path: Path, precision: str) -> None:
    """Write a model's adapters and codes as a checkpoint. Only the LoRA matrices are cast to `precision`."""
    source = find(model)
    trained = checkpoint.tensors(source, "weights")
    state = formats.CHECKPOINT.read(source) | folder.describe(model)
    state["history"] = locations.shareable_history(state["history"], path)
    tensors = {name: trained[name] for name in sorted(trained.names)}
    tensors["code_embedding"] = model.weights["code_embedding"]  # With the distilled codes, which came later.
    cast = ((name, tensor.astype(precision) if ".lora_" in name else tensor) for name, tensor in tensors.items())
    with files.new_folder(path) as new:
        checkpoint.write_into(new, weights=cast, optimizer=[], state=state)
        labeller_file.write(model, new)
