"""The tokenizer of an export as transformers reads it: with the codes' tokens, the chat template and the end tokens."""

from pathlib import Path
from typing import Any

from ctrl_ft.exports import chat_template, codes, unwritten
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer, Json, added_token, with_ordinary
from ctrl_ft.tokenizers.loading import OWN_TEMPLATE
from ctrl_ft.weights.pretrained import Pretrained


def end_ids(model: Pretrained) -> int | list[int] | None:
    ends = list(model.tokenizer.ends)
    return ends if len(ends) > 1 else next(iter(ends), None)


def _space_after_a_code(ids: list[int]) -> Json:
    """The normalizer that gives a prompt the space that SentencePiece puts before a first word.

    A space in the code's own text would be a stray token wherever no prompt follows.
    """
    behind = "|".join(rf"(?<=<\|code:\d{{{digits}}})" for digits in sorted({len(str(index)) for index in ids}))
    return {"type": "Replace", "pattern": {"Regex": rf"(?:{behind})\|>(?=[^ \u2581])(?!<\|code:)"}, "content": "|> "}


def _description(model: Pretrained, tokenizer: HuggingFaceTokenizer) -> Json:
    description = with_ordinary(tokenizer.description, tokenizer.taught.difference(tokenizer.ends))
    added = codes.added_tokens(model)
    is_normalized = bool(added) and tokenizer.adds_space == "first"
    if is_normalized:
        steps = [_space_after_a_code(list(added)), *filter(None, [description.get("normalizer")])]
        description["normalizer"] = {"type": "Sequence", "normalizers": steps}
    description["added_tokens"] += [added_token(*pair, normalized=is_normalized) for pair in added.items()]
    return description


def _generation_config(model: Pretrained) -> dict[str, Any]:
    tokenizer, min_p = model.tokenizer, model.codes.distilled_min_p
    return {
        "suppress_tokens": unwritten.ids(model) or None,
        "eos_token_id": end_ids(model),
        "pad_token_id": next(iter(tokenizer.ends), None),
        **({"do_sample": True, "min_p": min_p} if min_p else {}),  # transformers will not save one without the other.
    }


def write(model: Pretrained, folder: Path) -> None:
    tokenizer, added = model.tokenizer, codes.added_tokens(model)
    settings = {
        **tokenizer.settings,
        "chat_template": chat_template.with_codes(model),
        OWN_TEMPLATE: tokenizer.settings.get("chat_template", ""),
    }
    if isinstance(tokenizer, HuggingFaceTokenizer):
        HuggingFaceTokenizer(_description(model, tokenizer), settings).save(folder)
    else:
        tokenizer.save(folder)
        tokens = {index: {"content": text, "special": True, "normalized": False} for index, text in added.items()}
        settings |= {"tokenizer_class": "CTRLTokenizer", "added_tokens_decoder": tokens}
        files.write_json(folder / "tokenizer_config.json", settings)
    files.write_json(folder / "generation_config.json", _generation_config(model))
