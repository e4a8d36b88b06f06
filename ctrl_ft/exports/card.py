"""The model card: where a model comes from, how it was tuned, and how to use it."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import huggingface_hub
import jinja2

from ctrl_ft.exports import codes
from ctrl_ft.messages.errors import Error
from ctrl_ft.storage import files
from ctrl_ft.weights.opening import open_base
from ctrl_ft.weights.pretrained import Pretrained

_SETTINGS = "method", "optimizer", "learning_rate", "schedule", "batch_size", "sequence_len", "seed", "code_tokens"


def _licence(model: Pretrained) -> str | None:
    """That of the nearest model in its line whose card states one."""
    with contextlib.suppress(Error, ValueError):
        while not ((card := model.open_card()) and card.is_file()):
            if not model.history:
                return None
            model = open_base(model.history)
        return (huggingface_hub.metadata_load(card) or {}).get("license")
    return None


def write(model: Pretrained, folder: Path, layout: str, base_folder: str = "") -> None:
    """`base_folder` is where a PEFT adapter finds a base that is not on the hub."""
    history, settings = model.history, model.history.get("settings", {})
    base = history.get("base", model.name)
    is_on_hub = bool(history.get("base_commit") or model.commit) or ("/" in base and not Path(base).is_absolute())
    reads_images = model.architecture.nested_in == "mistral3"  # transformers has no class that opens it for text alone.
    # As JSON, a name is one line of text wherever the template puts it, and never markup.
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True)
    environment.filters["quoted"] = _quoted
    texts, losses = codes.texts(model), history.get("validation_loss_by_code", {})
    card = environment.get_template("card.md").render(
        layout=layout,
        base=base.partition("@")[0] if is_on_hub else Path(base).name,
        is_on_hub=is_on_hub,
        base_folder=base_folder if reads_images or not is_on_hub else None,
        base_class="AutoModelForImageTextToText" if reads_images and base_folder else "AutoModelForCausalLM",
        is_chat=model.taught.form == "conversations" or model.taught.rewrites,
        rewrites=model.taught.rewrites,
        nested_in=model.architecture.nested_in,
        commit=history.get("base_commit"),
        licence=_licence(model),
        is_distilled=bool(model.codes.distilled),
        min_p=model.codes.distilled_min_p,
        steps=history.get("steps"),
        settings={name: settings[name] for name in _SETTINGS if name in settings},
        lora_rank=settings["lora_rank"] if settings.get("method") == "lora" else None,
        perplexities={name: math.exp(min(loss, 700)) for name, loss in losses.items()},
        codes=texts,
        columns={
            name: {code: codes.spell(model, model.codes.for_writing.own_ids(code)) for code in column.codes}
            for name, column in model.codes.columns.items()
        },
    )
    files.write_json(folder / "control_codes.json", texts)
    files.write_text(folder / "README.md", card)


def _quoted(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("`", r"\u0060")
