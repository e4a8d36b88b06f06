"""The text model within a checkpoint that also reads images or sound."""

import re

from ctrl_ft.families.family import Config

_TEXT_TYPES = {"gemma3": "gemma3_text", "gemma4": "gemma4_text", "mistral3": "mistral", "qwen3_5": "qwen3_5_text"}
_USUALLY_UNTIED = "qwen3_5"
_PREFIX = re.compile(r"^(?:model\.)?language_model\.(?:model\.)?(lm_head)?")


def text_config(config: Config) -> Config:
    """With the whole's type as `nested_in`, if there is a whole. Its softmax is tied if either config says so."""
    outer, text = config.values.get("model_type"), config.values.get("text_config")
    if not isinstance(text, dict) or not isinstance(outer, str):
        return config
    is_tied = config.values.get("tie_word_embeddings", outer != _USUALLY_UNTIED) or text.get("tie_word_embeddings")
    values = {"model_type": _TEXT_TYPES.get(outer), **text, "tie_word_embeddings": is_tied, "nested_in": outer}
    if outer not in _TEXT_TYPES:  # Its other parts may change what the text model computes.
        values["model_type"] = outer
    return Config(config.model, values | {key: config.values[key] for key in config.values if "quantization" in key})


def text_key(key: str) -> str:
    """The name that a tensor would have in a checkpoint of the text model alone."""
    return _PREFIX.sub(lambda found: found[1] or "model.", key)


def whole_key(key: str, nested_in: str | None) -> str:
    """The name that transformers gives it when it loads the base to write text. For Qwen3.5, that is only a part."""
    return key if nested_in in (None, "qwen3_5") else re.sub(r"^model\.", "model.language_model.", key)
