"""The records of a run: built at its start, and compared with the input whenever it resumes."""

import functools
import shutil
import tempfile
from pathlib import Path

from ctrl_ft.data.reading import passages, sources
from ctrl_ft.data.reading.labels import Labels
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.records import builder, importing
from ctrl_ft.data.records.store import Records
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.recovery import identity
from ctrl_ft.recovery.run import Run
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ReadingSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.weights import default_bases
from ctrl_ft.weights.pretrained import Pretrained


class RunData:
    """Where a run's records are (`folder`), and what identifies the input files that they come from (`signature`).

    Making one checks the paths, and reads no text. `build_or_check` does that.
    """

    def __init__(self, run: Run, settings: config.Train) -> None:
        if run.is_under_way:
            settings = identity.with_stored_privacy(run, settings)
        self._run = run
        self._settings = settings
        self._paths = list(map(Path, settings.records))
        self._inputs = sources.find(settings.input, settings)
        self._held_out = sources.find(settings.validation_input, settings)
        is_one_folder = len(self._paths) == 1 and not self._inputs and not self._paths[0].is_file()
        self.folder = self._paths[0] if is_one_folder else run.records  # One folder of records is used where it lies.
        self.signature = Records(self.folder).fingerprint if is_one_folder else self._signature()

    def _signature(self) -> str | None:
        """A signature of all input files, or None if one has none. While it stays equal, no text is read again."""
        record_files = [path / formats.RECORDS.file if path.is_dir() else path for path in self._paths]
        missing = [path for path in record_files if not path.is_file()]
        if missing:
            raise InputError(
                f"{missing[0]} does not exist. Pass a folder that build_records wrote, or a .tfrecords file."
            )
        training = [*self._inputs, *(Source(path, None, False) for path in record_files)]
        parts = [sources.signature(group) for group in (training, self._held_out) if group]
        return None if None in parts else "+".join(map(str, parts))

    def is_for_chat(self) -> bool:
        """Whether the text needs a chat model: records that were built for one, or input that begins with a chat."""
        for path in filter(Path.is_dir, self._paths):
            return default_bases.is_for_chat(Records(path).manifest["model"] or "")
        self._inputs = [sources.rereadable(source, Path(self._copies.name)) for source in self._inputs]
        tables = [source for source in self._inputs if source.is_table is not False]
        with console.silenced():
            first = next(passages.read(tables, self._settings, Labels(self._settings)), None)
        return first is not None and first.conversation is not None

    @functools.cached_property
    def _copies(self) -> tempfile.TemporaryDirectory[str]:
        """A folder for copies of input that can be read only once. It is removed with this object."""
        return tempfile.TemporaryDirectory()

    def _build(self, base: Pretrained, output: Path) -> Records:
        """Write one folder of records at `output`, from the input text and any records that were given."""
        settings = self._settings
        if not self._paths:
            return builder.build(self._inputs, self._held_out, settings, base.tokenizer, output, base.name)
        with tempfile.TemporaryDirectory(dir=self._run.path, prefix=".") as temporary:
            paths = self._paths
            if self._inputs:
                built = Path(temporary, "records")
                builder.build(self._inputs, self._held_out, settings, base.tokenizer, built, base.name)
                paths = [built, *paths]
            return importing.gather(paths, base.tokenizer, base.name, settings.validation_fraction, output)

    def _warn_of_personal_data(self, records: Records) -> None:
        """Warn if records that were built earlier would let the model learn identifiers or names unasked."""
        if "has_stand_ins" not in records.manifest and not self._settings.keep_identifiers:
            console.warn(
                f"{self.folder} was built before e-mail addresses and such were replaced, so the model can learn any "
                "that it holds. Build it again from its text, or pass --keep_identifiers."
            )
        elif not records.lexicon and not self._settings.keep_names:
            console.warn(
                f"{self.folder} was built with --keep_names or by an earlier release, so the model can learn any name "
                "that it holds. Build it again from its text, or pass --keep_names."
            )

    def _begin(self, base: Pretrained) -> None:
        """Build the records of a new run, unless it uses a folder of them where that lies."""
        run = self._run
        is_own = self.folder == run.records
        leftovers = [run.records, run.replay] if is_own else [run.replay]  # Of a start that reached no checkpoint.
        for folder in filter(Path.exists, leftovers):
            files.remove_folder(folder)
        if is_own:
            builder.preview(self._build(base, run.records), base.tokenizer)
        records = Records(self.folder)
        records.require_tokenizer(base.tokenizer, base.name)
        if not is_own:
            self._warn_of_personal_data(records)

    def _rebuilds_the_same(self, base: Pretrained, expected: str | None) -> bool:
        """Whether building the input again gives the run's records. If those are gone, an equal build restores them."""
        own = self._run.records
        again = self._run.path / "records-again"
        shutil.rmtree(again, ignore_errors=True)
        try:
            rebuilt = self._build(base, again)
            if own.exists():
                return rebuilt.has_same_text_as(Records(own))
            if rebuilt.fingerprint != expected:
                return False
            again.rename(own)
            return True
        finally:
            shutil.rmtree(again, ignore_errors=True)

    def _require_the_same_text(self, base: Pretrained) -> None:
        """Raise unless the input is the text that the run under way was trained on."""
        run = self._run
        stored = run.read()
        if stored.get("replayed") and not run.replay.exists():
            raise InputError(f"{run.replay} is gone, and the run cannot go on without it. Restore it from a copy.")
        was = vars(ReadingSpec.of(stored["settings"]))
        now = vars(ReadingSpec.of(vars(self._settings)))
        changes = identity.changed_options(was, now)
        has_same_files = self.signature and self.signature == stored["data_fingerprint"]
        if has_same_files and not changes and self.folder.exists():
            return
        expected = stored["records_fingerprint"] or None
        if not expected and run.records.exists():
            expected = Records(run.records).fingerprint
        if self.folder == run.records:
            is_the_same = self._rebuilds_the_same(base, expected)
        else:
            is_the_same = self.signature in (expected, stored["data_fingerprint"])
        if not is_the_same:
            differences = "; ".join([*changes, "the text that is read is not what it was trained on"])
            raise InputError(
                f"{run.path} holds a run with other settings: {differences} ({flag('input')}, "
                f"{flag('validation_input')} or {flag('records')}). To resume it, go back to that, or pass "
                f"{flag('records', str(run.records))} in its place. For a new run, choose another {flag('output')}."
            )

    def build_or_check(self, base: Pretrained) -> None:
        """Make sure that `folder` holds the run's records. Raises if a run under way was given other text."""
        if self._run.has_progress:
            self._require_the_same_text(base)
        else:
            self._begin(base)
