"""Read a new table as a model's training text was read. `evaluate` and the table commands both follow these rules."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ctrl_ft.control.codes import Codes, clean_name, plain_number
from ctrl_ft.control.conditions import value_of
from ctrl_ft.data.reading import labels, numbers, sources
from ctrl_ft.data.reading.schema import CONVERSATIONS, FILE_FLAGS, PROMPT_FLAGS, TEXT_FLAGS, Schema
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables import headers
from ctrl_ft.data.reading.tables.cells import as_text
from ctrl_ft.data.reading.tables.layout import Layout, Missing
from ctrl_ft.data.reading.tables.opening import read_rows
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.settings.inputs import InMemory

_SEARCHED_ROWS = 5000  # For one that has the columns. Each row of JSON has keys of its own.
_SAMPLED_ROWS = 200  # To tell a header from a first row.


@dataclass(frozen=True)
class Needs:
    """The columns that a command cannot do without. Any other may be absent, and then reads as empty."""

    text: bool = True  # If not, the command reads prompts.
    codes: bool = False  # In a command that reads prompts, only of a table that has none.
    prompt: bool = False  # Whether the model writes nothing without one.
    source: bool = False  # Whether the text to read is what was the prompt in training, if there was one.

    def layout(self, source: Source, header: Sequence[str]) -> Layout:
        """Return which columns of a table with this `header` hold the text, the prompt and the codes."""
        schema = source.schema
        titles = set(map(headers.fold, header))
        takes_the_usual_prompt = not (self.text or schema.prompt_column or schema.prompt_template)
        expects_a_prompt = "prompt" in titles or (self.prompt and titles.isdisjoint(CONVERSATIONS))
        if takes_the_usual_prompt and expects_a_prompt:
            schema = dataclasses.replace(schema, prompt_column="prompt")
        return Layout(str(source), header, schema, source.code, needs_answers=False)

    def lacking(self, layout: Layout) -> list[Missing]:
        """Return the needed columns that a layout does not have."""
        if self.text and self.codes:
            return layout.missing
        flags: Sequence[str] = TEXT_FLAGS if self.text else PROMPT_FLAGS
        if self.codes and not layout.is_prompted:
            flags = ["code_column"]
        return [missing for missing in layout.missing if missing.flag in flags]


class Matcher:
    """Chooses the schema of each table, from a model's own and the flags that the user has passed."""

    def __init__(self, trained: Schema, codes: Codes, settings: config.Reading, needs: Needs) -> None:
        self._codes = codes
        self._settings = settings
        self._needs = needs
        self._is_told_the_columns = bool(vars(settings).get("columns"))
        self._candidates = list(dict.fromkeys(each.overridden_by(settings) for each in self._variants(trained)))
        self.schema = self._candidates[0]

    def _variants(self, trained: Schema) -> list[Schema]:
        """List the schemas to try in turn: training's names, then also its file's form, then the default names."""
        if self._needs.source and trained.prompt_column:
            trained = dataclasses.replace(
                trained.without(*TEXT_FLAGS, *PROMPT_FLAGS), text_column=trained.prompt_column
            )
        by_name = trained.without(*FILE_FLAGS)
        variants = [by_name, trained.without("columns"), trained, by_name.without(*TEXT_FLAGS, *PROMPT_FLAGS)]
        if len(trained.code_column) == 1 and not trained.labels:
            variants += [variants[0].without("code_column"), variants[-1].without("code_column")]
        return variants

    def matched(self, source: Source) -> Source:
        """Return a table with the first schema that fits it, or raise why the first one does not."""
        problems = []
        for schema in self._candidates:
            candidate = dataclasses.replace(source, schema=schema)
            is_inherited = bool(schema.columns) and not self._is_told_the_columns
            try:
                with console.silenced():
                    self._require_columns(candidate)
                    if is_inherited and not self._starts_with_data(candidate):
                        continue
            except InputError as error:
                problems.append(error)
                continue
            if is_inherited:
                console.say(f"{source} is read as in training: it has no header, and its columns are {schema.columns}.")
            return candidate
        raise problems[0]

    def held_out(self, values: Sequence[str | InMemory], folder: Path) -> list[Source]:
        """Find text that is to become records. A table that fits no schema is left for the builder to give advice on.

        `folder` takes a copy of whatever can be read only once.
        """
        found = []
        for source in sources.find(values, self._settings, self.schema):
            if source.is_table is not False:
                source = sources.rereadable(source, folder)
                with contextlib.suppress(InputError):
                    source = self.matched(source)
            found.append(source)
        return found

    def _rows(self, source: Source, most: int) -> Iterator[Row]:
        return itertools.islice(read_rows(source, self._settings, needs_codes=self._needs.codes), most)

    def _require_columns(self, source: Source) -> None:
        """Raise unless some row of the table has all the columns that are needed."""
        lacking: dict[tuple[str, ...], list[Missing]] = {}
        for row in self._rows(source, _SEARCHED_ROWS):
            if row.header and row.header not in lacking:
                lacking[row.header] = self._needs.lacking(self._needs.layout(source, row.header))
                if not lacking[row.header]:
                    return
        if not lacking:
            raise InputError(f"{source} has no rows with columns. Check {flag('input')}.")
        header, (missing, *_) = next(iter(lacking.items()))
        raise InputError(
            f'{source} has no column "{missing.column}" (it has: {headers.listing(header)}). '
            f"Pass {flag(missing.flag)}, or {flag('columns')} if it has no header."
        )

    def _starts_with_data(self, source: Source) -> bool:
        """Return whether a table's first line is a row like training's, and not a header with other names."""
        header = source.schema.header
        rows = [row for row in self._rows(source, _SAMPLED_ROWS) if not row.is_blank]
        if not rows or rows[0].header != header or len(rows[0].cells) < len(header):
            return False
        whole = [row.cells[: len(header)] for row in rows if len(row.cells) >= len(header)]
        columns = [list(map(as_text, column)) for column in zip(*whole, strict=True)]
        code_titles = set(map(headers.fold, source.schema.code_columns))
        coded = [column for title, column in zip(header, columns, strict=True) if headers.fold(title) in code_titles]
        if not coded:
            return not headers.looks_like_one([column[0] for column in columns], [column[1:] for column in columns])
        return all(self._is_a_label(column[0], source.schema) or column[0] in column[1:] for column in coded)

    def _is_a_label(self, cell: str, schema: Schema) -> bool:
        """Return whether a cell holds a number or one of the model's codes."""
        values = (value_of(column or "", code) for column, codes in self._codes.competing.items() for code in codes)
        known = set(map(labels.essence, values))
        names = (plain_number(clean_name(label)) for label in labels.listed(cell, schema.code_separator))
        return bool(numbers.readings(cell)) or not known.isdisjoint(map(labels.essence, names))
