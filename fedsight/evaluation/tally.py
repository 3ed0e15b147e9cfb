"""A test's figures from counts: `tally` counts at a site, and `pool_figures` pools at the server.

A site sends only counts and sums, and never a row for an image.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from scipy.special import log_softmax, logsumexp

from fedsight.arrays import Integers, Matrix, Vector
from fedsight.evaluation.calibration import at_temperature, confidence_bands, confidence_table
from fedsight.evaluation.figures import Accuracy, ByClass, ClassFigures, Figures
from fedsight.evaluation.resampling import Counts

_Value = TypeVar("_Value")

_BINS = 512
# Bins widen by 5% each, so that they serve small and large logits alike.
_FINEST, _WIDEST = 0.01, 2000.0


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
        The last two are sparse: a row of flat positions, and a row of counts. A site that
        withholds its small classes sends none of the three.
    """

    sample: Integers
    confidence: Matrix
    overall: Counts
    alone: Counts | None = None
    by_class: Counts | None = None
    confusion: Integers | None = None
    histograms: Integers | None = None


def tally(
    scores: Matrix,
    labels: Integers,
    groups: Integers,
    seed: int,
    *,
    scores_alone: Matrix | None = None,
    by_class: bool = True,
) -> Tally:
    """Count (n, C) logits against their labels.

    `seed` must follow from the test images, and stay at the site: whoever knew the replicates'
    draws could solve their sums for each image's answer.
    """
    num_classes, predicted = scores.shape[1], scores.argmax(axis=1)
    detail: dict[str, Any] = {}
    if by_class:
        detail["by_class"] = Counts.of(predicted == labels, labels, num_classes, groups, seed)
        detail["confusion"] = _sparse(labels * num_classes + predicted)
        detail["histograms"] = _sparse(_histogram_cells(scores, labels))
    return Tally(
        sample=np.array(list(hashlib.sha256(str(seed).encode()).digest()[:16])),
        confidence=confidence_table(scores, labels),
        overall=Counts.overall(scores, labels, groups, seed),
        alone=None if scores_alone is None else Counts.overall(scores_alone, labels, groups, seed),
        **detail,
    )


@dataclass(frozen=True)
class SiteTest:
    """A site's tally, which classifier it is of, and that classifier's temperature."""

    tally: Tally
    classifier: str = ""
    temperature: float = 1.0


def pool_figures(tests: Mapping[str, SiteTest]) -> Figures:
    """Return the figures by site and over all.

    An image that several sites scored counts once, with the mean of their answers.
    """
    sites = list(tests.values())
    tallies = [site.tally for site in sites]
    sites_per_sample = Counter(tally.sample.tobytes() for tally in tallies)
    weights = np.array([1 / sites_per_sample[tally.sample.tobytes()] for tally in tallies])

    alone = _all_or_none(tally.alone for tally in tallies)
    overall = accuracy_of(
        Counts.pool([tally.overall for tally in tallies], weights),
        Counts.pool(alone, weights) if alone else None,
    )
    confidence = [at_temperature(site.tally.confidence, site.temperature) for site in sites]
    return Figures(
        overall=overall,
        per_site={name: accuracy_of(s.tally.overall, s.tally.alone) for name, s in tests.items()},
        shared=len(sites_per_sample) < len(sites),
        by_class=_by_class(sites, weights, overall.groups),
        confidence=confidence_bands(np.tensordot(weights, confidence, axes=1)),
    )


def accuracy_of(together: Counts, alone: Counts | None = None) -> Accuracy:
    """Return the figures of counts that have one part."""
    return Accuracy(
        images=together.images[0, 0],
        groups=together.groups[0],
        accuracy=together.share(),
        alone=alone.share() if alone else None,
        gain=together.gain_over(alone) if alone else None,
    )


def _by_class(sites: Sequence[SiteTest], weights: Vector, groups: int) -> ByClass | None:
    by_site = _all_or_none(site.tally.by_class for site in sites)
    if not by_site:
        return None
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
        balanced_accuracy=counts.mean_share(groups),
        classes=classes,
        confusion=[(*cell, confusion[*cell].round(6)) for cell in np.argwhere(confusion)],
    )


def _all_or_none(values: Iterable[_Value | None]) -> list[_Value]:
    """Return the values if every site has one, since a part of the test would mislead."""
    values = list(values)
    known = [value for value in values if value is not None]
    return known if len(known) == len(values) else []


# The area under the ROC curve, from histograms of the scores.


def _histogram_cells(scores: Matrix, labels: Integers) -> Integers:
    """Return where each of (n, C) logits falls in a flat (C, 2, _BINS) histogram.

    The middle axis tells the images of other classes from those of the class itself.
    """
    classes = np.arange(scores.shape[1])
    # Shifted so that a model which prefers no class is at 0, where the bins are finest.
    margins = _log_odds(scores.astype(np.float64)) + np.log(max(len(classes) - 1, 1))
    position = np.arcsinh(margins / _FINEST) / np.arcsinh(_WIDEST / _FINEST)
    bins = np.clip((position + 1) * _BINS / 2, 0, _BINS - 1).astype(np.int64)
    cells: Integers = (2 * classes + (labels[:, None] == classes)) * _BINS + bins
    return cells


def _log_odds(scores: Matrix) -> Matrix:
    """Return log(p / (1 − p)), which keeps the order of probabilities that round to 1."""
    log_p = log_softmax(scores, axis=1)
    is_top = np.arange(scores.shape[1]) == scores.argmax(axis=1)[:, None]
    rest = np.where(is_top, -np.inf, log_p)
    log_q = np.where(is_top, logsumexp(rest, axis=1, keepdims=True), np.log1p(-np.exp(rest)))
    odds: Matrix = log_p - log_q
    return odds


def _auroc(histograms: Matrix) -> Vector:
    """Return the chance that a class's image outranks another's, or NaN where either is lacking."""
    others, own = histograms.reshape(-1, 2, _BINS).swapaxes(0, 1)
    wins = np.vecdot(own, others.cumsum(axis=1) - others / 2)
    pairs = own.sum(axis=1) * others.sum(axis=1)
    areas: Vector = wins / np.where(pairs > 0, pairs, np.nan)
    return areas


def _mean_auroc(sites: Sequence[SiteTest], weights: Vector, size: int) -> Vector:
    """Average the classifiers' areas by their images, since their scores have other scales."""
    histograms = _all_or_none(site.tally.histograms for site in sites)
    total, images = np.zeros(size), np.zeros(size)
    for classifier in dict.fromkeys(site.classifier for site in sites):
        members = weights * [site.classifier == classifier for site in sites]
        pooled = _add_sparse(histograms, members, size * 2 * _BINS).reshape(size, 2, -1)
        areas = _auroc(pooled)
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
