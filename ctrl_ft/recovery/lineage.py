"""What lies behind a tuned model: its run, its records, and those of the tuned models that it started from."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ctrl_ft.data.records.store import Records
from ctrl_ft.messages.errors import InputError
from ctrl_ft.recovery.run import Run
from ctrl_ft.storage import formats
from ctrl_ft.weights.opening import open_base, run_folder_of
from ctrl_ft.weights.pretrained import Pretrained


class Lineage(NamedTuple):
    records: list[Records]  # The latest first.
    missing: tuple[str | None, ...] = ()  # For each run whose records were not found, their fingerprint if it is known.

    @property
    def is_whole(self) -> bool:
        """Whether these are all that the model was ever tuned on."""
        return not self.missing

    @property
    def by_code(self) -> dict[str, Records]:
        """For each code whose text was found, the latest records that hold it."""
        return {code: records for records in reversed(self.records) for code in records.codes}

    def with_given(self, given: Sequence[Records], model: Pretrained) -> "Lineage":
        """Records that a user names stand for missing ones that had their fingerprint.

        Where that is not known, they do if together they have every code.
        """
        distinct = {records.fingerprint: records for records in (*given, *self.records)}
        joined = Lineage(list(distinct.values()))
        found = {*distinct, *[None] * (bool(given) and joined.by_code.keys() >= {*model.tuned_codes})}
        return joined._replace(missing=tuple(each for each in self.missing if each not in found))


def run_of(model: Pretrained) -> Run | None:
    path = run_folder_of(model)
    return Run(path) if path else None


def _fingerprint_of(model: Pretrained) -> str | None:
    """Of the records of its last run."""
    stored = run.read() if (run := run_of(model)) else model.history
    return stored.get("records_fingerprint")


def records_of(model: Pretrained) -> Records | None:
    """What the model's run was trained on, if that is still there and has not been built anew from other text."""
    if (run := run_of(model)) is None:
        return None
    stored = run.read()
    paths = [run.records] if run.records.exists() else list(map(Path, stored["settings"]["records"]))
    if len(paths) != 1 or not formats.RECORDS.is_in(paths[0]):
        return None
    records, expected = Records(paths[0]), stored["records_fingerprint"]
    is_the_same = records.fingerprint == (expected or stored["data_fingerprint"]) or (
        not expected and paths == [run.records]
    )
    return records if is_the_same else None


def trace(model: Pretrained) -> Lineage:
    """Go back from run to run, up to a model that was never tuned, or to one that has been moved or deleted."""
    found, missing = list[Records](), list[str | None]()
    try:
        while model.history or model.tuned_codes:
            if records := records_of(model):
                records.require_tokenizer(model.tokenizer, model.name)
                found.append(records)
            else:
                missing.append(_fingerprint_of(model))
            if not model.history or not model.history.get("base_was_tuned", Path(model.history["base"]).is_absolute()):
                break
            model = open_base(model.history)
    except InputError:
        missing.append(None)
    return Lineage(found, tuple(missing))
