"""Control by attributes, on the Sentiment Labelled Sentences of Kotzias, Denil, de Freitas and Smyth.

    python tools/benchmark_attributes.py FOLDER --work FOLDER [combinations] [sentiment] [synthesis] [named] [wide]

Sentiment is judged by a DistilBERT that was tuned on SST-2, and the site by TF-IDF on real text. It needs transformers.
"""

import argparse
import functools
import itertools
import json
import random
import statistics
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from measuring import ctrl_ft, speeds
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from ctrl_ft import api
from ctrl_ft.evaluation.judge import classifier, wilson_interval
from ctrl_ft.evaluation.variety import distinct_pairs
from ctrl_ft.synthesis.summary import sentences

Rows = list[dict[str, str]]
SITES = {"amazon": "amazon_cells", "imdb": "imdb", "yelp": "yelp"}
SENTIMENTS = "negative", "positive"
CELL = 96
BRIEF = "--model=distilbert/distilgpt2", "--steps=120", "--batch_size=16", "--sequence_len=64"
NEUTRAL = [
    "The film is",
    "I saw this movie",
    "The story",
    "Its cast",
    "This one was",
    "The director",
    "In the end",
    "As a",
]
LEANING = {
    "negative": [
        "I hated this movie",
        "The acting was terrible and",
        "What a boring film",
        "This is the worst story",
        "A waste of two hours",
        "The plot made no sense,",
        "Dull and badly written",
        "I was disappointed by the",
    ],
    "positive": [
        "I loved this movie",
        "The acting was superb and",
        "What a wonderful film",
        "This is the best story",
        "A joy for two hours",
        "The plot was gripping,",
        "Funny and well written",
        "I was delighted by the",
    ],
}


def read(folder: Path) -> Rows:
    rows = [
        {"text": text.strip(), "site": site, "sentiment": SENTIMENTS[int(label)]}
        for site, stem in SITES.items()
        for line in (folder / f"{stem}_labelled.txt").read_bytes().splitlines()
        for text, label in [line.decode().rsplit("\t", 1)]
    ]
    return random.Random(0).sample(rows, len(rows))


def train(run: Path, rows: Rows, columns: Sequence[str], *flags: str) -> Path:
    table = run.with_suffix(".jsonl")
    table.write_text("".join(json.dumps(row) + "\n" for row in rows))
    named = (f"--code_column={column}" for column in columns)
    ctrl_ft("train", "--input", table, "--output", run, *named, "--noshow_samples", "--validate_every=999", *flags)
    return run


@functools.cache
def pretrained(kind: str, name: str) -> tuple:
    import transformers

    model = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name).requires_grad_(False)
    return transformers.AutoTokenizer.from_pretrained(name), model


def sentiments_of(texts: Sequence[str]) -> np.ndarray:
    tokenizer, model = pretrained(
        "SequenceClassification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    )
    batches = (list(texts[at : at + 16]) for at in range(0, len(texts), 16))
    inputs = (tokenizer(batch, padding=True, truncation=True, return_tensors="pt") for batch in batches)
    return np.array(SENTIMENTS)[np.concatenate([model(**own).logits.argmax(1).numpy() for own in inputs])]


def perplexity(samples: Sequence[api.Sample]) -> float:
    """Of the continuations, after their prompts, under gpt2."""
    import torch

    tokenizer, model = pretrained("CausalLM", "openai-community/gpt2")
    losses = []
    for sample in (sample for sample in samples if sample.token_ids):
        ids, count = (
            [tokenizer.eos_token_id, *tokenizer.encode(sample.prompt), *sample.token_ids],
            len(sample.token_ids),
        )
        logits = model(torch.tensor([ids[:-1]]), logits_to_keep=count).logits[0]
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(ids[-count:]), reduction="none").tolist()
    return np.exp(np.mean(losses))


def share(rights: Sequence[bool] | np.ndarray) -> str:
    low, high = wilson_interval(int(sum(rights)), len(rights))
    return f"{np.mean(rights):.1%} ({low:.0%} to {high:.0%}, of {len(rights)})"


def combinations(rows: Rows, work: Path) -> None:
    cells = {c: [r for r in rows if (r["site"], r["sentiment"]) == c] for c in itertools.product(SITES, SENTIMENTS)}
    unseen, known = ("yelp", "negative"), {cell: own[CELL:] for cell, own in cells.items()}
    trained = [row for cell in known if cell != unseen for row in known[cell]]
    random.Random(0).shuffle(trained)
    model = api.load(train(work / "combinations", trained, ["site", "sentiment"], *BRIEF))
    sites = classifier(*zip(*((row["text"], row["site"]) for own in known.values() for row in own), strict=True))

    def both_right(cell: tuple[str, str], texts: Sequence[str]) -> np.ndarray:
        return (sites.predict(texts) == cell[0]) & (sentiments_of(texts) == cell[1])

    def written(cell: tuple[str, str], seed: int, guidance: float | None) -> list[str]:
        samples = model.generate("", "+".join(cell), samples=CELL, max_tokens=48, seed=seed, guidance=guidance)
        return [sample.text for sample in samples]

    readings = {"real": {cell: [row["text"] for row in own[:CELL]] for cell, own in cells.items()}}
    for title, guidance in (("no guidance", 1), ("default", None)):
        readings[title] = {cell: written(cell, seed, guidance) for seed, cell in enumerate(cells)}
    for title, texts in readings.items():
        rights = {cell: both_right(cell, own) for cell, own in texts.items()}
        seen = np.concatenate([own for cell, own in rights.items() if cell != unseen])
        variety = statistics.fmean(map(distinct_pairs, texts.values()))
        print(f"{title}: seen {share(seen)}, unseen {share(rights[unseen])}, distinct pairs {variety:.2f}", flush=True)


