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
    """The records that a model was tuned on, over all the runs that led to it."""

    records: list[Records]  # The latest first.
    missing: tuple[str | None, ...] = ()  # For each run whose records were not found, their fingerprint if it is known.

    @property
    def is_whole(self) -> bool:
        """Whether the records of every run behind the model were found."""
        return not self.missing

    @property
    def by_code(self) -> dict[str, Records]:
        """For each code whose text was found, the latest records that hold it."""
        return {code: records for records in reversed(self.records) for code in records.codes}

    def with_given(self, given: Sequence[Records], model: Pretrained) -> "Lineage":
        """This lineage, plus records that the user has named. They replace missing ones with the same fingerprint.

        Missing records whose fingerprint is not known count as found if the records now have all the model's codes.
        """
        distinct = {records.fingerprint: records for records in (*given, *self.records)}
        joined = Lineage(list(distinct.values()))
        found: set[str | None] = set(distinct)
        if given and joined.by_code.keys() >= set(model.tuned_codes):
            found.add(None)
        return joined._replace(missing=tuple(each for each in self.missing if each not in found))


def run_of(model: Pretrained) -> Run | None:
    """The run whose folder holds this model, if there is one."""
    path = run_folder_of(model)
    return Run(path) if path else None


def _records_fingerprint(model: Pretrained) -> str | None:
    """The fingerprint of the records that the model was last tuned on, if it is known."""
    run = run_of(model)
    stored = run.read() if run else model.history
    return stored.get("records_fingerprint")


def records_of(model: Pretrained) -> Records | None:
    """The records that the model's run trained on. None if they are gone, or were built anew from other text."""
    run = run_of(model)
    if run is None:
        return None
    stored = run.read()
    paths = [run.records] if run.records.exists() else list(map(Path, stored["settings"]["records"]))
    if len(paths) != 1 or not formats.RECORDS.is_in(paths[0]):
        return None
    records = Records(paths[0])
    expected = stored["records_fingerprint"]
    if expected:
        is_the_same = records.fingerprint == expected
    else:
        is_the_same = records.fingerprint == stored["data_fingerprint"] or paths == [run.records]
    return records if is_the_same else None


def _has_tuned_base(model: Pretrained) -> bool:
    """Whether the model was tuned from another tuned model. If its history does not say, a local base may be one."""
    if not model.history:
        return False
    is_local = Path(model.history["base"]).is_absolute()
    return bool(model.history.get("base_was_tuned", is_local))


def trace(model: Pretrained) -> Lineage:
    """Find the records of each run behind a model, back to a base that was never tuned, or is no longer there."""
    found: list[Records] = []
    missing: list[str | None] = []
    try:
        while model.history or model.tuned_codes:
            if records := records_of(model):
                records.require_tokenizer(model.tokenizer, model.name)
                found.append(records)
            else:
                missing.append(_records_fingerprint(model))
            if not _has_tuned_base(model):
                break
            model = open_base(model.history)
    except InputError:
        missing.append(None)
    return Lineage(found, tuple(missing))
