"""One clear error for a binary table that its library cannot read."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ctrl_ft.messages.errors import InputError
from ctrl_ft.privacy import excerpts


@contextlib.contextmanager
def explained(path: Path, kind: str) -> Iterator[None]:
    """Turn any failure within the block into an `InputError` that says the file is damaged."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Neither pyarrow nor openpyxl has one kind of error for a broken file.
        why = excerpts.masked(str(error))
        raise InputError(f"{path} is damaged, or is not {kind} ({why}). Copy or save it again.") from None
