"""The figures as tables, and as one HTML page that needs nothing beside it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from ctrl_ft.evaluation.combinations import Joint
from ctrl_ft.evaluation.figures import Figures
from ctrl_ft.evaluation.readings import Reading
from ctrl_ft.evaluation.scales import Scale

HeaderAndRows = tuple[list[str], list[list[str]]]
_WIDTH, _HEIGHT, _MOST_POINTS = 640, 200, 300


class Section(NamedTuple):
    """Of one model."""

    title: str
    figures: Figures
    answers: dict[str, str]
    advice: list[str]
    metrics: list[dict[str, Any]]


def short_name(model: str) -> str:
    """A report gets passed on, so it names a local model by its folder alone."""
    path = Path(model).expanduser()
    if not path.is_absolute() and not path.exists():
        return model
    path = path.resolve()
    return "/".join(path.parts[-{"model": 2, "step": 3}.get(path.name.partition("-")[0], 1) :])


def _shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def readings(figures: Figures) -> dict[str, Reading]:
    return {
        "real held-out text": figures.real,
        "no guidance": figures.unguided,
        "distilled codes" if figures.is_distilled else f"guidance {figures.guidance:g}": figures.guided,
    }


def tables(figures: Figures) -> tuple[HeaderAndRows, ...]:
    overall = [
        [
            title,
            f"{r.control.accuracy:.0%} ({r.control.low:.0%} to {r.control.high:.0%})" if r.control else "-",
            _shown(r.distinct_pairs, ".2f"),
            _shown(r.fluency, ",.1f"),
            f"{r.longest_copy} tokens",
        ]
        for title, r in readings(figures).items()
    ]
    by_code = [
        [
            name,
            f"{code.train_tokens:,}",
            *(
                _shown(r.control.of_code(index) if r.control else None, ".0%")
                for r in (figures.unguided, figures.guided)
            ),
            *(_shown(value, ",.1f") for value in (code.perplexity_before, code.perplexity, code.perplexity_wrong_code)),
            f"{code.scored_tokens:,}",
        ]
        for index, (name, code) in enumerate(figures.codes.items())
    ]
    return (
        (["text", "control accuracy (95%)", "distinct pairs", "fluency", "longest copy"], overall),
        (
            ["code", "tokens", *list(readings(figures))[1:], "perplexity before", "after", "wrong code", "scored"],
            by_code,
        ),
        *([_combinations(figures.combinations)] if figures.combinations else []),
    )


def _combinations(joints: Mapping[str, Joint]) -> HeaderAndRows:
    rows = [
        [
            title,
            *(f"{share:.0%}" for share in j.by_column.values()),
            f"{j.all_correct:.0%} ({j.low:.0%} to {j.high:.0%})",
            str(j.samples),
        ]
        for title, j in joints.items()
    ]
    return ["text", *next(iter(joints.values())).by_column, "all correct (95%)", "samples"], rows


def _chart(metrics: Sequence[dict[str, Any]], names: Sequence[str]) -> dict[str, Any] | None:
    losses = [(line["step"], line["loss"]) for line in metrics if line.get("loss") is not None]
    if not losses:
        return None
    size = -(-len(losses) // _MOST_POINTS)
    groups = [losses[at : at + size] for at in range(0, len(losses), size)]
    curves = [("training", [(group[-1][0], sum(loss for _, loss in group) / len(group)) for group in groups])]
    for name in names:
        points = [(line["step"], line.get("validation_loss_by_code", {}).get(name)) for line in metrics]
        points += [(line["step"], line.get("earlier_loss_by_code", {}).get(name)) for line in metrics]
        curves.append((name, [(step, loss) for step, loss in points if loss is not None]))
    values = [loss for _, points in curves for _, loss in points]
    low, high, last = min(values), max(values), losses[-1][0]
    placed = [
        (
            name,
            [
                (round(step / last * _WIDTH, 1), round((high - y) / (high - low or 1) * _HEIGHT, 1))
                for step, y in points
            ],
        )
        for name, points in curves
    ]
    return {"curves": placed, "low": low, "high": high, "last": last, "width": _WIDTH, "height": _HEIGHT}


def _scatter(scale: Scale) -> dict[str, Any]:
    low, high = min(scale.asked + scale.written), max(scale.asked + scale.written)

    def placed(value: float) -> float:
        return round((value - low) / (high - low or 1) * _HEIGHT, 1)

    points = [(placed(x), _HEIGHT - placed(y)) for x, y in zip(scale.asked, scale.written, strict=True)]
    return {"points": points, "low": low, "high": high, "size": _HEIGHT, "spearman": _shown(scale.spearman, ".2f")}


def side_by_side(sections: Sequence[Section]) -> HeaderAndRows:
    """A column for each model."""

    def column(figures: Figures) -> dict[str, str]:
        cells = {
            f"control accuracy, {title}": _shown(r.control.accuracy if r.control else None, ".0%")
            for title, r in (("no guidance", figures.unguided), ("guided", figures.guided))
        }
        cells["distinct pairs"] = _shown(figures.guided.distinct_pairs, ".2f")
        cells["longest copy"] = f"{figures.guided.longest_copy} tokens"
        if (like := figures.likeness) and like.words and like.real_words:
            cells["length, against real text"] = f"{like.words / like.real_words:.2f}"
            cells["samples that end"] = _shown(like.ended, ".0%")
        if like:
            cells["told from real text (AUC)"] = f"{like.separability:.2f}"
        if kept := figures.fidelity:
            cells |= {"kept from the prompt": f"{kept.kept:.0%}", "chrF": f"{kept.chrf:.0f}"}
        if retained := figures.retention:
            cells["loss on general answers, against the base"] = f"{retained.loss / retained.base_loss:.2f}"
        if rewriting := figures.rewriting:
            cells["rewrites that take the code"] = f"{rewriting.took_the_code:.0%}"
            cells["words that they keep"] = f"{rewriting.kept:.0%}"
        for name, code in figures.codes.items():
            cells[f"{name}: perplexity"] = _shown(code.perplexity, ",.1f")
            cells[f"{name}: per byte"] = _shown(code.perplexity_per_byte, ".3f")
        return cells

    columns = [column(section.figures) for section in sections]
    titles = dict.fromkeys(title for cells in columns for title in cells)
    return ["", *(s.title for s in sections)], [[title, *(c.get(title, "-") for c in columns)] for title in titles]


def render(sections: Sequence[Section]) -> str:
    def parts(figures: Figures, metrics: Sequence[dict[str, Any]]) -> dict[str, Any]:
        samples = [sample for sample in figures.unguided.samples + figures.guided.samples if sample.copied]
        return {
            "tables": tables(figures),
            "readings": readings(figures),
            "chart": _chart(metrics, list(figures.codes)),
            "scatters": {column: _scatter(scale) for column, scale in figures.scales.items()},
            "most_copied": sorted(samples, key=lambda sample: -sample.copied_tokens)[:3],
        }

    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True)
    return environment.get_template("report.html").render(
        short_name=short_name,
        comparison=side_by_side([s._replace(title=short_name(s.title)) for s in sections])
        if len(sections) > 1
        else None,
        sections=[
            {"figures": s.figures, "answers": s.answers, "advice": s.advice, **parts(s.figures, s.metrics)}
            for s in sections
        ],
    )
