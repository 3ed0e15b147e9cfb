"""The model in a run folder, ready to use. Both methods' models are an encoder and a linear head.

An image becomes an answer in four steps: `encoder.preprocessing` frames it, `StoredModel.features`
encodes it, the `head` gives logits, and the `rule` makes confidences and an answer of those.
A clip or a volume has several frames, whose features are pooled before the head.
"""

import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedsight.algorithms.adaptation import Correction, Typical
from fedsight.algorithms.fedq.readout import LinearReadout, has_own_head
from fedsight.algorithms.fedq.server import GEOMETRY
from fedsight.config import Device
from fedsight.config.site_file import OWN_MODEL, EncoderChoice
from fedsight.core.arrays import Arrays, Features, Mask, Matrix, Vector
from fedsight.core.errors import InputError, listed
from fedsight.core.names import spelled_as
from fedsight.core.progress import report_progress
from fedsight.datasets.images.pictures import as_seen
from fedsight.datasets.images.scales import among
from fedsight.evaluation.rule import Calibration, FindingRules, Rule
from fedsight.models.classifier import set_weights, trainable_part
from fedsight.models.cpu_kernels import packed_once
from fedsight.models.device import Case, choose_device, feed
from fedsight.models.embedding import batch_size_of, embed, encode_cases, padded
from fedsight.models.encoder import Encoder
from fedsight.models.hub import model_folder
from fedsight.models.loading import load_encoder, source_of
from fedsight.models.lora import merge_adapters
from fedsight.models.spec import ClassifierSpec, EncoderSpec
from fedsight.models.weights import WrongEncoderError
from fedsight.runs import fedq, layout, migrations, reading
from fedsight.runs.formats import ModelInfo, QuotientInfo, SavedModel, TrainedInfo
from fedsight.runs.sharing import is_hidden

ImageSource = str | os.PathLike[str] | Image.Image

logger = logging.getLogger(__name__)


class Answer(NamedTuple):
    """An image's logits, and whether it lies far from the training images."""

    logits: Vector
    is_unfamiliar: bool


class Head(nn.Module, ABC):
    """Maps (n, d) features to (n, C) logits. This is all that differs between the methods' models.

    `typical` describes the training images, and `is_far` marks the points that are unlike them.
    """

    typical: Typical | None = None
    is_far: Callable[[Matrix], Mask] | None = None

    @torch.inference_mode()
    def logits(self, features: Features) -> Matrix:
        """Return the logits as a prediction has them."""
        device = next(iter(self.state_dict().values())).device
        logits: Matrix = self(torch.from_numpy(features).to(device)).cpu().numpy()
        return logits

    def logits_to_correct(self, features: Features) -> Matrix:
        """Return the logits that a `Correction` takes."""
        return self.logits(features)

    @abstractmethod
    def points(self, features: Features) -> Matrix:
        """Return the features as the linear layer sees them."""

    @abstractmethod
    def corrected(
        self, saved: SavedModel, correction: Correction, typical: Typical | None
    ) -> SavedModel:
        """Return the stored model with this head corrected for one site."""


