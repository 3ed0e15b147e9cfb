"""The server's part in a `ga` or `plain` run."""

import logging
from collections.abc import Mapping

import numpy as np
import torch
from flwr.app import ArrayRecord
from torch import nn

from fedsight import protocol
from fedsight.artifacts.formats import RunResult
from fedsight.artifacts.terms import DATA, LEARNING_RATE, MODEL, Terms
from fedsight.artifacts.writing import RunWriter
from fedsight.config import Settings
from fedsight.discriminant import SiteSums
from fedsight.errors import InputError
from fedsight.models.classifier import get_weights, trainable_part
from fedsight.models.encoder import Encoder
from fedsight.models.own_model import load_choice
from fedsight.models.spec import ClassifierSpec
from fedsight.models.warm import warm_encoder
from fedsight.protocol import TrainRequest
from fedsight.report.wording import choosing_score
from fedsight.seeds import derive_seed
from fedsight.server_app import checkpoints
from fedsight.server_app.cohort import Venue
from fedsight.server_app.conclusion import conclude
from fedsight.server_app.history import History
from fedsight.server_app.roster import Roster
from fedsight.server_app.rounds import Rounds
from fedsight.site_file import EncoderChoice

# The length of a typical row of the first head, times that of the mean features.
_FIRST_HEAD_SLOPE = 12

logger = logging.getLogger(__name__)


def run_supervised(venue: Venue, settings: Settings, writer: RunWriter) -> RunResult:
    """Train, keep the model that validates best, test it, and store it."""
    terms = Terms.of(settings, {DATA: venue.data_id, **beyond_the_settings(settings)})
    checkpoint = writer.last_checkpoint() if settings.resume else None
    if checkpoint and (difference := checkpoint.progress.terms.difference_from(terms)):
        raise InputError(
            f"{writer.folder} holds an unfinished run {difference}. Resume it as it was, or "
            "start anew with --overwrite and no --resume."
        )
    cohort = venue.gather(checkpoint.progress.enlistments if checkpoint else {})
    roster = cohort.roster
    writer.begin(settings, venue.data_id)

    network = initial_network(settings, len(cohort.classes))
    rounds = Rounds(roster, settings, network, TrainRequest(measure_gap=settings.method == "ga"))
    history = History(settings, writer.record_round)
    if checkpoint:
        checkpoints.restore(checkpoint, rounds, history)
        done, model = history.latest.number, history.latest.arrays
        logger.info("Resuming after round %d.", done)
    else:
        if settings.fits_the_head_first:
            logger.info("First the head is fitted alone, on the frozen encoder.")
        done, model = 0, starting_model(roster, settings, network)

    for finished, incoming in rounds.run(model, after=done):
        history.add(finished, incoming)
        writer.record_checkpoint(checkpoints.capture(terms, cohort, rounds, history))
        _announce(history, settings.rounds)
    if settings.weights:
        start = load_choice(EncoderChoice.of(settings), settings.image_size, settings.precision)
        writer.record_encoder(get_weights(start.network))
    return conclude(cohort, writer, rounds, history, pretrained_encoder(settings).fingerprint)


def pretrained_encoder(settings: Settings) -> Encoder:
    """Return the run's encoder as it was published."""
    choice = EncoderChoice.of(settings)
    return warm_encoder(choice, settings, torch.device("cpu"), frozen=True)


def beyond_the_settings(settings: Settings) -> dict[str, object]:
    """Return what training depends on that the settings only name or leave unset, for `Terms`."""
    return {
        MODEL: pretrained_encoder(settings).fingerprint,
        LEARNING_RATE: settings.learning_rate_in(1),
    }


def initial_network(settings: Settings, num_classes: int) -> nn.Module:
    """Return the pretrained encoder with a new head."""
    # Loaded before the seed is set, since only a first load draws random numbers.
    encoder = pretrained_encoder(settings)
    torch.manual_seed(derive_seed(settings.seed, "head"))
    return trainable_part(encoder, num_classes, ClassifierSpec.of(settings))


def starting_model(roster: Roster, settings: Settings, network: nn.Module) -> ArrayRecord:
    """Return the model that round 1 sends, after the head's own rounds if there are any."""
    model = protocol.to_record(get_weights(network))
    if not settings.fits_the_head_first:
        return model
    may_send_sums = all(roster.sites[name].sends_sums for name in roster.training_sites)
    recipe = settings.for_fitting_the_head(from_sums=settings.head_rounds is None and may_send_sums)
    head = nn.ModuleDict({"head": network.get_submodule("head")})
    rounds = Rounds(roster, recipe, head, TrainRequest(head_only=True))
    *_, (last, _) = rounds.run(protocol.to_record(get_weights(head)))
    model.update(_softened(last.arrays, rounds.sums) if rounds.sums else last.arrays)
    return model


def _softened(head: ArrayRecord, sums: Mapping[str, SiteSums]) -> ArrayRecord:
    """Scale a closed-form head down, since SGD on an encoder under so steep a head diverges."""
    tensors = protocol.from_record(head)
    centre = sum(site.sums.sum(axis=0) for site in sums.values())
    length = np.linalg.norm(centre) / sum(site.counts.sum() for site in sums.values())
    slope = length * np.linalg.norm(tensors["head.weight"], axis=1).mean()
    scale = float(_FIRST_HEAD_SLOPE / max(slope, _FIRST_HEAD_SLOPE))
    return protocol.to_record({name: scale * tensor for name, tensor in tensors.items()})


def _announce(history: History, num_rounds: int) -> None:
    latest = history.latest.figures
    line = f"Round {latest.round}/{num_rounds}: training loss {latest.train_loss:.3f}"
    for record in history.records[-1:]:
        measure, score = choosing_score(record)
        line += (
            f"; validation {measure} after round {record.round}: {score:.3f}"
            f" (loss {record.validation_loss:.3f})"
        )
    logger.info("%s", line)
