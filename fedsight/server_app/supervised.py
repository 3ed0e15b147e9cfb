"""The server's part in a `ga` or `plain` run: the first model, the rounds and the checkpoints."""

import logging
from collections.abc import Sequence

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn

from fedsight.algorithms import discriminant
from fedsight.client_app.specs import classifier_spec, encoder_spec
from fedsight.config import Settings, protocol
from fedsight.config.protocol import TrainRequest, ValidationReport
from fedsight.config.site_file import EncoderChoice
from fedsight.core.arrays import Vector
from fedsight.core.progress import report_progress
from fedsight.core.seeds import derive_seed
from fedsight.models.classifier import get_weights, trainable_part
from fedsight.models.encoder import Encoder
from fedsight.models.warm import frozen_encoder
from fedsight.report.wording import choosing_score
from fedsight.runs.checkpoint import Checkpoint, Progress
from fedsight.runs.resuming import DATA, LEARNING_RATE, MODEL, ResumeKey
from fedsight.runs.writing import RunContents, RunWriter
from fedsight.server_app.conclusion import conclude
from fedsight.server_app.participants import Participants, SiteSource
from fedsight.server_app.rounds import Rounds
from fedsight.server_app.selection import Candidate, History, Round, Validation
from fedsight.training.bases.fedavg import SiteState

_LATEST, _BEST, _SUM, _SITE = "latest", "best", "sum", "site-{}"

# The length of a typical row of the first head, times that of the mean features.
_FIRST_HEAD_SLOPE = 12

logger = logging.getLogger(__name__)


def run_supervised(
    site_source: SiteSource, settings: Settings, writer: RunWriter
) -> tuple[RunContents, Sequence[str]]:
    """Train, keep the model that validates best, test it, and store it."""
    choice = EncoderChoice.of(settings)
    resume_key = ResumeKey.of(settings, {DATA: site_source.data_id, **resolved_inputs(settings)})
    checkpoint = writer.checkpoint_for(resume_key)
    participants = site_source.gather(checkpoint.progress.enlistments if checkpoint else {})
    site_grid = participants.site_grid
    writer.begin(settings, site_source.data_id)

    network = initial_network(settings, len(participants.classes))
    request = TrainRequest(measure_gap=settings.uses_ga)
    rounds = Rounds(site_grid, settings, network, request, writer.record_round)
    if checkpoint:
        _restore_checkpoint(checkpoint, rounds)
        model = rounds.history.latest.arrays
        logger.info("Resuming after round %d.", rounds.history.latest.number)
    else:
        if settings.fits_the_head_first:
            logger.info("First the head is fitted alone, on the frozen encoder.")
        model = starting_model(rounds, network)

    def after_round() -> None:
        writer.record_checkpoint(_capture_checkpoint(resume_key, participants, rounds))
        _log_round(rounds.history, settings.rounds)
        report_progress("Rounds", rounds.history.latest.number, settings.rounds)

    report_progress("Rounds", rounds.base.rounds_before, settings.rounds)
    rounds.run(model, after_round)
    start = get_weights(pretrained_encoder(settings).loaded().network) if choice.weights else {}
    return conclude(
        participants, rounds, pretrained_encoder(settings), start
    ), participants.warnings


def pretrained_encoder(settings: Settings) -> Encoder:
    """Return the run's encoder as it was published."""
    choice = EncoderChoice.of(settings)
    return frozen_encoder(encoder_spec(settings, choice), torch.device("cpu"))


def resolved_inputs(settings: Settings) -> dict[str, object]:
    """Return what training depends on that the settings only name or leave unset."""
    return {
        MODEL: pretrained_encoder(settings).fingerprint,
        LEARNING_RATE: settings.learning_rate_in(1),
    }


def initial_network(settings: Settings, num_classes: int) -> nn.Module:
    """Return the pretrained encoder with a new head."""
    encoder = pretrained_encoder(settings)
    torch.manual_seed(derive_seed(settings.seed, "head"))
    return trainable_part(encoder, num_classes, classifier_spec(settings))


