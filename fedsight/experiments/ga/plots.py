"""The pictures of a sweep, from its first base and seed. Each tells whether it drew anything."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedsight.experiments.ga.plan import EQUAL, Cell, Key, Plan, Surface

_MOST_FOLDS = 6
_MOST_NAMED_SITES = 10
_DPI = 110
# A dollar sign in a site's name is not mathematics.
_names_as_text = matplotlib.rc_context({"text.parse_math": False, "font.size": 9})


@_names_as_text
def plot_rounds(plan: Plan, cells: Mapping[Key, Cell], path: Path) -> bool:
    """Draw each fold's weights and gaps over the rounds, and the gaps under equal weights."""
    base = plan.bases[0]
    folds = [cells.get(Key(base, plan.ga, site, 0)) for site in plan.holdouts[:_MOST_FOLDS]]
    runs = [cell for cell in folds if cell and cell.rounds]
    if not runs:
        return False
    figure = Figure(figsize=(2.2 + 2.7 * len(runs), 5), layout="constrained")
    panels = figure.subplots(2, len(runs), sharex=True, sharey="row", squeeze=False)
    sites = sorted({site for run in runs for site in run.rounds[-1].weights})
    lines = {}
    for run, (weights, gaps) in zip(runs, panels.T, strict=True):
        equal = cells.get(Key(base, EQUAL, run.holdout, 0))
        for site in run.rounds[-1].weights:
            colour = f"C{sites.index(site) % 10}"
            (lines[site],) = weights.plot(*_series(run, "weights", site), color=colour)
            gaps.plot(*_series(run, "gaps", site), color=colour)
            if equal:
                gaps.plot(*_series(equal, "gaps", site), ":", color=colour)
        weights.set_title(f"{run.holdout} held out")
        gaps.set_xlabel("Round")
        gaps.xaxis.set_major_locator(MaxNLocator(integer=True))
        for panel in (weights, gaps):
            panel.grid(alpha=0.25)
    panels[0, 0].set_ylabel("GA's weight")
    panels[1, 0].set_ylabel("Gap (dotted: under equal weights)")
    if len(sites) <= _MOST_NAMED_SITES:
        figure.legend([lines[s] for s in sites], sites, loc="outside right center", frameon=False)
    figure.suptitle(f"{plan.ga.name} over {base}, seed 0")
    figure.savefig(path, dpi=_DPI)
    return True


def _series(cell: Cell, figure: str, site: str) -> tuple[list[int], list[float]]:
    # There is no gap before a site has trained once.
    rounds = cell.rounds[1:] if figure == "gaps" else cell.rounds
    return [r.round for r in rounds], [(getattr(r, figure) or {}).get(site, np.nan) for r in rounds]


@_names_as_text
def plot_surfaces(plan: Plan, cells: Mapping[Key, Cell], path: Path) -> bool:
    """Draw each fold's loss surface without GA and with it, in one scale of colours."""
    folds: dict[str, dict[str, Surface]] = {}
    for key in plan.surfaces:
        if (surface := cells[key].surface) and key.holdout in plan.holdouts[:_MOST_FOLDS]:
            folds.setdefault(key.holdout, {})[key.weighting.name] = surface
    if not folds:
        return False
    figure = Figure(figsize=(max(3 * len(folds), 5.5), 7), layout="constrained")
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
    figure.savefig(path, dpi=_DPI)
    return True


def _mark_models(panel: Axes, surface: Surface) -> None:
    panel.plot(*zip(*surface.local_models.values(), strict=True), "o", color="black", mec="white")
    panel.plot(0, 0, "*", color="crimson", mec="white", markersize=14, zorder=4)
    if len(surface.local_models) <= _MOST_NAMED_SITES:
        label = {"boxstyle": "round,pad=0.15", "fc": "white", "ec": "none", "alpha": 0.8}
        for site, place in surface.local_models.items():
            panel.annotate(site, place, (0, 7), textcoords="offset points", ha="center", bbox=label)
