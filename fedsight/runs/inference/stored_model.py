"""The model in a run folder as one torch module, which is both run and exported."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedsight.algorithms.adaptation import Typical
from fedsight.algorithms.discriminant import distances, from_arrays, typical_of
from fedsight.algorithms.fedq.readout import LinearReadout
from fedsight.algorithms.moments import Gaussians
from fedsight.config import Device
from fedsight.config.site_file import OWN_MODEL, EncoderChoice
from fedsight.core.arrays import Arrays
from fedsight.core.errors import InputError
from fedsight.core.names import spelled_as
from fedsight.evaluation.rule import Calibration
from fedsight.models.classifier import set_weights, trainable_part
from fedsight.models.cpu_kernels import packed_once
from fedsight.models.device import choose_device
from fedsight.models.embedding import padded
from fedsight.models.encoder import Encoder
from fedsight.models.feature_cache import Features
from fedsight.models.hub import model_folder
from fedsight.models.loading import load_encoder, source_of
from fedsight.models.lora import merge_adapters
from fedsight.models.spec import EncoderSpec
from fedsight.models.weights import WrongEncoderError
from fedsight.runs import layout
from fedsight.runs.formats import ModelCard, QuotientCard, TrainedCard
from fedsight.runs.inference.fedq_heads import Head, head_for
from fedsight.runs.reading import (
    damaged,
    pretrained_weights,
    read_model,
    read_own_head,
    read_result,
    read_tensors,
    warn_if_unsafe_to_send,
)
from fedsight.runs.sharing import is_hidden

logger = logging.getLogger(__name__)


class StoredModel(nn.Module):
    """Maps framed images, (n, 3, size, size) from 0 to 255, to (n, C) logits.

    `body` takes the encoder's input to features, and `head` those to logits, from which `rule`
    makes confidences and answers. `typical` describes the training images. A folder of format 1
    has their `statistics` instead, and its `familiar_distance` is measured by those.
    """

    def __init__(
        self,
        card: ModelCard,
        encoder: Encoder,
        body: nn.Module,
        head: nn.Module,
        statistics: Gaussians | None = None,
        typical: Typical | None = None,
    ) -> None:
        super().__init__()
        self.card = card
        self.classes = card.classes
        self.encoder = encoder
        self.body = body
        self.head = head
        self.rule = card.rule_for(encoder.fingerprint if isinstance(card, QuotientCard) else "")
        self.statistics = statistics
        self.typical = typical
        self.to(encoder.device).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Score a batch."""
        scores: Tensor = self.head(self.features(pixels))
        return scores

    def features(self, pixels: Tensor) -> Tensor:
        """Return what the head takes."""
        features: Tensor = self.body(self.encoder.preprocessing.normalise(pixels / 255))
        return features

    def padded_features(self, pixels: Tensor) -> Tensor:
        """Return `features` of a batch that is filled up, by kernels that cannot be exported."""
        with packed_once(self.encoder):
            return self.features(padded(pixels, self.encoder))

    @property
    def flags_unfamiliar(self) -> bool:
        """Whether `unfamiliar` has anything to go by."""
        card = self.card
        return bool(isinstance(card, TrainedCard) and card.familiar_distance and self.typical)

    def unfamiliar(self, features: Features) -> NDArray[np.bool]:
        """Mark the images that lie far from the training images."""
        card = self.card
        if not (isinstance(card, TrainedCard) and card.familiar_distance and self.typical):
            return np.zeros(len(features), bool)
        points = card.classifier.head_input(features)
        far = (
            distances(self.statistics, points)
            if self.statistics
            else self.typical.distances(points)
        )
        return far > card.familiar_distance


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
    warn_if_unsafe_to_send(folder)
    own = None
    if site is not None:
        tensors |= read_own_head(folder, site)
        own = Calibration.take_from(tensors)
        if isinstance(card, TrainedCard):
            card.calibration, card.threshold = own or card.own_calibration, None
        else:  # The site's own encoder becomes the default.
            per_site = read_result(folder).per_site
            sent = per_site[spelled_as(site, per_site)]
            card.encoders.sort(key=lambda name: name != sent.encoder)
    if isinstance(card, QuotientCard) and card.readout == "none":
        raise InputError(
            f"{folder} was made with --readout none, so it has no classifier. "
            "Use `fedsight geometry` on it, or run with another read-out."
        )
    encoder = _load_encoder(folder, card, tensors, choice).place_on(choose_device(device))
    if isinstance(card, QuotientCard):
        if own:  # The run's threshold is for the shared model.
            card.calibrations, card.thresholds = {encoder.fingerprint: own}, {}
        return _quotient_model(folder, card, tensors, encoder)
    return _trained_model(folder, card, tensors, encoder)


