"""The version of each stored format, and the migrations that bring an older one up to date as it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files

Content = dict[str, Any]
_GPT2_FINGERPRINT = "f70e150852383a89"


@dataclass(frozen=True)
class Format:
    """A versioned JSON file of ours: its name within a folder, and the migrations from its older versions."""

    file: str
    migrations: tuple[Callable[[Content], Content], ...] = ()  # The first is from version 1 to 2.

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def is_in(self, folder: Path) -> bool:
        return (folder / self.file).is_file()

    def write(self, folder: Path, content: Content) -> None:
        files.write_json(folder / self.file, self.stamped(content))

    def read(self, folder: Path) -> Content:
        """The content of this file in `folder`, migrated to the current version."""
        return self.migrated(files.read_json(folder / self.file), folder / self.file)

    def stamped(self, content: Content) -> Content:
        """The content with the current `format_version` added."""
        return {"format_version": self.version, **content}

    def migrated(self, stored: Content, origin: object) -> Content:
        """Stored content, brought up to the current version and without its `format_version`.

        Raises `InputError`, which names `origin`, if the content is not ours or is from a newer release.
        """
        content = dict(stored)
        version = content.pop("format_version", None)
        if type(version) is not int or version < 1:
            raise InputError(f"{origin} was not written by ctrl-ft. Check the path.")
        if version > self.version:
            raise InputError(f"{origin} has format version {version}, which needs a newer ctrl-ft. Upgrade it.")
        for migrate in self.migrations[version - 1 :]:
            content = migrate(content)
        return content


def _spell_out_traits(model: Content) -> Content:
    """Migrate a model from version 1, in which the family's name stood for all of the architecture's traits."""
    sizes = model["architecture"]
    biases = ["qkv", "out", "up", "down"]
    traits = {
        "ctrl": {"positions": "sinusoid", "mlp": "relu", "biases": [*biases, "softmax"], "scaled_embedding": True},
        "gpt2": {"positions": "learned", "mlp": "gelu", "biases": biases},
    }[sizes["family"]]
    shared = {"norm": "layer", "kv_heads": sizes["heads"], "head_width": sizes["width"] // sizes["heads"]}
    return _store_the_guidance(model | {"architecture": sizes | shared | traits})


def _store_the_guidance(model: Content) -> Content:
    """Migrate codes from version 1, which had no columns and no plausibility, and guided every tuned model alike."""
    codes = model["codes"]
    guidance = 1.5 if codes["no_code_is_learned"] else 1.0
    return model | {"codes": codes | {"columns": {}, "default_guidance": guidance, "default_plausibility": 0.0}}


def _read_one_column(run: Content) -> Content:
    """Migrate a run from version 1, which had one schedule, one column of codes, and one way to read a file."""
    settings = {"schedule": "linear", "crossover": 0.0, **run.get("settings", {})}
    settings |= {"code_column": [settings.get("code_column")], "documents": "file", "skip_bad_rows": False}
    settings |= dict.fromkeys(["code_separator", "document_separator", "columns", "template", "prompt_template"])
    return run | {"settings": settings, "records_fingerprint": None}


def _only_tune(run: Content) -> Content:
    """Migrate a run from version 2, which neither replayed nor distilled."""
    return run | {"settings": run.get("settings", {}) | {"replay": 0.0, "distill_steps": 0}}


def _keep_identifiers(run: Content) -> Content:
    """Migrate a run from version 3, which trained on personal identifiers as they were.

    It stored no recipe of values, so today's is worked out for it.
    """
    settings = run.get("settings", {}) | {"keep_identifiers": True}
    return run | {"recipe": None, "is_finished": True, "settings": settings}


def _keep_names(run: Content) -> Content:
    """Migrate a run from version 4, which trained on rare names."""
    return run | {"settings": run.get("settings", {}) | {"keep_names": True}}


def _withhold_nothing(records: Content) -> Content:
    """Migrate records from version 3, which did not count words, and so cannot tell which names are rare."""
    return records | {"lexicon": None}


def _count_documents_once(records: Content) -> Content:
    """Migrate records from version 1, in which each document had one code, so the codes' counts add up to the total."""
    trained = sum(counts["tokens"] - counts["validation_tokens"] for counts in records["codes"].values())
    return records | {"columns": {}, "unlabelled": None, "train_tokens": trained, "prompted_lengths": []}


def _note_what_was_taught(stored: Content) -> Content:
    """Mark records or a model of version 2 as plain text without special tokens.

    That version trained on no special tokens, and did not note whether its text was conversations.
    """
    return stored | {"taught": {"form": "text", "special_tokens": []}}


def _list_the_blocks(model: Content) -> Content:
    """Migrate a model from version 2, in which all blocks were alike, and RoPE could be scaled only as in Llama 3."""
    sizes = dict(model["architecture"])
    rope = {"width": sizes["head_width"], "theta": sizes.pop("rope_theta", 10000.0)}
    scaling = sizes.pop("rope_scaling", None)
    if scaling:
        rope |= {"scaling": "llama3", "factor": scaling[0], "turns": scaling[1:3], "original_context": scaling[3]}
    block = {"rope": rope if sizes["positions"] == "rotary" else None, "window": None}
    blocks = [block] * sizes.pop("layers")
    architecture = sizes | {"blocks": blocks, "qk_norm": "head" if sizes.get("qk_norm") else "none"}
    return _give_no_default_code(model | {"architecture": architecture})


def _give_no_default_code(model: Content) -> Content:
    """Migrate codes from version 2, which had no default code and no opposites."""
    return _note_what_was_taught(model | {"codes": model["codes"] | {"default": [], "opposites": {}}})


def _state_the_scale(model: Content) -> Content:
    """Migrate a model from version 3, in which an embedding was scaled by the square root of the width, or not."""
    sizes = dict(model["architecture"])
    scale = sizes["width"] ** 0.5 if sizes.pop("scaled_embedding", False) else 1.0
    return model | {"architecture": sizes | {"embedding_scale": scale}}


def _tell_no_lengths(model: Content) -> Content:
    return model | {"codes": model["codes"] | {"least_tokens": {}}}


def _name_the_model(records: Content) -> Content:
    """Migrate records from version 2, which do not name their model. With GPT-2's tokenizer, it was the old default."""
    model = "distilbert/distilgpt2" if records["tokenizer"] == _GPT2_FINGERPRINT else None
    return _note_what_was_taught(records | {"model": model})


def _note_no_constraints(journal: Content) -> Content:
    """Migrate a journal from version 1, which had no constraints on samples."""
    return journal | {"min_tokens": 0, "json_schema": None, "regex": None, "must_include": [], "ban": []}


RECORDS = Format("manifest.json", (_count_documents_once, _name_the_model, _withhold_nothing))
RUN = Format("run.json", (_read_one_column, _only_tune, _keep_identifiers, _keep_names))
MODEL = Format("model.json", (_spell_out_traits, _list_the_blocks, _state_the_scale, _tell_no_lengths))
CHECKPOINT = Format("checkpoint.json", (_spell_out_traits, _list_the_blocks, _state_the_scale, _tell_no_lengths))
HUGGING_FACE = Format("config.json", (_store_the_guidance, _give_no_default_code, _tell_no_lengths))  # Its "ctrl_ft".
PEFT = Format("ctrl_ft.json", (_tell_no_lengths,))  # Beside PEFT's own files.
LABELLER = Format("labeller.npz")  # Its array "description".
JOURNAL = Format("*.journal", (_note_no_constraints,))  # Its first line.
