"""Models by name from the Hugging Face hub. The cache is tried first, so a cached model needs no network."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path

import filelock
import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.storage import files
from ctrl_ft.tokenizers.loading import LAYOUTS
from ctrl_ft.weights import huggingface
from ctrl_ft.weights.pretrained import Pretrained

_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZER = "generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja"
_OPTIONAL = {"tokenizer": _TOKENIZER, "rows": [huggingface.ORIGINAL_ROWS], "card": ["README.md"]}
_SHA256_DIGITS = 64


class _Unreachable(InputError):
    """The hub gave no answer about a file, so it may or may not exist."""


@dataclass(frozen=True)
class _Repository:
    name: str
    revision: str | None

    def _fetch_resuming(self, file: str, cache: Path) -> None:
        """Put a large file among the cache's blobs. The library's own download would drop what it got if it failed."""
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)
        about = huggingface_hub.get_hf_file_metadata(url)
        if not (about.etag and about.etag.isalnum() and len(about.etag) == _SHA256_DIGITS and about.size):
            return
        blob = cache / "blobs" / about.etag
        partial = blob.with_suffix(".partial")
        with filelock.FileLock(blob.with_suffix(".lock")):
            if blob.exists():
                return
            with partial.open("ab") as held:
                http_get(url, held, resume_size=held.tell(), headers=build_hf_headers(), expected_size=about.size)
            if files.checksum(partial) != about.etag:
                partial.unlink()
                raise OSError("it arrived damaged")
            partial.rename(blob)

    def download(self, file: str, cache: Path | None = None) -> Path | None:
        """The file's place in the cache, or None if the model has no such file. With `cache`, it can be resumed."""
        try:
            cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            if cache:
                with contextlib.suppress(errors.HfHubHTTPError, errors.OfflineModeIsEnabled):  # Explained below.
                    self._fetch_resuming(file, cache)
            return Path(huggingface_hub.hf_hub_download(self.name, file, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            problem = "is gated. Accept its terms on its page on the hub, then run `hf auth login`"
        except errors.RevisionNotFoundError:
            problem = f"has no revision {self.revision!r}. Check the branch, tag or commit"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            problem = "is neither a folder here nor a model on the hub. Check the name, or run `hf auth login`"
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            answer = getattr(error, "response", getattr(error.__cause__, "response", None))
            if file != "config.json" and answer is not None and answer.status_code == 404:
                return None  # A mirror leaves out the header by which the library knows a missing file.
            raise _Unreachable(
                f"The model {self.name} is not a folder here, is not in the cache, and could not be fetched from the "
                "hub. Check the name and the network. To try ctrl-ft with no download, pass --config "
                "configs/tiny.toml or --model scratch."
            ) from None
        except Exception as error:  # The library's HTTP client, and so its errors, differ from release to release.
            why = str(error).partition("\n")[0][:200] or type(error).__name__
            raise Error(f"The download of {self.name}/{file} broke off ({why}). The same command resumes it.") from None
        raise InputError(f"The model {self.name} {problem}.")

    def _fetch_if_it_exists(self, file: str, folder: Path) -> None:
        try:
            if self.download(file) is None:
                # So that it is known offline. The library notes this only if the answer names the commit.
                with contextlib.suppress(OSError):
                    (absent := folder.parents[1] / ".no_exist" / folder.name).mkdir(parents=True, exist_ok=True)
                    (absent / file).touch()
        except _Unreachable:
            if not self._is_whole(folder):
                raise InputError(
                    f"The cache lacks {file} of {self.name}, and the hub did not say whether there is one. Try again "
                    f"when the hub can be reached. If the model has no such file, you can pass {folder} as the model."
                ) from None

    def _is_whole(self, folder: Path) -> bool:
        """Whether it was fetched in a way that notes no absent files.

        Only a download of the whole repository brings .gitattributes. And since we ask for the tokenizer first,
        weights with no word of its first file are from a release that did not ask.
        """
        was_asked = huggingface_hub.try_to_load_from_cache(self.name, _TOKENIZER[0], revision=self.revision) is not None
        has_weights = any((folder / file).is_file() for file in _WEIGHTS)
        return has_weights and ((folder / ".gitattributes").is_file() or not was_asked)

    def fetch(self, part: str, folder: Path) -> Path:
        """Download a part of the model into its `folder` in the cache."""
        if part == "weights":
            cached = [file for file in _WEIGHTS if (folder / file).is_file()]
            if not cached:
                self.fetch("tokenizer", folder)
            found = next(filter(None, (self.download(file, folder.parents[1]) for file in cached or _WEIGHTS)), None)
            if found and found.suffix == ".json":
                for shard in sorted(set(files.read_json(found)["weight_map"].values())):
                    self.download(shard, folder.parents[1])
            return folder
        for file in _OPTIONAL[part]:
            self._fetch_if_it_exists(file, folder)
        if part == "tokenizer" and not any(all((folder / file).is_file() for file in each) for each in LAYOUTS):
            any(all(map(self.download, layout)) for layout in LAYOUTS[1:])
        return folder


def read(name: str, commit: str | None = None) -> Pretrained:
    """`commit` takes the place of any revision in the name."""
    repository, _, revision = name.partition("@")
    config = _Repository(repository, commit or revision or None).download("config.json")
    if config is None:
        raise InputError(f"The model {name} has no config.json, so it is not in a layout that ctrl-ft reads.")
    pinned = _Repository(repository, config.parent.name)  # So that all of its files are of one commit.
    model = huggingface.read(name, config.parent, lambda part: pinned.fetch(part, config.parent))
    return dataclasses.replace(model, commit=pinned.revision)
