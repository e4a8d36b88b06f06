"""Read the tokenizer that a model's files describe."""

import re
import sys
from pathlib import Path

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files
from ctrl_ft.tokenizers import byte_level
from ctrl_ft.tokenizers.base import Merges, Tokenizer
from ctrl_ft.tokenizers.ctrl import CtrlTokenizer
from ctrl_ft.tokenizers.huggingface import HuggingFaceTokenizer, Json, added_token

LAYOUTS = ("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab", "codes")
CODE_TOKEN = "<|code:{}|>"  # In exports. Our own tokenizers never hold one, so no text can spell it.
OWN_TEMPLATE = "ctrl_ft_chat_template"  # In an export's settings: the model's template without the codes, or "".
_KEPT_SETTINGS = "bos_token", "eos_token", "pad_token", "add_prefix_space", "chat_template", "model_max_length"


def _lines(path: Path) -> list[str]:
    """CTRL's files hold Unicode line separators as text, so `splitlines` would be wrong."""
    return path.read_bytes().decode().replace("\r\n", "\n").split("\n")


def _merges(path: Path) -> Merges:
    pairs = (line.split(" ")[:2] for line in _lines(path) if line and not line.startswith("#version"))
    return [(sys.intern(left), sys.intern(right)) for left, right in pairs]


def _optional(path: Path) -> Json:
    return files.read_json(path) if path.is_file() else {}


def _stated_ends(folder: Path) -> list[int]:
    stated = (_optional(folder / name).get("eos_token_id") for name in ("generation_config.json", "config.json"))
    ends = next((each for each in stated if each is not None), None)
    return [index for index in (ends if isinstance(ends, list) else [ends]) if isinstance(index, int)]


def _without_our_space(description: Json) -> Json:
    """Undo the normalizer by which an export puts a space between a code and a prompt."""
    steps = (description.get("normalizer") or {}).get("normalizers") or [{}]
    if "code:" not in steps[0].get("pattern", {}).get("Regex", ""):
        return description
    return description | {"normalizer": next(iter(steps[1:]), None)}


def _described(folder: Path, description: Json, given: Json) -> HuggingFaceTokenizer:
    """Lay over a tokenizer.json what transformers takes from the files beside it."""
    settings = {key: given[key] for key in _KEPT_SETTINGS if given.get(key) is not None}
    settings |= {key: token["content"] for key, token in settings.items() if isinstance(token, dict)}
    if (template := folder / "chat_template.jinja").is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    if OWN_TEMPLATE in given:
        settings["chat_template"] = given[OWN_TEMPLATE]
    settings = {key: value for key, value in settings.items() if value != ""}
    step = description.get("pre_tokenizer")
    if step and step["type"] == "ByteLevel" and "add_prefix_space" in settings:
        description["pre_tokenizer"] = step | {"add_prefix_space": settings["add_prefix_space"]}

    added = {index: added_token(index, text) for text, index in _optional(folder / "added_tokens.json").items()}
    added |= {
        int(index): added_token(int(index), **token) for index, token in given.get("added_tokens_decoder", {}).items()
    }
    added |= {token["id"]: token for token in description.get("added_tokens", [])}
    ids = dict(description["model"]["vocab"]) if isinstance(description["model"]["vocab"], dict) else {}
    ids |= {token["content"]: index for index, token in added.items()}
    if "eos_token" not in settings:
        ends = _optional(folder / "config.json").get("eos_token_id")
        named = [text for text, index in ids.items() if index == (ends[0] if isinstance(ends, list) else ends)]
        if end := byte_level.END_OF_TEXT if byte_level.END_OF_TEXT in ids else "".join(named):
            settings["eos_token"] = end
    if (end := settings.get("eos_token", "")) in ids:
        added[ids[end]] = added.get(ids[end], added_token(ids[end], end)) | {"special": True}
    not_codes = [token for _, token in sorted(added.items()) if not re.fullmatch(r"<\|code:\d+\|>", token["content"])]
    return HuggingFaceTokenizer(
        _without_our_space(description) | {"added_tokens": not_codes}, settings, _stated_ends(folder)
    )


def _load(folder: Path) -> Tokenizer:
    layouts = [layout[0] for layout in LAYOUTS if all((folder / name).is_file() for name in layout)]
    given = _optional(folder / "special_tokens_map.json") | _optional(folder / "tokenizer_config.json")
    kind = (given.get("tokenizer_class") or "").removesuffix("Fast")
    if "vocab" in layouts:
        pieces = [line.split(" ")[0] for line in _lines(folder / "vocab")] + ["<unk>", "\n"]
        return CtrlTokenizer({piece: index for index, piece in enumerate(pieces)}, _merges(folder / "codes"))
    if "tokenizer.json" in layouts and kind != "CTRLTokenizer":
        return _described(folder, files.read_json(folder / "tokenizer.json"), given)
    if "vocab.json" in layouts:  # These two files do not say how text is split, so only two kinds can do with them.
        vocabulary, merges = files.read_json(folder / "vocab.json"), _merges(folder / "merges.txt")
        if kind in ("", "CTRLTokenizer") and vocabulary.keys() >= {"<unk>", "\n"}:
            return CtrlTokenizer(vocabulary, merges)
        if kind in ("", "GPT2Tokenizer") and vocabulary.keys() >= set(byte_level.BYTE_SPELLING):
            return _described(folder, byte_level.describe(vocabulary, merges), given)
    raise InputError(
        f"{folder} has no tokenizer.json, which transformers writes with the tokenizer's save_pretrained. "
        "Only GPT-2 and CTRL can do with vocab.json and merges.txt, and CTRL with its vocab and codes."
    )


def load(folder: Path) -> Tokenizer:
    try:
        return _load(folder)
    except InputError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"The tokenizer in {folder} is damaged ({repr(error)[:200]}). Copy it again.") from None