class StoredModel(nn.Module):
    """Maps framed images, (n, 3, size, size) from 0 to 255, to (n, C) logits. It is also exported.

    `body` is the encoder with whatever was trained in it or before it. `encoder_name` and
    `fingerprint` are those of the pretrained encoder.
    """

    def __init__(
        self,
        folder: Path,
        info: ModelInfo,
        encoder_name: str,
        fingerprint: str,
        encoder: Encoder,
        body: nn.Module,
        head: Head,
    ) -> None:
        super().__init__()
        self.folder = folder
        self.info = info
        self.classes = info.classes
        self.encoder_name = encoder_name
        self.fingerprint = fingerprint
        self.encoder = encoder
        self.body = body
        self.head = head
        self.rule = info.rule_for(fingerprint)
        self.to(encoder.device).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """Score a batch."""
        logits: Tensor = self.head(self.features(pixels))
        return logits

    def features(self, pixels: Tensor) -> Tensor:
        """Return what the head takes."""
        features: Tensor = self.body(self.encoder.preprocessing.normalise(pixels / 255))
        return features

    def classify(self, images: Iterable[ImageSource]) -> Iterator[Answer | InputError]:
        """Yield each image's answer, or why it cannot be read. They are taken a batch at a time."""
        remaining, size = iter(images), batch_size_of(self.encoder)
        while batch := [self._read(image) for image in islice(remaining, size)]:
            cases = [case for case in batch if not isinstance(case, InputError)]
            answers = iter(self._answer(cases) if cases else ())
            yield from (each if isinstance(each, InputError) else next(answers) for each in batch)

    def features_of(self, paths: Sequence[Path]) -> Features:
        """Return `features` of files. They are cached if the body is the pretrained encoder."""
        if self.body is self.encoder:
            return embed(self.encoder, paths)
        readers = [partial(self.encoder.preprocessing.read, path) for path in paths]
        size, parts = batch_size_of(self.encoder), []
        batches = (readers[start : start + size] for start in range(0, len(paths), size))
        for cases in feed(batches, self.encoder.device):
            parts.append(self._encode(cases))
            report_progress("Encoding images", len(parts) * size, len(paths))
        return np.concatenate(parts)

    def unfamiliar(self, features: Features) -> Mask:
        """Mark the images that lie far from the training images."""
        is_far = self.head.is_far
        return is_far(self.head.points(features)) if is_far else np.zeros(len(features), bool)

    def require_flags(self, remedy: str = "") -> None:
        """Refuse to go on if `unfamiliar` has nothing to go by."""
        if self.head.is_far is None:
            raise InputError(
                "This run cannot tell unfamiliar images, since it has no description of its "
                f"training images. A new run of ga or plain stores them. {remedy}".rstrip()
            )

    def warn_of_what_it_lacks(self) -> None:
        """Log it if this head is not calibrated, or has lost the run's threshold."""
        if not self.rule.is_calibrated:
            logger.warning(
                "Warning: no site calibrated this model with this encoder, so its confidences rank "
                "the classes but are not chances of being right."
            )
        self.warn_of_a_lost_threshold()

    def warn_of_a_lost_threshold(self) -> None:
        """Log it if the run has a threshold, but none for this head."""
        lost = [
            f'"{part.positive}"'
            for key, part in self.info.task.parts.items()
            if part.positive is not None and self.rule.parts[key].threshold is None
        ]
        if lost:
            logger.warning(
                "Warning: this model has no threshold for %s, so it answers by its scores alone. "
                "A threshold holds only for the head and the encoder that it was set with.",
                listed(lost),
            )

    def _read(self, image: ImageSource) -> Case | InputError:
        if not isinstance(image, str | os.PathLike | Image.Image):
            raise TypeError(
                f"An image must be a path or a Pillow image, not {type(image).__name__}. "
                "For an array, use PIL.Image.fromarray."
            )
        preprocessing = self.encoder.preprocessing
        try:
            if isinstance(image, Image.Image):
                return [preprocessing.frame(as_seen(image, among(preprocessing.scales)))]
            return preprocessing.read(Path(image))
        except InputError as error:
            return error

    def _answer(self, cases: Sequence[Case]) -> list[Answer]:
        features = self._encode(cases)
        # Filled up as the frames are, so that an answer is the same bits in any company.
        filled = np.resize(features, (batch_size_of(self.encoder), features.shape[1]))
        logits = self.head.logits(filled)[: len(cases)]
        return list(map(Answer, logits, self.unfamiliar(features).tolist()))

    @torch.inference_mode()
    def _encode(self, cases: Sequence[Case]) -> Features:
        """Return the pooled `features` of cases, by kernels that cannot be exported."""

        def encode(pixels: Tensor) -> Tensor:
            batch = padded(255 * pixels, self.encoder)
            return self.encoder.batch_limit.map(self.features, batch)[: len(pixels)]

        with packed_once(self.encoder):
            return encode_cases(encode, cases, self.encoder).cpu().numpy()


class _TrainedHead(Head):
    def __init__(self, layer: nn.Module, spec: ClassifierSpec) -> None:
        super().__init__()
        self.layer, self._spec = layer, spec

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.layer(features)
        return logits

    def points(self, features: Features) -> Matrix:
        return self._spec.head_input(features)

    def corrected(
        self, saved: SavedModel, correction: Correction, typical: Typical | None
    ) -> SavedModel:
        changes: dict[str, None] = {"own_calibration": None}
        tensors = dict(saved.tensors)
        if not Typical.take_from(tensors):  # A limit is for the description beside it.
            changes["familiar_distance"] = None
        tensors |= correction.applied_to(tensors)
        tensors |= typical.tensors() if typical else {}
        return replace(saved, info=saved.info.model_copy(update=changes), tensors=tensors)


