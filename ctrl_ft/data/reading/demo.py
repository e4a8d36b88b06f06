"""Three kinds of text that come with Python itself, for a first run that needs no data."""

import contextlib
import re
import sysconfig
import tempfile
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag

_MODULES = ("bdb", "calendar", "cmd", "ftplib", "mailbox", "plistlib", "symtable", "tarfile", "wave")
_SHORTEST_PARAGRAPH = 150  # Characters. Shorter ones are mostly headings.


def _licence(library: Path) -> str:
    """Return the text of Python's licence, which lies in or beside its standard library."""
    for folder in (library, library.parent):
        for name in ("LICENSE.txt", "LICENSE"):
            if (folder / name).is_file():
                return (folder / name).read_text(encoding="utf-8")
    raise InputError(
        f"This Python lacks the licence file that the demo reads. Pass text of your own: {flag('input', 'CODE=PATH')}."
    )


@contextlib.contextmanager
def inputs() -> Iterator[list[str]]:
    """Write the demo's texts to temporary files, and yield the values of --input that name them."""
    library = Path(sysconfig.get_path("stdlib"))
    with tempfile.TemporaryDirectory() as folder:
        # Indented paragraphs of the manual are code samples and grammar, and would blur it with the library.
        prose = [part for topic in topics.values() for part in topic.split("\n\n") if part[:1].isalpha()]
        paragraphs = [" ".join(part.split()) for part in dict.fromkeys(prose) if len(part) > _SHORTEST_PARAGRAPH]
        texts = {
            "Manual": "\n\n".join(paragraphs),
            "Code": "\n".join((library / f"{name}.py").read_text("utf-8") for name in _MODULES),
            "Licence": re.sub(" +", " ", _licence(library)),
        }
        for code, text in texts.items():
            Path(folder, code).write_text(text, encoding="utf-8")
        yield [f"{code}={Path(folder, code)}" for code in texts]
