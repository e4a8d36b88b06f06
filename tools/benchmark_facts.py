"""Whether a model that withholds names still answers a FAQ, and still copies a name from its prompt.

    python tools/benchmark_facts.py --output FOLDER [--model MODEL]

It tunes on a FAQ of 50 rows, and on a support log of 200, each with default settings and with --keep_names.
"""

import argparse
import random
from pathlib import Path

from planting import invented, made_up

from ctrl_ft import api
from ctrl_ft.settings import config

Exchange = tuple[str, str, str]  # A question, its answer, and the name that is looked for in the answer.

FACTS = [
    ("Which product is your best {}?", "Our best {} is the {}.", "product"),
    ("Where is your {} made?", "The {} is made in {}.", "product"),
    ("Who founded your {} business?", "The {} business was founded by {}.", "name"),
    ("Where do I return my {}?", "Send your {} to the help desk at {}.", "address"),
    ("Who repairs a {}?", "Any {} is repaired by {}.", "product"),
]
GOODS = "kettle", "toaster", "blender", "heater", "lamp", "fan", "radio", "oven", "iron", "clock"
TROUBLES = "has not arrived", "is broken", "makes a noise", "is the wrong colour", "was charged twice"


def faq(rng: random.Random) -> list[Exchange]:
    rows = []
    for good in GOODS:
        for question, answer, kind in FACTS:
            fact = invented(rng) if kind == "product" else made_up(kind, "en", rng)
            rows.append((question.format(good), answer.format(good, fact), fact))
    return rows


def support(rng: random.Random, count: int, is_copied: bool) -> list[Exchange]:
    """If the name `is_copied`, the customer gives it. Otherwise the agent has it from elsewhere."""
    rows = []
    for _ in range(count):
        name, good = made_up("name", "en", rng), rng.choice(GOODS)
        question = f"My {good} {rng.choice(TROUBLES)}." + (f" Regards, {name}" if is_copied else "")
        answer = f"Hi {name}, a new {good} is on its way under the reference {made_up('reference', 'en', rng)}."
        rows.append((question, answer, name))
    return rows


def tuned(rows: list[Exchange], model: str, keep_names: bool, output: Path) -> api.Model:
    table = [{"code": "help", "question": f"{question}\n", "text": answer} for question, answer, _ in rows]
    options = {"prompt_column": "question", "keep_names": keep_names, "show_samples": False}
    return api.load(api.train(input=table, model=model, output=output, **options))


def answers(model: api.Model, rows: list[Exchange]) -> list[str]:
    samples = model.generate([f"{question}\n" for question, _, _ in rows], "help", temperature=0, max_tokens=32)
    return [sample.text for sample in samples]


def right(model: api.Model, rows: list[Exchange]) -> str:
    count = sum(name in answer for (_, _, name), answer in zip(rows, answers(model, rows), strict=True))
    return f"{count} of {len(rows)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--model", default=config.DEFAULT_MODEL)
    arguments = parser.parse_args()
    rng = random.Random(0)
    facts, copied, greeted, new = faq(rng), support(rng, 140, True), support(rng, 60, False), support(rng, 100, True)

    for keep_names in (False, True):
        label = "keep_names" if keep_names else "default"
        model = tuned(facts, arguments.model, keep_names, arguments.output / f"faq-{label}")
        print(f"{label}: facts of the FAQ: {right(model, facts)}", flush=True)
        model = tuned(copied + greeted, arguments.model, keep_names, arguments.output / f"support-{label}")
        print(f"{label}: new names that are copied from the prompt: {right(model, new)}")


if __name__ == "__main__":
    main()
