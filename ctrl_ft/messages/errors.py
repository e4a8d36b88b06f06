"""The errors that a caller can act on. Each message names the cause and the fix."""

import difflib
import errno
import importlib
from collections.abc import Iterable

_MOST_LISTED = 12  # Names in one message.


class Error(Exception):
    """A failure that needs no traceback to be understood."""

    exit_status = 1


class InputError(Error, ValueError):
    """A flag, file, code or model is wrong. Trying again unchanged would fail again."""

    exit_status = 2


class Interrupted(Error):
    """Training stopped early and saved. The same call resumes it."""

    exit_status = 75


class Diverged(Error):
    """The loss or the gradients stayed non-finite, step after step."""


class DiskError(Error, OSError):
    """A file could not be read or written, as on a full disk."""

    def __init__(self, cause: OSError) -> None:
        super().__init__(f"{cause}. Nothing that was saved before is harmed. Fix that, and try again.")
        self.errno = cause.errno
        is_the_paths_fault = cause.errno in (errno.EACCES, errno.EROFS, errno.ENAMETOOLONG)
        self.exit_status = InputError.exit_status if is_the_paths_fault else Error.exit_status


def needs_extra(package: str, extra: str, purpose: str) -> None:
    """Raise `InputError` unless an optional package can be imported. The message names the pip extra that has it."""
    try:
        importlib.import_module(package)
    except ImportError:
        raise InputError(f"{purpose} needs {package}. In the clone, run: pip install '.[{extra}]'") from None


def nearest(name: str, names: Iterable[str]) -> str:
    """A sentence for an error that suggests the `names` closest to a mistyped one, or lists them if none is close."""
    folded = {known.casefold(): known for known in names}
    close = difflib.get_close_matches(name.casefold(), folded, n=3)
    if close:
        return f"Did you mean {' or '.join(folded[match] for match in close)}?"
    known = list(folded.values())
    if not known:
        return "There are none to choose from."
    listed = ", ".join(known[:_MOST_LISTED])
    if len(known) > _MOST_LISTED:
        listed += f" and {len(known) - _MOST_LISTED} more"
    return f"Choose from: {listed}."
