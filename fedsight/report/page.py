"""The values and the charts that the report's templates show."""

import re
from typing import Any

from fedsight.config.registry import method_named
from fedsight.core import wording
from fedsight.report import charts
from fedsight.report.forests import forests
from fedsight.report.rendering import fill, rates_by_images
from fedsight.runs.cautions import cautions_of, guessing
from fedsight.runs.finished import Run


def render(run: Run) -> str:
    """Return the report as HTML that needs no other file."""
    result, figures, cautions = run.result, run.figures, cautions_of(run)
    point, classes = result.operating_point, result.classes
    guess, guess_accuracy = guessing(run)
    geometry = run.geometry if len(classes) > 1 else None
    page = fill(
        "page.html.md",
        result,
        run=run,
        figures=figures,
        method=method_named(result.method).title_with({**run.settings, "method": result.method}),
        encoders=list(dict.fromkeys(site.encoder for site in result.per_site.values())),
        cautions=cautions,
        kinds={caution.kind for caution in cautions},
        score=wording.decimal if result.findings else wording.percent,
        change=_signed if result.findings else wording.points,
        guess=guess,
        guess_accuracy=guess_accuracy,
        beats_guessing=_beats_guessing(run, guess_accuracy),
        rates=rates_by_images(result),
        forests=forests(result),
        curves=charts.curves(figures.curve, point) if point and figures and figures.curve else {},
        confusion=figures and figures.by_class and charts.confusion_map(classes, figures.by_class),
        geometry=None if geometry is None else charts.geometry_map(classes, geometry),
        **(_over_the_rounds(run) if len(run.rounds) > 1 else {}),
    )
    # A sentence that wraps in its template stays on one line, so that a search finds it.
    return re.sub(r"\s*\n\s*(?=[^<\s])", " ", page)


def _signed(difference: float) -> str:
    return f"{difference:+z.3f}".replace("-", "−")


def _beats_guessing(run: Run, guess_accuracy: float) -> bool:
    """Go by the accuracy's interval, or by the AUROC's if a threshold gives up accuracy."""
    if run.has_threshold and (point := run.result.operating_point):
        return not point.auroc_interval or point.auroc_interval[0] > 0.5
    low, _ = run.result.accuracy_interval or (0, 1)
    return (run.figures.overall.accuracy.low if run.figures else low) > guess_accuracy


def _over_the_rounds(run: Run) -> dict[str, Any]:
    result, kept = run.result, run.result.kept_round or 1
    lines = {
        name: charts.over_rounds({"all sites": values}, {"all sites": 1}, kept)
        for name, values in (
            ("validation", [record.validation_accuracy for record in run.rounds]),
            ("loss", [record.train_loss for record in run.rounds]),
        )
    }
    colours = {}
    if result.weights and result.gaps:
        colours = charts.colours_by_last_value(result.weights)
        lines["weights"] = charts.over_rounds(result.weights, colours, kept)
        lines["gaps"] = charts.over_rounds(result.gaps, colours, kept)
    left_out = dict.fromkeys(site for record in run.rounds for site in record.left_out or ())
    return {"lines": lines, "colours": colours, "left_out": left_out}
