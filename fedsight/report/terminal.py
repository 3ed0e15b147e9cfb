"""The summary that ends a command. Its tables are laid out here, and a template has the rest."""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

from fedsight.core.tables import format_table
from fedsight.evaluation.figures import Detection, Estimate, Subgroup
from fedsight.report.rendering import fill, filled, rates_by_images
from fedsight.runs.cautions import cautions_of
from fedsight.runs.finished import Run
from fedsight.runs.formats import RunResult

if TYPE_CHECKING:
    from fedsight.runs.comparing import Compared

Row = dict[str, str | int | float | None]

_MOST_ROWS = 12


def print_summary(result: RunResult, folder: Path) -> None:
    """Print the outcome of a command, and where it is stored."""
    print(*summary_lines(result), f"Run folder: {folder}", sep="\n")


def print_comparison(runs: Sequence[Path], compared: "Compared") -> None:
    """Print two models' figures, overall and by site, and then which is better."""
    rows: list[Row] = [
        {
            "site": (site if first else "") if compared.by_site else None,
            "images": (f"{own.images:,}" if first else "") if compared.by_site else None,
            "figure": name,
            "A": figure.first,
            "B": figure.second,
            "B - A (95% interval)": _difference(figure.gain),
        }
        for site, own in [("(all)", compared.overall), *compared.by_site.items()]
        for position, (name, figure) in enumerate(own.figures.items())
        for first in [position == 0]
    ]
    print(filled("comparison.txt.md", runs=runs, compared=compared, table=_table(rows, len(rows))))


def summary_lines(result: RunResult) -> list[str]:
    """Return the verdict, a row for each site, and the cautions."""
    run = Run(result, {})

    def over_members(figure: str) -> float:
        images = [site.kept_back_images or 0 for site in run.members.values()]
        return fmean([getattr(site, figure) for site in run.members.values()], images)

    return fill(
        "summary.txt.md",
        result,
        run=run,
        findings=_findings(result),
        sites=_table(_sites(result)) if len(result.per_site) > 1 or not result.made_by else [],
        members=_table(_members(result)),
        rates=_table([_rates(*row) for row in rates_by_images(result)]),
        subgroups=_table(_subgroups(result), most=2 * _MOST_ROWS),
        cautions=cautions_of(run),
        difference=_difference,
        over_members=over_members,
    ).split("\n")


def _sites(result: RunResult) -> list[Row]:
    weights, gaps = result.weights or {}, result.gaps or {}
    forecasts = result.forecast.by_site if result.forecast and not result.made_by else {}
    return [
        {
            "site": name,
            "encoder": site.encoder if result.one_shot else None,
            "train": site.train_images or None,
            "test": site.test_images or None,
            "last weight": weights.get(name, [None])[-1],
            "last gap": gaps.get(name, [None])[-1],
            "reliability": site.reliability,
            "coverage": site.coverage,
            "alone": None if site.gain else site.alone_accuracy,
            "accuracy": site.accuracy,
            "forecast": forecasts.get(name),
        }
        for name, site in result.per_site.items()
    ]


def _members(result: RunResult) -> list[Row]:
    return [
        {
            "site": name,
            "images": site.kept_back_images,
            "alone": site.alone_accuracy,
            "shared model": site.shared_accuracy,
            "own model": site.own_accuracy,
            "gain over alone (95% interval)": _difference(site.gain),
        }
        for name, site in result.per_site.items()
        if site.gain
    ]


def _findings(result: RunResult) -> list[str]:
    titles = ("AUROC", "average precision", "sensitivity", "specificity")
    rows = [
        {"finding": name, "present": rates.positives, **_with_intervals(rates, titles)}
        for name, rates in (result.findings or {}).items()
    ]
    return _table(rows, most=len(rows)) if result.tests_findings else []


def _subgroups(result: RunResult) -> list[Row]:
    def figures(own: Subgroup) -> Row:
        if own.operating_point:
            return _with_intervals(own.operating_point, ("sensitivity", "specificity", "AUROC"))
        titles = ("accuracy", "balanced accuracy")
        return {"macro AUROC": own.macro_auroc} if own.findings else _with_intervals(own, titles)

    return [
        {"subgroup": f"{column}: {name}", "test": own.images, **figures(own)}
        for column, subgroups in (result.subgroups or {}).items()
        for name, own in subgroups.items()
    ]


def _rates(who: str, images: str, rates: Detection) -> Row:
    titles = ("sensitivity", "specificity", "AUROC")
    return {"images": f"{who} ({images})", **_with_intervals(rates, titles)}


def _with_intervals(rates: Detection | Subgroup, titles: Sequence[str]) -> Row:
    row: Row = {}
    for title in titles:
        name = title.lower().replace(" ", "_")
        value, found = getattr(rates, name), rates.estimate(name)
        limits = f" ({found.low:.2f}-{found.high:.2f})" if found else ""
        row[title] = None if value is None else f"{value:.3f}{limits}"
    return row


def _table(rows: Sequence[Row], most: int = _MOST_ROWS) -> list[str]:
    """Return the columns that have any value, and then an empty line."""
    if not (shown := rows[:most]):
        return []
    titles = [title for title in shown[0] if any(row[title] is not None for row in shown)]
    numbers = [i for i, title in enumerate(titles) if not isinstance(shown[0][title], str)]
    lines = format_table([titles, *([_cell(row[t]) for t in titles] for row in shown)], numbers)
    if len(rows) > len(shown):
        lines.append(f"... and {len(rows) - len(shown)} more in result.json")
    return [*lines, ""]


def _difference(gain: Estimate) -> str:
    return f"{gain.value:+z.3f} ({gain.low:+.3f} to {gain.high:+.3f})"


def _cell(value: str | int | float | None) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)
