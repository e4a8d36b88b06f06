"""The tables that tools/benchmark_control.py tunes on, and the judges that read what the models write."""

import csv
import functools
import itertools
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

Rows = list[dict[str, Any]]
SITES = {"amazon": "amazon_cells", "imdb": "imdb", "yelp": "yelp"}
SENTIMENTS = "negative", "positive"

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

# Lodgings. Each value has several wordings, and a text states its three values in any order, among other clauses.
WORDINGS = {
    "place": {
        "coast": ["on the beach", "by the sea", "a short walk from the harbour", "right on the waterfront"],
        "mountains": ["high in the mountains", "under a snowy peak", "beside the ski slopes", "in an alpine valley"],
        "city": ["in the city centre", "downtown", "next to the metro", "among the skyscrapers"],
        "country": ["on a working farm", "deep in the countryside", "among the vineyards", "in a sleepy village"],
    },
    "price": {
        "cheap": ["is cheap", "suits a tight budget", "is a real bargain", "has very affordable rooms"],
        "mid": ["is moderately priced", "charges average rates", "has mid-range rooms", "is fairly priced"],
        "costly": ["is expensive", "costs a fortune", "charges luxury rates", "is on the pricey side"],
    },
    "pets": {
        "pets": ["welcomes dogs", "lets you bring your cat", "is pet friendly", "has a bed for your puppy"],
        "nopets": ["does not allow dogs", "turns away all animals", "is not pet friendly", "has a ban on pets"],
    },
}
CUES = {
    "coast": "beach|\\bsea\\b|harbou?r|waterfront",
    "mountains": "mountain|peak|\\bski\\b|alpine",
    "city": "\\bcity\\b|downtown|metro|skyscraper",
    "country": "\\bfarm\\b|countryside|vineyard|village",
    "cheap": "cheap|budget|bargain|affordable",
    "mid": "moderate|average rates|mid-range|fairly priced",
    "costly": "expensive|fortune|luxury|pricey",
    "pets": "welcomes dogs|bring your (cat|dog)|(?<!not )pet friendly|your puppy",
    "nopets": "not allow|turns away|not pet friendly|ban on",
}
DISTRACTORS = [
    "welcomes children",
    "does not serve lunch",
    "has a painting of a horse in the hall",
    "is run by two sisters",
    "has very quiet rooms",
    "is on the small side",
    "charges nothing for parking",
    "closes in January",
    "is not easy to find",
    "has a friendly cook",
]
USUAL_PRICE = {"coast": "mid", "mountains": "costly", "city": "costly", "country": "cheap"}


def reviews(folder: Path, *sites: str) -> Rows:
    rows = [
        {"text": text.strip(), "site": site, "sentiment": SENTIMENTS[int(label)]}
        for site in sites or SITES
        for line in (folder / f"{SITES[site]}_labelled.txt").read_bytes().splitlines()
        for text, label in [line.decode().rsplit("\t", 1)]
    ]
    return random.Random(0).sample(rows, len(rows))


def intents(path: Path) -> Rows:
    with path.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return random.Random(0).sample(rows, len(rows))


def _description(cell: Sequence[str], rng: random.Random) -> str:
    place, *others = (rng.choice(values[value]) for values, value in zip(WORDINGS.values(), cell, strict=True))
    clauses = [f"{rng.choice(['is', 'stands', 'lies'])} {place}", *others, *rng.sample(DISTRACTORS, rng.randint(0, 2))]
    rng.shuffle(clauses)
    name = f"The {rng.choice(['Old', 'Green', 'Royal', 'Little'])} {rng.choice(['Mill', 'Lodge', 'Inn', 'House'])}"
    text = f"{rng.choice([name, name, 'This hotel', 'Our guesthouse'])} {clauses[0]}"
    for clause in clauses[1:]:
        text += rng.choice([". It ", " and ", ", and it ", ". The place ", ". It also ", ", but "]) + clause
    return text + "."


