"""Running FedQ's studies over seeds."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from fedsight.artifacts.claiming import refuse_folder_among_images
from fedsight.artifacts.data_watch import DataWatch
from fedsight.artifacts.formats import Versioned
from fedsight.artifacts.terms import DATA, ENCODERS, Terms
from fedsight.config import Settings
from fedsight.experiments.fedq.embedder import Embedder
from fedsight.experiments.fedq.studies import STUDIES
from fedsight.experiments.fedq.trial import Figures, Trial
from fedsight.experiments.sweep_folder import load, open_sweep, store

logger = logging.getLogger(__name__)


class Cell(Versioned):
    """One study on one trial: figures by row and column."""

    study: str
    alpha: float
    seed: int
    rows: dict[str, Figures]


def run_sweep(trials: Sequence[Settings], studies: Sequence[str], folder: Path) -> list[Cell]:
    """Run each study on each trial unless it is stored, and return all the folder's cells."""
    refuse_folder_among_images(folder, trials[0])
    watch, embed = DataWatch(trials[0]), Embedder(trials[0])
    found = {ENCODERS: [*map(embed.fingerprint, trials[0].encoders)]}
    terms = Terms.of(trials[0], found, varying={"alpha", "seed"})
    with open_sweep(folder, terms) as cells:
        for settings in trials:
            _run_missing_cells(
                settings, studies, embed, cells, lambda: watch.check(terms.found[DATA])
            )
        return [load(path, Cell) for path in cells.glob("*.json")]


def _run_missing_cells(
    settings: Settings,
    studies: Sequence[str],
    embed: Embedder,
    folder: Path,
    check_data: Callable[[], None],
) -> None:
    alpha, seed = settings.alpha, settings.seed
    paths = {study: folder / f"{study}-{alpha}-{seed}.json" for study in studies}
    if missing := [study for study, path in paths.items() if not path.exists()]:
        logger.info("α = %s, seed %d: %s", alpha, seed, ", ".join(missing))
        trial = Trial.plan(settings, embed)
        for study in missing:
            rows = dict(STUDIES[study](trial))
            check_data()
            store(paths[study], Cell(study=study, alpha=alpha, seed=seed, rows=rows))
