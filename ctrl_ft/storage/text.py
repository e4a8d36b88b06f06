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
from typing import IO, TextIO, cast

import chardet

from ctrl_ft.messages import console
from ctrl_ft.messages.errors import InputError
from ctrl_ft.messages.flags import flag

STDIN = "-"
_BLOCK = 1 << 16  # Bytes.
_GZIP_MAGIC = b"\x1f\x8b"
_ISO_2022_ESCAPE = b"\x1b$"
_SHOWN_BEFORE = 40  # Half of an excerpt.


class NotText(InputError):
    """A binary file. In a folder it is skipped; named by itself, it is an error."""


def _sample(file: IO[bytes]) -> bytes:
    """Return the first block of a file that is not plain ASCII text, or nothing if there is none.

    ISO-2022 uses only ASCII's bytes, and shows only by its escapes.
    """
    while block := file.read(_BLOCK) + file.readline(_BLOCK):
        if not block.isascii() or _ISO_2022_ESCAPE in block or b"\0" in block:
            return block
    return b""


def _require_text(name: str, file: IO[bytes], encoding: str) -> None:
    """Raise unless the whole file is text in this encoding, so that a fault is named by its line before any work."""
    file.seek(0)
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    blocks = iter(lambda: file.read(_BLOCK), b"")
    for block in itertools.chain(blocks, [b""]):  # The empty block flushes the decoder.
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            is_binary = encoding == "utf-8" and b"\0" in block
            if not is_binary:
                line += error.object[: error.start].count(b"\n")
                raise InputError(
                    f"{name}, line {line}, is not {encoding.upper()}, or is damaged. "
                    f"Name its encoding, as in {flag('encoding', 'windows-1252')}, or save the file as UTF-8."
                ) from None
            text = block.decode(errors="replace")
        before_nul, nul, _ = text.partition("\0")
        line += before_nul.count("\n")
        if nul:
            raise NotText(f"{name} is a binary file (line {line} holds a NUL byte). Save it as plain text.")


def _around_the_first_accent(text: str) -> str:
    """Return an excerpt around the first character that is not ASCII, which shows whether the encoding is right."""
    from ctrl_ft.privacy import excerpts  # Slow to import, and every command imports this module.

    line = next((line for line in text.splitlines() if not line.isascii()), "")
    place = next((at for at, letter in enumerate(line) if not letter.isascii()), 0)
    return excerpts.masked(line, start=max(0, place - _SHOWN_BEFORE))


def _is_damaged_utf8(sample: bytes) -> bool:
    """Return whether a sample is UTF-8 with a few bad bytes: at most one for every two continuation bytes."""
    text = sample.decode(errors="replace")
    damaged = text.count("\ufffd")
    continuation_bytes = len(sample) - len(text)
    return damaged > 0 and continuation_bytes >= 2 * damaged


def _likeliest_encoding(sample: bytes, given: str | None) -> str:
    """Return the Unicode encoding that a sample is in, or else the `given` one, or else the one that is detected.

    `given` does not apply to Unicode, since a folder often mixes that with one older encoding.
    """
    detected = chardet.detect(sample, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]
    if detected and detected.lower().startswith("utf"):
        return detected
    if given:
        return given
    if _is_damaged_utf8(sample):
        return "utf-8"  # A few damaged bytes are refused. As another encoding, every accent would be garbled.
    return detected or "utf-8"


def _checked_encoding(name: str, file: IO[bytes], given: str | None) -> str:
    """Return a file's encoding, after checking all of the file against it. A guess other than Unicode is announced."""
    try:
        "".encode(given or "utf-8")
    except LookupError:
        raise InputError(f"{flag('encoding', given)} is not an encoding. Try windows-1252, utf-8 or utf-16.") from None
    sample = _sample(file)
    encoding = _likeliest_encoding(sample, given)
    _require_text(name, file, encoding)
    if not given and not encoding.lower().startswith("utf"):
        shown = _around_the_first_accent(sample.decode(encoding, "replace"))
        console.say(f'{name} is read as {encoding}: "{shown}". If that is wrong, pass --encoding.')
    return encoding


@contextlib.contextmanager
def _open_seekable(path: str | Path) -> Iterator[IO[bytes]]:
    """Open a path or standard input as bytes. A pipe can be read only once, so it is copied to a temporary file."""
    is_stdin = str(path) == STDIN
    with contextlib.nullcontext(sys.stdin.buffer) if is_stdin else open(path, "rb") as file:
        if not is_stdin and Path(path).is_file():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            copy.seek(0)
            yield copy


def _decompressed(file: IO[bytes]) -> IO[bytes]:
    """Return a stream of a file's contents, which are decompressed if it begins as gzip does."""
    is_gzip = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    file.seek(0)
    return cast(IO[bytes], gzip.GzipFile(fileobj=file, mode="rb")) if is_gzip else file


@contextlib.contextmanager
def open_text(path: str | Path, encoding: str | None = None) -> Iterator[TextIO]:
    """Open a text file, or standard input for "-", as a seekable stream whose lines end in LF.

    Gzip and the encoding are detected. The whole file is checked first, so reading cannot fail.
    """
    name = "Standard input" if str(path) == STDIN else str(path)
    with contextlib.ExitStack() as stack:
        try:
            stored = stack.enter_context(_open_seekable(path))
            file = _decompressed(stored)
            encoding = _checked_encoding(name, file, encoding)
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(f"{name} is a cut-off or damaged archive ({error}). Copy it again.") from None
        except UnicodeError as error:
            raise InputError(f"{name} is not {encoding} ({error}). Check {flag('encoding')}.") from None
        except OSError as error:
            raise InputError(f"Cannot read {name}: {error.strerror}. Check the path.") from None
        file.seek(0)
        yield stack.enter_context(io.TextIOWrapper(file, encoding))


def read_text(path: str | Path, encoding: str | None = None) -> str:
    """Return the whole text of a file, decoded and decompressed as by `open_text`."""
    with open_text(path, encoding) as file:
        return file.read()
