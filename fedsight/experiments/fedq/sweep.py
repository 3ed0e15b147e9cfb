"""Running the studies over seeds, with each result stored so that a sweep can be continued."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from fedsight.config import Settings
from fedsight.core.progress import report_progress
from fedsight.experiments.fedq.studies import STUDIES
from fedsight.experiments.fedq.trial import EmbeddedFederation, Embedder, Measures
from fedsight.experiments.sweep_folder import load, open_sweep, store
from fedsight.runs.data import federation_of, scales_of
from fedsight.runs.formats import Versioned
from fedsight.runs.ownership import refuse_folder_among_images
from fedsight.runs.resuming import DATA, ENCODERS, ResumeKey
from fedsight.runs.watch import DataWatch

logger = logging.getLogger(__name__)


class StudyResult(Versioned):
    """One study on one trial: figures by row and column. The data's own sites have no `alpha`."""

    study: str
    alpha: float | None
    seed: int
    rows: dict[str, Measures]


def kind_of_sites(alpha: float | None) -> str:
    """Return what a heading calls the sites of a trial."""
    return "the data's own sites" if alpha is None else f"α = {alpha}"


def run_sweep(
    trials: Sequence[Settings], studies: Sequence[str], folder: Path
) -> list[StudyResult]:
    """Run each study on each trial unless it is stored, and return all the folder's cells."""
    refuse_folder_among_images(folder, trials[0].data, trials[0].anchors)
    watch, federation = DataWatch(trials[0]), federation_of(trials[0])
    embed = Embedder(trials[0], scales_of(federation.sources, trials[0]))
    in_use = [embed.name_of(site.encoder) for site in federation.sites]
    names = [*trials[0].encoders, *(name for name in in_use if name not in trials[0].encoders)]
    found = {ENCODERS: [*map(embed.fingerprint, names)]}
    key = ResumeKey.of(trials[0], found, varying={"alpha", "seed"})
    with open_sweep(folder, key) as cells:
        for done, settings in enumerate(trials):
            report_progress("Trials", done, len(trials))
            _run_missing_cells(
                settings, studies, embed, cells, lambda: watch.check(key.found[DATA])
            )
        report_progress("Trials", len(trials), len(trials))
        results = [load(path, StudyResult) for path in cells.glob("*.json")]
    if len({result.format_version for result in results}) > 1:
        logger.warning(
            "Warning: an earlier fedsight made some of these results, from summaries with full "
            "covariances, so the tables mix two recipes. Use a new --out to measure only today's."
        )
    return results


def _run_missing_cells(
    settings: Settings,
    studies: Sequence[str],
    embed: Embedder,
    folder: Path,
    check_data: Callable[[], None],
) -> None:
    alpha, seed = settings.alpha if settings.sites else None, settings.seed
    paths = {study: folder / f"{study}-{alpha}-{seed}.json" for study in studies}
    if missing := [study for study, path in paths.items() if not path.exists()]:
        logger.info("%s, seed %d: %s", kind_of_sites(alpha), seed, ", ".join(missing))
        trial = EmbeddedFederation.plan(settings, embed)
        for study in missing:
            rows = dict(STUDIES[study](trial))
            check_data()
            store(paths[study], StudyResult(study=study, alpha=alpha, seed=seed, rows=rows))
