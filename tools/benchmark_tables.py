"""How build_records scales with the rows of a table, in each format that streams: benchmark_tables.py TEXT_FILE

Each row is a few words of that file, under one of five codes. Processor time is that of all the processes.
"""

import argparse
import csv
import itertools
import json
import random
import resource
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import ctrl_ft

Rows = Iterator[dict[str, str]]


def make_rows(words: list[str], count: int) -> Rows:
    rng = random.Random(0)
    for _ in range(count):
        start = rng.randrange(len(words) - 20)
        yield {"text": " ".join(words[start : start + rng.randint(6, 20)]), "code": rng.choice("ABCDE")}


def write(path: Path, rows: Rows) -> None:
    if path.suffix == ".parquet":
        import pyarrow.parquet

        with pyarrow.parquet.ParquetWriter(path, pyarrow.schema({"text": "string", "code": "string"})) as writer:
            while group := list(itertools.islice(rows, 50_000)):
                writer.write_table(pyarrow.Table.from_pylist(group))
        return
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows(itertools.chain([("text", "code")], map(dict.values, rows)))
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("formats", nargs="*", default=["csv", "jsonl", "parquet"])
    arguments = parser.parse_args()
    words = arguments.text.read_text(encoding="utf-8").split()
    for suffix, count in itertools.product(arguments.formats, (50_000, 500_000)):
        with tempfile.TemporaryDirectory() as folder:
            write(table := Path(folder, f"rows.{suffix}"), make_rows(words, count))
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            built = ctrl_ft("build_records", "--input", table, "--output", Path(folder, "records"))
            used = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
        print(f"{count:,} rows, {suffix}: {built.seconds:.1f} s, {used:.1f} CPU-s, {built.peak_bytes / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
