"""How build_records scales, with CTRL's vocabulary, and how it compares with bare tokenizers.

    python tools/benchmark_records.py --vocabulary FOLDER_WITH_VOCAB_AND_CODES TEXT_FILE ...

The files' lines are shuffled again and again to reach each size, so that no passage repeats.
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import PEERS, ctrl_ft, measure

TIME_READING = """
import sys, time
from pathlib import Path
from ctrl_ft import codes, config
from ctrl_ft.data import records, windows
records.import_tensorflow()
began = time.perf_counter()
source = windows.Windows(records.Records(Path(sys.argv[1])), codes.Codes({"Text": (0,)}, (1,)), 256, config.Train())
opened = time.perf_counter()
source.training_rows(range(10**9, 10**9 + 400))
print(f"{opened - began:.2f} s to open, {(time.perf_counter() - opened) * 10:.1f} ms a batch of 4 x 256 from row 10^9")
"""


def write_text(path: Path, lines: list[str], megabytes: int, separator: str) -> None:
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            file.write(separator.join(rng.choices(lines, k=10_000)) + separator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--vocabulary", type=Path, required=True)
    parser.add_argument("--peers", help="a Python with transformers, to measure CTRLTokenizer too")
    arguments = parser.parse_args()
    lines = [line for path in arguments.texts for line in path.read_text(encoding="utf-8").split("\n")]

    with tempfile.TemporaryDirectory() as folder:
        text, output = Path(folder, "text.txt"), Path(folder, "records")
        for layout, separator in (("lines", "\n"), ("one line", " ")):
            for megabytes in (100, 1000):
                write_text(text, lines, megabytes, separator)
                built = ctrl_ft(
                    "build_records", f"--input=Text={text}", "--model", arguments.vocabulary, "--output", output
                )
                reading = measure(sys.executable, "-c", TIME_READING, output).output.strip()
                print(
                    f"{megabytes} MB, {layout}: {built.seconds:.1f} s, {built.peak_bytes / 1e9:.2f} GB; {reading}",
                    flush=True,
                )
                shutil.rmtree(output)
                if (layout, megabytes) != ("lines", 100):
                    continue
                bare = measure(sys.executable, PEERS, "tokenize_fastbpe", text, arguments.vocabulary, 99)
                print(f"100 MB, fastBPE: {bare.seconds:.1f} s")
                if arguments.peers:
                    from ctrl_ft.tokenizers import loading

                    loading.load(arguments.vocabulary).save(Path(folder))
                    rates = json.loads(
                        measure(arguments.peers, PEERS, "tokenize_transformers", text, folder, 6).output
                    )["rates"]
                    print(f"CTRLTokenizer, on the first 3 MB: {statistics.median(rates) / 1e6:.1f} MB a second")


if __name__ == "__main__":
    main()
