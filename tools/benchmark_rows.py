"""A whole `train` on short rows, beside that of an earlier commit, and how much of a window counts in the loss.

    python tools/benchmark_rows.py [--intents FOLDER] [--against COMMIT] [--rows N] [--set NAME=VALUE] [TABLE ...]

The tables are made-up lodgings with three attributes, and with --intents, BANKING77's train.csv. They are left in
--tables for benchmark_speed.py. Both commits start with no compiled programs on disk.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import control_sets as sets
from measuring import measure

ROOT = Path(__file__).parents[1]


def train(code: Path, work: Path, table: Path, flags: list[str]) -> tuple[float, dict, list[dict]]:
    """Its seconds, its settings and its steps. `-P` keeps the folder that this is run from off Python's path."""
    environment = f"PYTHONPATH={code}", f"TF_XLA_FLAGS=--tf_xla_persistent_cache_directory={work}-programs"
    command = "env", *environment, sys.executable, "-P", "-m", "ctrl_ft.train", "--input", table, "--output", work
    seconds, lines = (
        measure(*command, *flags).seconds,
        map(json.loads, (work / "metrics.jsonl").read_text().splitlines()),
    )
    return seconds, json.loads((work / "run.json").read_text())["settings"], [line for line in lines if "loss" in line]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--intents", type=Path)
    parser.add_argument("--tables", type=Path, default=Path("runs/bench"))
    parser.add_argument("--against", default="a72bc36")
    parser.add_argument("--rows", type=int)
    parser.add_argument("--set", action="append", default=[], help="a flag of train for both commits, as epochs=1")
    given = parser.parse_args()
    tables = {"lodgings": sets.lodgings(588, 0)[0]}
    if given.intents and given.intents.exists():
        tables["intents"] = [{"text": r["text"], "code": r["code"]} for r in sets.intents(given.intents / "train.csv")]
    given.tables.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.run(
            ["git", "archive", given.against, "ctrl_ft"], cwd=ROOT, capture_output=True, check=True
        )
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        for name in given.names or tables:
            rows, table = tables[name][: given.rows], given.tables / f"{name}.jsonl"
            table.write_text("".join(json.dumps(row) + "\n" for row in rows))
            flags = [f"--code_column={column}" for column in rows[0] if column != "text"]
            flags += [f"--{flag}" for flag in given.set]
            seconds, settings, steps = train(ROOT, Path(folder, name), table, flags)
            share = (
                statistics.fmean(step["tokens"] for step in steps) / settings["batch_size"] / settings["sequence_len"]
            )
            print(f"{name}: {seconds:.0f} s for {len(steps)} steps, and {share:.0%} of a window counts", flush=True)
            before, _, steps = train(Path(folder), Path(folder, f"{name}-before"), table, flags)
            print(
                f"{given.against}: {before:.0f} s for {len(steps)} steps. The ratio is {seconds / before:.2f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
