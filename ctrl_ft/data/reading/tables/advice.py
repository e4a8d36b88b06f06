"""For a table that lacks a column: the flags that would read it, chosen from what its cells hold."""

import re
import shlex
from collections.abc import Sequence

from ctrl_ft.control.codes import MAX_NAME_LENGTH
from ctrl_ft.data.reading.sources import Source
from ctrl_ft.data.reading.tables.layout import Missing
from ctrl_ft.data.reading.tables.rows import Row, as_text, fold
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.privacy import excerpts
from ctrl_ft.settings import config

SAMPLED_ROWS = 200
_NAME = re.compile(r"[^\W\d][^.!?,\n]{0,39}|")
_NO_LABEL = re.compile(r"\w+://.*|\d+[-/.]\d+[-/.]\d+.*")
_ID = re.compile(r"(.*[\W_])?(id|index|idx|no|url|date)|unnamed.*|", re.IGNORECASE)
_LABELS = "label", "category", "class", "sentiment", "genre", "topic", "tag"
_QUESTIONS, _ANSWERS = ("question", "prompt", "query", "request"), ("answer", "reply", "response", "completion")


def _prose(cells: Sequence[str]) -> float:
    """Letters in a row, where runs of them with no space between count for little, unless the script has none."""
    counts = (sum(map(str.isalpha, cell[:2000])) * (1 if " " in cell or not cell.isascii() else 0.1) for cell in cells)
    return sum(counts) / len(cells)


def _code_column(header: Sequence[str], columns: Sequence[Sequence[str]], taken: Sequence[int]) -> int | None:
    def fits(at: int) -> bool:
        cells = columns[at]
        is_short = all(len(cell) <= MAX_NAME_LENGTH and not _NO_LABEL.fullmatch(cell) for cell in cells)
        return at not in taken and is_short and any(cells) and len(set(cells)) <= max(10, len(cells) / 2)

    def rank(at: int) -> tuple[bool, bool, bool, bool, int]:
        values = set(columns[at])
        return (
            bool(_ID.fullmatch(header[at])),
            not fold(header[at]).startswith(_LABELS),
            "" in values,
            len(values) == 1,
            len(values),
        )

    return min(filter(fits, range(len(columns))), key=rank, default=None)


def _first_of(names: Sequence[str], titles: list[str]) -> int:
    return next((titles.index(name) for name in names if name in titles), -1)


def _is_header(titles: Sequence[str], columns: Sequence[Sequence[str]]) -> bool:
    is_named = all(_NAME.fullmatch(title.strip()) and len(title.split()) < 4 for title in titles)
    return is_named and not any(title in cells for title, cells in zip(titles, columns, strict=True) if title)


def advise(source: Source, missing: Missing, sample: Sequence[Row], settings: config.Text) -> InputError:
    name, has_code, header = str(source), bool(source.code), sample[0].header
    whole = [row.cells for row in sample if row.header == header and len(row.cells) >= len(header)] or [header]
    columns = [[as_text(cells[at]) for cells in whole] for at in range(len(header))]
    titles = list(map(fold, header))
    problem = f'{name} has no column "{missing.column}"'
    plain = "If it is plain text, give it a code: --input CODE=PATH."
    if not header:
        return InputError(f"{problem}. {plain}")
    known = fold(settings.text_column) in titles
    pair = [_first_of(names, titles) for names in (_QUESTIONS, _ANSWERS)]
    is_told = known or settings.template or settings.prompt_column or settings.prompt_template
    is_paired = min(pair) >= 0 and not is_told
    longest = max(range(len(header)), key=lambda at: _prose(columns[at]))
    text = titles.index(fold(settings.text_column)) if known else pair[1] if is_paired else longest
    code = _code_column(header, columns, pair if is_paired else [text])
    one_code = 'input={"CODE": table}' if source.rows is not None else f"--input {shlex.quote(f'CODE={name}')}"

    if source.may_lack_header and not settings.columns and not known and not _is_header(header, columns):
        names = [{text: "text", code: "code"}.get(at, f"column{at + 1}") for at in range(len(header))]
        flags = f"--columns {','.join(names)}" + ("" if has_code or code is not None else f" {one_code}")
        return InputError(f"{name} seems to have no header. Pass {flags}. {plain}")
    problem += f" (it has: {console.listing([excerpts.masked(title, 30) for title in header if title.strip()], 12)})."
    if missing.flag not in ("text_column", "code_column") or len(settings.code_column) > 1:
        return InputError(f"{problem} Name one of those in --{missing.flag}.")
    if not known and {"instruction", "output"} <= set(titles):
        template = r"{instruction}\n" + r"{input}\n" * ("input" in titles)
        return InputError(f"{problem} Pass --prompt_template '{template}' --text_column output.")
    if len(header[text]) > MAX_NAME_LENGTH or (code is not None and len(header[code]) > MAX_NAME_LENGTH):
        return InputError(f"{problem} Give its columns short names, such as text and code.")
    advice = [] if known or settings.template else [f"--text_column {shlex.quote(header[text].strip())}"]
    if is_paired:
        advice.insert(0, rf"--prompt_template '{{{header[pair[0]].strip()}}}\n'")
    if not has_code and fold(settings.code_column[0]) not in titles and not (is_paired and code is None):
        advice.append(one_code if code is None else f"--code_column {shlex.quote(header[code].strip())}")
    return InputError(f"{problem} Pass {' '.join(advice)}.")
