"""The records of a run: made at its start, and held against the input whenever it goes on."""

import dataclasses
import itertools
import shutil
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from ctrl_ft.data.reading import sources
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.records import builder, importing, replay
from ctrl_ft.data.records.store import TRAIN, Record, Records
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.recovery import lineage
from ctrl_ft.recovery.run import Run
from ctrl_ft.settings import config
from ctrl_ft.settings.spec import ReadingSpec
from ctrl_ft.storage import files, formats
from ctrl_ft.weights.pretrained import Pretrained

# Has a model write under these codes, after these prompts, up to this many tokens.
Recall = Callable[[Pretrained, Sequence[str], Sequence[tuple[int, ...]], int], Iterable[Record]]
_RECALLED_TOKENS, _RECALLED_PROMPTS = 128, 256


class RunData:
    def __init__(self, run: Run, settings: config.Train) -> None:
        """Checks the paths, and reads no text yet."""
        if run.is_under_way and run.read()["settings"]["keep_identifiers"]:
            settings = dataclasses.replace(settings, keep_identifiers=True)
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
        parts = [sources.signature(group, self._run.recipe.hashes_whole_files) for group in groups if group]
        return None if None in parts else "+".join(map(str, parts))

    def _build(self, base: Pretrained, output: Path) -> Records:
        settings = self._settings
        if not self._run.recipe.splits_at_end_marks and settings.document_separator is None:
            settings = dataclasses.replace(settings, document_separator="")
        if not self._paths:
            return builder.build(self._inputs, self._held_out, settings, base.tokenizer, output, base.name)
        with tempfile.TemporaryDirectory(dir=self._run.path, prefix=".") as temporary:
            built = [Path(temporary, "records")] if self._inputs else []
            if built:
                builder.build(self._inputs, self._held_out, settings, base.tokenizer, built[0], base.name)
            paths = [*built, *self._paths]
            return importing.gather(paths, base.tokenizer, base.name, settings.validation_fraction, output)

    def _keep_text_to_replay(self, base: Pretrained, recall: Recall) -> None:
        """The run gets a copy, so that it resumes whatever becomes of the earlier runs."""
        records = Records(self.folder)
        records.require_tokenizer(base.tokenizer, base.name)
        earlier = [name for name in base.tuned_codes if name not in records.codes]
        if not earlier or self._settings.replay == 0:
            return
        found = {name: held for name, held in lineage.trace(base).by_code.items() if name in earlier}
        pieces = replay.kept(found)
        if gone := [name for name in earlier if name not in found]:
            console.say(f"The text of {console.listing(gone, 8)} is not with the model, so it writes some to replay.")
            prompts = replay.prompts_for(records, _RECALLED_PROMPTS) if base.taught.form != "text" else []
            written = recall(base, gone, prompts, self._settings.sequence_len or _RECALLED_TOKENS)
            pieces = itertools.chain(pieces, ((TRAIN, record) for record in written))
        replay.write(pieces, base.tokenizer, self._run.replay)

    def _was_laid_out_otherwise(self, found: Records) -> bool:
        """Whether a run of an earlier release has the text of `found`, as far as text in memory lets us tell.

        That release split the text and laid out prompts in its own way, so the run goes on with its own records.
        """

        def sizes(records: Records) -> list[tuple[int, int]]:
            has_prompts = bool(records.manifest["prompted_lengths"])
            return sorted((count.documents, 0 if has_prompts else count.tokens) for count in records.codes.values())

        return (
            not self._run.recipe.builds_records_as_today
            and self.signature is None
            and sizes(found) == sizes(Records(self._run.records))
        )

    def settle(self, base: Pretrained, recall: Recall) -> None:
        """Afterwards `folder` holds the records. Raises if a run under way was given other text."""
        run = self._run
        if not run.has_progress:
            stale = [run.records, run.replay] if self.folder == run.records else [run.replay]
            for folder in filter(Path.exists, stale):  # From a start that never reached a checkpoint.
                files.remove_folder(folder)
            if self.folder == run.records:
                builder.preview(self._build(base, run.records), base.tokenizer)
            self._keep_text_to_replay(base, recall)
            return

        stored = run.read()
        if stored.get("replayed") and not run.replay.exists():
            raise InputError(f"{run.replay} is gone, and the run cannot go on without it. Restore it from a copy.")
        was, now = (vars(ReadingSpec.of(options)) for options in (stored["settings"], vars(self._settings)))
        changes = [f"--{name} was {was[name]}, and is now {now[name]}" for name in was if was[name] != now[name]]
        looks_the_same = self.signature is not None and self.signature == stored["data_fingerprint"] and not changes
        if looks_the_same and self.folder.exists():
            return
        expected = stored["records_fingerprint"] or (Records(run.records).fingerprint if run.records.exists() else None)
        if self.folder != run.records:
            is_the_same = self.signature in (expected, stored["data_fingerprint"])
        else:
            again = run.path / "records-again"
            shutil.rmtree(again, ignore_errors=True)
            try:
                found = self._build(base, again)
                is_the_same = found.fingerprint == expected if expected else looks_the_same
                if run.records.exists():
                    is_the_same = is_the_same or (not changes and self._was_laid_out_otherwise(found))
                elif is_the_same:
                    again.rename(run.records)
            finally:
                shutil.rmtree(again, ignore_errors=True)
        if not is_the_same:
            differences = "; ".join([*changes, "the text that is read is not what it was trained on"])
            raise InputError(
                f"{run.path} holds a run with other settings: {differences} (--input, --validation_input or "
                "--records). Go back to that to resume it, or choose another --output for a new run."
            )
