"""Open models by name from the Hugging Face hub. The cache is tried first, so a cached model needs no network."""

import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import filelock
import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.storage import files, formats
from ctrl_ft.tokenizers.loading import LAYOUTS
from ctrl_ft.weights import huggingface
from ctrl_ft.weights.pretrained import Pretrained

# In order of preference. A model needs only one of them.
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_TOKENIZER = ("generation_config.json", "tokenizer_config.json", "tokenizer.json", "chat_template.jinja")
# The files of each other part of a model. Any of them may be absent.
_OPTIONAL = {
    "tokenizer": _TOKENIZER,
    "rows": [huggingface.ORIGINAL_ROWS],
    "card": ["README.md"],
    "labeller": [formats.LABELLER.file],
}
_SHA256_DIGITS = 64


class Unreachable(InputError):
    """The hub gave no answer about a file, so it may or may not exist."""


def _is_sha256(etag: str) -> bool:
    return etag.isalnum() and len(etag) == _SHA256_DIGITS


def _was_answered_with_404(error: Exception) -> bool:
    response = getattr(error, "response", getattr(error.__cause__, "response", None))
    return response is not None and response.status_code == 404


def _cache_of(snapshot: Path) -> Path:
    """A repository's folder in the cache, given that of one commit: `CACHE/snapshots/COMMIT`."""
    return snapshot.parents[1]


def _record_as_absent(file: str, snapshot: Path) -> None:
    """Note in the cache that a commit has no such file, so that this is known offline.

    huggingface_hub notes it only if the hub's answer names the commit.
    """
    with contextlib.suppress(OSError):
        absent = _cache_of(snapshot) / ".no_exist" / snapshot.name
        absent.mkdir(parents=True, exist_ok=True)
        (absent / file).touch()


def _has_files(snapshot: Path, names: Iterable[str]) -> bool:
    return all((snapshot / name).is_file() for name in names)


