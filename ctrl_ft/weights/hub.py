"""Models by name from the Hugging Face hub. The cache is tried first, so a cached model needs no network."""

import contextlib
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files
from ctrl_ft.weights import huggingface
from ctrl_ft.weights.pretrained import Pretrained

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZERS = (("vocab.json", "merges.txt"), ("tokenizer.json",), ("vocab", "codes"))


def _download(name: str, file: str) -> Path | None:
    """The file's place in the cache, or None if the model has no such file."""
    repository, _, revision = name.partition("@")
    try:
        cached = huggingface_hub.try_to_load_from_cache(repository, file, revision=revision or None)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(huggingface_hub.hf_hub_download(repository, file, revision=revision or None))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.GatedRepoError:
        problem = "is gated. Accept its terms on its page on the hub, then run `hf auth login`"
    except errors.RevisionNotFoundError:
        problem = f"has no revision {revision!r}. Check the branch, tag or commit"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        problem = "is neither a folder here nor a model on the hub. Check the name, or run `hf auth login`"
    except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError, ConnectionError):
        problem = (
            "is not a folder here, is not in the cache, and could not be fetched from the hub. Check the name and the "
            "network. To try ctrl-ft with no download, pass --config configs/tiny.toml or --model scratch"
        )
    raise InputError(f"The model {name} {problem}.")


def read(name: str) -> Pretrained:
    config = _download(name, "config.json")
    if config is None:
        raise InputError(f"The model {name} has no config.json, so it is not in a layout that ctrl-ft reads.")

    def fetch(part: str) -> Path:
        if part == "tokenizer":
            with contextlib.suppress(InputError):  # Optional, so its absence from the cache is no error.
                _download(name, "tokenizer_config.json")
            if not any(all((config.parent / file).is_file() for file in group) for group in _TOKENIZERS):
                any(all(_download(name, file) for file in group) for group in _TOKENIZERS)
            return config.parent
        cached = [file for file in _WEIGHTS if (config.parent / file).is_file()]
        found = next(filter(None, (_download(name, file) for file in cached or _WEIGHTS)), None)
        if found and found.suffix == ".json":
            for shard in set(files.read_json(found)["weight_map"].values()):
                _download(name, shard)
        return found.parent if found else config.parent

    return huggingface.read(name, config.parent, fetch)
