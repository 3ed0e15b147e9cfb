"""A site's `Tally` of a model's answers, and the figures that the sites' tallies add up to.

A site sends only counts and sums, and never a row for an image.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedsight.core.arrays import Integers, Matrix, Vector
from fedsight.core.findings import UNKNOWN, classes_of
from fedsight.core.seeds import derive_seed
from fedsight.evaluation.calibration import confidence_bands
from fedsight.evaluation.figures import Accuracy, ByClass, ClassFigures, Figures
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.roc import BINS, auroc
from fedsight.evaluation.rule import logits_of_a_group


@dataclass(frozen=True)
class Predictions:
    """A model's (n, C) logits for some labelled images. They never leave the site.

    `seed` must follow from the images, and stay at the site too: whoever knew the replicates'
    draws could solve their sums for each image's answer. `rival` has another model's answers.
    """

    logits: Matrix
    labels: Integers
    groups: Integers
    seed: int = 0
    rival: Integers | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_groups(self) -> bool:
        """Whether any two images belong together."""
        return len(np.unique(self.groups)) < len(self)

    def part(self, key: str) -> "Predictions":
        """Return those for one of `Task.parts`: a finding's two logits, where it is known."""
        if not (key and self):
            return self
        known = (labels := self.labels[:, int(key)]) != UNKNOWN
        logits = self.logits[known, classes_of(int(key))]
        return Predictions(logits, labels[known], self.groups[known], derive_seed(self.seed, key))

    def by_group(self) -> tuple["Predictions", int]:
        """Return a row for each group that has one label, and the number of the other groups."""
        members: dict[int, list[int]] = {}
        for row, group in enumerate(self.groups.tolist()):
            members.setdefault(group, []).append(row)
        kept = [
            rows for rows in members.values() if (self.labels[rows] == self.labels[rows[0]]).all()
        ]
        firsts = np.array([rows[0] for rows in kept], np.int64)
        logits = np.array([logits_of_a_group(self.logits[rows]) for rows in kept])
        return Predictions(logits, self.labels[firsts], firsts, self.seed), len(members) - len(kept)


@dataclass(frozen=True)
class Tally:
    """One model's answers on one site's test images.

    Attributes
    ----------
    sample : (16,)
        Equal at sites that hold the same test images, which also draw the same replicates.
    overall, alone
        The right answers of the model and, in FedQ, of the site's own class means.
    confidence
        See `confidence_table`.
    by_class, confusion, histograms
        The last two are sparse: a row of flat positions, and a row of counts.
    by_truth, by_answer
        The right answers at a threshold, among the negative and the positive images, and among
        the negative and the positive answers.
    placements
        The sums of `roc.placements` over the negative and the positive images.
    """

    sample: Integers
    confidence: Matrix
    overall: Counts
    alone: Counts | None = None
    by_class: Counts | None = None
    confusion: Integers | None = None
    histograms: Integers | None = None
    by_truth: Counts | None = None
    by_answer: Counts | None = None
    placements: Counts | None = None


def pool_figures(
    tallies: Mapping[str, Tally], classifiers: Mapping[str, str] | None = None
) -> Figures:
    """Return the figures by site and over all. Each site may have one of several `classifiers`."""
    sites = list(tallies.values())
    weights = sample_weights(sites)
    return Figures(
        overall=pool_accuracy(sites),
        per_site={name: pool_accuracy([tally]) for name, tally in tallies.items()},
        shared=weights.min() < 1,
        by_class=pool_by_class(tallies, classifiers),
        confidence=confidence_bands(np.tensordot(weights, [t.confidence for t in sites], axes=1)),
    )


def sample_weights(tallies: Sequence[Tally]) -> Vector:
    """Return weights under which an image that several sites scored counts once."""
    sites_per_sample = Counter(tally.sample.tobytes() for tally in tallies)
    return np.array([1 / sites_per_sample[tally.sample.tobytes()] for tally in tallies])


def pool_counts(tallies: Sequence[Tally], name: str) -> Counts | None:
    """Add up one of the counts if every site has it, since a part of the test would mislead."""
    counts = [getattr(tally, name) for tally in tallies]
    return Counts.pool(counts, sample_weights(tallies)) if all(counts) else None


def pool_accuracy(tallies: Sequence[Tally]) -> Accuracy:
    """Return how often the model is right, and how that compares with its rival."""
    together, alone = pool_counts(tallies, "overall"), pool_counts(tallies, "alone")
    assert together is not None
    return Accuracy(
        images=together.images[0, 0],
        groups=together.groups[0],
        accuracy=together.share(),
        alone=alone.share() if alone else None,
        gain=together.gain_over(alone) if alone else None,
    )


def pool_by_class(
    tallies: Mapping[str, Tally], classifiers: Mapping[str, str] | None = None
) -> ByClass | None:
    """Return the figures that tell classes apart, unless a site sent none."""
    sites = list(tallies.values())
    if not (counts := pool_counts(sites, "by_class")):
        return None
    images, size = counts.images[0], len(counts.groups)
    confusion = add_sparse([site.confusion for site in sites], sample_weights(sites), (size, size))
    false_alarms, others = confusion.sum(axis=0) - confusion.diagonal(), images.sum() - images
    areas = _mean_auroc(sites, [classifiers[name] if classifiers else "" for name in tallies], size)
    classes = [
        ClassFigures(
            images=images[index],
            sensitivity=counts.share(index) if images[index] else None,
            specificity=1 - false_alarms[index] / others[index] if others[index] else None,
            auroc=area if np.isfinite(area) else None,
        )
        for index, area in enumerate(areas)
    ]
    return ByClass(
        balanced_accuracy=counts.mean_share(),
        classes=classes,
        confusion=[(*cell, confusion[*cell].round(6)) for cell in np.argwhere(confusion)],
    )


def _mean_auroc(sites: Sequence[Tally], classifiers: Sequence[str], size: int) -> Vector:
    """Average the classifiers' areas by their images, since their scores have other scales."""
    total, images = np.zeros(size), np.zeros(size)
    for classifier in dict.fromkeys(classifiers):
        members = sample_weights(sites) * [own == classifier for own in classifiers]
        pooled = add_sparse([site.histograms for site in sites], members, (size, 2, BINS))
        areas = auroc(pooled)
        own = pooled[:, 1].sum(axis=1) * np.isfinite(areas)
        total, images = total + own * np.nan_to_num(areas), images + own
    return total / np.where(images > 0, images, np.nan)


def sparse(cells: Integers) -> Integers:
    """Return a row of the distinct flat positions, and a row of how often each occurs."""
    return np.array(np.unique(cells, return_counts=True))


def add_sparse(
    arrays: Sequence[Integers | None], weights: Vector, shape: tuple[int, ...]
) -> Matrix:
    """Return the weighted sum of some `sparse` counts, as a whole array."""
    total = np.zeros(shape)
    for array, weight in zip(arrays, weights, strict=True):
        if array is None:
            raise ValueError("its counts by class are incomplete")
        total.reshape(-1)[array[0]] += weight * array[1]
    return total
