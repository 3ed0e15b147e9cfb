"""A sweep's cells as Markdown tables, one CSV file and a plot."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from statistics import fmean

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from fedsight.core.csv_output import write_csv
from fedsight.core.tables import markdown, mean_and_sd, with_spread
from fedsight.experiments.fedq.studies import STUDIES
from fedsight.experiments.fedq.sweep import StudyResult, kind_of_sites
from fedsight.experiments.statistics import holm, mean_interval, paired_p_value

_FEDQ_COLOURS = {
    "FedQ prototype": "#56B4E9",
    "FedQ moments": "#0072B2",
    "FedQ transport": "#1B2A6B",
}
_BASELINE_COLOURS = ("#E69F00", "#D55E00", "#009E73", "#CC79A7")

# Row, then column, then seed.
Table = dict[str, dict[str, dict[int, float]]]

_COMPARISON = "comparison"
_ABOUT_THE_TESTS = (
    "The read-out's accuracy less the row's, with its 95% interval over seeds. A difference whose",
    "interval holds zero, or that has none, is not shown to be a gain or a loss. p is from a",
    "paired, two-sided Wilcoxon test, with Holm's correction within each column.",
)
_TITLES = {"readouts": _COMPARISON, "baselines": _COMPARISON}


def write_report(cells: Sequence[StudyResult], folder: Path) -> str:
    """Write report.md, results.csv and the plot, and return the Markdown."""
    tables = _gather(cells)
    with (folder / "results.csv").open("w", newline="", encoding="utf-8") as file:
        rows = (
            (title, alpha, row, column, *mean_and_sd(by_seed.values()), len(by_seed))
            for (title, alpha), table in tables.items()
            for row, columns in table.items()
            for column, by_seed in columns.items()
        )
        write_csv(file, [("study", "alpha", "row", "measure", "mean", "sd", "seeds"), *rows])

    lines = ["# FedQ benchmark", "", "Each figure is the mean ± the standard deviation over seeds."]
    for (title, alpha), table in tables.items():
        seeds = {seed for row in table.values() for column in row.values() for seed in column}
        lines += ["", f"## {title.capitalize()}, {kind_of_sites(alpha)}, {len(seeds)} seeds", ""]
        lines += markdown({row: {c: _format(c, v) for c, v in table[row].items()} for row in table})
        if title == _COMPARISON and (tests := _paired_tests(table)):
            lines += ["", *_ABOUT_THE_TESTS, "", *markdown(tests)]

    if points := {
        alpha: _points(t) for (title, alpha), t in tables.items() if title == _COMPARISON
    }:
        _plot_accuracy_against_bytes(points, folder / "accuracy-against-bytes.png")
        lines += ["", "![Accuracy against bytes](accuracy-against-bytes.png)"]
    report = "\n".join(lines) + "\n"
    (folder / "report.md").write_text(report, encoding="utf-8")
    return report


def _gather(cells: Sequence[StudyResult]) -> dict[tuple[str, float | None], Table]:
    tables: dict[tuple[str, float | None], Table] = {}
    for cell in sorted(
        cells, key=lambda c: (list(STUDIES).index(c.study), -(c.alpha or 0), c.seed)
    ):
        table = tables.setdefault((_TITLES.get(cell.study, cell.study), cell.alpha), {})
        for row, figures in cell.rows.items():
            for column, value in figures.items():
                table.setdefault(row, {}).setdefault(column, {})[cell.seed] = value
    return tables


def _format(column: str, by_seed: dict[int, float]) -> str:
    if column in ("bytes", "rounds"):
        return f"{fmean(by_seed.values()):,.0f}"
    return with_spread(by_seed.values())


def _paired_tests(table: Table) -> dict[str, dict[str, str]]:
    accuracy = {row: columns["accuracy"] for row, columns in table.items() if "accuracy" in columns}
    readouts = [row for row in accuracy if row.startswith("FedQ")]
    baselines = [row for row in accuracy if row not in readouts]
    tests: dict[str, dict[str, str]] = {}
    for readout in readouts:
        differences, p_values = {}, {}
        for baseline in baselines:
            seeds = sorted(accuracy[readout].keys() & accuracy[baseline].keys())
            first, second = ([accuracy[row][seed] for seed in seeds] for row in (readout, baseline))
            paired = np.subtract(first, second).tolist()
            ends = mean_interval(paired)
            interval = ", {:+.3f} to {:+.3f}".format(*ends) if ends else ""
            differences[baseline] = f"{fmean(paired):+.3f}{interval}"
            p_values[baseline] = paired_p_value(first, second)
        for baseline, p in holm(p_values).items():
            tests.setdefault(baseline, {})[readout] = f"{differences[baseline]} (p = {p:.3f})"
    return tests


def _points(table: Table) -> dict[str, tuple[float, float]]:
    return {
        row: (fmean(columns["bytes"].values()), fmean(columns["accuracy"].values()))
        for row, columns in table.items()
        if "accuracy" in columns
    }


def _plot_accuracy_against_bytes(
    points_by_alpha: Mapping[float | None, Mapping[str, tuple[float, float]]], path: Path
) -> None:
    """Draw a panel for each α from (bytes, accuracy) by method; 0 bytes make a line."""
    figure = Figure(figsize=(2 + 4.2 * len(points_by_alpha), 4), layout="constrained")
    panels = figure.subplots(1, len(points_by_alpha), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (alpha, points) in zip(panels, points_by_alpha.items(), strict=True):
        baselines, dashes = (
            zip(cycle("so^vDP<X"), cycle(_BASELINE_COLOURS)),
            cycle((":", "-.", "--")),
        )
        for name, (size, accuracy) in points.items():
            if size == 0:
                panel.axhline(accuracy, color="grey", linestyle=next(dashes), label=name)
            elif name in _FEDQ_COLOURS:
                panel.plot(
                    size, accuracy, "*", color=_FEDQ_COLOURS[name], markersize=15, label=name
                )
            else:
                marker, colour = next(baselines)
                # Hollow, because methods that tie would hide each other.
                panel.plot(size, accuracy, marker, color=colour, mfc="none", ms=9, label=name)
        panel.set(
            title=kind_of_sites(alpha), xscale="log", xlabel="Upload from a site, over all rounds"
        )
        panel.xaxis.set_major_formatter(EngFormatter(unit="B"))
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("Test accuracy")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)
