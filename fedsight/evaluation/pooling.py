"""The figures of a whole test, from the tallies of its sites."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from fedsight.arrays import Integers, Vector
from fedsight.evaluation.calibration import at_temperature, confidence_bands
from fedsight.evaluation.figures import Accuracy, ByClass, ClassFigures, Figures
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.tally import BINS, Tally, auroc

T = TypeVar("T")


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
    sharers = Counter(tally.sample.tobytes() for tally in tallies)
    weights = np.array([1 / sharers[tally.sample.tobytes()] for tally in tallies])

    alone = _all_or_none(tally.alone for tally in tallies)
    overall = accuracy_of(
        Counts.pool([tally.overall for tally in tallies], weights),
        Counts.pool(alone, weights) if alone else None,
    )
    confidence = [at_temperature(site.tally.confidence, site.temperature) for site in sites]
    return Figures(
        overall=overall,
        per_site={name: accuracy_of(s.tally.overall, s.tally.alone) for name, s in tests.items()},
        shared=len(sharers) < len(sites),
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


def _add_sparse(arrays: Sequence[Integers], weights: Vector, length: int) -> Vector:
    total = np.zeros(length)
    for (positions, counts), weight in zip(arrays, weights, strict=True):
        total[positions] += weight * counts
    return total


def _all_or_none(values: Iterable[T | None]) -> list[T]:
    """Return the values if every site has one, since a part of the test would mislead."""
    values = list(values)
    known = [value for value in values if value is not None]
    return known if len(known) == len(values) else []