class _QuotientHead(Head):
    """A `LinearReadout` in torch. It is adapted in the form that a model stores, `fitted`."""

    projection: Tensor | None
    origin: Tensor
    weights: Tensor
    biases: Tensor

    def __init__(self, readout: LinearReadout, fitted: fedq.EncoderHead, name: str) -> None:
        super().__init__()
        for key, array in vars(readout).items():
            self.register_buffer(key, None if array is None else torch.tensor(array).float())
        self.typical, self._fitted, self._encoder_name = fitted.typical, fitted, name

    def forward(self, features: Tensor) -> Tensor:
        points = normalize(features)
        if self.projection is not None:
            points = points @ self.projection
        return normalize(points - self.origin) @ self.weights + self.biases

    def logits_to_correct(self, features: Features) -> Matrix:
        return self._fitted.readout(features)

    def points(self, features: Features) -> Matrix:
        return self._fitted.readout.place(features)

    def corrected(
        self, saved: SavedModel, correction: Correction, typical: Typical | None
    ) -> SavedModel:
        # The model then has only this head, which fits only this encoder.
        head = fedq.EncoderHead(
            self._fitted.fingerprint, self._fitted.readout.corrected(correction)
        )
        own = {} if self._encoder_name == OWN_MODEL else {"encoders": [self._encoder_name]}
        info = saved.info.model_copy(update={"anchors": [], **own})
        return SavedModel(info, {GEOMETRY: saved.tensors[GEOMETRY]} | head.tensors())


def load_stored_model(
    folder: Path,
    choice: EncoderChoice | None,
    device: Device,
    site: str | None = None,
    encoder: Encoder | None = None,
) -> StoredModel:
    """Open a run folder's model, with the run's own encoder unless another is chosen.

    With a `site`, it has that member's own head. The run's threshold is not for such a head.
    A caller that has the pretrained `encoder` gives it, and a tuned model then changes it.
    """
    saved = reading.read_model(folder)
    migrations.warn_if_unsafe_to_send(folder)
    own_head = {} if site is None else reading.read_own_head(folder, site)
    own = {key: Calibration.take_from(own_head, key) for key in saved.info.task.parts}
    info, tensors = saved.info, saved.tensors | own_head
    if isinstance(info, QuotientInfo) and info.readout == "none":
        raise InputError(
            f"{folder} was made with --readout none, so it has no classifier. "
            "Use `fedsight geometry` on it, or run with another read-out."
        )
    chosen = choice or _own_encoder(folder, info, site)
    encoder = encoder or _load_encoder(folder, info, tensors, chosen, is_named=choice is not None)
    fingerprint = encoder.place_on(choose_device(device)).fingerprint
    if isinstance(info, TrainedInfo):
        if own_head:
            info = info.with_rule(fingerprint, _own_rule(info, own, own_head, saved.tensors))
        parts = _trained_parts(folder, info, tensors, encoder)
    else:
        if own[""]:  # A site that kept the shared head has none.
            info = info.with_rule(fingerprint, Rule(calibration=own[""]))
        parts = encoder, encoder, _quotient_head(folder, info, tensors, encoder, chosen.label)
    return StoredModel(folder, info, chosen.label, fingerprint, *parts)


def _own_rule(
    info: TrainedInfo, calibrations: Mapping[str, Calibration | None], own: Arrays, shared: Arrays
) -> Rule:
    """Return the rule of a site's own head. A finding that it did not refit keeps the run's."""
    if not info.findings:
        return Rule(calibration=calibrations[""] or info.own_calibration)
    refitted = (own["head.weight"] != shared["head.weight"]).any(axis=1)[::2]
    rules = zip(refitted, calibrations.values(), info.findings, strict=True)
    return FindingRules(findings=[Rule(calibration=c) if is_own else r for is_own, c, r in rules])


def _own_encoder(folder: Path, info: ModelInfo, site: str | None) -> EncoderChoice:
    """Return the run's first encoder or, under FedQ, the one that this site had."""
    names = info.encoders
    if site is not None and isinstance(info, QuotientInfo):
        per_site = reading.read_result(folder).per_site
        names = sorted(names, key=lambda name: name != per_site[spelled_as(site, per_site)].encoder)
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


