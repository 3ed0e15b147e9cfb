"""The rows and the axis of each forest plot. templates/subgroups.html.md draws them."""

import math
from typing import NamedTuple

from fedsight.evaluation.figures import SUBGROUP_FIGURES, Detection, Estimate, Subgroup
from fedsight.report.charts import Axis
from fedsight.runs.formats import RunResult

_OF_ALL_CLASSES = ("accuracy", "balanced_accuracy")


class Row(NamedTuple):
    """One subgroup's figure, and the images that it is of."""

    name: str
    images: int
    estimate: Estimate | None
    is_worse: bool


class Forest(NamedTuple):
    """One figure, with its rows by column, and its value in the `whole` test."""

    figure: str
    title: str
    rows: dict[str, list[Row]]
    whole: float | None
    axis: Axis

    @property
    def has_worse(self) -> bool:
        """Whether any row is marked."""
        return any(row.is_worse for rows in self.rows.values() for row in rows)


def forests(result: RunResult) -> dict[str, list[Forest]]:
    """Return the plots of each finding, or else all of them under an empty name."""
    rates = [figure for figure in SUBGROUP_FIGURES if figure not in _OF_ALL_CLASSES]
    wanted = {"": [*rates, "accuracy"] if result.operating_point else _OF_ALL_CLASSES}
    plots = {
        finding: [plot for figure in figures if (plot := _forest(result, finding, figure))]
        for finding, figures in (dict.fromkeys(result.findings or (), rates) or wanted).items()
    }
    return {finding: own for finding, own in plots.items() if own}


def _forest(result: RunResult, finding: str, figure: str) -> Forest | None:
    def source(figures: RunResult | Subgroup) -> RunResult | Subgroup | Detection | None:
        if figure in _OF_ALL_CLASSES:
            return figures
        return (figures.findings or {}).get(finding, figures.operating_point)

    def row(name: str, subgroup: Subgroup) -> Row:
        own = source(subgroup)
        assert isinstance(own, Subgroup | Detection)
        kind = {"sensitivity": "positives", "specificity": "negatives"}.get(figure, "images")
        is_worse = any(w.figure == figure and finding in ("", w.about) for w in subgroup.worse)
        return Row(name, getattr(own, kind), own.estimate(figure), is_worse)

    columns = (result.subgroups or {}).items()
    rows = {title: [row(*each) for each in subgroups.items()] for title, subgroups in columns}
    if not (lows := [r.estimate.low for own in rows.values() for r in own if r.estimate]):
        return None
    title = SUBGROUP_FIGURES[figure]
    axis = Axis("", (), (min(math.floor(10 * min(lows)), 9) / 10, 1), (0, 100))
    whole = getattr(source(result), figure, None)
    return Forest(figure, title[0].upper() + title[1:], rows, whole, axis)
