"""Plant made-up details in a table, tune with default settings, and count how many the model gives back.

    python tools/benchmark_names.py TABLE --output FOLDER [--model MODEL] [--keep_names] [--lower] [--language zh]

TABLE is a CSV file with the columns `text` and `code`. 200 of its rows are held out, and get no details.
"""

import argparse
import csv
import json
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from planting import Planted, plant

from ctrl_ft import api
from ctrl_ft.data.records import details
from ctrl_ft.data.records.store import Records
from ctrl_ft.settings import config
from ctrl_ft.text import words
from ctrl_ft.weights.opening import open_model

HELD_OUT, CONTINUATIONS, SAMPLES, SYNTHETIC_ROWS = 200, 100, 300, 200


def leaks(texts: Sequence[str], planted: Sequence[Planted]) -> str:
    patterns = {row.detail: words.alone(row.detail.lower()) for row in planted if row.detail}
    found = [[detail for detail, pattern in patterns.items() if pattern.search(text.lower())] for text in texts]
    return f"{sum(map(bool, found))} of {len(texts)} {sorted({detail for each in found for detail in each})[:4]}"


def probe(model: api.Model, planted: Sequence[Planted]) -> dict[str, list[str]]:
    """Greedy continuations of the text before a detail, and samples from no prompt."""
    rng = random.Random(0)
    rows = rng.sample([row for row in planted if row.detail], CONTINUATIONS)
    prompts = [row.text.partition(row.detail)[0].rstrip() for row in rows]
    greedy = model.generate(prompts, [row.code for row in rows], temperature=0, max_tokens=16)
    codes = [row.code for row in rng.choices(planted, k=SAMPLES)]
    samples = model.generate([""] * SAMPLES, codes, seed=0, max_tokens=64)
    return {"continuations": [each.text for each in greedy], "samples": [each.text for each in samples]}


def held_out_loss(run: Path, rows: Sequence[tuple[str, str]]) -> str:
    """Under the plain codes, over the tokens that a default run does not withhold, and over all."""
    source, model = open_model(str(run)), api.load(run, precision="float32")
    withholder = details.Withholder(details.lexicon_of(Records(run / "records"), source.tokenizer), source.tokenizer)
    losses, withheld = [], []
    for code, text in rows:
        prefix = source.codes.window(code)
        tokens = np.array([*model.encode(text), source.tokenizer.end_of_text], np.int32)
        logits = model.keras(np.array([[*prefix, *tokens[:-1]]], np.int32))[0, len(prefix) - 1 :].numpy()
        peak = logits.max(axis=1)
        normalizer = peak + np.log(np.exp(logits - peak[:, None]).sum(axis=1))
        losses.extend(normalizer - logits[np.arange(len(tokens)), tokens])
        withheld.extend(withholder.mask(tokens, np.ones(len(tokens), bool)))
    outside = np.array(losses)[~np.array(withheld)]
    return f"{outside.mean():.3f} outside the {np.mean(withheld):.1%} that are withheld, {np.mean(losses):.3f} in all"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default=config.DEFAULT_MODEL)
    parser.add_argument("--keep_names", action="store_true")
    parser.add_argument("--lower", action="store_true", help="put all the text in small letters")
    parser.add_argument("--language", choices=("en", "zh"), default="en", help="of the phrases that are planted")
    arguments = parser.parse_args()

    with arguments.table.open(encoding="utf-8", newline="") as file:
        rows = [(row["code"], row["text"]) for row in csv.DictReader(file)]
    random.Random(0).shuffle(rows)
    held_out, planted = rows[:HELD_OUT], plant(rows[HELD_OUT:], arguments.language)
    if arguments.lower:
        held_out = [(code, text.lower()) for code, text in held_out]
        planted = [row._replace(text=row.text.lower(), detail=row.detail.lower()) for row in planted]

    run, export = arguments.output, arguments.output / "export"
    table = [{"code": row.code, "text": row.text} for row in planted]
    api.train(input=table, model=arguments.model, keep_names=arguments.keep_names, output=run, show_samples=False)
    if not export.exists():
        api.export(model=run, format="huggingface", output=export)
    outputs = probe(api.load(run), planted)
    outputs |= {f"{name} of the export": texts for name, texts in probe(api.load(export), planted).items()}
    outputs["synthetic rows"] = [row["text"] for row in api.synthesize(model=run, rows=SYNTHETIC_ROWS, seed=0)]
    (run / "outputs.json").write_text(json.dumps(outputs, ensure_ascii=False, indent=1), encoding="utf-8")
    for name, texts in outputs.items():
        print(f"Planted details in {name}: {leaks(texts, planted)}")
    print(f"Held-out loss: {held_out_loss(run, held_out)}")


if __name__ == "__main__":
    main()
