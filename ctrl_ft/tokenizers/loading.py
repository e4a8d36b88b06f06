"""Read a tokenizer from a model's files."""

import sys
from pathlib import Path

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.base import Tokenizer
from ctrl_ft.tokenizers.ctrl import CtrlTokenizer
from ctrl_ft.tokenizers.gpt2 import Gpt2Tokenizer


def _lines(path: Path) -> list[str]:
    """CTRL's files hold Unicode line separators as text, so `splitlines` would be wrong."""
    return path.read_bytes().decode().replace("\r\n", "\n").split("\n")


def _pair(line: str) -> tuple[str, str]:
    left, right = line.split(" ")[:2]
    return sys.intern(left), sys.intern(right)


def _tables(folder: Path) -> tuple[dict[str, int], list[tuple[str, str]]]:
    if (folder / "vocab").is_file() and (folder / "codes").is_file():
        pieces = [line.split(" ")[0] for line in _lines(folder / "vocab")] + ["<unk>", "\n"]
        vocabulary = {piece: index for index, piece in enumerate(pieces)}
        return vocabulary, [_pair(line) for line in _lines(folder / "codes") if line]
    if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
        merges = [_pair(line) for line in _lines(folder / "merges.txt") if line and not line.startswith("#version")]
        return files.read_json(folder / "vocab.json"), merges
    if (folder / "tokenizer.json").is_file():
        model = files.read_json(folder / "tokenizer.json")["model"]
        return model["vocab"], [_pair(pair if isinstance(pair, str) else " ".join(pair)) for pair in model["merges"]]
    raise InputError(
        f"{folder} has no tokenizer. Put vocab.json and merges.txt in it, or tokenizer.json, or CTRL's vocab and codes."
    )


def load(folder: Path) -> Tokenizer:
    settings = folder / "tokenizer_config.json"
    if settings.is_file() and files.read_json(settings).get("add_prefix_space"):
        raise InputError(f"{settings} sets add_prefix_space, which ctrl-ft does not implement. Use another model.")
    try:
        vocabulary, merges = _tables(folder)
        # Byte-level vocabularies spell the newline as a visible character.
        return (CtrlTokenizer if "\n" in vocabulary else Gpt2Tokenizer)(vocabulary, merges)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"The tokenizer in {folder} is damaged, or is neither GPT-2's nor CTRL's kind ({error!r}). Copy it again."
        ) from None