@dataclass(frozen=True)
class _Repository:
    """A model's repository on the hub, at one revision."""

    name: str
    revision: str | None

    def _fetch_resuming(self, file: str, cache: Path) -> None:
        """Download a large file into the cache's blobs, going on from any earlier partial download.

        huggingface_hub's own download drops what it has received if it fails.
        """
        url = huggingface_hub.hf_hub_url(self.name, file, revision=self.revision)
        metadata = huggingface_hub.get_hf_file_metadata(url)
        if not (metadata.etag and _is_sha256(metadata.etag) and metadata.size):
            return
        blob = cache / "blobs" / metadata.etag
        partial = blob.with_suffix(".partial")
        with filelock.FileLock(blob.with_suffix(".lock")):
            if blob.exists():
                return
            with partial.open("ab") as stream:
                headers = build_hf_headers()
                http_get(url, stream, resume_size=stream.tell(), headers=headers, expected_size=metadata.size)
            if files.checksum(partial) != metadata.etag:
                partial.unlink()
                raise OSError("it arrived damaged")
            partial.rename(blob)

    def download(self, file: str, cache: Path | None = None) -> Path | None:
        """Download a file unless it is cached. Return its path in the cache, or None if the model has no such file.

        With `cache`, the repository's folder in the cache, an interrupted download can be resumed.
        """
        try:
            cached = huggingface_hub.try_to_load_from_cache(self.name, file, revision=self.revision)
            if cached is not None:
                return Path(cached) if isinstance(cached, str) else None
            if cache:
                # `hf_hub_download` meets the same errors, and they are explained then.
                with contextlib.suppress(errors.HfHubHTTPError, errors.OfflineModeIsEnabled):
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
            if file != "config.json" and _was_answered_with_404(error):
                return None  # A mirror leaves out the header by which the library knows a missing file.
            raise Unreachable(
                f"The model {self.name} is not a folder here, is not in the cache, and could not be fetched from the "
                "hub. Check the name and the network. To try ctrl-ft with no download, pass "
                f"{flag('config', 'configs/tiny.toml')} or {flag('model', 'scratch')}."
            ) from None
        except Exception as error:  # The library's HTTP client, and so its errors, differ from release to release.
            why = str(error).partition("\n")[0][:200] or type(error).__name__
            raise Error(f"The download of {self.name}/{file} broke off ({why}). The same command resumes it.") from None
        raise InputError(f"The model {self.name} {problem}.")

    def _fetch_if_it_exists(self, file: str, snapshot: Path) -> None:
        try:
            if self.download(file) is None:
                _record_as_absent(file, snapshot)
        except Unreachable:
            if not self._is_complete(snapshot):
                raise InputError(
                    f"The cache lacks {file} of {self.name}, and the hub did not say whether there is one. Try again "
                    f"when the hub can be reached. If the model has no such file, you can pass {snapshot} as the model."
                ) from None

    def _is_complete(self, snapshot: Path) -> bool:
        """Whether a cached model can be taken as complete, though the cache does not list the files that it lacks.

        That holds for a download of the whole repository, which alone brings .gitattributes. It also holds for weights
        with no record of the tokenizer's first file: we ask for that before the weights, so they are from a release
        that did not ask.
        """
        was_asked = huggingface_hub.try_to_load_from_cache(self.name, _TOKENIZER[0], revision=self.revision) is not None
        has_weights = any((snapshot / file).is_file() for file in _WEIGHTS)
        is_whole_repository = (snapshot / ".gitattributes").is_file()
        return has_weights and (is_whole_repository or not was_asked)

    def _fetch_weights(self, snapshot: Path) -> None:
        """Download the weights, whole or in shards, in the format that is cached or else the first that exists."""
        cache = _cache_of(snapshot)
        cached = [file for file in _WEIGHTS if (snapshot / file).is_file()]
        if not cached:
            self.fetch("tokenizer", snapshot)  # First, as `_is_complete` assumes.
        for file in cached or _WEIGHTS:
            found = self.download(file, cache)
            if found is None:
                continue
            if found.suffix == ".json":
                shard_of = files.read_json(found)["weight_map"]
                for shard in sorted(set(shard_of.values())):
                    self.download(shard, cache)
            return

    def _fetch_vocabulary(self, snapshot: Path) -> None:
        """Download the tokenizer in the first older layout that the model has, unless some layout is cached."""
        if any(_has_files(snapshot, layout) for layout in LAYOUTS):
            return
        for layout in LAYOUTS[1:]:
            if all(self.download(file) for file in layout):
                return

    def fetch(self, part: str, snapshot: Path) -> Path:
        """Download a model's "weights" or one of its optional parts into its folder in the cache, and return that."""
        if part == "weights":
            self._fetch_weights(snapshot)
            return snapshot
        for file in _OPTIONAL[part]:
            self._fetch_if_it_exists(file, snapshot)
        if part == "tokenizer":
            self._fetch_vocabulary(snapshot)
        return snapshot


def is_cached(name: str) -> bool:
    """Whether the cache holds the weights of a model that has them in one safetensors file."""
    return isinstance(huggingface_hub.try_to_load_from_cache(name, _WEIGHTS[0]), str)


def download(name: str, file: str) -> Path | None:
    """Download one file of `owner/name` or `owner/name@revision`, unless it is cached. None if it has no such file."""
    repository, _, revision = name.partition("@")
    return _Repository(repository, revision or None).download(file)


def read(name: str, commit: str | None = None) -> Pretrained:
    """Open the hub's model `owner/name` or `owner/name@revision`. `commit` overrides the revision.

    Only config.json is downloaded now, and each other part when it is first needed.
    """
    repository, _, revision = name.partition("@")
    config = _Repository(repository, commit or revision or None).download("config.json")
    if config is None:
        raise InputError(f"The model {name} has no config.json, so it is not in a layout that ctrl-ft reads.")
    snapshot = config.parent
    pinned = _Repository(repository, snapshot.name)  # So that all of its files are of one commit.
    model = huggingface.read(name, snapshot, lambda part: pinned.fetch(part, snapshot))
    return dataclasses.replace(model, commit=pinned.revision)
