"""Open a text file as people save it: compressed or not, with any line ends, in the common encodings."""

import codecs
import contextlib
import gzip
import io
import itertools
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TextIO

import chardet

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError

STDIN = "-"
_BLOCK = 1 << 16
_SHOWN_BEFORE = 40  # Half of an excerpt.


class NotText(InputError):
    """A binary file. In a folder it is skipped; named by itself, it is an error."""


def _sample(file: IO[bytes]) -> bytes:
    """The first block that is not plain ASCII, if there is one. ISO-2022 shows only by its escapes."""
    blocks = iter(lambda: file.read(_BLOCK) + file.readline(_BLOCK), b"")
    return next((block for block in blocks if not block.isascii() or b"\x1b$" in block or b"\0" in block), b"")


def _require_text(name: str, file: IO[bytes], encoding: str) -> None:
    """Decode all of it, so that a fault is named with its line before any work is done."""
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    for block in itertools.chain(iter(lambda: file.read(_BLOCK), b""), [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            if encoding != "utf-8" or b"\0" not in block:
                line += error.object[: error.start].count(b"\n")
                raise InputError(
                    f"{name}, line {line}, is not {encoding.upper()}, or is damaged. "
                    "Name its encoding, as in --encoding windows-1252, or save the file as UTF-8."
                ) from None
            text = block.decode(errors="replace")
        line += text.partition("\0")[0].count("\n")
        if "\0" in text:
            raise NotText(f"{name} is a binary file (line {line} holds a NUL byte). Save it as plain text.")


def _around_the_first_accent(text: str) -> str:
    """Return an excerpt around the first character that is not ASCII, which shows whether the encoding is right."""
    from ctrl_ft.privacy import excerpts  # Slow to import, and every command imports this module.

    line = next((line for line in text.splitlines() if not line.isascii()), "")
    place = next((at for at, letter in enumerate(line) if not letter.isascii()), 0)
    return excerpts.masked(line, start=max(0, place - _SHOWN_BEFORE))


def _encoding(name: str, file: IO[bytes], given: str | None) -> str:
    """`given` does not apply to Unicode, since a folder often mixes that with one older encoding."""
    try:
        "".encode(given or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {given} is not an encoding. Try windows-1252, utf-8 or utf-16.") from None
    sample = _sample(file)
    found = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    is_unicode = found is not None and found.lower().startswith("utf")
    encoding = found if found and is_unicode else given or found or "utf-8"
    as_utf8 = sample.decode(errors="replace")
    if not given and not is_unicode and len(sample) - len(as_utf8) >= 2 * as_utf8.count("\ufffd") > 0:
        encoding = "utf-8"  # A few damaged bytes are refused. As another encoding, every accent would be garbled.
    _require_text(name, file, encoding)
    if not given and not encoding.lower().startswith("utf"):
        shown = _around_the_first_accent(sample.decode(encoding, "replace"))
        console.say(f'{name} is read as {encoding}: "{shown}". If that is wrong, pass --encoding.')
    return encoding


@contextlib.contextmanager
def open_text(path: str | Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Yield a seekable stream whose lines end in LF. The whole file is checked first, so reading cannot fail."""
    name = "Standard input" if str(path) == STDIN else str(path)
    with contextlib.ExitStack() as stack:
        try:
            file: Any
            if str(path) != STDIN and (Path(path).is_file() or Path(path).is_dir() or not Path(path).exists()):
                file = stack.enter_context(open(path, "rb"))
            else:  # A pipe can be read only once.
                file = stack.enter_context(tempfile.TemporaryFile())
                shutil.copyfileobj(
                    sys.stdin.buffer if str(path) == STDIN else stack.enter_context(open(path, "rb")), file
                )
                file.seek(0)
            is_gzip = file.read(2) == b"\x1f\x8b"
            file.seek(0)
            file = gzip.GzipFile(fileobj=file, mode="rb") if is_gzip else file
            encoding = _encoding(name, file, encoding)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{name} is a cut-off or damaged archive ({error}). Copy it again.") from None
        except UnicodeError as error:
            raise InputError(f"{name} is not {encoding} ({error}). Check --encoding.") from None
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
        file.seek(0)
        yield stack.enter_context(io.TextIOWrapper(file, encoding))


def read_text(path: str | Path, encoding: str | None = None) -> str:
    with open_text(path, encoding) as file:
        return file.read()
