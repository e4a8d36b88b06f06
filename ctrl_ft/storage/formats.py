"""The version of each stored format, and the migrations that bring an older one up to date as it is read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ctrl_ft.messages.errors import InputError
from ctrl_ft.storage import files

Content = dict[str, Any]


@dataclass(frozen=True)
class Format:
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
        return self.migrated(files.read_json(folder / self.file), folder / self.file)

    def stamped(self, content: Content) -> Content:
        return {"format_version": self.version, **content}

    def migrated(self, stored: Content, origin: object) -> Content:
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
    """In version 1, the family's name stood for all of them."""
    sizes, biases = model["architecture"], ["qkv", "out", "up", "down"]
    traits = {
        "ctrl": {"positions": "sinusoid", "mlp": "relu", "biases": [*biases, "softmax"], "scaled_embedding": True},
        "gpt2": {"positions": "learned", "mlp": "gelu", "biases": biases},
    }[sizes["family"]]
    shared = {"norm": "layer", "kv_heads": sizes["heads"], "head_width": sizes["width"] // sizes["heads"]}
    return _store_the_guidance(model | {"architecture": sizes | shared | traits})


def _store_the_guidance(model: Content) -> Content:
    """Version 1 had no columns and no floor on plausibility, and guided every tuned model alike."""
    codes = model["codes"]
    guidance = 1.5 if codes["no_code_is_learned"] else 1.0
    return model | {"codes": codes | {"columns": {}, "default_guidance": guidance, "default_plausibility": 0.0}}


def _read_one_column(run: Content) -> Content:
    """Version 1 had one schedule, one column of codes, and one way to read a file."""
    settings = {"schedule": "linear", "crossover": 0.0, **run.get("settings", {})}
    settings |= {"code_column": [settings.get("code_column")], "documents": "file", "skip_bad_rows": False}
    settings |= dict.fromkeys(["code_separator", "document_separator", "columns", "template", "prompt_template"])
    return run | {"settings": settings, "records_fingerprint": None}


def _only_tune(run: Content) -> Content:
    """Version 2 neither replayed nor distilled."""
    return run | {"settings": run.get("settings", {}) | {"replay": 0.0, "distill_steps": 0}}


def _keep_identifiers(run: Content) -> Content:
    """Version 3 learned them as they were. It stored no recipe of values, so today's is worked out for it."""
    return run | {"recipe": None, "is_finished": True, "settings": run.get("settings", {}) | {"keep_identifiers": True}}


def _keep_names(run: Content) -> Content:
    """Version 4 learned rare names."""
    return run | {"settings": run.get("settings", {}) | {"keep_names": True}}


def _withhold_nothing(records: Content) -> Content:
    """Version 3 did not count words, so it cannot tell which names are rare."""
    return records | {"lexicon": None}


def _count_documents_once(records: Content) -> Content:
    """In version 1, each had one code."""
    trained = sum(counts["tokens"] - counts["validation_tokens"] for counts in records["codes"].values())
    return records | {"columns": {}, "unlabelled": None, "train_tokens": trained, "prompted_lengths": []}


def _note_what_was_taught(stored: Content) -> Content:
    """Version 2 taught no special tokens, and did not note whether its text was conversations."""
    return stored | {"taught": {"form": "text", "special_tokens": []}}


def _list_the_blocks(model: Content) -> Content:
    """In version 2 all blocks were alike, and rotary positions could be stretched only as Llama 3 does it."""
    sizes = dict(model["architecture"])
    rope = {"width": sizes["head_width"], "theta": sizes.pop("rope_theta", 10000.0)}
    if scaling := sizes.pop("rope_scaling", None):
        rope |= {"scaling": "llama3", "factor": scaling[0], "turns": scaling[1:3], "original_context": scaling[3]}
    blocks = [{"rope": rope if sizes["positions"] == "rotary" else None, "window": None}] * sizes.pop("layers")
    architecture = sizes | {"blocks": blocks, "qk_norm": "head" if sizes.get("qk_norm") else "none"}
    return _give_no_default_code(model | {"architecture": architecture})


def _give_no_default_code(model: Content) -> Content:
    return _note_what_was_taught(model | {"codes": model["codes"] | {"default": [], "opposites": {}}})


def _state_the_scale(model: Content) -> Content:
    """In version 3 an embedding was scaled by the square root of the width, or not at all."""
    sizes = dict(model["architecture"])
    scale = sizes["width"] ** 0.5 if sizes.pop("scaled_embedding", False) else 1.0
    return model | {"architecture": sizes | {"embedding_scale": scale}}


def _name_the_model(records: Content) -> Content:
    """Records of version 2 do not name theirs. With GPT-2's tokenizer it was the default of the time."""
    model = "distilbert/distilgpt2" if records["tokenizer"] == "f70e150852383a89" else None
    return _note_what_was_taught(records | {"model": model})


def _note_no_constraints(journal: Content) -> Content:
    return journal | {"min_tokens": 0, "json_schema": None, "regex": None, "must_include": [], "ban": []}


RECORDS = Format("manifest.json", (_count_documents_once, _name_the_model, _withhold_nothing))
RUN = Format("run.json", (_read_one_column, _only_tune, _keep_identifiers, _keep_names))
MODEL = Format("model.json", (_spell_out_traits, _list_the_blocks, _state_the_scale))
CHECKPOINT = Format("checkpoint.json", (_spell_out_traits, _list_the_blocks, _state_the_scale))
HUGGING_FACE = Format("config.json", (_store_the_guidance, _give_no_default_code))  # Its entry "ctrl_ft".
PEFT = Format("ctrl_ft.json")  # Beside PEFT's own files.
JOURNAL = Format("*.journal", (_note_no_constraints,))  # Its first line.
