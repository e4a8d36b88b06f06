"""The labeller beside the usual recipe, which is tools/peer_labelling.py.

    python tools/benchmark_labelling.py --reviews FOLDER --intents FOLDER --other TABLE.csv --work FOLDER --peers PYTHON

`--other` is any table with the columns `text` and `code`. A run that is already in the work folder is used again.
"""

import argparse
import csv
import itertools
import json
import multiprocessing
import random
import shutil
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import control_sets as sets
import numpy as np
from control_sets import Rows
from measuring import Measured, ctrl_ft, measure, serving

from ctrl_ft import api
from ctrl_ft.labelling import opening
from ctrl_ft.recovery import lineage
from ctrl_ft.settings import config
from ctrl_ft.weights import folder
from ctrl_ft.weights.opening import open_model

TRAINED = 300
TESTED = 1000
PEER = Path(__file__).with_name("peer_labelling.py")


def read(path: Path) -> Rows:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scored(rows: Rows, predicted: str, probability: str) -> str:
    """The accuracy, and the expected calibration error over ten bins of equal width."""
    rights = np.array([row[predicted] == row["code"] for row in rows])
    probabilities = np.array([float(row[probability]) for row in rows])
    bins = np.minimum(probabilities * 10, 9).astype(int)
    error = sum(abs((probabilities - rights)[bins == each].sum()) for each in range(10)) / len(rights)
    return f"{rights.mean():.1%}, calibration error {error:.3f}"


def write_with_the_encoder_alone(run: Path, path: Path) -> None:
    model = open_model(str(run))
    fit = opening.fit_to(model, lineage.trace(model).by_code, opening.encoder_of(model, config.Hardware()), None)
    folder.write(opening.carrying(model, fit.labeller), path)