def _load_encoder(
    folder: Path, info: ModelInfo, tensors: Arrays, choice: EncoderChoice, is_named: bool
) -> Encoder:
    """Return the encoder as the run used it. Under FedQ it may be any other."""
    trained = info if isinstance(info, TrainedInfo) else None
    changes = trained.classifier.encoder_options.options | choice.options if trained else {}
    weights, part = reading.pretrained_weights(folder, info)
    if weights:
        changes["weights"] = weights
    why_not = None
    if choice.encoder and (revision := info.revisions.get(choice.encoder)):
        try:
            changes["encoder"] = str(model_folder(source_of(choice.encoder), revision))
        except InputError as error:  # Another revision may have the same weights.
            why_not = error
    # Whatever the run used: in 16 bits, predictions would not agree with the ONNX file's.
    spec = EncoderSpec(
        choice.model_copy(update=changes),
        info.image_size,
        info.whole_image,
        info.scales,
        precision="fp32",
        comparable=trained is not None,
        frames=info.frames,
    )
    try:
        encoder = load_encoder(spec, part)
    except WrongEncoderError as error:
        raise InputError(f"{error} {migrations.wrongly_loaded_hint(folder)}") from None

    used = {info.fingerprint} if isinstance(info, TrainedInfo) else set(info.calibrations)
    if encoder.fingerprint in used or fedq.EncoderHead.stored(tensors, encoder.fingerprint):
        return encoder
    if former := migrations.encoder_as_it_was_loaded(
        encoder, info.whole_image, used, folder, choice.label
    ):
        return former
    # A fine-tuned model brings all its weights, so a newer revision under its name will do.
    if trained and trained.classifier.holds_the_encoder and not (is_named or encoder.correction):
        return encoder
    if why_not and not is_named:
        raise InputError(
            f'{folder} needs revision {revision} of "{choice.encoder}", and this machine has '
            f"{encoder.revision}, which is another model. {why_not}"
        )
    if trained:
        raise InputError(
            f'"{choice.encoder or choice.factory}" is not the encoder that {folder} was trained '
            f'with. Copy "{trained.encoder}" from the machine of the run, and name it with '
            + ("--site-file." if trained.encoder == OWN_MODEL else "--encoder.")
        )
    return encoder


def _trained_parts(
    folder: Path, info: TrainedInfo, tensors: Arrays, encoder: Encoder
) -> tuple[Encoder, nn.Module, Head]:
    """Return the encoder, the body and the head."""
    typical, limit = Typical.take_from(tensors), info.familiar_distance
    trained = trainable_part(encoder, info.task.outputs, info.classifier)
    try:
        set_weights(trained, tensors)
    except RuntimeError:
        raise InputError(
            f'{folder / layout.MODEL} does not fit "{info.encoder}" with {len(info.classes)} '
            "classes. Copy the whole run folder again, and use the library versions that made it."
        ) from None
    if info.classifier.lora_rank:
        encoder = cast(Encoder, trained.encoder)
        merge_adapters(encoder)
    encoder.preprocessing = replace(encoder.preprocessing, colour_match=info.colour_match)
    *layers, last = trained.children()
    head = _TrainedHead(last, info.classifier)
    if typical:
        head.typical = typical
        head.is_far = (lambda points: typical.distances(points) > limit) if limit else None
    else:
        head.typical, head.is_far = migrations.description_in_statistics(folder, tensors, limit)
    return encoder, encoder if info.classifier.frozen else nn.Sequential(*layers), head


def _quotient_head(
    folder: Path, info: QuotientInfo, tensors: Arrays, encoder: Encoder, name: str
) -> Head:
    """Return the encoder's stored head, or else make one from the anchors and the sums."""
    head, former = fedq.EncoderHead.stored(tensors, encoder.fingerprint), None
    if (is_own := has_own_head(tensors)) or not head:
        if not info.anchors:
            raise InputError(
                f"{folder} was adapted to one site, and works only with that site's encoder. "
                "Name it with --encoder, or give the site's site.toml with --site-file."
            )
        need = "A site's own head" if is_own else "An encoder with no head in the model"
        anchors = embed(encoder, fedq.anchor_files(folder, info, need), "anchors")
        tensors = migrations.upgrade_quotient_model(tensors, anchors)
        former = migrations.readout_in_model(tensors, anchors)
        sums = tensors if former else fedq.read_sums(folder) | tensors
        head = fedq.EncoderHead.of(sums, anchors, encoder.fingerprint)
    if len(head.readout.biases) != len(info.classes):
        raise layout.damaged(folder / layout.MODEL_INFO)
    return _QuotientHead(former or head.readout, head, name)
