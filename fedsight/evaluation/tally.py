"""A test's figures from counts: `tally` counts at a site, and `pool_figures` pools at the server.

A site sends only counts and sums, and never a row for an image.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from fedsight.core.arrays import Integers, Mask, Matrix, Vector
from fedsight.evaluation.calibration import confidence_bands, confidence_table
from fedsight.evaluation.figures import Accuracy, ByClass, ClassFigures, Figures
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.roc import BINS, auroc, placements, score_bins
from fedsight.evaluation.rule import Rule

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Predictions:
    """A model's (n, C) logits for some labelled images. They never leave the site.

    `seed` must follow from the images, and stay at the site too: whoever knew the replicates'
    draws could solve their sums for each image's answer. `rival` has another model's answers.
    """

    logits: Matrix
    labels: Integers
    groups: Integers
    seed: int
    rival: Integers | None = None

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def has_groups(self) -> bool:
        """Whether any two images belong together."""
        return len(np.unique(self.groups)) < len(self)

    def by_group(self) -> tuple["Predictions", int]:
        """Return a row for each group that has one label, and the number of the other groups."""
        firsts, logits = _mean_by_group(self.logits, self.groups)
        pairs = np.unique(np.column_stack([self.groups, self.labels]), axis=0)
        groups, num_labels = np.unique(pairs[:, 0], return_counts=True)
        kept = np.isin(self.groups[firsts], groups[num_labels == 1])
        rows = Predictions(logits[kept], self.labels[firsts[kept]], firsts[kept], self.seed)
        return rows, int(np.sum(~kept))


def _mean_by_group(logits: Matrix, groups: Integers) -> tuple[Integers, Matrix]:
    """Return the position of each group's first image, in order, and the group's mean logits.

    Unlike the mean confidence, this gives the same answer under every calibration.
    """
    _, firsts, index, sizes = np.unique(groups, True, True, True)
    sums = np.zeros((len(firsts), logits.shape[1]))
    np.add.at(sums, index, logits)
    order = firsts.argsort()
    return firsts[order], (sums / sizes[:, None])[order]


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


def tally(
    images: Predictions, rule: Rule, positive: int | None = None, pooled: list[float] | None = None
) -> Tally:
    """Count the answers under a rule. `pooled` are the `positive` class's whole histograms."""
    labels, num_classes = images.labels, images.logits.shape[1]
    answers, bins = rule.answers(images.logits), score_bins(rule.calibrated(images.logits))
    right, is_positive, classes = answers == labels, labels == positive, np.arange(num_classes)

    def count(values: Vector | Mask, part: Integers | Mask, parts: int = 2) -> Counts:
        # With the same draws, a site's open counts would pick its own out of a total by class.
        seed = images.seed + (parts > 1)
        return Counts.of(values, part.astype(np.int64), parts, images.groups, seed)

    more: dict[str, Any] = {}
    if images.rival is not None:
        more["alone"] = count(images.rival == labels, 0 * labels, 1)
    if pooled:
        by_cell = placements(np.reshape(pooled, (2, BINS)))
        more["placements"] = count(by_cell[1 * is_positive, bins[:, positive]], is_positive)
    if rule.threshold:
        is_found = answers == positive
        more["by_truth"] = count(is_found == is_positive, is_positive)
        more["by_answer"] = count(is_found == is_positive, is_found)
    confidence = rule.confidences(images.logits)[np.arange(len(images)), answers]
    return Tally(
        sample=np.array(list(hashlib.sha256(str(images.seed).encode()).digest()[:16])),
        confidence=confidence_table(confidence, 1.0 * right),
        overall=count(right, 0 * labels, 1),
        by_class=count(right, labels, num_classes),
        confusion=_sparse(labels * num_classes + answers),
        histograms=_sparse((2 * classes + (labels[:, None] == classes)) * BINS + bins),
        **more,
    )


@dataclass(frozen=True)
class SiteTest:
    """A site's tally, and which classifier it is of."""

    tally: Tally
    classifier: str = ""


