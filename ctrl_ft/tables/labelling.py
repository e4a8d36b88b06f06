"""Label a table: the likeliest code of each column for each row, with its probability."""

import collections
import functools
import heapq
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ctrl_ft.control.conditions import value_of
from ctrl_ft.data.records.store import TRAIN, VALIDATION, Records
from ctrl_ft.inference import attribution
from ctrl_ft.inference.labeller import ROW_TOKENS, Belief, Labeller, independent_labels, real_rows
from ctrl_ft.recovery import lineage
from ctrl_ft.settings import config
from ctrl_ft.tables.extending import Done, Load, Task
from ctrl_ft.tables.novelty import Novelty, untuned_base
from ctrl_ft.tables.reading import Line
from ctrl_ft.tables.writing import Cells
from ctrl_ft.weights.pretrained import Pretrained

_SUSPECTS, _HELD_OUT_ROWS = 20, 256


def _shares(training: Mapping[str, Records], labels: Sequence[str]) -> Iterator[tuple[str, float]]:
    """The odds of each code in training: against the others of its column, or for a label against its absence."""
    for name, records in training.items():
        counts = records.codes[name]
        share = counts.tokens_in(TRAIN) / records.manifest["train_tokens"]
        yield (
            name,
            share / max(1 - share, 1e-3) if name in labels else max(counts.documents, counts.tokens / ROW_TOKENS),
        )


class Labelling(Task):
    title = "Labelling"

    def __init__(self, model: Pretrained, settings: config.Attribute, load: Load) -> None:
        self._model, self._settings, self._load, codes = model, settings, load, model.codes
        self._given_odds, self._labels = attribution.prior_odds(codes, settings.prior), independent_labels(model)
        self._columns = {
            key: rest for key, names in codes.rivals.items() if (rest := [*filter(self._is_a_class, names)])
        }
        is_one = len(self._columns) == 1 and not codes.numbers and not self._labels
        self._titles = {key: f"predicted_{'code' if is_one or key is None else key}" for key in self._columns}
        self.added: dict[str, type] = {
            title: float if key in codes.numbers else str for key, title in self._titles.items()
        }
        for label in self._labels:
            self.added |= {f"predicted_{label}": int, f"probability_{label}": float}
        self.added |= {"probability": float}

    def _is_a_class(self, name: str) -> bool:
        return name not in self._labels

    @functools.cached_property
    def _judges(self) -> tuple[Labeller, Novelty | None]:
        model, settings, training = self._model, self._settings, lineage.trace(self._model).by_code
        is_known = training.keys() >= model.codes.prefixes.keys() and not settings.prior
        odds = dict(_shares(training, self._labels)) if is_known else self._given_odds
        labeller = Labeller(model, real_rows(model, training, TRAIN, ROW_TOKENS), self._load(model).score, odds)
        held = real_rows(model, training, VALIDATION, ROW_TOKENS)
        held = random.Random(0).sample(held, min(len(held), _HELD_OUT_ROWS))
        losses = labeller.calibrate(held) if held else []
        base = None if settings.label_all else untuned_base(model, settings.base_model)
        return labeller, Novelty(self._load(base), [row.text for row in held], losses) if base else None

    def _predicted(self, line: Line, belief: Belief) -> Cells:
        """A number is the mean of its codes' values. `probability` is that of all the other predictions together."""
        found, numbers = belief.probabilities, self._model.codes.numbers
        cells, certainties, checks = Cells(), [], []
        for column, names in self._columns.items():
            if column in numbers:
                mean = sum(value * found[code] for value, code in numbers[column].items())
                cells[self._titles[column]] = float(f"{mean:.4g}")
                continue
            best = max(names, key=found.__getitem__)
            cells[self._titles[column]] = value_of(column, best) if column else best
            certainties.append(found[best])
            checks += [(code, best, found[code]) for code in line.codes if code in names]
        for label in self._labels:
            cells |= {f"predicted_{label}": int(found[label] >= 0.5), f"probability_{label}": round(found[label], 4)}
            certainties.append(max(found[label], 1 - found[label]))
            answers, is_given = (f"not {label}", label), label in line.codes
            check = answers[is_given], answers[found[label] >= 0.5], found[label] if is_given else 1 - found[label]
            checks += [check] * line.has_codes
        return cells | {"probability": round(math.prod(certainties), 4) if certainties else None, "checks": checks}

    def __call__(self, lines: Sequence[Line], first: int, seed: int) -> list[Cells]:
        texts = {at: text for at, line in enumerate(lines) if (text := line.document.text.strip())}
        results, (labeller, novelty) = [Cells() for _ in lines], self._judges
        beliefs = labeller.beliefs(list(texts.values()))
        unlike = (
            novelty.finds(list(texts.values()), [each.loss for each in beliefs]) if novelty else [False] * len(texts)
        )
        for at, belief, is_unlike in zip(texts, beliefs, unlike, strict=True):
            results[at] = {"is_unlike": True} if is_unlike else self._predicted(lines[at], belief)
        return results

    def summarize(self, done: Done) -> dict[str, Any]:
        counts = collections.Counter(without_text=0, unlike=0, labels=0)

        def disagreements() -> Iterator[dict[str, Any]]:
            for line, cells in done:
                counts.update(without_text=not cells, unlike="is_unlike" in cells, labels=len(cells.get("checks", ())))
                for given, best, probability in (check for check in cells.get("checks", ()) if check[0] != check[1]):
                    counts["wrong"] += 1
                    where = {"line": line.row.line, "text": line.document.text}
                    yield where | {"label": given, "predicted": best, "probability": probability}

        suspects = heapq.nsmallest(_SUSPECTS, disagreements(), key=lambda suspect: suspect["probability"])
        wrong = counts.pop("wrong", 0)
        return {**counts, "agreement": 1 - wrong / counts["labels"] if counts["labels"] else None, "suspects": suspects}
