"""Whether samples copy the training text more often than real text does by chance."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ctrl_ft.data.records.store import VALIDATION
from ctrl_ft.evaluation.copying import TrainingText, rows_in
from ctrl_ft.evaluation.judge import wilson_interval
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.tokenizers.base import Tokenizer

_REAL_ROWS = 2000


@dataclass(frozen=True)
class Leaks:
    copies: bool
    samples: int
    verbatim: int  # The samples that are whole rows or mostly long runs.
    with_identifiers: int
    identifiers: list[str]
    real_rows: int
    real_verbatim: int
    is_whole: bool  # Whether all the training text was found.


def _real_rows(text: RealText, tokenizer: Tokenizer, length: int) -> list[str]:
    """Held-out rows. A document that is longer than a sample is cut into pieces of a sample's length."""
    rows: list[str] = []
    for records in (every := dict.fromkeys(text.held_out.values())):
        encoded = (tokenizer.encode(row) for _, taught, _ in rows_in(records, VALIDATION, tokenizer) for row in taught)
        pieces = (ids[at : at + length] for ids in encoded for at in range(0, max(1, len(ids) - length + 1), length))
        rows += map(tokenizer.decode, itertools.islice(pieces, _REAL_ROWS // len(every)))
    return [row for row in rows if row.strip()]


def measure(samples: Sequence[str], training: TrainingText, text: RealText, tokenizer: Tokenizer, length: int) -> Leaks:
    written = training.matches([sample for sample in samples if sample.strip()])
    real = training.matches_by_chance(_real_rows(text, tokenizer, length))

    def is_over_chance(count: int, real_count: int) -> bool:
        return count > 0 and wilson_interval(count, len(written))[0] > real_count / max(1, len(real))

    verbatim, real_verbatim = (sum(match.is_verbatim for match in matches) for matches in (written, real))
    named, real_named = (sum(bool(match.identifiers) for match in matches) for matches in (written, real))
    return Leaks(
        copies=is_over_chance(verbatim, real_verbatim) or is_over_chance(named, real_named),
        samples=len(written),
        verbatim=verbatim,
        with_identifiers=named,
        identifiers=sorted({identifier for match in written for identifier in match.identifiers}),
        real_rows=len(real),
        real_verbatim=real_verbatim,
        is_whole=text.lineage.is_whole,
    )
