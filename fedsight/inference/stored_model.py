"""The model in a run folder as one torch module, which is both run and exported."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedsight.arrays import Arrays
from fedsight.artifacts import layout
from fedsight.artifacts.formats import ModelCard, QuotientCard, TrainedCard
from fedsight.artifacts.reading import (
    anchor_files,
    damaged,
    read_model,
    read_own_head,
    read_tensors,
)
from fedsight.config import Device
from fedsight.discriminant import distances, from_arrays
from fedsight.errors import InputError
from fedsight.models.classifier import set_weights, trainable_part
from fedsight.models.device import choose_device
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder
from fedsight.models.feature_cache import FeatureCache, Features
from fedsight.models.loading import load_choice
from fedsight.quotient.moments import Gaussians
from fedsight.quotient.readout import LinearReadout
from fedsight.site_file import EncoderChoice


class StoredModel(nn.Module):
    """Maps framed images, (n, 3, size, size) from 0 to 255, to (n, C) confidences.

    `body` takes the encoder's input to features, and `head` those to logits. No `temperature`
    means no calibration. `statistics` are the training images', in the head's inputs.
    """

    def __init__(
        self,
        card: ModelCard,
        encoder: Encoder,
        body: nn.Module,
        head: nn.Module,
        temperature: float | None,
        statistics: Gaussians | None = None,
    ) -> None:
        super().__init__()
        self.card = card
        self.classes = card.classes
        self.encoder = encoder
        self.body = body
        self.head = head
        self.temperature = temperature
        self.threshold = card.threshold_for(encoder.fingerprint if card.positive else "")
        self.statistics = statistics
        self.to(encoder.device).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Classify a batch."""
        return self.logits(self.features(pixels)).softmax(dim=1)

    def features(self, pixels: Tensor) -> Tensor:
        """Return what the head takes."""
        features: Tensor = self.body(self.encoder.preprocessing.normalise(pixels / 255))
        return features

    def logits(self, features: Tensor) -> Tensor:
        """Return the logarithms of the confidences, up to a constant for each image."""
        logits: Tensor = self.head(features)
        return logits / (self.temperature or 1.0)

    @property
    def flags_unfamiliar(self) -> bool:
        """Whether `unfamiliar` has anything to go by."""
        card = self.card
        return bool(isinstance(card, TrainedCard) and card.familiar_distance and self.statistics)

    def unfamiliar(self, features: Features) -> NDArray[np.bool]:
        """Mark the images that lie far from the training images."""
        card = self.card
        if not (isinstance(card, TrainedCard) and card.familiar_distance and self.statistics):
            return np.zeros(len(features), bool)
        points = card.classifier.head_input(features)
        return distances(self.statistics, points) > card.familiar_distance


class _QuotientHead(nn.Module):
    """A `LinearReadout` in torch."""

    projection: Tensor | None
    origin: Tensor
    weights: Tensor
    biases: Tensor

    def __init__(self, readout: LinearReadout) -> None:
        super().__init__()
        for name, array in vars(readout).items():
            self.register_buffer(name, None if array is None else torch.tensor(array).float())

    def forward(self, features: Tensor) -> Tensor:
        points = normalize(features)
        if self.projection is not None:
            points = points @ self.projection
        return normalize(points - self.origin) @ self.weights + self.biases


def load_stored_model(
    folder: Path, choice: EncoderChoice | None, device: Device, site: str | None = None
) -> StoredModel:
    """Open a run folder's model, with the run's own encoder unless another is chosen.

    With a `site`, it has that member's own head.
    """
    card, tensors = read_model(folder)
    if site is not None:
        tensors |= read_own_head(folder, site)
        if isinstance(card, TrainedCard):
            card.temperature, card.threshold = card.own_temperature, None
    if isinstance(card, QuotientCard) and card.readout == "none":
        raise InputError(
            f"{folder} was made with --readout none, so it has no classifier. "
            "Use `fedsight geometry` on it, or run with another read-out."
        )
    chosen = choice or own_encoder(folder, card)
    if (folder / layout.ENCODER).exists():
        chosen = chosen.model_copy(update={"weights": folder / layout.ENCODER})
    whole_image = isinstance(card, TrainedCard) and card.classifier.whole_image
    # Whatever the run used: in 16 bits, predictions would not agree with the ONNX file's.
    encoder = load_choice(chosen, card.image_size, "fp32", whole_image)
    encoder.place_on(choose_device(device))
    if isinstance(card, QuotientCard):
        return _quotient_model(folder, card, tensors, encoder)

    # A fine-tuned model brings all its weights, so a newer revision under the same name will do.
    if encoder.fingerprint != card.fingerprint and (card.classifier.frozen or choice):
        raise InputError(
            f'"{chosen.encoder or chosen.factory}" is not the encoder that {folder} was trained '
            f'with. Copy "{card.encoder}" from the machine of the run, and name it with --encoder.'
        )
    return _trained_model(folder, card, tensors, encoder)


def own_encoder(folder: Path, card: ModelCard) -> EncoderChoice:
    """Return the encoder that a run uses unless it is given another."""
    names = card.encoders if isinstance(card, QuotientCard) else [card.encoder]
    if not names:
        raise InputError(
            f"Every site of {folder} had its own model. Give --encoder or --site-file."
        )
    if Path(names[0]).is_absolute() and not Path(names[0]).exists():
        raise InputError(
            f"{folder} needs the encoder in {names[0]}, which is not on this machine. "
            "Copy that folder too, and name its new place with --encoder."
        )
    return EncoderChoice(encoder=names[0])


def _quotient_model(
    folder: Path, card: QuotientCard, tensors: Arrays, encoder: Encoder
) -> StoredModel:
    anchors = embed(encoder, anchor_files(folder, card), FeatureCache.default(), "anchors")
    readout = LinearReadout.of(tensors, anchors)
    if len(readout.biases) != len(card.classes):
        raise damaged(folder / layout.MODEL_CARD)
    temperature = card.temperatures.get(encoder.fingerprint)
    return StoredModel(card, encoder, encoder, _QuotientHead(readout), temperature)


def _trained_model(
    folder: Path, card: TrainedCard, tensors: Arrays, encoder: Encoder
) -> StoredModel:
    trained = trainable_part(encoder, len(card.classes), card.classifier)
    try:
        set_weights(trained, tensors)
    except RuntimeError:
        raise InputError(
            f'{folder / layout.MODEL} does not fit "{card.encoder}" with {len(card.classes)} '
            "classes. Copy the whole run folder again, and use the library versions that made it."
        ) from None
    *layers, head = trained.children()
    body = encoder if card.classifier.frozen else nn.Sequential(*layers)
    statistics = _statistics(folder, (len(card.classes), encoder.width))
    return StoredModel(card, encoder, body, head, card.temperature, statistics)


def _statistics(folder: Path, shape: tuple[int, int]) -> Gaussians | None:
    path = folder / layout.STATISTICS
    if not path.exists():
        return None
    with suppress(KeyError, ValueError):
        statistics = from_arrays(read_tensors(path))
        if statistics.means.shape == shape and np.isfinite(statistics.covariance).all():
            return statistics
    raise damaged(path)
