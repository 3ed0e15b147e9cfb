"""Turning a run in progress into a checkpoint, and back."""

from fedsight import protocol
from fedsight.aggregation.averaging import SiteState
from fedsight.artifacts.checkpoint import Checkpoint, Progress
from fedsight.artifacts.terms import Terms
from fedsight.protocol import ValidationReport
from fedsight.server_app.cohort import Cohort
from fedsight.server_app.history import History
from fedsight.server_app.rounds import Round, Rounds
from fedsight.server_app.selection import Candidate, Validation

_LATEST, _BEST, _SUM, _SITE = "latest", "best", "sum", "site-{}"


def capture(terms: Terms, cohort: Cohort, rounds: Rounds, history: History) -> Checkpoint:
    """Return the state after the latest round. The sites have none."""
    sites, best = rounds.base.sites, history.best
    models = {_SITE.format(index): site.arrays for index, site in enumerate(sites.values())}
    models |= {_LATEST: protocol.from_record(history.latest.arrays), _SUM: history.model_sum}
    if best:
        models[_BEST] = protocol.from_record(best.arrays)
    reports = best.validation.by_site if best else {}
    progress = Progress(
        terms=terms,
        enlistments=dict(cohort.enlistments),
        records=history.records,
        latest=history.latest.figures,
        best_round=best.round if best else None,
        best_reports={site: report.model_dump() for site, report in reports.items()},
        local_losses=rounds.local_losses,
        base_weights={name: site.weight for name, site in sites.items()},
        largest_upload=rounds.roster.largest_upload,
        total_upload=rounds.roster.total_upload,
        missed=rounds.roster.missed,
    )
    return Checkpoint(progress, models)


def restore(checkpoint: Checkpoint, rounds: Rounds, history: History) -> None:
    """Bring a run that has not begun to where a checkpoint was taken."""
    progress, models = checkpoint.progress, checkpoint.models
    sites = {
        name: SiteState(weight, models.get(_SITE.format(index), {}))
        for index, (name, weight) in enumerate(progress.base_weights.items())
    }
    rounds.restore(progress.latest.weights, progress.local_losses, sites)
    rounds.roster.largest_upload |= progress.largest_upload
    rounds.roster.total_upload |= progress.total_upload
    rounds.roster.missed |= progress.missed

    for record in progress.records:
        history.keep(record)
    if progress.best_round:
        reports = {site: ValidationReport.unpack(r) for site, r in progress.best_reports.items()}
        model = protocol.to_record(models[_BEST])
        history.best = Candidate(progress.best_round, model, Validation.pool(reports))
    history.latest = Round(progress.latest, protocol.to_record(models[_LATEST]))
    history.model_sum = models.get(_SUM, {})
