"""The model that a run of `ga` or `plain` starts from."""

import torch

from fedsight.client_app.specs import classifier_spec, encoder_spec
from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.seeds import derive_seed
from fedsight.evaluation.task import Task
from fedsight.models.classifier import trainable_part
from fedsight.models.encoder import Encoder
from fedsight.models.warm import frozen_encoder
from fedsight.runs.resuming import LEARNING_RATE, MODEL
from fedsight.server_app.rounds import RoundState


def pretrained_encoder(settings: Settings) -> Encoder:
    """Return the run's encoder as it was published."""
    return frozen_encoder(
        encoder_spec(settings, EncoderChoice.of(settings.model, settings.weights)),
        torch.device("cpu"),
    )


def resolved_inputs(settings: Settings) -> dict[str, object]:
    """Return what training depends on that the settings only name or leave unset."""
    return {
        MODEL: pretrained_encoder(settings).fingerprint,
        LEARNING_RATE: settings.learning_rate_in(1),
    }


def initial_state(settings: Settings, task: Task) -> RoundState:
    """Return the state before round 1: the pretrained encoder with a new head."""
    encoder = pretrained_encoder(settings)
    torch.manual_seed(derive_seed(settings.seed, "head"))
    network = trainable_part(encoder, task.outputs, classifier_spec(settings))
    return RoundState.starting_from(network)
