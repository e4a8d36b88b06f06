"""The figures as tables of text, which the page and the terminal share."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ctrl_ft.evaluation.combinations import Joint
from ctrl_ft.evaluation.figures import Figures
from ctrl_ft.evaluation.findings import Findings
from ctrl_ft.evaluation.judge import Control
from ctrl_ft.evaluation.rates import Rate, wilson_interval, with_interval
from ctrl_ft.evaluation.readings import Reading

_MISSING = "-"


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def _shown(value: float | None, form: str) -> str:
    return _MISSING if value is None else format(value, form)


def _accuracy(control: Control | None) -> str:
    return with_interval(control.accuracy, control.low, control.high) if control else _MISSING


def _share(share: float, count: int) -> str:
    return with_interval(share, *wilson_interval(share * count, count)) if count else _MISSING


def readings(figures: Figures) -> dict[str, Reading]:
    """The figures of the real texts, the unguided samples and the guided ones, each under its title in the report."""
    guided = "distilled codes" if figures.is_distilled else f"guidance {figures.guidance:g}"
    return {"real held-out text": figures.real, "no guidance": figures.unguided, guided: figures.guided}


def _overall(figures: Figures) -> Table:
    rows = [
        [
            title,
            _accuracy(reading.control),
            _shown(reading.distinct_pairs, ".2f"),
            _shown(reading.fluency, ",.1f"),
            f"{reading.longest_copy} tokens",
        ]
        for title, reading in readings(figures).items()
    ]
    return Table(["text", "control accuracy (95%)", "distinct pairs", "fluency", "longest copy"], rows)


def _by_code(figures: Figures) -> Table:
    rows = []
    for index, (name, code) in enumerate(figures.codes.items()):
        controls = figures.unguided.control, figures.guided.control
        rights = [control.of_code(index) if control else Rate(0, 0) for control in controls]
        accuracies = [f"{right.share:.0%}" if right.trials else _MISSING for right in rights]
        perplexities = [
            _shown(p, ",.1f") for p in (code.perplexity_before, code.perplexity, code.perplexity_wrong_code)
        ]
        rows.append([name, f"{code.train_tokens:,}", *accuracies, *perplexities, f"{code.scored_tokens:,}"])
    _, *sampled = readings(figures)
    return Table(["code", "tokens", *sampled, "perplexity before", "after", "wrong code", "scored"], rows)


def _combinations(joints: Mapping[str, Joint]) -> Table:
    rows = [
        [
            title,
            *(f"{share:.0%}" for share in joint.by_column.values()),
            with_interval(joint.all_correct, joint.low, joint.high),
            str(joint.samples),
        ]
        for title, joint in joints.items()
    ]
    columns = next(iter(joints.values())).by_column
    return Table(["text", *columns, "all correct (95%)", "samples"], rows)


def of_one_model(figures: Figures) -> list[Table]:
    """The overall figures, those of each code, and those of combinations if it has several columns."""
    tables = [_overall(figures), _by_code(figures)]
    if figures.combinations:
        tables.append(_combinations(figures.combinations))
    return tables


def _column(figures: Figures, findings: Findings) -> dict[str, str]:
    """The cells of one model, by the titles of their rows."""
    cells: dict[str, str] = {answer.question: answer.verdict for answer in findings.answers if answer.verdict}
    cells["control accuracy, no guidance (95%)"] = _accuracy(figures.unguided.control)
    cells["control accuracy, guided (95%)"] = _accuracy(figures.guided.control)
    if extracted := figures.extraction:
        cells["names that come back (95%)"] = _share(extracted.continued.share, extracted.continued.trials)
    if (copied := figures.copying) and copied.samples:
        cells["samples that copy (95%)"] = _share(copied.verbatim / copied.samples, copied.samples)
    cells["longest copy"] = f"{figures.guided.longest_copy} tokens"
    cells["distinct pairs"] = _shown(figures.guided.distinct_pairs, ".2f")
    if like := figures.likeness:
        cells["told from real text (AUC)"] = f"{like.separability:.2f}"
        if like.words and like.real_words and like.ended is not None:
            cells["length, against real text"] = f"{like.words / like.real_words:.2f}"
            cells["samples that end (95%)"] = _share(like.ended, like.samples)
    if kept := figures.fidelity:
        cells["kept from the prompt (95%)"] = _share(kept.kept, kept.facts)
        cells["chrF"] = f"{kept.chrf:.0f}"
    if retained := figures.retention:
        cells["loss on general answers, against the base"] = f"{retained.loss / retained.base_loss:.2f}"
    if rewriting := figures.rewriting:
        cells["rewrites that take the code (95%)"] = _share(rewriting.took_the_code, rewriting.texts)
        cells["rewrites that also keep the content (95%)"] = _share(rewriting.usable, rewriting.texts)
        cells["words that they keep"] = f"{rewriting.kept:.0%}"
    for name, code in figures.codes.items():
        cells[f"{name}: perplexity"] = _shown(code.perplexity, ",.1f")
        cells[f"{name}: per byte"] = _shown(code.perplexity_per_byte, ".3f")
    return cells


def side_by_side(names: Sequence[str], figures: Sequence[Figures], findings: Sequence[Findings]) -> Table:
    """A column for each model, with its verdicts over its figures."""
    columns = list(map(_column, figures, findings))
    titles = list(dict.fromkeys(title for cells in columns for title in cells))
    titles.sort(key=lambda title: not title.endswith("?"))
    rows = [[title, *(cells.get(title, _MISSING) for cells in columns)] for title in titles]
    return Table(["", *names], rows)
