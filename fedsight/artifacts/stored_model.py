"""The model in a run folder as one torch module, which is both run and exported."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedsight.artifacts import layout
from fedsight.artifacts.formats import ModelCard, QuotientCard, TrainedCard
from fedsight.artifacts.reading import anchor_files, damaged, read_model
from fedsight.config import Device
from fedsight.errors import InputError
from fedsight.models.classifier import Weights, set_weights, trainable_part
from fedsight.models.device import choose_device
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder
from fedsight.models.feature_cache import FeatureCache
from fedsight.models.own_model import load_choice
from fedsight.models.precision import unless_emulated
from fedsight.quotient.readout import LinearReadout
from fedsight.site_file import EncoderChoice


class StoredModel(nn.Module):
    """Maps framed images, (n, 3, size, size) from 0 to 255, to (n, C) confidences.

    `network` takes the encoder's input to logits. No `temperature` means no calibration.
    """

    def __init__(
        self, classes: list[str], encoder: Encoder, network: nn.Module, temperature: float | None
    ) -> None:
        super().__init__()
        self.classes = classes
        self.encoder = encoder
        self.network = network
        self.temperature = temperature
        self.to(encoder.device).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Classify a batch."""
        return self.logits(pixels).softmax(dim=1)

    def logits(self, pixels: Tensor) -> Tensor:
        """Return the logarithms of the confidences, up to a constant for each image."""
        logits: Tensor = self.network(self.encoder.preprocessing.normalise(pixels / 255))
        return logits / (self.temperature or 1.0)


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


def load_stored_model(folder: Path, choice: EncoderChoice | None, device: Device) -> StoredModel:
    """Open a run folder's model, with the run's own encoder unless another is chosen."""
    card, tensors = read_model(folder)
    if isinstance(card, QuotientCard) and card.readout == "none":
        raise InputError(
            f"{folder} was made with --readout none, so it has no classifier. "
            "Use `fedsight geometry` on it, or run with another read-out."
        )
    chosen = choice or _own_encoder(folder, card)
    if (folder / layout.ENCODER).exists():
        chosen = chosen.model_copy(update={"weights": folder / layout.ENCODER})
    whole_image = isinstance(card, TrainedCard) and card.classifier.whole_image
    encoder = load_choice(chosen, card.image_size, card.precision, whole_image)
    encoder.place_on(choose_device(device))
    encoder.precision = unless_emulated(card.precision, encoder.device)
    if isinstance(card, QuotientCard):
        return _quotient_model(folder, card, tensors, encoder)

    # A fine-tuned model brings all its weights, so a newer revision under the same name will do.
    if encoder.fingerprint != card.fingerprint and (card.classifier.frozen or choice):
        raise InputError(
            f'"{chosen.encoder or chosen.factory}" is not the encoder that {folder} was trained '
            f'with. Copy "{card.encoder}" from the machine of the run, and name it with --encoder.'
        )
    return _trained_model(folder, card, tensors, encoder)


def _own_encoder(folder: Path, card: ModelCard) -> EncoderChoice:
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
    folder: Path, card: QuotientCard, tensors: Weights, encoder: Encoder
) -> StoredModel:
    anchors = embed(encoder, anchor_files(folder, card), FeatureCache.default(), "anchors")
    readout = LinearReadout.of(tensors, anchors)
    if len(readout.biases) != len(card.classes):
        raise damaged(folder / layout.MODEL_CARD)
    network = nn.Sequential(encoder, _QuotientHead(readout))
    return StoredModel(card.classes, encoder, network, card.temperatures.get(encoder.fingerprint))


def _trained_model(
    folder: Path, card: TrainedCard, tensors: Weights, encoder: Encoder
) -> StoredModel:
    trained = trainable_part(encoder, len(card.classes), card.classifier)
    try:
        set_weights(trained, tensors)
    except RuntimeError:
        raise InputError(
            f'{folder / layout.MODEL} does not fit "{card.encoder}" with {len(card.classes)} '
            "classes. Copy the whole run folder again, and use the library versions that made it."
        ) from None
    network = nn.Sequential(encoder, trained) if card.classifier.frozen else trained
    return StoredModel(card.classes, encoder, network, card.temperature)
