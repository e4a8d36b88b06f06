"""Is the check for copies linear in the text? Time it on rows of a book's words, and on ten times as many.

python tools/benchmark_copying.py BOOK.txt
"""

import argparse
import random
import statistics
import tempfile
import time
from pathlib import Path

from ctrl_ft import api
from ctrl_ft.data.records.decoding import training_text
from ctrl_ft.data.records.store import Records
from ctrl_ft.messages import console
from ctrl_ft.weights.opening import open_tokenizer

MODEL, SIZES, DRAWS, TURNS = "HuggingFaceTB/SmolLM2-135M", (20_000, 200_000), 96, 3


def timed(records: Records, texts: list[str]) -> tuple[float, float]:
    """Seconds to read the training text, and to check one round of draws against it."""
    tokenizer, began = open_tokenizer(MODEL), time.perf_counter()
    with training_text([records], tokenizer) as training:
        read = time.perf_counter()
        assert sum(match.is_copy for match in training.matches(texts)) == DRAWS // 2
        return read - began, time.perf_counter() - read


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("book", type=Path)
    words, rng = parser.parse_args().book.read_text(encoding="utf-8").split(), random.Random(0)
    rows = [" ".join(rng.choices(words, k=rng.randint(6, 20))) for _ in range(max(SIZES) + DRAWS // 2)]
    texts = rows[: DRAWS // 2] + rows[max(SIZES) :]
    with tempfile.TemporaryDirectory() as folder:
        for size in SIZES:
            input = {"A": api.Texts(rows[:size])}
            api.build_records(input=input, model=MODEL, validation_fraction=0, output=Path(folder, str(size)))
        every = [Records(Path(folder, str(size))) for size in SIZES]
        turns = [[timed(records, texts) for records in every] for _ in range(TURNS)]
        small, large = (
            [statistics.median(part) for part in zip(*size, strict=True)] for size in zip(*turns, strict=True)
        )
    lines = [
        [f"{records.codes['A'].tokens:,}", *(f"{seconds:.2f}" for seconds in times)]
        for records, times in zip(every, (small, large), strict=True)
    ]
    ratios = [f"{more / less:.1f}" for less, more in zip(small, large, strict=True)]
    console.table(["tokens", "seconds to read", f"to check {DRAWS} draws"], [*lines, ["ratio", *ratios]])


if __name__ == "__main__":
    main()
