"""Rank the codes by how likely a text is to have each, or label the rows of a table."""

import dataclasses
import itertools
import sys
from collections.abc import Mapping
from typing import Any

from ctrl_ft.cli import original
from ctrl_ft.cli.command import JSON, Command, Values, is_for_a_table, print_json
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.storage.text import read_text


def _show_labelled(summary: Mapping[str, Any]) -> None:
    """Print what labelling a table has found, with the labels that it disagrees with most."""
    print(f"{summary['output']} has {summary['rows']:,} rows. Their predicted codes are model-labelled.")
    if summary["without_text"]:
        print(f"Rows with no text, and so no prediction: {summary['without_text']:,}.")
    if summary["unlike"]:
        print(f"Rows unlike the training text, and so with no code: {summary['unlike']:,}. --label_all gives them one.")
        if 2 * summary["unlike"] > summary["rows"]:
            print("If they are in another language, add a multilingual --encoder to the model's train command.")
    if summary["labels"]:
        print(f"The predictions agree with {summary['agreement']:.1%} of the {summary['labels']:,} labels that it had.")
    if summary["suspects"]:
        print("It disagrees most with these labels. Read each text, since either side can be wrong:")
        rows = (
            [
                f"{row['sheet']} {row['line']}".strip(),
                row["label"],
                f"{row['probability']:.1%}",
                row["predicted"],
                console.excerpt(row["text"]),
            ]
            for row in summary["suspects"]
        )
        console.table(["line", "label", "its probability", "predicted", "text"], rows)


def _run(values: Values) -> None:
    from ctrl_ft import api

    as_json = values.pop("json", False)
    settings = config.Attribute(**original.renamed(values, original.MODEL))
    if (settings.text is not None) + (settings.text_file is not None) + is_for_a_table(settings) != 1:
        raise InputError(f"Pass one of {flag('text')}, {flag('text_file')}, and {flag('input')} with {flag('output')}.")
    if settings.input:
        show = print_json if as_json else _show_labelled
        show(api.attribute(**vars(settings)))
        return
    text = read_text(settings.text_file, settings.encoding) if settings.text_file else settings.text or ""
    ranked = api.load(**settings.only(config.Loading)).attribute(text, settings.prior)
    if as_json:
        print_json({"codes": list(map(dataclasses.asdict, ranked))})
    else:
        for column, codes in itertools.groupby(ranked, lambda code: code.column):
            rows = ([code.control_code, f"{code.probability:.1%}", f"{code.perplexity:,.1f}"] for code in codes)
            console.table([column or "code", "probability", "perplexity"], rows)
        if ranked[0].is_unlike:
            print("This text is unlike the training text, so it may have none of these codes.")
        else:
            print("The probabilities compare the codes with each other, so a text that fits none has a winner too.")
        if ranked[0].is_short:
            print("This text is too short to rely on them. Pass a sentence or more.")


main = Command(__doc__, config.Attribute, _run, JSON, original.MODEL, usual=("model", "text", "input", "output"))

if __name__ == "__main__":
    sys.exit(main())
