"""A run folder as an object that classifies images."""

import logging
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fedsight.config import Device, absolute_if_folder
from fedsight.config.site_file import EncoderChoice, read_site_file
from fedsight.core.arrays import Matrix
from fedsight.core.errors import InputError
from fedsight.core.files import absolute
from fedsight.datasets.images.decoding import with_frames
from fedsight.datasets.images.scales import among
from fedsight.evaluation.rule import FindingRules
from fedsight.runs.cautions import unfamiliar_images
from fedsight.runs.model import Answer, ImageSource, StoredModel, load_stored_model

PathName = str | os.PathLike[str]

logger = logging.getLogger(__name__)


class Classifier:
    """The model of a run. Get one from `fedsight.load`.

    Attributes
    ----------
    classes
        The names of the classes or findings, in the order of the columns of `confidences`.
    calibrated
        Whether a confidence can be read as the chance of being right.
    class_shares
        The prevalence of each class that the confidences assume, if the model tells it.
    positive, threshold
        The class that `predict` answers from a confidence of `threshold`. Both are None if the
        model has no threshold.
    thresholds
        For a model of several findings, the confidence from which each is present, by its name.
        It is None for a model that gives each image one class.
    """

    def __init__(self, model: StoredModel) -> None:
        self.classes = list(model.classes)
        threshold = model.rule.threshold
        self.calibrated = model.rule.is_calibrated
        self.class_shares = model.rule.shares
        self.thresholds = None
        if isinstance(model.rule, FindingRules):
            self.thresholds = dict(zip(self.classes, model.rule.thresholds, strict=True))
        self.positive = self.classes[threshold.label] if threshold else None
        self.threshold = threshold.confidence if threshold else None
        self._model = model

    def predict(self, images: ImageSource | Iterable[ImageSource]) -> list[Any]:
        """Return the class of each file or Pillow image, or else a list of its findings.

        The answers go by the thresholds, if there are any.
        """
        return self._model.info.task.names(self._model.rule.answers(self._logits(images)))

    def confidences(self, images: ImageSource | Iterable[ImageSource]) -> Matrix:
        """Return (n, C) confidences for files or Pillow images. Those of classes sum to 1.

        The highest need not be the answer of `predict`, which does not favour common classes.
        """
        return self._model.rule.confidences(self._logits(images))

    def unfamiliar(self, images: ImageSource | Iterable[ImageSource]) -> list[bool]:
        """Tell for each file or Pillow image whether it lies far from the training images.

        This finds the wrong kind of image, such as a blank page. It does not find wrong answers.
        """
        self._model.require_flags()
        return [answer.is_unfamiliar for answer in self._answers(images)]

    def frames(self, case: PathName) -> NDArray[np.uint8]:
        """Return the (n, height, width, 3) frames that stand for a clip, a volume or an image.

        They are what the model's ONNX file takes.
        """
        view = self._model.encoder.preprocessing
        frames = with_frames(Path(case), np.asarray, view.frames, view.resize, among(view.scales))
        return np.stack(frames)

    def _logits(self, images: ImageSource | Iterable[ImageSource]) -> Matrix:
        answers = list(self._answers(images))
        if flagged := sum(answer.is_unfamiliar for answer in answers):
            caution = unfamiliar_images(flagged, len(answers))
            logger.warning("Warning: %s The method unfamiliar() tells which.", caution.text)
        return np.reshape(
            [answer.logits for answer in answers], (-1, self._model.info.task.outputs)
        )

    def _answers(self, images: ImageSource | Iterable[ImageSource]) -> Iterator[Answer]:
        sources = [images] if isinstance(images, str | os.PathLike | Image.Image) else images
        for outcome in self._model.classify(sources):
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
    model.warn_of_a_lost_threshold()
    return Classifier(model)
