"""The report in a terminal."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ctrl_ft.messages import console

_PLAIN_ANSWERS = 3  # Of each model. They open its result.
_WIDEST = 110  # Longer lines are hard to read.
# Each kind of news has a word as well as a colour, for logs and for those who cannot tell red from green.
_MARKS = {
    "good": ("[good]", "bold green"),
    "mixed": ("[mixed]", "bold yellow"),
    "bad": ("[BAD]", "bold red"),
    "unknown": ("[?]", "bold"),
}


def _print_answers(result: Mapping[str, Any], questions: Sequence[str]) -> None:
    """On a terminal, the answers wrap beside their marks. Elsewhere each is one line."""
    grid = Table.grid(padding=(0, 1))
    for question in questions:
        mark, style = _MARKS[result["news"][question]]
        title = console.printable(question if question.endswith("?") else f"{question}:")
        answer = console.printable(result["answers"][question])
        if sys.stdout.isatty():
            grid.add_row(Text(mark.ljust(7), style), Text.assemble((title, "bold"), " ", answer))
        else:
            print(f"{mark:<7} {title} {answer}")
    if grid.rows:
        Console(width=min(Console().width, _WIDEST)).print(grid)
    print()


def show(result: Mapping[str, Any]) -> None:
    """Print the result of `evaluate`: the plain answers, the detailed ones, the advice and the tables."""
    questions = list(result["answers"])
    plain = _PLAIN_ANSWERS * len(result.get("models", [result]))
    _print_answers(result, questions[:plain])
    _print_answers(result, questions[plain:])
    if result["advice"]:
        print("All advice, the most urgent first:")
        for line in result["advice"]:
            print(f"- {console.printable(line)}")
        print()
    for header, rows in result["tables"]:
        console.table(header, rows)
        print()
