"""Filling the templates with a run, and writing the page."""

import logging
from pathlib import Path
from typing import Any

import jinja2

from fedsight.config.registry import method_named
from fedsight.core import wording
from fedsight.core.errors import first_line, listed
from fedsight.core.outputs import explaining_write_errors, replacing
from fedsight.evaluation.figures import RATES
from fedsight.report import charts, templates, threshold
from fedsight.report.opening import opening_of
from fedsight.report.wording import interval, kept_model
from fedsight.runs import layout
from fedsight.runs.cautions import cautions_of
from fedsight.runs.finished import Run

logger = logging.getLogger(__name__)

_FILTERS = (
    *(wording.count, wording.counted, wording.shares, wording.decimal, interval),
    *(wording.percent, wording.points, wording.setting, wording.size, kept_model),
)


def write_report(folder: Path, target: Path) -> None:
    """Write the report of a finished run."""
    page = render(Run.read(folder))
    with explaining_write_errors(target), replacing(target) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def write_report_or_warn(folder: Path) -> None:
    """Write a run's own report. The run is complete without it, so no failure here may end it."""
    try:
        write_report(folder, folder / layout.REPORT)
    except Exception as error:
        logger.warning(
            "Warning: the run is stored, but its report is not (%s). Try `fedsight report %s`.",
            first_line(error),
            folder,
        )
    else:
        logger.info("Report: %s", folder / layout.REPORT)


def render(run: Run) -> str:
    """Return the report as HTML that needs no other file."""
    result, figures = run.result, run.figures
    point = result.operating_point
    shown = {
        "threshold": point,
        "sites": figures and (len(figures.per_site) > 1 or not result.made_by),
        "members": run.members,
        "forecast": result.forecast and not result.made_by and not result.copy_for,
        "classes": figures,
        "classes_by_site": any(site.by_class for site in result.per_site.values())
        and (len(result.per_site) > 1 or result.copy_for),
        "rounds": run.rounds[1:],
        "geometry": run.geometry is not None and len(result.classes) > 1,
        "confidence": figures,
        "uploads": not result.made_by,
    }
    context: dict[str, Any] = {"confusion": None} | (_over_rounds(run) if run.rounds else {})
    if figures and figures.by_class:
        context["confusion"] = charts.confusion_map(result.classes, figures.by_class)
    if point:
        context |= {"rule": threshold.rule(result, point), "rates": threshold.rows(result, point)}
        context["curves"] = charts.curves(figures.curve, point) if figures and figures.curve else {}
    if run.geometry is not None and shown["geometry"]:
        context["geometry"] = charts.geometry_map(result.classes, run.geometry)
    page = _environment().get_template("page")
    return page.render(
        context,
        run=run,
        result=result,
        figures=figures,
        opening=opening_of(run),
        cautions=cautions_of(run),
        method=_method(run),
        encoders=list(dict.fromkeys(site.encoder for site in result.per_site.values())),
        sections=[name for name, wanted in shown.items() if wanted],
    )


def _method(run: Run) -> str:
    name = run.result.method
    return method_named(name).title_with({**run.settings, "method": name})


def _over_rounds(run: Run) -> dict[str, Any]:
    result, kept = run.result, run.result.kept_round or 1
    drawn = {
        title: charts.line_chart({title: values}, {title: 1}, kept)
        for title, values in (
            ("Validation accuracy", [record.validation_accuracy for record in run.rounds]),
            ("Training loss", [record.train_loss for record in run.rounds]),
        )
    }
    colours = {}
    if result.weights and result.gaps:
        colours = charts.colours_by_last_value(result.weights)
        drawn["Each site's weight"] = charts.line_chart(result.weights, colours, kept)
        drawn["Each site's gap"] = charts.line_chart(result.gaps, colours, kept)
    left_out = dict.fromkeys(site for record in run.rounds for site in record.left_out or ())
    return {"charts": drawn, "colours": colours, "left_out": listed(map(wording.quoted, left_out))}


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.DictLoader({**templates.BY_NAME, "drawings": charts.DRAWINGS}),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {function.__name__: function for function in _FILTERS}
    environment.filters["along"] = "{:.1%}".format
    environment.globals |= {
        "sizes": charts,
        "RATES": RATES,
        **{write.__name__: write for write in (wording.count, wording.decimal, wording.percent)},
        "similarity": lambda value: wording.decimal(value, places=2),
    }
    return environment
