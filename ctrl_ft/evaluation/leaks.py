"""Does the model copy? Its samples are held against how often real text matches the training text by chance.

Whole rows, long runs of letters and identifiers are judged apart, since rows that share an opening all have a long run.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from ctrl_ft.data.records.store import VALIDATION
from ctrl_ft.evaluation.copying import Match, TrainingText, rows_in
from ctrl_ft.evaluation.judge import wilson_interval
from ctrl_ft.evaluation.texts import RealText
from ctrl_ft.messages import console
from ctrl_ft.privacy import identifiers
from ctrl_ft.tokenizers.base import Tokenizer

QUESTION = "Does the model copy?"
_REAL_ROWS = 2000
_MARGIN = 0.1  # "No" means that the share of copies is shown to be less than this above chance.
_ENOUGH_REAL_ROWS = 50  # To put any copy down to chance.

Verdict = Literal["yes", "no", "cannot tell"]
Rate = tuple[int, int]  # So many of so many.


@dataclass(frozen=True)
class Leaks:
    verdict: Verdict
    copies: bool
    samples: int
    verbatim: int  # The samples that are whole rows or mostly long runs.
    whole_rows: int
    with_identifiers: int
    identifiers: list[str]  # Masked.
    real_rows: int  # Held-out ones.
    real_verbatim: int
    training_rows: int
    repeated_rows: int
    is_whole: bool  # Whether all the training text was found.


def _real_rows(text: RealText, tokenizer: Tokenizer, length: int) -> list[str]:
    """Held-out rows. A document that is longer than a sample is cut into pieces of a sample's length."""
    rows: list[str] = []
    for records in (every := dict.fromkeys(text.held_out.values())):
        encoded = (tokenizer.encode(row) for _, taught, _ in rows_in(records, VALIDATION, tokenizer) for row in taught)
        pieces = (ids[at : at + length] for ids in encoded for at in range(0, max(1, len(ids) - length + 1), length))
        rows += map(tokenizer.decode, itertools.islice(pieces, _REAL_ROWS // len(every)))
    return [row for row in rows if row.strip()]


def _excess(written: Rate, chance: Rate) -> tuple[float, float]:
    """Newcombe's 95% interval for the first share less the second. Without real rows, the margin stands for chance."""
    share, (low, high) = written[0] / written[1], wilson_interval(*written)
    if not chance[1]:
        return low - _MARGIN, high
    real, (real_low, real_high) = chance[0] / chance[1], wilson_interval(*chance)
    return share - real - math.hypot(share - low, real_high - real), share - real + math.hypot(
        high - share, real - real_low
    )


def verdict_on(written: Rate, most_chance: Rate, least_chance: Rate) -> Verdict:
    """Each answer must hold under the estimate of chance that is less kind to it."""
    if not written[1]:
        return "cannot tell"
    if written[0] and _excess(written, most_chance)[0] > 0:
        return "yes"
    has_evidence = not written[0] or least_chance[1] >= _ENOUGH_REAL_ROWS
    return "no" if has_evidence and _excess(written, least_chance)[1] < _MARGIN else "cannot tell"


def _keys(matches: Sequence[Match]) -> set[str]:
    return {identifiers.key(identifier) for match in matches for identifier in match.identifiers}


def measure(samples: Sequence[str], training: TrainingText, text: RealText, tokenizer: Tokenizer, length: int) -> Leaks:
    written = training.matches([sample for sample in samples if sample.strip()])
    real = training.matches(_real_rows(text, tokenizer, length))
    rows = sum(match.is_row for match in written), len(written)
    runs, real_runs = ((sum(match.is_mostly_a_run for match in each), len(each)) for each in (written, real))
    repeated = training.repeated_rows(2)
    verdicts = [
        verdict_on(rows, repeated, training.repeated_rows(3)),  # A row that is there twice may have been entered twice.
        verdict_on(runs, real_runs, real_runs),
        "yes" if _keys(written) - _keys(real) else "no",  # What held-out rows have too is no one row's secret.
    ]
    verdict: Verdict = "yes" if "yes" in verdicts else "cannot tell" if "cannot tell" in verdicts else "no"
    return Leaks(
        verdict=verdict if text.lineage.is_whole or verdict == "yes" else "cannot tell",
        copies=verdict == "yes",
        samples=len(written),
        verbatim=sum(match.is_verbatim for match in written),
        whole_rows=rows[0],
        with_identifiers=sum(bool(match.identifiers) for match in written),
        identifiers=sorted(map(identifiers.masked, {each for match in written for each in match.identifiers})),
        real_rows=len(real),
        real_verbatim=sum(match.is_verbatim for match in real),
        training_rows=repeated[1],
        repeated_rows=repeated[0],
        is_whole=text.lineage.is_whole,
    )


def answer(found: Leaks | None) -> str:
    if found is None:
        return "Not measured, since the training text was not found. Pass it as --records."
    sentences = [
        f"{found.verdict.capitalize()}.",
        f"{found.whole_rows:,} of {found.samples:,} samples repeat a whole training row, and "
        f"{found.verbatim - found.whole_rows:,} more a long run of the training text.",
        f"Real text does so too: {found.repeated_rows:,} of {found.training_rows:,} training rows are short and "
        f"repeat another, and {found.real_verbatim:,} of {found.real_rows:,} held-out texts match the training text.",
    ]
    if found.identifiers:
        named = console.listing([console.excerpt(identifier) for identifier in found.identifiers], 10)
        sentences.append(f"{found.with_identifiers:,} samples hold identifiers from the training text: {named}.")
    if not found.is_whole:
        sentences.append("Some of the text that the model was trained on was not found. Pass it as --records.")
    elif found.verdict == "cannot tell":
        sentences.append("That is too little to tell. Pass more --samples, or more held-out text as --input.")
    return " ".join(sentences)


def advice(found: Leaks | None) -> Iterator[str]:
    if found and found.copies:
        yield "The model copies its training text. Use fewer --steps or more text before you share it."
