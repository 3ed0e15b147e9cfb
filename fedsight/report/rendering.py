"""Filling the files in templates/, and the values that more than one of them shows.

Their names end in .md, since Flower 1.26 puts only Python, TOML and Markdown into an app's bundle.
"""

import re
import shlex
from collections.abc import Callable
from functools import cache, partial
from statistics import mean
from typing import Any

import jinja2

from fedsight.core import wording
from fedsight.core.errors import listed
from fedsight.core.terminal import escaped
from fedsight.evaluation.figures import Detection, Estimate
from fedsight.report import charts
from fedsight.runs.cautions import finding
from fedsight.runs.formats import RunResult

# The rates of a `Detection`, with their titles.
RATES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "ppv": "Positive predictive value",
    "npv": "Negative predictive value",
    "auroc": "AUROC",
}
# Those of each finding. Its ranking comes first, since that holds at any threshold.
FINDING_RATES = {"auroc": "AUROC", "average_precision": "Average precision"} | {
    rate: RATES[rate] for rate in ("sensitivity", "specificity", "ppv")
}


def fill(template: str, result: RunResult, **values: Any) -> str:
    """Return the text of a template, which may use the run's `result` and operating `point`."""
    return filled(template, result=result, point=result.operating_point, **values)


def filled(template: str, **values: Any) -> str:
    """Return the text of a template that needs no result. In HTML, the values stay text."""
    found = _environment(is_html=".html" in template).get_template(template)
    return found.render(values).strip("\n")


def rates_by_images(result: RunResult) -> list[tuple[str, str, Detection]]:
    """Return the known rates at the threshold, each with whose images they are of, and which."""
    if not (point := result.operating_point):
        return []
    tested = result.holdout or ("These images" if result.made_by else "All sites")
    found = [(tested, "test", point), (tested, "test, by group", point.by_group)]
    found += [
        (wording.setting(result.per_site[alone.sites[0]].encoder), "test", alone.operating_point)
        for alone in (result.per_encoder or {}).values()
    ]
    if point.set_in_adapting:
        found.append(("Adapted to", "cross-validation", point.validation))
    else:
        found.append(("All sites", "validation", point.validation))
    sites = {name: site for name, site in result.per_site.items() if site.operating_point}
    with_tests = [name for name, site in sites.items() if site.scored_on == "test"]
    if len(with_tests) == 1 and (result.holdout or not result.copy_for):  # Its row is the first.
        del sites[with_tests[0]]
    found += [(name, site.scored_on or "", site.operating_point) for name, site in sites.items()]
    return [
        (who, images, rates)
        for who, images, rates in found
        if rates and rates.positives + rates.negatives
    ]


def interval(estimate: Estimate, write: Callable[[float], str] = wording.percent) -> str:
    """Return an estimate's two limits."""
    return f"{write(estimate.low)} to {write(estimate.high)}"


def _on_one_line(value: object) -> str:
    """Let a macro's text wrap in its file, and keep a user's name from starting a line."""
    return re.sub(r" *\n *", " ", str(value).strip("\n"))


@cache
def _environment(is_html: bool) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedsight.report"),
        autoescape=is_html,
        finalize=None if is_html else _on_one_line,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    functions: tuple[Callable[..., Any], ...] = (
        *(wording.count, wording.counted, wording.decimal, wording.percent, wording.points),
        *(wording.quoted, wording.setting, wording.shares, wording.size, wording.threshold_text),
        *(wording.shortest, escaped, finding, interval, listed, mean),
    )
    by_name = {function.__name__: function for function in functions}
    environment.filters |= by_name | {"position": "{:.1%}".format, "for_the_shell": shlex.quote}
    environment.globals |= by_name | {"similarity": partial(wording.decimal, places=2)}
    environment.globals |= {"sizes": charts, "RATES": RATES, "FINDING_RATES": FINDING_RATES}
    return environment
