"""Write the model card: where a model comes from, how it was tuned, and how to use it."""

import contextlib
import json
import math
from pathlib import Path
from typing import Any

import huggingface_hub
import jinja2

from ctrl_ft.control.conditions import JOIN
from ctrl_ft.exports import codes, gguf_tokenizer, ollama, ollama_engine
from ctrl_ft.messages.errors import Error
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer
from ctrl_ft.weights.opening import open_base
from ctrl_ft.weights.pretrained import Pretrained

# The settings of a run that the card shows.
_SETTINGS = ("method", "optimizer", "learning_rate", "schedule", "batch_size", "sequence_len", "seed", "code_tokens")
_MAX_LOSS = 700  # The exponential of much more would overflow a float.


def _licence(model: Pretrained) -> str | None:
    """The licence in the card of the model, or else of its nearest ancestor that has a card. None if it is unknown."""
    with contextlib.suppress(Error, ValueError):
        while True:
            card = model.open_card()
            if card and card.is_file():
                metadata = huggingface_hub.metadata_load(card) or {}
                return metadata.get("license")
            if not model.history:
                break
            model = open_base(model.history)
    return None


def _quoted(value: Any) -> str:
    """A value as JSON without backticks, so that wherever the card puts it, it is one line of text and never markup."""
    return json.dumps(value, ensure_ascii=False).replace("`", r"\u0060")


def _base_fields(model: Pretrained, base_folder: str) -> dict[str, Any]:
    """The card template's variables about the base model, and about how to load it under an adapter."""
    base = model.history.get("base", model.name)
    commit = model.history.get("base_commit")
    looks_like_a_hub_name = "/" in base and not Path(base).is_absolute()
    is_on_hub = bool(commit or model.commit or looks_like_a_hub_name)
    reads_images = model.architecture.nested_in == "mistral3"  # transformers has no class that opens it for text alone.
    return {
        "base": base.partition("@")[0] if is_on_hub else Path(base).name,
        "is_on_hub": is_on_hub,
        "base_folder": base_folder if reads_images or not is_on_hub else None,
        "base_class": "AutoModelForImageTextToText" if reads_images and base_folder else "AutoModelForCausalLM",
        "nested_in": model.architecture.nested_in,
        "has_labeller": model.open_labeller() is not None,
        "commit": commit,
        "licence": _licence(model),
    }


def _training_fields(model: Pretrained) -> dict[str, Any]:
    """The card template's variables about how the model was tuned."""
    settings = model.history.get("settings", {})
    losses = model.history.get("validation_loss_by_code", {})
    return {
        "steps": model.history.get("steps"),
        "withheld_names": model.history.get("withheld_names", False),
        "settings": {name: settings[name] for name in _SETTINGS if name in settings},
        "lora_rank": settings["lora_rank"] if settings.get("method") == "lora" else None,
        "perplexities": {name: math.exp(min(loss, _MAX_LOSS)) for name, loss in losses.items()},
    }


def _own_texts_by_column(model: Pretrained) -> dict[str, dict[str, str]]:
    """For each column of codes that can be combined, the text that each of its codes adds after another code."""
    known = model.codes.for_generation
    texts = {}
    for name, column in model.codes.columns.items():
        texts[name] = {code: codes.spell(model, known.own_ids(code)) for code in column.codes}
    return texts


def _ollama_fields(model: Pretrained) -> dict[str, Any]:
    """The card template's variables about running a GGUF file in Ollama."""
    assert isinstance(model.tokenizer, HuggingFaceTokenizer)
    example = model.codes.default or tuple(model.codes.prefixes)[-1:]
    return {
        "default_code": JOIN.join(model.codes.default),
        "raw_code": JOIN.join(example),
        "raw_request": ollama.raw_request(model, example, gguf_tokenizer.gap(model, model.tokenizer)),
        "ollama_ignores_template": ollama_engine.ignores_template(model.architecture),
        "unsupported_in_ollama": ollama_engine.unsupported(model.architecture),
    }


def write(model: Pretrained, folder: Path, layout: str, base_folder: str = "") -> None:
    """Write README.md and control_codes.json into an export, whose `layout` is "transformers", "peft" or "gguf".

    `base_folder` is where a PEFT adapter finds a base that is not on the hub.
    """
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True)
    environment.filters["quoted"] = _quoted
    texts = codes.texts(model)
    card = environment.get_template("card.md").render(
        layout=layout,
        is_chat=model.taught.form == "conversations" or model.taught.rewrites,
        rewrites=model.taught.rewrites,
        is_distilled=bool(model.codes.distilled),
        min_p=model.codes.distilled_min_p,
        codes=texts,
        columns=_own_texts_by_column(model),
        **_base_fields(model, base_folder),
        **_training_fields(model),
        **(_ollama_fields(model) if layout == "gguf" else {}),
    )
    files.write_json(folder / "control_codes.json", texts)
    files.write_text(folder / "README.md", card)