def _load_encoder(
    folder: Path, card: ModelCard, tensors: Arrays, choice: EncoderChoice | None
) -> Encoder:
    """Return the encoder as the run used it, or for FedQ any other."""
    chosen = choice or own_encoder(folder, card)
    weights, part = pretrained_weights(folder, card)
    if weights:
        chosen = chosen.model_copy(update={"weights": weights})
    if isinstance(card, TrainedCard):
        chosen = chosen.model_copy(update=card.classifier.encoder_options.options | chosen.options)
    whole_image = (card.classifier if isinstance(card, TrainedCard) else card).whole_image
    pinned, why_not = chosen, None
    if chosen.encoder and (revision := card.revisions.get(chosen.encoder)):
        try:
            place = model_folder(source_of(chosen.encoder), revision)
            pinned = chosen.model_copy(update={"encoder": str(place)})
        except InputError as error:  # Another revision may have the same weights.
            why_not = error
    try:
        # Whatever the run used: in 16 bits, predictions would not agree with the ONNX file's.
        spec = EncoderSpec(
            pinned, card.image_size, whole_image, card.scales, "fp32", isinstance(card, TrainedCard)
        )
        encoder = load_encoder(spec, part)
    except WrongEncoderError as error:
        raise InputError(
            f"{error} If {folder} was made with this same encoder, an earlier fedsight loaded it "
            "wrongly, and the run's results were wrong too. Make the run again."
        ) from None

    used = {card.fingerprint} if isinstance(card, TrainedCard) else set(card.calibrations)
    if (correction := encoder.correction) and encoder.fingerprint not in used:
        view = correction.preprocessing
        view = view.of_whole_image() if whole_image else view
        former = Encoder(encoder.network, view, correction.extract)
        if former.fingerprint in used:
            logger.warning(
                'Warning: the fedsight that made %s loaded "%s" wrongly: it %s. The run predicts '
                "as it did then. A new run will use the model rightly.",
                *(folder, chosen.encoder, correction.fault),
            )
            former.config_id = encoder.config_id
            return former

    if encoder.fingerprint in used or Head.stored(tensors, encoder.fingerprint):
        return encoder
    # A fine-tuned model brings all its weights, so a newer revision under its name will do.
    is_tuned = isinstance(card, TrainedCard) and card.classifier.holds_the_encoder
    if is_tuned and not (choice or correction):
        return encoder
    if why_not and not choice:
        raise InputError(
            f'{folder} needs revision {revision} of "{chosen.encoder}", and this machine has '
            f"{encoder.revision}, which is another model. {why_not}"
        )
    if isinstance(card, TrainedCard):
        raise InputError(
            f'"{chosen.encoder or chosen.factory}" is not the encoder that {folder} was trained '
            f'with. Copy "{card.encoder}" from the machine of the run, and name it with '
            + ("--site-file." if card.encoder == OWN_MODEL else "--encoder.")
        )
    return encoder


def own_encoder(folder: Path, card: ModelCard) -> EncoderChoice:
    """Return the encoder that a run uses unless it is given another."""
    names = card.encoders if isinstance(card, QuotientCard) else [card.encoder]
    if not names:
        raise InputError(
            f"Every site of {folder} had its own model. Give --encoder or --site-file."
        )
    if names[0] == OWN_MODEL:
        raise InputError(
            f"The encoder of {folder} is built by a factory, and a run folder never names code. "
            "Give --site-file the file that names the factory."
        )
    if is_hidden(names[0]) or (Path(names[0]).is_absolute() and not Path(names[0]).exists()):
        raise InputError(
            f"{folder} needs the encoder in the folder {names[0]}, which is not on this machine. "
            "Copy that folder too, and name its new place with --encoder."
        )
    return EncoderChoice(encoder=names[0])


def _quotient_model(
    folder: Path, card: QuotientCard, tensors: Arrays, encoder: Encoder
) -> StoredModel:
    readout = head_for(folder, card, tensors, encoder).readout
    if len(readout.biases) != len(card.classes):
        raise damaged(folder / layout.MODEL_CARD)
    return StoredModel(card, encoder, encoder, _QuotientHead(readout))


def _trained_model(
    folder: Path, card: TrainedCard, tensors: Arrays, encoder: Encoder
) -> StoredModel:
    typical = Typical.take_from(tensors)
    trained = trainable_part(encoder, len(card.classes), card.classifier)
    try:
        set_weights(trained, tensors)
    except RuntimeError:
        raise InputError(
            f'{folder / layout.MODEL} does not fit "{card.encoder}" with {len(card.classes)} '
            "classes. Copy the whole run folder again, and use the library versions that made it."
        ) from None
    if card.classifier.lora_rank:
        encoder = cast(Encoder, trained.encoder)
        merge_adapters(encoder)
    *layers, head = trained.children()
    body = encoder if card.classifier.frozen else nn.Sequential(*layers)
    statistics = None if typical else _statistics(folder, (len(card.classes), encoder.width))
    if statistics:
        typical = typical_of(tensors, statistics.means, statistics.held)
    return StoredModel(card, encoder, body, head, statistics, typical)


def _statistics(folder: Path, shape: tuple[int, int]) -> Gaussians | None:
    path = folder / layout.STATISTICS
    if not path.exists():
        return None
    with suppress(KeyError, ValueError):
        statistics = from_arrays(read_tensors(path))
        if statistics.means.shape == shape and np.isfinite(statistics.covariance).all():
            return statistics
    raise damaged(path)