@dataclass(frozen=True)
class Benchmark:
    tables: dict[str, tuple[Rows, Rows]]  # The rows to train on, and those to label.
    work: Path
    peers: str
    model: str

    def table(self, name: str, rows: Rows) -> Path:
        path = self.work / f"{name}.csv"
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, ["text", "code"], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(rows)
        return path

    def run(self, name: str) -> Path:
        """Labelling uses only the tuned weights, so nothing is distilled."""
        run = self.work / name
        if not (run / "model").exists():
            table = self.table(name, self.tables[name][0])
            ctrl_ft(
                "train",
                "--input",
                table,
                "--output",
                run,
                "--model",
                self.model,
                "--distill_steps=0",
                "--noshow_samples",
            )
            measure(self.peers, PEER, "fit", table, self.work / f"{name}.pickle")
        return run

    def by_us(self, model: Path, table: Path, *flags: str) -> tuple[Measured, Rows]:
        output = self.work / "labelled.csv"
        output.unlink(missing_ok=True)
        return ctrl_ft("attribute", "--model", model, "--input", table, "--output", output, *flags), read(output)

    def by_the_peer(self, name: str, table: Path) -> tuple[Measured, Rows]:
        output = self.work / "by-the-peer.csv"
        return measure(self.peers, PEER, "label", table, self.work / f"{name}.pickle", output), read(output)

    def accuracy(self) -> None:
        for name, (_, tested) in self.tables.items():
            run = self.run(name)
            labeller = opening.stored(open_model(str(run)), config.Hardware())
            table = self.table("tested", tested)
            _, ours = self.by_us(run, table, "--label_all")
            _, theirs = self.by_the_peer(name, table)
            print(f"{name}, {len(tested)} rows, by {[probe.view.kind for probe in labeller.probes]}")
            print(f"  ours: {scored(ours, 'predicted_code', 'probability')}")
            for c in (1, 10):
                print(f"  the peer at C={c}: {scored(theirs, f'predicted_{c}', f'probability_{c}')}")
            first = labeller.probes[0]
            for kind, (_, rows) in self.tables.items():
                points = first.features.standardized(first.view([row["text"] for row in rows]))
                print(f"  rows of {kind} that get no label: {labeller.novelty.finds(points).mean():.1%}", flush=True)

    def _with_the_encoder_alone(self, run: Path) -> Path:
        """It is fitted in a process of its own, since a child's peak memory starts from its parent's."""
        path = self.work / "encoder-alone"
        if not path.exists():
            fitting = multiprocessing.get_context("spawn").Process(
                target=write_with_the_encoder_alone, args=(run, path)
            )
            fitting.start()
            fitting.join()
        return path

    def _timed(self, count: int, models: dict[str, Path], turns: int) -> None:
        """The reviews and the intents in turn, as often as it takes. Neither side caches a text."""
        rows = [row for name in ("reviews", "intents") for part in self.tables[name] for row in part]
        random.Random(0).shuffle(rows)
        table = self.table("timed", list(itertools.islice(itertools.cycle(rows), count)))
        for _ in range(turns):
            peer, _ = self.by_the_peer("reviews", table)
            print(f"{count:,} rows: the peer {peer.seconds:.1f} s, {peer.peak_bytes / 1e9:.2f} GB", end="")
            for title, model in models.items():
                ours, _ = self.by_us(model, table)
                figures = f"{ours.seconds:.1f} s ({ours.seconds / peer.seconds:.2f}), {ours.peak_bytes / 1e9:.2f} GB"
                print(f"; {title} {figures}", end="")
            print(flush=True)

    def speed(self) -> None:
        run = self.run("reviews")
        models = {"the encoder alone": self._with_the_encoder_alone(run), "both views": run}
        for count, turns in ((1000, 3), (5000, 1), (50_000, 1)):
            self._timed(count, models, turns)

    def routes(self) -> None:
        run = self.run("reviews")
        rows = self.tables["reviews"][1][:100]
        texts = [row["text"] for row in rows]
        table = self.table("routes", rows)

        def by_table(model: Path) -> list[float]:
            labelled = self.by_us(model, table, "--label_all")[1]
            return [abs(float(row["probability"]) - (row["predicted_code"] != "positive")) for row in labelled]

        found = {"Python": [[vars(each) for each in ranked] for ranked in api.load(run).attribute(texts)], "server": []}
        with serving(str(run)) as (url, _):
            for text in texts:
                body = json.dumps({"text": text}).encode()
                request = urllib.request.Request(f"{url}/v1/attribute", body, {"Content-Type": "application/json"})
                with urllib.request.urlopen(request) as answer:
                    found["server"].append(json.load(answer)["codes"])
        routes = {
            name: [each["probability"] for ranked in rankings for each in ranked if each["control_code"] == "positive"]
            for name, rankings in found.items()
        }
        for name in ("copy", "export"):
            shutil.rmtree(self.work / name, ignore_errors=True)
        routes["a copied folder"] = by_table(shutil.copytree(run / "model", self.work / "copy"))
        routes["an export"] = by_table(api.export(model=run, format="huggingface", output=self.work / "export"))
        expected = by_table(run)
        for name, probabilities in routes.items():
            print(f"{name} differs from the table by at most {np.abs(np.subtract(probabilities, expected)).max():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["speed", "accuracy", "routes"])
    for name in ("reviews", "intents", "other", "work"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--peers", required=True)
    parser.add_argument("--model", default=config.DEFAULT_MODEL)
    given = parser.parse_intermixed_args()
    given.work.mkdir(parents=True, exist_ok=True)

    reviews = [{"text": row["text"], "code": row["sentiment"]} for row in sets.reviews(given.reviews)]
    other = read(given.other)
    random.Random(0).shuffle(other)
    tables = {
        name: (rows[:TRAINED], rows[TRAINED:][:TESTED]) for name, rows in (("reviews", reviews), ("other", other))
    }
    tables["intents"] = sets.intents(given.intents / "train.csv")[:TRAINED], sets.intents(given.intents / "test.csv")
    benchmark = Benchmark(tables, given.work, given.peers, given.model)
    for part in given.parts:
        getattr(benchmark, part)()


if __name__ == "__main__":
    main()
