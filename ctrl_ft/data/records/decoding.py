"""Records as text again, for the test for copies."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Sequence

from ctrl_ft.data.records.store import TRAIN, Records
from ctrl_ft.privacy.copies import Stretch, TrainingText
from ctrl_ft.tokenizers.base import Tokenizer


def rows_in(records: Records, split: str, tokenizer: Tokenizer) -> Iterator[Stretch]:
    """The text of each record of a split."""
    for record in records.each(split):
        text = tokenizer.decode(record.tokens)
        answers = [tokenizer.decode(record.tokens[start:end]) for start, end in record.answers()]
        yield Stretch(text, answers if record.prompts else [text], record.tokens[-1] in tokenizer.ends)


@contextlib.contextmanager
def training_text(every: Sequence[Records], tokenizer: Tokenizer) -> Iterator[TrainingText]:
    """The training text of all these records, to search for copies in."""
    stretches = itertools.chain.from_iterable(rows_in(records, TRAIN, tokenizer) for records in every)
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace", newline="") as file:
        yield TrainingText(stretches, file)