def starting_model(rounds: Rounds, network: nn.Module) -> ArrayRecord:
    """Return the model that round 1 sends, after the head's own rounds if there are any."""
    site_grid, settings = rounds.site_grid, rounds.settings
    model = protocol.to_record(get_weights(network))
    if not settings.fits_the_head_first:
        return model
    may_send_sums = all(site_grid.sites[name].sends_sums for name in site_grid.training_sites)
    recipe = settings.for_fitting_the_head(from_sums=settings.head_rounds is None and may_send_sums)
    head = nn.ModuleDict({"head": network.get_submodule("head")})
    first = Rounds(
        site_grid, recipe, head, TrainRequest(head_only=True, measure_gap=recipe.uses_ga)
    )
    first.run(protocol.to_record(get_weights(head)))
    fitted = first.history.latest.arrays
    if pooled := first.pooled_sums():
        fitted = _scaled_down(fitted, discriminant.mean_features(pooled.totals))
        if rounds.secure:
            rounds.secure.keep(pooled)
    model.update(fitted)
    return model


def _scaled_down(head: ArrayRecord, mean_features: Vector) -> ArrayRecord:
    """Scale a closed-form head down, since SGD on an encoder under so steep a head diverges."""
    tensors = protocol.from_record(head)
    slope = np.linalg.norm(mean_features) * np.linalg.norm(tensors["head.weight"], axis=1).mean()
    scale = float(_FIRST_HEAD_SLOPE / max(slope, _FIRST_HEAD_SLOPE))
    return protocol.to_record({name: scale * tensor for name, tensor in tensors.items()})


def _capture_checkpoint(
    resume_key: ResumeKey, participants: Participants, rounds: Rounds
) -> Checkpoint:
    """Return the state after the latest round. The sites have none."""
    history, sites = rounds.history, rounds.base.sites
    best = history.best
    models = {_SITE.format(index): site.arrays for index, site in enumerate(sites.values())}
    models |= {_LATEST: protocol.from_record(history.latest.arrays), _SUM: history.model_sum}
    if best:
        models[_BEST] = protocol.from_record(best.arrays)
    reports = best.validation.by_site if best else {}
    progress = Progress(
        terms=resume_key,
        enlistments=dict(participants.registrations),
        records=history.records,
        latest=history.latest.figures,
        best_round=best.round if best else None,
        best_reports={site: report.model_dump() for site, report in reports.items()},
        local_losses=rounds.ga.state_dict()["local_losses"] if rounds.ga else {},
        base_weights={name: site.weight for name, site in sites.items()},
        largest_upload=rounds.site_grid.largest_upload,
        total_upload=rounds.site_grid.total_upload,
        missed=rounds.site_grid.missed,
    )
    return Checkpoint(progress, models)


def _restore_checkpoint(checkpoint: Checkpoint, rounds: Rounds) -> None:
    """Bring a run that has not begun to where a checkpoint was taken."""
    progress, models = checkpoint.progress, checkpoint.models
    history, latest = rounds.history, progress.latest
    rounds.base.rounds_before = latest.round
    rounds.base.sites = {
        name: SiteState(weight, models.get(_SITE.format(index), {}))
        for index, (name, weight) in enumerate(progress.base_weights.items())
    }
    if rounds.ga:
        rounds.ga.load_state_dict(
            {
                "weights": latest.weights,
                "gaps": latest.gaps or {},
                "local_losses": progress.local_losses,
                "round": latest.round,
            }
        )
    rounds.site_grid.largest_upload |= progress.largest_upload
    rounds.site_grid.total_upload |= progress.total_upload
    rounds.site_grid.missed |= progress.missed

    for record in progress.records:
        history.add_record(record)
    if progress.best_round:
        reports = {site: ValidationReport.unpack(r) for site, r in progress.best_reports.items()}
        model = protocol.to_record(models[_BEST])
        history.best = Candidate(progress.best_round, model, Validation.pool(reports))
    history.latest = Round(latest, protocol.to_record(models[_LATEST]))
    history.model_sum = dict(models.get(_SUM, {}))


def _log_round(history: History, num_rounds: int) -> None:
    latest = history.latest.figures
    line = f"Round {latest.round}/{num_rounds}: training loss {latest.train_loss:.3f}"
    for record in history.records[-1:]:
        measure, score = choosing_score(record)
        line += (
            f"; validation {measure} after round {record.round}: {score:.3f}"
            f" (loss {record.validation_loss:.3f})"
        )
    logger.info("%s", line)
