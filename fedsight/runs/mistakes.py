"""The test images that a model got wrong, and the training labels that may be wrong themselves."""

from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsight.algorithms import discriminant
from fedsight.algorithms.linalg import unit_rows
from fedsight.algorithms.moments import Moments
from fedsight.core.arrays import Features, Mask, Matrix
from fedsight.core.findings import UNKNOWN, memberships
from fedsight.datasets.catalogue import Catalogue, ImageSet, Indices
from fedsight.datasets.copies import with_copies_joined
from fedsight.datasets.earlier_split import ListedImage
from fedsight.datasets.partition import assign_folds
from fedsight.evaluation.rule import Rule
from fedsight.evaluation.tally import Predictions
from fedsight.evaluation.task import Task
from fedsight.models.embedding import are_cached, embed
from fedsight.models.encoder import Encoder
from fedsight.runs.formats import ModelInfo
from fedsight.runs.split_list import TestLogits

_FOLDS = 5
# The run has nearly always left the features in this machine's cache, but on a cluster it has not.
_MOST_TO_ENCODE = 1000
_MOST_LOGITS = 50_000_000


class Mistake(NamedTuple):
    """An answer that is not an image's label. With several findings, it is about one of them.

    `output` is the position of the answer's logit, or None if it says that a finding is absent.
    `classifier` and `encoder` are those of `TestLogits`.
    """

    image: ListedImage
    label: str
    answer: str
    confidence: float
    output: int | None
    classifier: str = ""
    encoder: str = ""


def mistakes_in(
    tests: Sequence[TestLogits], images: Sequence[ListedImage], info: ModelInfo
) -> list[Mistake]:
    """Return each classifier's mistakes once, however many sites scored the same image."""
    by_path, found = {image.path: image for image in images}, {}
    for test in tests:
        tested = [by_path[str(path)] for path in test.paths]
        for mistake in _wrong(info.task, info.rule_for(test.classifier), test.logits, tested):
            key = mistake.image.path, mistake.label, test.classifier
            found[key] = mistake._replace(classifier=test.classifier, encoder=test.encoder)
    return list(found.values())


def doubtful_labels(
    images: Sequence[ListedImage], task: Task, pretrained: Encoder
) -> tuple[list[Mistake], int]:
    """Return the labels that cross-validation takes to be wrong, and how many images it judged.

    A tuned encoder has learnt the wrong labels too, so this needs the `pretrained` one.
    """
    cached = are_cached(pretrained, [Path(image.path) for image in images])
    images = list(compress(images, cached | ((~cached).cumsum() <= _MOST_TO_ENCODE)))
    if not 0 < len(images) * task.outputs <= _MOST_LOGITS:
        return [], 0
    grouped = _grouped(images, task)
    features = embed(pretrained, grouped.paths, "training images")
    logits, judged = _cross_validated(features, grouped, task.outputs)
    images, logits = list(compress(images, judged)), logits[judged]
    if not images:
        return [], 0
    found = task.calibrations(Predictions(logits, grouped.labels[judged], grouped.groups[judged]))
    rule = task.rule_of({key: Rule(calibration=own) for key, own in found.items()})
    doubts = [each for each in _wrong(task, rule, logits, images) if each.confidence > 0.5]
    return doubts, len(images)


def _cross_validated(features: Features, images: ImageSet, outputs: int) -> tuple[Matrix, Mask]:
    """Score each image without its group. It is not judged if only its group has its class."""
    logits, judged = np.zeros((len(images), outputs)), np.zeros(len(images), bool)
    assigned = assign_folds(images, _FOLDS, seed=0)
    folds = [assigned == fold for fold in np.unique(assigned)]
    sums = [Moments.of(unit_rows(features[f]), images.labels[f], outputs) for f in folds]
    total = Moments.total(sums)
    for fold, own in zip(folds, sums, strict=True) if len(folds) > 1 else ():
        classes, labels = (total - own).gaussians(), images.labels[fold]
        logits[fold] = discriminant.logits(discriminant.as_head(classes), unit_rows(features[fold]))
        if images.has_findings:
            judged[fold] = ~memberships(labels)[:, ~classes.held].any(axis=1)
        else:
            judged[fold] = classes.held[labels]
    return logits, judged


def _grouped(images: Sequence[ListedImage], task: Task) -> ImageSet:
    """Group the images as the run's split did: by the data's names, and with their copies."""
    paths = tuple(Path(image.path) for image in images)
    alone = ImageSet(paths, _labels(images, task), np.arange(len(images)))
    names = {path: image.group for path, image in zip(paths, images, strict=True)}
    catalogue = Catalogue(task.classes, alone, {}, {}, (), (), group_names=names)
    return with_copies_joined(catalogue).images


def _labels(images: Sequence[ListedImage], task: Task) -> Indices:
    positions = {name: position for position, name in enumerate(task.classes)}
    return np.array([image.findings or positions[image.label] for image in images], np.int64)


def _wrong(
    task: Task, rule: Rule, logits: Matrix, images: Sequence[ListedImage]
) -> Iterator[Mistake]:
    labels = _labels(images, task).reshape(len(images), len(task.parts))
    by_part = zip(task.parts.items(), labels.T, np.hsplit(logits, len(task.parts)), strict=True)
    for position, ((key, part), truth, own) in enumerate(by_part):
        answers, confidences = rule.parts[key].answers(own), rule.parts[key].confidences(own)
        for row in np.flatnonzero((answers != truth) & (truth != UNKNOWN)).tolist():
            answer = int(answers[row])
            is_absence = task.has_findings and not answer
            yield Mistake(
                images[row],
                part.classes[truth[row]],
                part.classes[answer],
                float(confidences[row, answer]),
                None if is_absence else position * len(part.classes) + answer,
            )
