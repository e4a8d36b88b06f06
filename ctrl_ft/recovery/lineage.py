"""What lies behind a tuned model: its run, its records, and those of the tuned models that it started from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ctrl_ft.data.records.store import Records
from ctrl_ft.messages.errors import InputError
from ctrl_ft.recovery.run import Run
from ctrl_ft.weights.opening import open_base, run_folder_of
from ctrl_ft.weights.pretrained import Pretrained


class Lineage(NamedTuple):
    records: list[Records]  # The latest first.
    is_whole: bool  # Whether these are all that the model was ever tuned on.

    @property
    def by_code(self) -> dict[str, Records]:
        """For each code whose text was found, the latest records that hold it."""
        return {code: records for records in reversed(self.records) for code in records.codes}

    def with_given(self, given: Sequence[Records], model: Pretrained) -> "Lineage":
        """Records that a user names stand for those that were not found, if together they have every code."""
        distinct = {records.fingerprint: records for records in (*given, *self.records)}
        joined = Lineage(list(distinct.values()), self.is_whole)
        return joined._replace(
            is_whole=self.is_whole or (bool(given) and joined.by_code.keys() >= {*model.tuned_codes})
        )


def run_of(model: Pretrained) -> Run | None:
    path = run_folder_of(model)
    return Run(path) if path else None


def record_paths(model: Pretrained) -> list[Path]:
    """What the model's run was trained on, as far as it is still there."""
    if (run := run_of(model)) is None:
        return []
    paths = [run.records] if run.records.exists() else list(map(Path, run.read()["settings"]["records"]))
    return paths if all(path.exists() for path in paths) else []


def trace(model: Pretrained) -> Lineage:
    """Go back from run to run, up to a model that was never tuned, or to one that has been moved or deleted."""
    found: list[Records] = []
    try:
        while model.history or model.tuned_codes:
            if not (paths := record_paths(model)):
                return Lineage(found, is_whole=False)
            records = Records(paths[0])
            records.require_tokenizer(model.tokenizer, model.name)
            found.append(records)
            if not model.history.get("base_was_tuned", Path(model.history["base"]).is_absolute()):
                break
            model = open_base(model.history)
    except InputError:
        return Lineage(found, is_whole=False)
    return Lineage(found, is_whole=True)
