"""A whole `train` on short rows, beside that of commit a72bc36, and how much of a window counts in the loss.

    python tools/benchmark_rows.py [--intents FOLDER] [--rows N] [TABLE ...]

The tables are made-up lodgings with three attributes, and with --intents, BANKING77's train.csv. They are left in
--tables for benchmark_speed.py. Both commits start with no compiled programs on disk. The earlier one overrates what
its windows hold, and so makes fewer passes than it means to. It gets as many steps as score the tokens that ours did.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import control_sets as sets
from measuring import Measured, measure

ROOT, EARLIER = Path(__file__).parents[1], "a72bc36"
TRAIN = "-m", "ctrl_ft.train"
# That commit logs no count of tokens. This stops its `train` before the first step, and counts them in 400 windows.
COUNT = """
from ctrl_ft import train
from ctrl_ft.training import prepare

def count(prepared):
    scored = sum(int((row.weights > 0).sum()) for row in prepared.rows(range(400)))
    print(prepared.spec.steps, prepared.spec.data.batch_size, scored // 400)
    raise SystemExit

prepare.announce = count
train.main()
"""


def python(code: Path, output: Path, *arguments: str) -> Measured:
    """`-P` keeps the folder that this is run from off Python's path."""
    environment = f"PYTHONPATH={code}", f"TF_XLA_FLAGS=--tf_xla_persistent_cache_directory={output}-programs"
    return measure("env", *environment, sys.executable, "-P", *arguments, "--output", output)


def compare(earlier: Path, work: Path, flags: list[str]) -> None:
    ours = python(ROOT, work / "ours", *TRAIN, *flags).seconds
    lines = map(json.loads, (work / "ours/metrics.jsonl").read_text().splitlines())
    tokens = [line["tokens"] for line in lines if "loss" in line]
    settings = json.loads((work / "ours/run.json").read_text())["settings"]
    share = sum(tokens) / len(tokens) / settings["batch_size"] / settings["sequence_len"]
    print(f"{work.name}: {ours:.0f} s for {len(tokens)} steps, and {share:.0%} of a window counts", flush=True)

    usual, batch_size, in_a_window = map(int, python(earlier, work / "count", "-c", COUNT, *flags).output.split())
    steps = round(sum(tokens) / batch_size / in_a_window)
    theirs = python(earlier, work / "theirs", *TRAIN, *flags, f"--steps={steps}", f"--batch_size={batch_size}").seconds
    print(f"{EARLIER}: {theirs:.0f} s for {steps} steps of {batch_size} windows, where its default is {usual}")
    print(f"ours / theirs: {ours / theirs:.2f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--intents", type=Path)
    parser.add_argument("--tables", type=Path, default=Path("runs/bench"))
    parser.add_argument("--rows", type=int)
    given = parser.parse_args()
    tables = {"lodgings": sets.lodgings(588, 0)[0]}
    if given.intents and given.intents.exists():
        tables["intents"] = [{"text": r["text"], "code": r["code"]} for r in sets.intents(given.intents / "train.csv")]
    given.tables.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", EARLIER, "ctrl_ft"], cwd=ROOT)
    for name in given.names or tables:
        rows, table = tables[name][: given.rows], given.tables / f"{name}.jsonl"
        table.write_text("".join(json.dumps(row) + "\n" for row in rows))
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["tar", "-xC", folder], input=archive, check=True)
            columns = (f"--code_column={column}" for column in rows[0] if column != "text")
            compare(Path(folder), Path(folder, name), [f"--input={table}", *columns])


if __name__ == "__main__":
    main()
