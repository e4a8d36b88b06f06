"""What lies behind a tuned model: its run, its records, and those of the tuned models that it started from."""

import contextlib
from pathlib import Path

from ctrl_ft.data.records import Records
from ctrl_ft.messages.errors import InputError
from ctrl_ft.training.run import Run
from ctrl_ft.weights.opening import open_base, run_folder_of
from ctrl_ft.weights.pretrained import Pretrained


def run_of(model: Pretrained) -> Run | None:
    path = run_folder_of(model)
    return Run(path) if path else None


def record_paths(model: Pretrained) -> list[Path]:
    """What the model's run was trained on, as far as it is still there."""
    if (run := run_of(model)) is None:
        return []
    paths = [run.records] if run.records.exists() else list(map(Path, run.read()["settings"]["records"]))
    return paths if all(path.exists() for path in paths) else []


def records_by_code(model: Pretrained) -> dict[str, Records]:
    """For each of the model's codes whose text can still be found, the latest records that hold it."""
    found: dict[str, Records] = {}
    with contextlib.suppress(InputError):  # An earlier run has been moved or deleted.
        while paths := record_paths(model):
            records = Records(paths[0])
            records.require_tokenizer(model.tokenizer, model.name)
            found = dict.fromkeys(records.codes, records) | found
            if not Path(model.history["base"]).is_absolute():
                break
            model = open_base(model.history)
    return found
