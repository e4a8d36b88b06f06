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
from ctrl_ft.tokenizers.template import ChatTemplate

LAYOUTS = ("tokenizer.json",), ("vocab.json", "merges.txt"), ("vocab", "codes")
CODE_TOKEN = "<|code:{}|>"  # In exports. Our own tokenizers never hold one, so no text can spell it.
OWN_TEMPLATE = "ctrl_ft_chat_template"  # In an export's settings: the model's template without the codes, or "".
_CODE_TOKEN_PATTERN = re.compile(r"<\|code:\d+\|>")
_KEPT_SETTINGS = "bos_token", "eos_token", "pad_token", "add_prefix_space", "chat_template", "model_max_length"


def _lines(path: Path) -> list[str]:
    """The lines of a file. CTRL's files hold Unicode line separators as text, so `splitlines` would be wrong."""
    return path.read_bytes().decode().replace("\r\n", "\n").split("\n")


def _merges(path: Path) -> Merges:
    pairs = (line.split(" ")[:2] for line in _lines(path) if line and not line.startswith("#version"))
    return [(sys.intern(left), sys.intern(right)) for left, right in pairs]


def _optional_json(path: Path) -> Json:
    return files.read_json(path) if path.is_file() else {}


def _ends_in(config: Json) -> list[int]:
    """The ids of the end tokens that a config lists, and then those of its `text_config`."""
    stated = config.get("eos_token_id")
    listed = stated if isinstance(stated, list) else [stated]
    ends = [index for index in listed if isinstance(index, int)]
    if isinstance(config.get("text_config"), dict):
        ends += [index for index in _ends_in(config["text_config"]) if index not in ends]
    return ends


def _stated_ends(folder: Path) -> list[int]:
    """The ids of the end tokens that generation_config.json lists, or else those that config.json does."""
    generation = _optional_json(folder / "generation_config.json")
    if generation.get("eos_token_id") is not None:
        return _ends_in(generation)
    return _ends_in(_optional_json(folder / "config.json"))


def _without_our_space(description: Json) -> Json:
    """A tokenizer.json's content without the normalizer by which our exports put a space after a code."""
    normalizer = description.get("normalizer") or {}
    steps = normalizer.get("normalizers")
    if not steps or "code:" not in steps[0].get("pattern", {}).get("Regex", ""):
        return description
    return description | {"normalizer": steps[1] if len(steps) > 1 else None}


def _settings(folder: Path, given: Json) -> Json:
    """The entries of tokenizer_config.json that we use, with tokens as plain text and the model's own chat template."""
    settings = {key: given[key] for key in _KEPT_SETTINGS if given.get(key) is not None}
    settings |= {key: token["content"] for key, token in settings.items() if isinstance(token, dict)}
    template = folder / "chat_template.jinja"
    if template.is_file():
        settings["chat_template"] = template.read_text(encoding="utf-8")
    if OWN_TEMPLATE in given:
        settings["chat_template"] = given[OWN_TEMPLATE]
    return {key: value for key, value in settings.items() if value != ""}


def _added_tokens(folder: Path, description: Json, given: Json) -> dict[int, Json]:
    """The added tokens by id. tokenizer.json overrides tokenizer_config.json, which overrides added_tokens.json."""
    added = {}
    for text, index in _optional_json(folder / "added_tokens.json").items():
        added[index] = added_token(index, text)
    for index, token in given.get("added_tokens_decoder", {}).items():
        added[int(index)] = added_token(int(index), **token)
    for token in description.get("added_tokens", []):
        added[token["id"]] = token
    return added


def _unnamed_end_of_text(folder: Path, ids: dict[str, int]) -> str:
    """The end-of-text token of a tokenizer whose settings name none: GPT-2's, or else config.json's, or else ""."""
    if byte_level.END_OF_TEXT in ids:
        return byte_level.END_OF_TEXT
    first_end = _ends_in(_optional_json(folder / "config.json"))[:1]
    return "".join(text for text, index in ids.items() if index in first_end)


def _adds_leading_token(post_processor: Json | None) -> bool:
    """Whether a tokenizer.json's post-processor puts a token before every text."""
    if not post_processor:
        return False
    if post_processor["type"] == "Sequence":
        return any(map(_adds_leading_token, post_processor["processors"]))
    if post_processor["type"] == "TemplateProcessing":
        return "SpecialToken" in post_processor["single"][0]
    return "cls" in post_processor