def pool_figures(tests: Mapping[str, SiteTest]) -> Figures:
    """Return the figures by site and over all.

    An image that several sites scored counts once, with the mean of their answers.
    """
    sites = list(tests.values())
    tallies = [site.tally for site in sites]
    weights = sample_weights(tallies)
    alone = _all_or_none(tally.alone for tally in tallies)
    overall = accuracy_of(
        Counts.pool([tally.overall for tally in tallies], weights),
        Counts.pool(alone, weights) if alone else None,
    )
    confidence = [tally.confidence for tally in tallies]
    return Figures(
        overall=overall,
        per_site={name: accuracy_of(s.tally.overall, s.tally.alone) for name, s in tests.items()},
        shared=weights.min() < 1,
        by_class=pool_by_class(sites),
        confidence=confidence_bands(np.tensordot(weights, confidence, axes=1)),
    )


def sample_weights(tallies: Sequence[Tally]) -> Vector:
    """Return weights under which images that several sites scored count once."""
    sites_per_sample = Counter(tally.sample.tobytes() for tally in tallies)
    return np.array([1 / sites_per_sample[tally.sample.tobytes()] for tally in tallies])


def accuracy_of(together: Counts, alone: Counts | None = None) -> Accuracy:
    """Return the figures of counts that have one part."""
    return Accuracy(
        images=together.images[0, 0],
        groups=together.groups[0],
        accuracy=together.share(),
        alone=alone.share() if alone else None,
        gain=together.gain_over(alone) if alone else None,
    )


def pool_by_class(sites: Sequence[SiteTest]) -> ByClass | None:
    """Return the figures that tell classes apart, unless a site sent none."""
    by_site = _all_or_none(site.tally.by_class for site in sites)
    if not by_site:
        return None
    weights = sample_weights([site.tally for site in sites])
    counts = Counts.pool(by_site, weights)
    images, size = counts.images[0], len(counts.groups)
    cells = _all_or_none(site.tally.confusion for site in sites)
    confusion = _add_sparse(cells, weights, size * size).reshape(size, size)
    false_alarms, others = confusion.sum(axis=0) - confusion.diagonal(), images.sum() - images
    classes = [
        ClassFigures(
            images=images[index],
            sensitivity=counts.share(index) if images[index] else None,
            specificity=1 - false_alarms[index] / others[index] if others[index] else None,
            auroc=area if np.isfinite(area) else None,
        )
        for index, area in enumerate(_mean_auroc(sites, weights, size))
    ]
    return ByClass(
        balanced_accuracy=counts.mean_share(),
        classes=classes,
        confusion=[(*cell, confusion[*cell].round(6)) for cell in np.argwhere(confusion)],
    )


def _all_or_none(values: Iterable[_Value | None]) -> list[_Value]:
    """Return the values if every site has one, since a part of the test would mislead."""
    values = list(values)
    known = [value for value in values if value is not None]
    return known if len(known) == len(values) else []


def pool_histograms(tallies: Sequence[Tally], label: int) -> Matrix:
    """Return one class's (2, BINS) histograms over tallies that all have their classes."""
    total = np.zeros(2 * BINS)
    for own, weight in zip(tallies, sample_weights(tallies), strict=True):
        assert own.histograms is not None
        positions, counts = own.histograms[:, own.histograms[0] // (2 * BINS) == label]
        total[positions % (2 * BINS)] += weight * counts
    return total.reshape(2, BINS)


def _mean_auroc(sites: Sequence[SiteTest], weights: Vector, size: int) -> Vector:
    """Average the classifiers' areas by their images, since their scores have other scales."""
    histograms = _all_or_none(site.tally.histograms for site in sites)
    total, images = np.zeros(size), np.zeros(size)
    for classifier in dict.fromkeys(site.classifier for site in sites):
        members = weights * [site.classifier == classifier for site in sites]
        pooled = _add_sparse(histograms, members, size * 2 * BINS).reshape(size, 2, -1)
        areas = auroc(pooled)
        own = pooled[:, 1].sum(axis=1) * np.isfinite(areas)
        total, images = total + own * np.nan_to_num(areas), images + own
    return total / np.where(images > 0, images, np.nan)


def _sparse(cells: Integers) -> Integers:
    """Return a row of the distinct positions, and a row of how often each occurs."""
    return np.array(np.unique(cells, return_counts=True))


def _add_sparse(arrays: Sequence[Integers], weights: Vector, length: int) -> Vector:
    total = np.zeros(length)
    for (positions, counts), weight in zip(arrays, weights, strict=True):
        total[positions] += weight * counts
    return total
