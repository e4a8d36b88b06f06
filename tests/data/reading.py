"""Build records, and read their documents back as text."""

import collections
import tempfile
from pathlib import Path

from ctrl_ft import api
from ctrl_ft.data.records.store import TRAIN, Records

END = 256


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def documents(input, **options):
    """For each code, its texts. What counts in no loss stands in square brackets."""
    with tempfile.TemporaryDirectory() as folder:
        api.build_records(input=input, output=Path(folder, "r"), model="scratch", validation_fraction=0, **options)
        records, found = Records(Path(folder, "r")), collections.defaultdict(bytes)
        for code, record in ((name, own) for name in records.codes for own in records.stream(TRAIN, name)):
            tokens = [b"\0" if token == END else bytes([token]) for token in record.tokens.tolist()]
            for start, end in record.prompts:
                tokens[start], tokens[end - 1] = b"[" + tokens[start], tokens[end - 1] + b"]"
            found[code] += b"".join(tokens)
    return {code: text.decode().split("\0")[:-1] for code, text in found.items()}


def counts(input, **options):
    return {code: len(texts) for code, texts in documents(input, **options).items()}