def lodgings(count: int, seed: int) -> tuple[Rows, list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Rows, the combinations that they have, and a quarter that they lack. Price and pets go with the place."""
    rng, cells = random.Random(seed), list(itertools.product(*WORDINGS.values()))
    unseen = rng.sample([cell for cell in cells if cell[1] != USUAL_PRICE[cell[0]]], len(cells) // 4)
    seen = [cell for cell in cells if cell not in unseen]
    odds = [(3 if USUAL_PRICE[a] == b else 1) * (2 if (a == "city") == (c == "nopets") else 1) for a, b, c in seen]
    drawn = rng.choices(seen, odds, k=count)
    return [{"text": _description(cell, rng), **dict(zip(WORDINGS, cell, strict=True))} for cell in drawn], seen, unseen


# Restaurants. A prompt lists facts, and its answer is a short or a long description that has them all.
SYLLABLES = "al bar cor del fen gal hol jun kel lor mar nor pel quin ros sel tam ver wil zan".split()  # noqa: SIM905
FACTS = {
    "food": ["Thai", "Greek", "Mexican", "French", "Indian", "Italian", "Korean", "Turkish"],
    "area": ["harbour", "station", "market", "university", "cathedral", "river"],
    "price": ["cheap", "moderate", "high"],
}
OPENINGS = {
    "short": [
        "{name} serves {food} food near the {area} at {price} prices.",
        "For {food} food at {price} prices, try {name} by the {area}.",
        "Near the {area}, {name} has {food} dishes and {price} prices.",
    ],
    "long": [
        "{name} is a {food} restaurant close to the {area}, and its prices are {price}.",
        "There is a {food} restaurant near the {area} called {name}, where prices are {price}.",
        "If you like {food} cooking, you will find {name} beside the {area}, with {price} prices.",
    ],
}
REMARKS = [
    "The staff are friendly.",
    "It is wise to book at weekends.",
    "Portions are generous.",
    "The menu changes with the seasons.",
    "It stays open late.",
    "Children are welcome there.",
]


def restaurants(count: int, seed: int) -> Rows:
    rng, rows = random.Random(seed), []
    for code in itertools.islice(itertools.cycle(OPENINGS), count):
        facts = {"name": "".join(rng.sample(SYLLABLES, 2)).title()} | {key: rng.choice(FACTS[key]) for key in FACTS}
        prompt = "Describe: " + ", ".join(
            f"{key}[{value}]" for key, value in rng.sample(list(facts.items()), len(facts))
        )
        answer = " ".join(
            [rng.choice(OPENINGS[code]).format(**facts), *rng.sample(REMARKS, rng.randint(1, 2) * (code == "long"))]
        )
        messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        rows.append({"messages": messages, "code": code, "facts": list(facts.values())})
    return rows


def stated(text: str) -> set[str]:
    """The values of a lodging that a text states."""
    return {value for value, cue in CUES.items() if re.search(cue, text, re.IGNORECASE)}


@functools.cache
def pretrained(kind: str, name: str) -> tuple[Any, Any]:
    import transformers

    model = getattr(transformers, f"AutoModel{kind}").from_pretrained(name).requires_grad_(False)
    return transformers.AutoTokenizer.from_pretrained(name), model


def _batches(tokenizer: Any, texts: Sequence[str]) -> list[Any]:
    groups = (list(texts[at : at + 16]) for at in range(0, len(texts), 16))
    return [tokenizer(group, padding=True, truncation=True, return_tensors="pt") for group in groups]


def sentiments_of(texts: Sequence[str]) -> np.ndarray:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    tokenizer, model = pretrained("ForSequenceClassification", name)
    logits = np.concatenate([model(**batch).logits.numpy() for batch in _batches(tokenizer, texts)])
    return np.array(SENTIMENTS)[logits.argmax(1)]


def perplexity(prompts: Sequence[str], texts: Sequence[str]) -> float:
    """Of the texts, after their prompts, under gpt2."""
    import torch

    tokenizer, model = pretrained("ForCausalLM", "openai-community/gpt2")
    tokenizer.pad_token, end, total, count = tokenizer.eos_token, tokenizer.eos_token, 0.0, 0
    starts = iter(len(tokenizer.encode(prompt)) for prompt in prompts)
    for batch in _batches(tokenizer, [end + prompt + text for prompt, text in zip(prompts, texts, strict=True)]):
        ids, mask = batch.input_ids[:, 1:], batch.attention_mask[:, 1:].bool()
        mask &= torch.arange(ids.shape[1]) >= torch.tensor([next(starts) for _ in ids])[:, None]
        logits = model.lm_head(model.transformer(**batch).last_hidden_state[:, :-1][mask])
        total += torch.nn.functional.cross_entropy(logits, ids[mask], reduction="sum").item()
        count += mask.sum().item()
    return float(np.exp(total / count))
