"""Rewrite a text, or the rows of a table, under a control code."""

import sys

from ctrl_ft.cli.command import JSON, Command, Values, is_for_a_table, print_json
from ctrl_ft.messages import console
from ctrl_ft.messages.errors import Error, InputError
from ctrl_ft.messages.flags import flag
from ctrl_ft.settings import config
from ctrl_ft.storage.text import STDIN, read_text


def _of_a_table(settings: config.Rewrite, as_json: bool) -> None:
    from ctrl_ft import api

    summary = api.rewrite(**vars(settings))
    if as_json:
        return print_json(summary)
    print(f"{summary['output']} has {summary['rows']:,} rows. Their rewrites are model-made, so read some first.")
    if summary["without_text"]:
        print(f"Rows with no text, and so no rewrite: {summary['without_text']:,}.")
    if summary["failed"]:
        print(f"Rewrites that have failed: {summary['failed']:,}. The column rewritten_fault says why.")


def _run(values: Values) -> None:
    from ctrl_ft import api

    as_json = values.pop("json", False)
    settings = config.Rewrite.of(**values)
    if is_for_a_table(settings) == (settings.text is not None):
        raise InputError(f"Pass either {flag('text')}, or {flag('input')} with {flag('output')}.")
    if settings.text is None:
        return _of_a_table(settings, as_json)
    text = read_text(STDIN, settings.encoding).removesuffix("\n") if settings.text == STDIN else settings.text
    model = api.load(**settings.only(config.Loading))
    (sample,) = model.rewrite(text, settings.control_code or "", **settings.only(config.Rewording))
    if as_json:
        print_json({name: getattr(sample, name) for name in ("control_code", "prompt", "text", "is_valid", "fault")})
    else:
        print(console.printable(sample.text) if sys.stdout.isatty() else sample.text)
    if sample.fault:
        raise Error(f"That rewrite has failed: {sample.fault}. Try another {flag('seed')}, or change it by hand.")


main = Command(__doc__, config.Rewrite, _run, JSON, usual=("model", "control_code", "text", "input", "output"))

if __name__ == "__main__":
    sys.exit(main())
