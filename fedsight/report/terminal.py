"""The short table that ends a run."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean

from fedsight.core.tables import format_table
from fedsight.evaluation.figures import Estimate, OperatingPoint
from fedsight.report import threshold
from fedsight.report.wording import effect_of, kept_model
from fedsight.runs import cautions
from fedsight.runs.finished import Run
from fedsight.runs.formats import RunResult

SiteColumns = dict[str, Callable[[str], str | int | float | None]]

_MOST_ROWS = 12


def print_summary(result: RunResult, folder: Path) -> None:
    """Print the outcome of a command, and where it is stored."""
    print(*summary_lines(result), f"Run folder: {folder}", sep="\n")


def summary_lines(result: RunResult) -> list[str]:
    """Return the verdict, a row for each site, and the cautions."""
    run = Run(result, {})
    sites = result.per_site
    weights, gaps = result.weights or {}, result.gaps or {}
    columns: SiteColumns = {
        "site": str,
        "encoder": lambda name: sites[name].encoder if result.one_shot else None,
        "train": lambda name: sites[name].train_images or None,
        "test": lambda name: sites[name].test_images or None,
        "last weight": lambda name: weights.get(name, [None])[-1],
        "last gap": lambda name: gaps.get(name, [None])[-1],
        "reliability": lambda name: sites[name].reliability,
        "coverage": lambda name: sites[name].coverage,
        "alone": lambda name: None if sites[name].gain else sites[name].alone_accuracy,
        "accuracy": lambda name: sites[name].accuracy,
        "forecast": (result.forecast.by_site if result.forecast else {}).get,
    }
    if result.made_by:
        del columns["forecast"]
    lines = _table(list(sites), columns) if len(sites) > 1 or not result.made_by else []
    if gains := {name: site.gain for name, site in sites.items() if site.gain}:
        lines.append("Did joining help? Accuracy on the images that each site kept back:")
        lines += _table(
            list(gains),
            {
                "site": str,
                "images": lambda name: sites[name].kept_back_images,
                "alone": lambda name: sites[name].alone_accuracy,
                "shared model": lambda name: sites[name].shared_accuracy,
                "own model": lambda name: sites[name].own_accuracy,
                "gain over alone (95% interval)": lambda name: _difference(gains[name]),
            },
        )
    if point := result.operating_point:
        lines += _threshold(result, point)
    warnings = [f"Caution: {caution.text}" for caution in cautions.cautions_of(run)]
    return [*_verdict(run), "", *lines, *_details(run), *warnings]


def _threshold(result: RunResult, point: OperatingPoint) -> list[str]:
    rows = {f"{who} ({images})": rates for who, images, rates in threshold.rows(result, point)}

    def cell(rate: str, name: str) -> str | None:
        if estimate := rows[name].estimate(rate):
            return f"{estimate.value:.3f} ({estimate.low:.2f}-{estimate.high:.2f})"
        return None if (value := getattr(rows[name], rate)) is None else f"{value:.3f}"

    columns: SiteColumns = {"images": str}
    columns |= {rate: partial(cell, rate) for rate in ("sensitivity", "specificity")}
    columns["AUROC"] = partial(cell, "auroc")
    return [threshold.rule(result, point), *(_table(list(rows), columns) if rows else [])]


def _table(names: list[str], columns: SiteColumns) -> list[str]:
    """Return the columns that have any value, and then an empty line."""
    shown = names[:_MOST_ROWS]
    values = {title: [value_of(name) for name in shown] for title, value_of in columns.items()}
    values = {title: column for title, column in values.items() if set(column) != {None}}
    numbers = [i for i, column in enumerate(values.values()) if not isinstance(column[0], str)]
    rows = [list(map(_cell, row)) for row in zip(*values.values(), strict=True)]
    lines = format_table([list(values), *rows], right=numbers)
    if len(names) > len(shown):
        lines.append(f"... and {len(names) - len(shown)} more in result.json")
    return [*lines, ""]


def _difference(gain: Estimate) -> str:
    return f"{gain.value:+z.3f} ({gain.low:+.3f} to {gain.high:+.3f})"


def _cell(value: str | int | float | None) -> str:
    return "-" if value is None else f"{value:.3f}" if isinstance(value, float) else str(value)


def _verdict(run: Run) -> list[str]:
    """Return how the model does at a site that took no part, and then at those that did."""
    result, lines, test = run.result, [], []
    if result.accuracy is not None and result.accuracy_interval:
        where = "the test split of the sites that trained it"
        if result.holdout:
            where = f'the held-out site "{result.holdout}"'
        elif result.made_by:
            where = (
                "images that the adaptation did not fit" if result.adaptation else "these images"
            )
        low, high = result.accuracy_interval
        test = [
            f"Accuracy on {where}: {result.accuracy:.3f} (95% interval {low:.3f} to {high:.3f})"
        ]
    lines += _forecast(run) if run.leading_forecast else test
    if baseline := run.baseline:
        answer = f'"{baseline.answer}", the commonest class of the test'
        lines.append(f"Always answering {answer}: {baseline.accuracy:.3f}")
    if (point := result.operating_point) and (finding := cautions.finding(point, point)):
        lines.append(f"At its threshold it {finding}.")
    if result.validation_accuracy is not None and not result.made_by:
        where = "the sites that trained it, which is optimistic"
        lines.append(f"Validation at {where}: {result.validation_accuracy:.3f}")
    return lines + (test if run.leading_forecast else [])


def _forecast(run: Run) -> list[str]:
    if not (forecast := run.result.forecast):
        return []
    source = ", from a frozen head that stands in" if forecast.stand_in else ""
    site = "another site split from the same images" if forecast.dealt else "a new site"
    return [
        f"Rough forecast for {site}{source}{', without the threshold' * run.has_threshold}: "
        f"{forecast.mean:.3f} ({forecast.low:.3f} to {forecast.high:.3f} with each site left out "
        "in turn)"
    ]


def _details(run: Run) -> list[str]:
    result, lines = run.result, []
    if result.balanced_accuracy is not None:
        lines.append(f"Balanced accuracy: {result.balanced_accuracy:.3f}")
    if result.group_accuracy is not None and result.group_accuracy_interval:
        low, high = result.group_accuracy_interval
        lines.append(
            f"Accuracy with one answer for each group: {result.group_accuracy:.3f} "
            f"(95% interval {low:.3f} to {high:.3f})"
        )
    if (adaptation := result.adaptation) and adaptation.before and adaptation.gain:
        lines.append(f"Before adapting, on the same images: {adaptation.before.value:.3f}")
        lines.append(f"Adapting {effect_of(adaptation.gain)}: {_difference(adaptation.gain)}")
    elif adaptation and not adaptation.changed:
        lines.append(f"Found no clear shift in {adaptation.images:,} images, and kept the head.")
    elif adaptation:
        lines.append(f"Adapted to {adaptation.images:,} images without labels, and not tested.")
    if result.adapted_accuracy is not None and not run.has_threshold:
        lines.append(
            f"Accuracy there once adapted, with that site's unlabelled images: "
            f"{result.adapted_accuracy:.3f}"
        )
    if result.one_shot and (members := [s for s in result.per_site.values() if s.gain]):
        images = [site.kept_back_images or 0 for site in members]
        own = fmean([site.own_accuracy or 0 for site in members], images)
        alone = fmean([site.alone_accuracy or 0 for site in members], images)
        lines.append(
            f"With each site's own model (predict --site): {own:.3f}. Alone: {alone:.3f}. "
            "Both are on the images that the sites kept back."
        )
    elif result.alone_accuracy is not None:
        lines.append(f"Each site alone, on the same images: {result.alone_accuracy:.3f}")
    if result.kept_round is not None:
        lines.append(f"Kept {kept_model(result)}")
    if result.made_by:
        return lines
    lines += [] if run.leading_forecast else _forecast(run)
    return [*lines, f"Largest upload from a site: {result.bytes_per_site / 1000:,.1f} KB"]