def _template_begins_with_bos(settings: Json) -> bool:
    """Whether the chat template puts `bos_token` before a conversation, as a mark of its start alone.

    SmolLM2's `bos_token` opens every turn, and OLMo 2's is its end of text, which comes first anyway. Neither counts.
    """
    bos = settings.get("bos_token")
    if not bos or bos == settings.get("eos_token") or "chat_template" not in settings:
        return False
    try:
        prompt = ChatTemplate(settings).render([{"role": "user", "content": "Hi"}], for_reply=True)
    except InputError:  # A broken template is reported when a conversation needs it.
        return False
    return prompt.startswith(bos) and prompt.count(bos) == 1


def _bos_post_processor(token: str, index: int) -> Json:
    """A tokenizer.json's post-processor that puts this token before every text."""
    bos = {"SpecialToken": {"id": token, "type_id": 0}}
    first = {"Sequence": {"id": "A", "type_id": 0}}
    second = {"Sequence": {"id": "B", "type_id": 1}}
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, second],
        "special_tokens": {token: {"id": token, "ids": [index], "tokens": [token]}},
    }


def _huggingface_tokenizer(folder: Path, description: Json, given: Json) -> HuggingFaceTokenizer:
    """Build the tokenizer of a tokenizer.json, with what transformers would take from the files beside it.

    `description` is the content of tokenizer.json, and `given` that of the tokenizer's config files.
    """
    settings = _settings(folder, given)
    step = description.get("pre_tokenizer")
    if step and step["type"] == "ByteLevel" and "add_prefix_space" in settings:
        description["pre_tokenizer"] = step | {"add_prefix_space": settings["add_prefix_space"]}

    added = _added_tokens(folder, description, given)
    vocabulary = description["model"]["vocab"]
    ids = dict(vocabulary) if isinstance(vocabulary, dict) else {}
    ids |= {token["content"]: index for index, token in added.items()}
    end = settings["eos_token"] if "eos_token" in settings else _unnamed_end_of_text(folder, ids)
    if end:
        settings["eos_token"] = end
    if end in ids:
        end_token = added.get(ids[end], added_token(ids[end], end))
        added[ids[end]] = end_token | {"special": True}

    # Gemma 4's chat models leave their BOS to the template, but it must come before the codes, and before plain text.
    bos = settings.get("bos_token", "")
    lacks_bos = bos in ids and not _adds_leading_token(description.get("post_processor"))
    if lacks_bos and _template_begins_with_bos(settings):
        description["post_processor"] = _bos_post_processor(bos, ids[bos])

    not_codes = [token for _, token in sorted(added.items()) if not _CODE_TOKEN_PATTERN.fullmatch(token["content"])]
    description = _without_our_space(description) | {"added_tokens": not_codes}
    return HuggingFaceTokenizer(description, settings, _stated_ends(folder))


def _load(folder: Path) -> Tokenizer:
    layouts = [layout[0] for layout in LAYOUTS if all((folder / name).is_file() for name in layout)]
    given = _optional_json(folder / "special_tokens_map.json") | _optional_json(folder / "tokenizer_config.json")
    kind = (given.get("tokenizer_class") or "").removesuffix("Fast")
    if "vocab" in layouts:
        pieces = [line.split(" ")[0] for line in _lines(folder / "vocab")] + ["<unk>", "\n"]
        return CtrlTokenizer({piece: index for index, piece in enumerate(pieces)}, _merges(folder / "codes"))
    if "tokenizer.json" in layouts and kind != "CTRLTokenizer":
        return _huggingface_tokenizer(folder, files.read_json(folder / "tokenizer.json"), given)
    if "vocab.json" in layouts:  # These two files do not say how text is split, so only two kinds can do with them.
        vocabulary = files.read_json(folder / "vocab.json")
        merges = _merges(folder / "merges.txt")
        if kind in ("", "CTRLTokenizer") and vocabulary.keys() >= {"<unk>", "\n"}:
            return CtrlTokenizer(vocabulary, merges)
        if kind in ("", "GPT2Tokenizer") and vocabulary.keys() >= set(byte_level.BYTE_SPELLING):
            return _huggingface_tokenizer(folder, byte_level.describe(vocabulary, merges), given)
    raise InputError(
        f"{folder} has no tokenizer.json, which transformers writes with the tokenizer's save_pretrained. "
        "Only GPT-2 and CTRL can do with vocab.json and merges.txt, and CTRL with its vocab and codes."
    )


def load(folder: Path) -> Tokenizer:
    """Read the tokenizer in a model's folder. Raises `InputError` if its files are missing or damaged."""
    try:
        return _load(folder)
    except InputError:
        raise
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"The tokenizer in {folder} is damaged ({repr(error)[:200]}). Copy it again.") from None