def sentiment(rows: Rows, work: Path) -> None:
    model = api.load(train(work / "sentiment", [row for row in rows if row["site"] == "imdb"], ["sentiment"], *BRIEF))
    prompts = {
        "neutral": dict.fromkeys(SENTIMENTS, NEUTRAL),
        "opposing": dict(zip(SENTIMENTS, map(LEANING.get, SENTIMENTS[::-1]), strict=True)),
    }
    for guidance, (title, by_code) in itertools.product((1, None, 4), prompts.items()):
        settings = {"samples": CELL // 8, "max_tokens": 20, "top_k": 0, "top_p": 0.9, "guidance": guidance}
        samples = [
            s for seed, code in enumerate(by_code) for s in model.generate(by_code[code], code, seed=seed, **settings)
        ]
        rights = sentiments_of([s.prompt + s.text for s in samples]) == [s.control_code for s in samples]
        figures = (
            f"perplexity {perplexity(samples):.0f}, distinct pairs {distinct_pairs([s.text for s in samples]):.2f}"
        )
        print(f"guidance {guidance or 'default'}, {title}: {share(rights)}, {figures}", flush=True)


def synthesis(rows: Rows, work: Path) -> None:
    real, more, tested = rows[:300], rows[300:900], rows[900:]
    run = train(work / "synthesis", real, ["sentiment"], "--model=HuggingFaceTB/SmolLM2-135M")
    print(*sentences(api.synthesize(model=run, rows=600, seed=0, output=work / "made.jsonl")), sep="\n")
    made = list(map(json.loads, (work / "made.jsonl").read_bytes().splitlines()))

    def column(rows: Rows, name: str) -> list[str]:
        return [row[name] for row in rows]

    print(f"the judge agrees with {share(sentiments_of(column(made, 'text')) == column(made, 'sentiment'))}")
    for title, own in {"300 real": real, "and 600 made": real + made, "and 600 real": real + more}.items():
        fitted = make_pipeline(TfidfVectorizer(), LogisticRegression()).fit(
            column(own, "text"), column(own, "sentiment")
        )
        print(f"{title}: {share(fitted.predict(column(tested, 'text')) == column(tested, 'sentiment'))}", flush=True)


def named(_: Rows, work: Path) -> None:
    """Three attributes that the text names outright. A quarter of the combinations are left out."""
    values = {
        "animal": ["fox", "heron", "otter", "goat"],
        "place": ["harbour", "orchard", "quarry", "library"],
        "weather": ["rain", "snow", "fog", "sunshine"],
    }
    frames = [
        "In the {weather}, a {animal} wandered past the {place}.",
        "They saw the {animal} near the {place}, despite the {weather}.",
        "By the {place} there was {weather} all day, and one {animal} slept.",
        "Nobody at the {place} expected a {animal} in such {weather}.",
    ]
    rng, cells = random.Random(0), list(itertools.product(*values.values()))
    unseen = set(rng.sample(cells, len(cells) // 4))
    drawn = [dict(zip(values, cell, strict=True)) for cell in rng.choices(sorted(set(cells) - unseen), k=2000)]
    rows = [{"text": rng.choice(frames).format(**row), **row} for row in drawn]
    model = api.load(train(work / "named", rows, list(values), *BRIEF))
    every = list(itertools.chain(*values.values()))
    for title, own in {"seen": sorted(set(cells) - unseen), "unseen": sorted(unseen)}.items():
        asked = own * (CELL // len(own))
        samples = model.generate([""] * len(asked), list(map("+".join, asked)), max_tokens=32, seed=0)
        rights = [{word for word in every if word in s.text} == set(c) for s, c in zip(samples, asked, strict=True)]
        print(f"{title}: {share(rights)}", flush=True)


def wide(_: Rows, work: Path) -> None:
    """Columns of ten values, on a tiny model, so that the cost of the codes is not lost in the model's."""
    rng = random.Random(0)
    for count in (5, 10, 20):
        cells = [{f"c{n}": f"{chr(97 + n)}{rng.randrange(10)}" for n in range(count)} for _ in range(5000)]
        table, run = work / f"wide-{count}.jsonl", work / f"wide-{count}"
        table.write_text("".join(json.dumps({"text": " ".join(row.values()), **row}) + "\n" for row in cells))
        columns = [f"--code_column={name}" for name in cells[0]]
        trained = ctrl_ft("train", "--model=scratch", "--steps=200", "--input", table, "--output", run, *columns)
        written = ctrl_ft("generate", "--model", run, "--prompt=", "--control_code", "+".join(cells[0].values()))
        print(
            f"{10 * count} values: train {trained.seconds:.0f} s in {trained.peak_bytes / 1e9:.2f} GB, at "
            f"{statistics.median(speeds(run)):,.0f} tokens/s; generate {written.seconds:.1f} s",
            flush=True,
        )


def main() -> None:
    parts = {part.__name__: part for part in (combinations, sentiment, synthesis, named, wide)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("reviews", type=Path)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--work", type=Path, required=True)
    arguments = parser.parse_intermixed_args()
    arguments.work.mkdir(parents=True, exist_ok=True)
    for name in arguments.parts:
        print(f"\n{name}", flush=True)
        parts[name](read(arguments.reviews), arguments.work)


if __name__ == "__main__":
    main()
