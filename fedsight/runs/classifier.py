"""A run folder as an object that classifies images."""

import logging
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import TypeVar, get_args

import numpy as np
from PIL import Image

from fedsight.config import Device, absolute_if_folder
from fedsight.config.site_file import EncoderChoice, read_site_file
from fedsight.core.arrays import Matrix
from fedsight.core.errors import InputError
from fedsight.core.locations import absolute
from fedsight.datasets.images.pictures import as_seen
from fedsight.datasets.images.scales import among
from fedsight.models.embedding import batch_size_of
from fedsight.runs.cautions import unfamiliar_images
from fedsight.runs.model import Answer, StoredModel, load_stored_model

PathName = str | os.PathLike[str]
Source = PathName | Image.Image
S = TypeVar("S", bound=Source)

CANNOT_FLAG = (
    "This run cannot tell unfamiliar images, since it has no description of its training images. "
    "A new run of ga or plain stores them."
)

logger = logging.getLogger(__name__)


class Classifier:
    """The model of a run. Get one from `fedsight.load`.

    Attributes
    ----------
    classes
        The names of the classes, in the order of the columns of `confidences`.
    calibrated
        Whether a confidence can be read as the chance of being right.
    class_shares
        The prevalence of each class that the confidences assume, if the model tells it.
    positive, threshold
        The class that `predict` answers from a confidence of `threshold`. Both are None if the
        model has no threshold.
    """

    def __init__(self, model: StoredModel) -> None:
        self.classes = list(model.classes)
        calibration, threshold = model.rule.calibration, model.rule.threshold
        self.calibrated = calibration is not None
        self.class_shares = (calibration.shares or None) if calibration else None
        self.positive = self.classes[threshold.label] if threshold else None
        self.threshold = threshold.confidence if threshold else None
        self._model = model

    def predict(self, images: Source | Iterable[Source]) -> list[str]:
        """Return the class of each file or Pillow image, by the threshold if there is one."""
        return [self.classes[label] for label in self._model.rule.answers(self._logits(images))]

    def confidences(self, images: Source | Iterable[Source]) -> Matrix:
        """Return (n, C) confidences for files or Pillow images. Each row sums to 1.

        The highest need not be the answer of `predict`, which does not favour common classes.
        """
        return self._model.rule.confidences(self._logits(images))

    def unfamiliar(self, images: Source | Iterable[Source]) -> list[bool]:
        """Tell for each file or Pillow image whether it lies far from the training images.

        This finds the wrong kind of image, such as a blank page. It does not find wrong answers.
        """
        if not self._model.flags_unfamiliar:
            raise InputError(CANNOT_FLAG)
        return [answer.is_unfamiliar for answer in self._answers(images)]

    def _logits(self, images: Source | Iterable[Source]) -> Matrix:
        answers = list(self._answers(images))
        if flagged := sum(answer.is_unfamiliar for answer in answers):
            warn_of_unfamiliar(flagged, len(answers), "The method unfamiliar() tells which.")
        return np.reshape([answer.logits for answer in answers], (-1, len(self.classes)))

    def _answers(self, images: Source | Iterable[Source]) -> Iterator[Answer]:
        sources = [images] if isinstance(images, str | os.PathLike | Image.Image) else images
        for _, outcome in classify(self._model, sources):
            if isinstance(outcome, InputError):
                raise outcome
            yield outcome


def load(
    folder: PathName,
    *,
    encoder: PathName | None = None,
    site_file: PathName | None = None,
    device: Device = "auto",
    site: str | None = None,
) -> Classifier:
    """Open the model of a finished run. What cannot be used raises a `ValueError` that says why.

    Parameters
    ----------
    folder
        The run folder.
    encoder, site_file
        For a `fedq` run, any encoder, by name or by a site.toml. For the others, where theirs is
        now. By default it is the run's own.
    device
        "auto", "cpu", "cuda" or "mps".
    site
        The name of a site that took part, to get its own model in place of the shared one.
    """
    if encoder and site_file:
        raise InputError("Both encoder and site_file name an encoder. Give only one.")
    if device not in get_args(Device):
        raise InputError(f"device cannot be {device!r}: choose among {get_args(Device)}.")
    choice = read_site_file(absolute(Path(site_file))) if site_file else None
    if encoder:
        name = encoder if isinstance(encoder, str) else str(absolute(Path(encoder)))
        choice = EncoderChoice(encoder=absolute_if_folder(name))
    model = load_stored_model(absolute(Path(folder)), choice, device, site)
    _warn_of_a_lost_threshold(model)
    return Classifier(model)


def warn_of_what_it_lacks(model: StoredModel) -> None:
    """Log it if the model that is in use is not calibrated, or has lost the run's threshold."""
    if model.rule.calibration is None:
        logger.warning(
            "Warning: no site calibrated this model with this encoder, so its confidences rank "
            "the classes but are not chances of being right."
        )
    _warn_of_a_lost_threshold(model)


def _warn_of_a_lost_threshold(model: StoredModel) -> None:
    if model.info.positive is not None and model.rule.threshold is None:
        logger.warning(
            'Warning: this model has no threshold for "%s", so it answers by its scores alone. A '
            "threshold holds only for the head and the encoder that it was set with.",
            model.info.positive,
        )


def warn_of_unfamiliar(flagged: int, images: int, which: str) -> None:
    """Log that some images lie far from the training images, and how to find out which."""
    logger.warning("Warning: %s %s", unfamiliar_images(flagged, images).text, which)


def classify(model: StoredModel, images: Iterable[S]) -> Iterator[tuple[S, Answer | InputError]]:
    """Yield each image with its answer, or with why it cannot be read, a batch at a time."""
    remaining, size = iter(images), batch_size_of(model.encoder)
    while True:
        batch = [(image, _frame(model, image)) for image in islice(remaining, size)]
        if not batch:
            return
        frames = [frame for _, frame in batch if not isinstance(frame, InputError)]
        rows = iter(model.answer(frames) if frames else ())
        for image, frame in batch:
            yield image, frame if isinstance(frame, InputError) else next(rows)


def _frame(model: StoredModel, source: Source) -> Image.Image | InputError:
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise TypeError(
            f"An image must be a path or a Pillow image, not {type(source).__name__}. "
            "For an array, use PIL.Image.fromarray."
        )
    preprocessing = model.encoder.preprocessing
    try:
        if isinstance(source, Image.Image):
            return preprocessing.frame(as_seen(source, among(preprocessing.scales)))
        return preprocessing.read(Path(source))
    except InputError as error:
        return error
