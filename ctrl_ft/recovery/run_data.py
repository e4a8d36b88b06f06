"""The records of a run: made at its start, and held against the input whenever it goes on."""

import shutil
import tempfile
from pathlib import Path

from ctrl_ft.data.reading import sources
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.records import builder, importing
from ctrl_ft.data.records.store import Records
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.recovery import identity
from ctrl_ft.recovery.run import Run
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ReadingSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.weights.pretrained import Pretrained


class RunData:
    def __init__(self, run: Run, settings: config.Train) -> None:
        """Checks the paths, and reads no text yet."""
        if run.is_under_way:
            settings = identity.keeping_what_it_kept(run, settings)
        self._run, self._settings, self._paths = run, settings, list(map(Path, settings.records))
        self._inputs, self._held_out = (
            sources.find(inputs, settings) for inputs in (settings.input, settings.validation_input)
        )
        is_one_folder = len(self._paths) == 1 and not self._inputs and not self._paths[0].is_file()
        self.folder = self._paths[0] if is_one_folder else run.records  # One folder of records is used where it lies.
        self.signature = Records(self.folder).fingerprint if is_one_folder else self._signature()

    def _signature(self) -> str | None:
        """Equal ones save reading the text again."""
        marks = [path / formats.RECORDS.file if path.is_dir() else path for path in self._paths]
        for path in (path for path in marks if not path.is_file()):
            raise InputError(f"{path} does not exist. Pass a folder that build_records wrote, or a .tfrecords file.")
        groups = [*self._inputs, *(Source(path, None, False) for path in marks)], self._held_out
        parts = [sources.signature(group) for group in groups if group]
        return None if None in parts else "+".join(map(str, parts))

    def _build(self, base: Pretrained, output: Path) -> Records:
        settings = self._settings
        if not self._paths:
            return builder.build(self._inputs, self._held_out, settings, base.tokenizer, output, base.name)
        with tempfile.TemporaryDirectory(dir=self._run.path, prefix=".") as temporary:
            built = [Path(temporary, "records")] if self._inputs else []
            if built:
                builder.build(self._inputs, self._held_out, settings, base.tokenizer, built[0], base.name)
            paths = [*built, *self._paths]
            return importing.gather(paths, base.tokenizer, base.name, settings.validation_fraction, output)

    def _begin(self, base: Pretrained) -> None:
        """Build the records of a new run, unless it uses a folder of them where that lies."""
        run, is_own = self._run, self.folder == self._run.records
        for folder in filter(Path.exists, [run.records, run.replay] if is_own else [run.replay]):
            files.remove_folder(folder)  # From a start that never reached a checkpoint.
        if is_own:
            builder.preview(self._build(base, run.records), base.tokenizer)
        records = Records(self.folder)
        records.require_tokenizer(base.tokenizer, base.name)
        if not is_own and "has_stand_ins" not in records.manifest and not self._settings.keep_identifiers:
            console.warn(
                f"{self.folder} was built before e-mail addresses and such were replaced, so the model can learn any "
                "that it holds. Build it again from its text, or pass --keep_identifiers."
            )
        elif not is_own and not records.lexicon and not self._settings.keep_names:
            console.warn(
                f"{self.folder} was built with --keep_names or by an earlier release, so the model can learn any name "
                "that it holds. Build it again from its text, or pass --keep_names."
            )

    def _reads_as_it_did(self, base: Pretrained, expected: str | None) -> bool:
        """Whether the input gives the run's records. If those are gone, it has them again."""
        own, again = self._run.records, self._run.path / "records-again"
        shutil.rmtree(again, ignore_errors=True)
        try:
            found = self._build(base, again)
            if own.exists():
                return found.holds_the_text_of(Records(own))
            return found.fingerprint == expected and bool(again.rename(own))
        finally:
            shutil.rmtree(again, ignore_errors=True)

    def settle(self, base: Pretrained) -> None:
        """Afterwards `folder` holds the records. Raises if a run under way was given other text."""
        run = self._run
        if not run.has_progress:
            return self._begin(base)
        stored = run.read()
        if stored.get("replayed") and not run.replay.exists():
            raise InputError(f"{run.replay} is gone, and the run cannot go on without it. Restore it from a copy.")
        was, now = (vars(ReadingSpec.of(options)) for options in (stored["settings"], vars(self._settings)))
        changes = [f"--{name} was {was[name]}, and is now {now[name]}" for name in was if was[name] != now[name]]
        if self.signature and self.signature == stored["data_fingerprint"] and not changes and self.folder.exists():
            return
        expected = stored["records_fingerprint"] or (Records(run.records).fingerprint if run.records.exists() else None)
        if self.folder == run.records:
            is_the_same = self._reads_as_it_did(base, expected)
        else:
            is_the_same = self.signature in (expected, stored["data_fingerprint"])
        if not is_the_same:
            differences = "; ".join([*changes, "the text that is read is not what it was trained on"])
            raise InputError(
                f"{run.path} holds a run with other settings: {differences} (--input, --validation_input or "
                f"--records). To resume it, go back to that, or pass --records {run.records} in its place. For a new "
                "run, choose another --output."
            )
