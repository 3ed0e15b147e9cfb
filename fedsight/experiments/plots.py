"""The pictures of a sweep. Each is None if the sweep lacks what it would show."""

from collections.abc import Mapping
from itertools import cycle

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from fedsight.experiments.ga_studies import EQUAL, PLAIN, Arm, Plan, Run, RunFigures, Surface
from fedsight.experiments.report import Rows

_MOST_FOLDS = 6
_MOST_NAMED_SITES = 10
_FEDQ_COLOURS = {
    "FedQ prototype": "#56B4E9",
    "FedQ moments": "#0072B2",
    "FedQ transport": "#1B2A6B",
}
_BASELINE_COLOURS = ("#E69F00", "#D55E00", "#009E73", "#CC79A7")
# A dollar sign in a site's name is not mathematics.
_names_as_text = matplotlib.rc_context({"text.parse_math": False})


def _folds(plan: Plan, stored: Mapping[str, RunFigures], arm: Arm) -> dict[str, RunFigures]:
    """Return an arm's finished runs with the first base and seed, by held-out site."""
    names = {site: Run(plan.bases[0], arm, site, 0).name for site in plan.holdouts[:_MOST_FOLDS]}
    return {site: run for site, name in names.items() if (run := stored.get(name)) and run.rounds}


@_names_as_text
def weights_and_gaps(plan: Plan, stored: Mapping[str, RunFigures], arm: Arm) -> Figure | None:
    """Draw each fold's weights and gaps over the rounds, and the same gaps under equal weights."""
    runs = _folds(plan, stored, arm)
    equal = _folds(plan, stored, EQUAL) if arm == plan.ga else {}
    if not runs:
        return None
    figure = Figure(figsize=(2.2 + 2.7 * len(runs), 5), layout="constrained")
    panels = figure.subplots(2, len(runs), sharex=True, sharey="row", squeeze=False)
    sites = sorted({site for run in runs.values() for site in run.rounds[-1].weights})
    lines = {}
    for (holdout, run), (weights, gaps) in zip(runs.items(), panels.T, strict=True):
        for site in run.rounds[-1].weights:
            colour = f"C{sites.index(site) % 10}"
            (lines[site],) = weights.plot(*_series(run, "weights", site), color=colour)
            gaps.plot(*_series(run, "gaps", site), color=colour)
            if holdout in equal:
                gaps.plot(*_series(equal[holdout], "gaps", site), ":", color=colour)
        weights.set_title(f"{holdout} held out")
        gaps.set_xlabel("Round")
        gaps.xaxis.set_major_locator(MaxNLocator(integer=True))
        for panel in (weights, gaps):
            panel.grid(alpha=0.25)
    panels[0, 0].set_ylabel("GA's weight")
    panels[1, 0].set_ylabel("Gap (dotted: equal weights)" if equal else "Gap")
    if len(sites) <= _MOST_NAMED_SITES:
        figure.legend([lines[s] for s in sites], sites, loc="outside right center", frameon=False)
    figure.suptitle(f"{arm.name} over {plan.bases[0]}, seed 0")
    return figure


def _series(run: RunFigures, figure: str, site: str) -> tuple[list[int], list[float]]:
    # There is no gap before a site has trained once.
    rounds = run.rounds[1:] if figure == "gaps" else run.rounds
    return [r.round for r in rounds], [(getattr(r, figure) or {}).get(site, np.nan) for r in rounds]


@_names_as_text
def loss_surfaces(plan: Plan, stored: Mapping[str, RunFigures]) -> Figure | None:
    """Draw each fold's loss surface without GA and with it, in one scale of colours."""
    folds: dict[str, dict[str, Surface]] = {}
    for arm in (PLAIN, plan.ga):
        for holdout, run in _folds(plan, stored, arm).items():
            if run.surface:
                folds.setdefault(holdout, {})[arm.name] = run.surface
    if not folds:
        return None
    figure = Figure(figsize=(max(3.2 * len(folds), 7), 7), layout="constrained")
    panels = figure.subplots(2, len(folds), squeeze=False)
    for (holdout, surfaces), column in zip(folds.items(), panels.T, strict=True):
        losses = np.array([surface.loss for surface in surfaces.values()], dtype=float)
        levels = MaxNLocator(14).tick_values(np.nanmin(losses), np.nanmax(losses))
        for panel, (name, surface), loss in zip(column, surfaces.items(), losses, strict=False):
            filled = panel.contourf(surface.x, surface.y, loss, levels, cmap="YlGnBu")
            _mark_models(panel, surface)
            panel.set(title=f"{holdout} held out, {name}", aspect="equal")
            panel.locator_params(nbins=4)
        figure.colorbar(filled, ax=column, location="bottom", ticks=MaxNLocator(4), label="Loss")
    figure.suptitle(
        f"Held-out loss around the last global model (★) of {plan.bases[0]}, in the plane of the\n"
        "local models (●). The axes are distances between weights."
    )
    return figure


def _mark_models(panel: Axes, surface: Surface) -> None:
    panel.plot(*zip(*surface.local_models.values(), strict=True), "o", color="black", mec="white")
    panel.plot(0, 0, "*", color="crimson", mec="white", markersize=14, zorder=4)
    if len(surface.local_models) <= _MOST_NAMED_SITES:
        label = {"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none", "alpha": 0.8}
        for site, place in surface.local_models.items():
            panel.annotate(site, place, (0, 7), textcoords="offset points", ha="center", bbox=label)


def accuracy_against_bytes(comparisons: Mapping[str, Rows]) -> Figure | None:
    """Draw each method in a panel for each kind of sites. A method that sends nothing is a line."""
    if not comparisons:
        return None
    figure = Figure(figsize=(2 + 4.2 * len(comparisons), 4), layout="constrained")
    panels = figure.subplots(1, len(comparisons), sharex=True, sharey=True, squeeze=False)[0]
    for panel, (title, rows) in zip(panels, comparisons.items(), strict=True):
        baselines = zip(cycle("so^vDP<X"), cycle(_BASELINE_COLOURS))
        dashes = cycle((":", "-.", "--"))
        for name, row in rows.items():
            size, accuracy = row["bytes"].mean, row["accuracy"].mean
            if size == 0:
                panel.axhline(accuracy, color="grey", linestyle=next(dashes), label=name)
            elif name in _FEDQ_COLOURS:
                panel.plot(size, accuracy, "*", color=_FEDQ_COLOURS[name], ms=15, label=name)
            else:
                marker, colour = next(baselines)
                # Hollow, because methods that tie would hide each other.
                panel.plot(size, accuracy, marker, color=colour, mfc="none", ms=9, label=name)
        panel.set(title=title, xscale="log", xlabel="Upload from a site, over all rounds")
        panel.xaxis.set_major_formatter(EngFormatter(unit="B"))
        panel.grid(alpha=0.25)
    panels[0].set_ylabel("Test accuracy")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", frameon=False)
    return figure
