"""Write an export's tokenizer as transformers reads it, with the codes' tokens, the chat template and end tokens."""

from pathlib import Path
from typing import Any

from ctrl_ft.exports import chat_template, codes, sampling, suppressed
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer, Json, added_token, with_ordinary
from ctrl_ft.tokenizers.loading import OWN_TEMPLATE
from ctrl_ft.weights.pretrained import Pretrained


def end_ids(model: Pretrained) -> int | list[int] | None:
    """The model's end tokens as transformers' `eos_token_id` takes them: None, one id, or a list of several."""
    ends = list(model.tokenizer.ends)
    if len(ends) > 1:
        return ends
    return ends[0] if ends else None


def _space_after_a_code(ids: list[int]) -> Json:
    """A normalizer that puts a space between a code's token and the prompt, as SentencePiece does before a first word.

    A space in the code's own text would be a stray token wherever no prompt follows.
    """
    # A look-behind must have a fixed length, so there is one for each number of digits.
    digit_counts = sorted({len(str(index)) for index in ids})
    after_an_id = "|".join(rf"(?<=<\|code:\d{{{digits}}})" for digits in digit_counts)
    end_of_a_code = rf"(?:{after_an_id})\|>"
    before_no_space = r"(?=[^ \u2581])"
    before_no_code = r"(?!<\|code:)"
    pattern = end_of_a_code + before_no_space + before_no_code
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": "|> "}


def _description(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> Json:
    """The contents of tokenizer.json, with a special token for each of the codes' rows."""
    description = with_ordinary(tokenizer.description, tokenizer.taught.difference(tokenizer.ends))
    added = codes.added_tokens(model)
    is_normalized = bool(added) and tokenizer.adds_space == "first"
    if is_normalized:
        steps = [_space_after_a_code(list(added))]
        if description.get("normalizer"):
            steps.append(description["normalizer"])
        description["normalizer"] = {"type": "Sequence", "normalizers": steps}
    description["added_tokens"] += [added_token(index, text, normalized=is_normalized) for index, text in added.items()]
    return description


def _generation_config(model: Pretrained) -> dict[str, Any]:
    config: dict[str, Any] = {
        "suppress_tokens": suppressed.ids(model) or None,
        "eos_token_id": end_ids(model),
        "pad_token_id": next(iter(model.tokenizer.ends), None),
    }
    defaults = sampling.defaults(model)
    if defaults.temperature:  # transformers refuses a temperature of 0, and is greedy without one.
        config |= {"do_sample": True, **defaults._asdict()}
    return config


def write(model: Pretrained, folder: Path) -> None:
    """Write the tokenizer's files and generation_config.json into an export."""
    tokenizer = model.tokenizer
    settings = {
        **tokenizer.settings,
        "chat_template": chat_template.with_codes(model),
        OWN_TEMPLATE: tokenizer.settings.get("chat_template", ""),
    }
    if isinstance(tokenizer, HuggingFaceTokenizer):
        HuggingFaceTokenizer(_description(model, tokenizer), settings).save(folder)
    else:
        tokenizer.save(folder)
        added = codes.added_tokens(model)
        tokens = {index: {"content": text, "special": True, "normalized": False} for index, text in added.items()}
        settings |= {"tokenizer_class": "CTRLTokenizer", "added_tokens_decoder": tokens}
        files.write_json(folder / "tokenizer_config.json", settings)
    files.write_json(folder / "generation_config.json", _generation_config(model))
