"""The state of a run after a round, put into a checkpoint and taken out again."""

import logging
from dataclasses import replace

from fedsight.config import protocol
from fedsight.config.protocol import ValidationReport
from fedsight.runs import migrations
from fedsight.runs.checkpoint import Checkpoint, Progress
from fedsight.runs.resuming import ResumeKey
from fedsight.runs.writing import RunWriter
from fedsight.server_app.participants import Participants
from fedsight.server_app.rounds import RoundState
from fedsight.server_app.selection import Candidate, Validation
from fedsight.server_app.site_grid import SiteGrid
from fedsight.server_app.sums import Mean
from fedsight.training.bases.fedavg import SiteState

_LATEST, _BEST, _SUM, _SITE = "latest", "best", "sum", "site-{}"
# The pooled sums are stored like a site's, under this name, which no site can have.
_POOLED = ""

logger = logging.getLogger(__name__)


def capture(state: RoundState, participants: Participants, key: ResumeKey) -> Checkpoint:
    """Return the checkpoint of a run whose settings and data have this key."""
    site_grid, sites, best = participants.site_grid, state.sites, state.best
    if state.pooled:
        shares = {name: SiteState(share, {}) for name, share in state.pooled.shares.items()}
        sites = shares | {_POOLED: SiteState(0, state.pooled.arrays)}
    models = {_SITE.format(index): site.arrays for index, site in enumerate(sites.values())}
    models |= {_LATEST: protocol.views_of(state.model), _SUM: state.model_sum}
    if best:
        models[_BEST] = protocol.views_of(best.arrays)
    reports = best.validation.by_site if best else {}
    progress = Progress(
        terms=key,
        enlistments=dict(participants.registrations),
        records=list(state.records),
        latest=state.latest,
        best_round=best.round if best else None,
        best_reports={site: report.model_dump() for site, report in reports.items()},
        local_losses=dict(state.local_losses),
        base_weights={name: site.weight for name, site in sites.items()},
        largest_upload=site_grid.largest_upload,
        total_upload=site_grid.total_upload,
        missed=site_grid.missed,
    )
    return Checkpoint(progress, models)


def resume(
    checkpoint: Checkpoint, start: RoundState, site_grid: SiteGrid, writer: RunWriter
) -> RoundState:
    """Return the state in a checkpoint, and give the grid and the writer back their records."""
    progress, models = checkpoint.progress, checkpoint.models
    logger.info("Resuming after round %d.", progress.latest.round)
    for record in progress.records:
        writer.record_round(record)
    site_grid.largest_upload |= progress.largest_upload
    site_grid.total_upload |= progress.total_upload
    site_grid.missed |= progress.missed

    sites = {
        name: SiteState(weight, models.get(_SITE.format(index), {}))
        for index, (name, weight) in enumerate(progress.base_weights.items())
    }
    pooled = best = None
    if totals := sites.pop(_POOLED, None):
        shares, sites = {name: site.weight for name, site in sites.items()}, {}
        if migrations.has_whole_sums(totals.arrays):
            pooled = Mean(dict(totals.arrays), shares)
    if progress.best_round:
        reports = {site: ValidationReport.unpack(r) for site, r in progress.best_reports.items()}
        model = protocol.to_record(models[_BEST])
        best = Candidate(progress.best_round, model, Validation.pool(reports))
    return replace(
        start,
        model=protocol.to_record(models[_LATEST]),
        latest=progress.latest,
        records=tuple(progress.records),
        best=best,
        model_sum=dict(models.get(_SUM, {})),
        local_losses=progress.local_losses,
        sites=sites,
        pooled=pooled,
    )
