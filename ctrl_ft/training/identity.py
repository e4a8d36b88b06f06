"""What makes two commands the same run: the settings that change its result, its text and its base model."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from ctrl_ft.data import sources
from ctrl_ft.data.records import MANIFEST, Records
from ctrl_ft.data.sources import Source
from ctrl_ft.messages.errors import InputError
from ctrl_ft.settings import config
from ctrl_ft.training.run import Run
from ctrl_ft.weights.pretrained import Pretrained

# Settings that change what a run computes. Devices, precision and memory do not, and may differ when it resumes.
MEANING = """
batch_size sequence_len seed method lora_rank quantize optimizer learning_rate warmup_steps weight_decay clip_norm
dropout code_tokens code_learning_rate no_code_share contrast balance family layers width heads context
text_column code_column prompt_column code_case validation_fraction
""".split()  # noqa: SIM905


def stored_data(settings: config.Train) -> Path | None:
    """The one folder of records that is used where it lies, if that is what was given."""
    path = Path(settings.records[0]) if len(settings.records) == 1 else None
    return None if path is None or path.is_file() else path


def data_fingerprint(settings: config.Train, inputs: Sequence[Source]) -> str:
    if stored := stored_data(settings):
        return str(Records(stored).manifest["fingerprint"])
    paths = [path / MANIFEST if path.is_dir() else path for path in map(Path, settings.records)]
    for path in paths:
        if not path.is_file():
            raise InputError(f"{path} does not exist. Pass a folder that build_records wrote, or a .tfrecords file.")
    return sources.signature([*inputs, *(Source(path, None, False) for path in paths)])


def inherit(run: Run, settings: config.Train, data: str, base: Pretrained) -> config.Train:
    """For a run under way: fill the open settings as it did, and refuse any that would change its meaning."""
    stored = run.read()
    earlier = stored["settings"]
    open_ones = [name for name in (*MEANING, "steps") if getattr(settings, name) is None and name != "prompt_column"]
    settings = dataclasses.replace(settings, **{name: earlier[name] for name in open_ones})
    was = {f"--{name}": earlier[name] for name in MEANING}
    now = {f"--{name}": getattr(settings, name) for name in MEANING}
    if data != stored["data_fingerprint"]:
        was["the text"], now["the text"] = f"fingerprint {stored['data_fingerprint']}", f"{data} (--input or --records)"
    run.require_same(was, now)
    if base.fingerprint != stored["base_fingerprint"]:
        run.require_same(
            {"--model": f"{earlier['model']} ({stored['base_fingerprint']})"},
            {"--model": f"{base.name} ({base.fingerprint})"},
        )
    return settings
