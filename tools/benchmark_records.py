"""How build_records scales, with CTRL's vocabulary, and how it compares with bare tokenizers.

    python tools/benchmark_records.py --vocabulary FOLDER_WITH_VOCAB_AND_CODES TEXT_FILE ...

The files' lines are shuffled again and again to reach each size, so that no passage repeats.
"""

import argparse
import random
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import Contender, ctrl_ft, measure

from ctrl_ft.tokenizers import loading

TIME_READING = """
import sys, time
from pathlib import Path
from ctrl_ft.control import codes
from ctrl_ft.settings import config, spec
from ctrl_ft.data.records import store
from ctrl_ft.data.windows import packing as windows
from ctrl_ft.tokenizers import loading
store.import_tensorflow()
began = time.perf_counter()
data = spec.DataSpec.of(vars(config.Train(sequence_len=256)))
stored, tokenizer = store.Records(Path(sys.argv[1])), loading.load(Path(sys.argv[1]))
source = windows.Windows(stored, codes.Codes({"Text": (0,)}, (1,)), tokenizer, data, spec.Recipe())
opened = time.perf_counter()
source.training_rows(range(10**9, 10**9 + 400))
print(f"{opened - began:.2f} s to open, {(time.perf_counter() - opened) * 10:.1f} ms a batch of 4 x 256 from row 10^9")
"""


def write_text(path: Path, lines: list[str], megabytes: int, separator: str) -> None:
    rng = random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < megabytes * 1e6:
            file.write(separator.join(rng.choices(lines, k=10_000)) + separator)


def tokenize_with_peers(text: Path, vocabulary: Path, peers: str | None) -> None:
    bare = Contender(sys.executable, "tokenize_fastbpe", text, vocabulary)
    print(f"100 MB, fastBPE: {bare.seconds_to_start:.1f} s")
    bare.finish()
    if peers:
        loading.load(vocabulary).save(text.parent)
        slow = Contender(peers, "tokenize_transformers", text, text.parent)
        print(f"CTRLTokenizer, on 3 MB: {statistics.median(slow.take_turn() for _ in range(6)) / 1e6:.1f} MB a second")
        slow.finish()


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
                if (layout, megabytes) == ("lines", 100):
                    tokenize_with_peers(text, arguments.vocabulary, arguments.peers)


if __name__ == "__main__":
    main()
