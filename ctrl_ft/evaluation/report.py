"""The report as one HTML page that needs nothing beside it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jinja2

from ctrl_ft.evaluation import charts, naming, tables
from ctrl_ft.evaluation.figures import Figures
from ctrl_ft.evaluation.findings import Findings, about_comparing


class Section(NamedTuple):
    """All that the page says of one model."""

    name: str
    figures: Figures
    findings: Findings
    metrics: list[dict[str, Any]]  # As its run logged them.


def _parts(section: Section) -> dict[str, Any]:
    """The arguments of the template's macro for a model."""
    figures = section.figures
    return {
        "name": section.name,
        "figures": figures,
        "findings": section.findings,
        "tables": tables.of_one_model(figures),
        "readings": tables.readings(figures),
        "losses": charts.losses(section.metrics, list(figures.codes)),
        "scatters": {column: charts.scatter(scale) for column, scale in figures.scales.items()},
    }


def render(sections: Sequence[Section]) -> str:
    names, figures, findings, _ = zip(*sections, strict=True)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return environment.get_template("report.html").render(
        short_name=naming.short_name,
        sections=list(map(_parts, sections)),
        comparison=tables.side_by_side(names, figures, findings) if len(sections) > 1 else None,
        news=[{answer.question: answer.news for answer in each.answers} for each in findings],
        warnings=about_comparing(figures),
    )
