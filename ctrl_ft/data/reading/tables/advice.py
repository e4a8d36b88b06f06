"""For a table that lacks a column: the flags that would read it, chosen from what its cells hold."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ctrl_ft.control.codes import MAX_NAME_LENGTH
from ctrl_ft.data.reading.schema import Schema
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables import headers
from ctrl_ft.data.reading.tables.cells import as_text
from ctrl_ft.data.reading.tables.headers import fold
from ctrl_ft.data.reading.tables.layout import Missing
from ctrl_ft.data.reading.tables.rows import Row
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag, flags

SAMPLED_ROWS = 200
_COUNTED_CHARACTERS = 2000  # Of a cell, to tell prose.
_UNSPACED_WEIGHT = 0.1  # Of the letters in a cell with no space, which is more likely an id or an address.
_FEW_CLASSES = 10  # So many different cells can be labels, even if none occurs twice.
_LINK_OR_DATE = re.compile(r"\w+://.*|\d+[-/.]\d+[-/.]\d+.*")
_ID_TITLE = re.compile(r"(.*[\W_])?(id|index|idx|no|url|date)|unnamed.*|", re.IGNORECASE)
_LABEL_TITLES = "label", "category", "class", "sentiment", "genre", "topic", "tag"
_QUESTION_TITLES = "question", "prompt", "query", "request"
_ANSWER_TITLES = "answer", "reply", "response", "completion"


class _Guess(NamedTuple):
    """The indices of the columns that seem to hold the text, the prompt and the code."""

    text: int
    prompt: int | None
    code: int | None


def _prose(cells: Sequence[str]) -> float:
    """Return how much prose a column holds, as its mean number of letters in a cell."""
    total = 0.0
    for cell in cells:
        letters = sum(map(str.isalpha, cell[:_COUNTED_CHARACTERS]))
        is_unspaced = " " not in cell and cell.isascii()
        total += letters * _UNSPACED_WEIGHT if is_unspaced else letters
    return total / len(cells)


def _could_be_labels(cells: Sequence[str]) -> bool:
    are_short = all(len(cell) <= MAX_NAME_LENGTH and not _LINK_OR_DATE.fullmatch(cell) for cell in cells)
    return are_short and any(cells) and len(set(cells)) <= max(_FEW_CLASSES, len(cells) / 2)


def _code_column(header: Sequence[str], columns: Sequence[Sequence[str]], taken: Sequence[int | None]) -> int | None:
    """Return the index of the column that is the likeliest to hold labels, if any could."""

    def drawbacks(index: int) -> tuple[bool, bool, bool, bool, int]:
        values = set(columns[index])
        is_an_id = bool(_ID_TITLE.fullmatch(header[index]))
        is_called_a_label = fold(header[index]).startswith(_LABEL_TITLES)
        return is_an_id, not is_called_a_label, "" in values, len(values) == 1, len(values)

    candidates = [index for index, cells in enumerate(columns) if index not in taken and _could_be_labels(cells)]
    return min(candidates, key=drawbacks, default=None)


def _first_of(names: Sequence[str], titles: list[str]) -> int | None:
    return next((titles.index(name) for name in names if name in titles), None)


def _guess(header: Sequence[str], columns: Sequence[Sequence[str]], schema: Schema) -> _Guess:
    titles = list(map(fold, header))
    question = _first_of(_QUESTION_TITLES, titles)
    answer = _first_of(_ANSWER_TITLES, titles)
    is_told = schema.template or schema.prompt_column or schema.prompt_template
    prompt = None
    if fold(schema.text_column) in titles:
        text = titles.index(fold(schema.text_column))
    elif question is not None and answer is not None and not is_told:
        text = answer
        prompt = question
    else:
        text = max(range(len(header)), key=lambda index: _prose(columns[index]))
    return _Guess(text, prompt, _code_column(header, columns, [text, prompt]))


def _if_plain_text() -> str:
    return f"If it is plain text, give it a code: {flag('input', 'CODE=PATH')}."


def _with_one_code(options: Mapping[str, str], source: Source) -> str:
    """Spell these options, followed by the one that gives all of a table's rows one code."""
    if source.rows is None:
        return flags({**options, "input": f"CODE={source}"})
    in_memory = 'input={"CODE": table}'  # Only Python can pass such a table.
    return f"{flags(options)}, {in_memory}" if options else in_memory


def _without_a_header(source: Source, width: int, guess: _Guess) -> str:
    roles = {guess.text: "text", guess.code: "code"}
    options = {"columns": ",".join(roles.get(index, f"column{index + 1}") for index in range(width))}
    lacks_codes = not source.code and guess.code is None
    spelled = _with_one_code(options, source) if lacks_codes else flags(options)
    return f"{source} seems to have no header. Pass {spelled}. {_if_plain_text()}"


def _fix(source: Source, missing: Missing, header: Sequence[str], guess: _Guess) -> str:
    """Return the sentence that says which flags to pass for a table that has a header."""
    schema = source.schema
    titles = list(map(fold, header))
    has_its_text = fold(schema.text_column) in titles
    if missing.flag not in ("text_column", "code_column") or len(schema.code_column) > 1:
        return f"Name one of those in {flag(missing.flag)}."
    if not has_its_text and "instruction" in titles and "output" in titles:
        template = r"{instruction}\n{input}\n" if "input" in titles else r"{instruction}\n"
        return f"Pass {flags({'prompt_template': template, 'text_column': 'output'})}."
    if any(len(header[index]) > MAX_NAME_LENGTH for index in (guess.text, guess.code) if index is not None):
        return "Give its columns short names, such as text and code."

    options = {}
    if guess.prompt is not None:
        options["prompt_template"] = "{" + header[guess.prompt].strip() + r"}\n"
    if not has_its_text and not schema.template:
        options["text_column"] = header[guess.text].strip()
    lacks_codes = not source.code and fold(schema.code_column[0]) not in titles
    if lacks_codes and guess.code is not None:
        options["code_column"] = header[guess.code].strip()
    elif lacks_codes and guess.prompt is None:
        return f"Pass {_with_one_code(options, source)}."
    return f"Pass {flags(options)}."


def advise(source: Source, missing: Missing, sample: Sequence[Row]) -> InputError:
    """Return the error for a table that lacks a column, with flags that would read its first rows."""
    header = sample[0].header
    problem = f'{source} has no column "{missing.column}"'
    if not header:
        return InputError(f"{problem}. {_if_plain_text()}")
    whole = [row.cells for row in sample if row.header == header and len(row.cells) >= len(header)] or [header]
    columns = [[as_text(cells[index]) for cells in whole] for index in range(len(header))]
    guess = _guess(header, columns, source.schema)
    has_its_text = fold(source.schema.text_column) in map(fold, header)
    may_lack_header = source.may_lack_header and not source.schema.columns and not has_its_text
    if may_lack_header and not headers.looks_like_one(header, columns):
        return InputError(_without_a_header(source, len(header), guess))
    return InputError(f"{problem} (it has: {headers.listing(header)}). {_fix(source, missing, header, guess)}")
