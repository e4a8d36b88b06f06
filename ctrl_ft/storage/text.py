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

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError

STDIN = "-"
_BLOCK = 1 << 20
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


class NotText(InputError):
    """A binary file. In a folder it is skipped; named by itself, it is an error."""


def _first_fault(name: str, file: IO[bytes], encoding: str) -> int | None:
    """The first line that `encoding` cannot decode. Reading to the end also finds a cut-off archive."""
    file.seek(0)
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    while True:
        block = file.read(_BLOCK)
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            if encoding != "utf-8" or b"\0" not in block:
                return line
            text = "\0"
        if "\0" in text:
            line += text.count("\n", 0, text.index("\0"))
            raise NotText(
                f"{name} is a binary file (line {line} holds a NUL byte). Save it as plain text. "
                "If it is UTF-16 without a byte-order mark, pass --encoding utf-16-le."
            )
        if not block:
            return None
        line += text.count("\n")


def _detected(file: IO[bytes]) -> str | None:
    """None for UTF-8 with a few damaged bytes, which any other encoding would garble throughout."""
    import chardet

    file.seek(0)
    lines = (line for line in iter(lambda: file.readline(10_000), b"") if not line.isascii())
    sample = b"".join(itertools.islice(lines, 500))
    as_utf8 = sample.decode(errors="replace")
    if len(sample) - len(as_utf8) >= 2 * as_utf8.count("\ufffd"):
        return None
    # Short English with curly quotes passes for Baltic.
    return chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB, exclude_encodings=["cp1257"])["encoding"]


def _encoding(name: str, file: IO[bytes], given: str | None) -> str:
    head = file.read(4)
    stated = next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None)
    if stated is None and given is not None:
        try:
            "".encode(given)
        except LookupError:
            raise InputError(f"--encoding {given} is not an encoding. Try windows-1252, utf-8 or utf-16.") from None
        # A folder often mixes UTF-8 with one older encoding, and older text is all but never valid UTF-8.
        wide = codecs.lookup(given).name.startswith(("utf", "iso2022"))
        stated = given if wide or _first_fault(name, file, "utf-8") else "utf-8"
    line = _first_fault(name, file, stated or "utf-8")
    if line is None:
        return stated or "utf-8"
    if not stated and (found := _detected(file)) and _first_fault(name, file, found) is None:
        console.say(f"{name} is read as {found}. If that is wrong, pass --encoding.")
        return found
    raise InputError(
        f"{name}, line {line}, is not {stated or 'UTF-8'}, or is damaged. "
        "Name its encoding, as in --encoding windows-1252, or save the file as UTF-8."
    )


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
