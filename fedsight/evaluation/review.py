"""What a finished model means for each site, and for one that took no part.

A site sends counts and sums, as for the test. They give the forecast for a new site, each member's
comparison with staying alone, and the distance beyond which an image is unfamiliar.
"""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from fedsight.core.arrays import Arrays, Integers, Vector
from fedsight.evaluation.figures import Estimate, Forecast, Member
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.site_scores import flatten, nest, with_counts

_USUAL_SHARE = 0.95
# A new site's images often lie beyond the usual distance, but well short of a blank page.
_SHARE_OF_WAY_TO_BLANK = 0.25
_LEAST_DISTANCE = 1e-6


@dataclass(frozen=True)
class SiteReview:
    """One site's part.

    Attributes
    ----------
    forecast : (3,)
        The site's training and validation images; how many of them a head gets right that was
        fitted without the site; and how many once it is adapted without their labels.
    own, shared, alone
        On the images that the site kept back: its own head, the shared one, and its head alone.
    distances
        See `sum_distances`.
    adapted
        At a held-out site, the test of the model that is adapted without the test's labels.
    """

    forecast: Integers | None = None
    own: Counts | None = None
    shared: Counts | None = None
    alone: Counts | None = None
    distances: Vector | None = None
    adapted: Counts | None = None

    def arrays(self) -> Arrays:
        """Return the arrays that are sent."""
        return dict(flatten(asdict(self)))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Undo `arrays`."""
        return cls(**with_counts(nest(arrays)))


@dataclass(frozen=True)
class Review:
    """The figures of all the sites. `adapted` is the accuracy at the held-out ones."""

    forecast: Forecast | None
    members: dict[str, Member]
    adapted: Estimate | None
    familiar_distance: float | None

    @classmethod
    def of(cls, sites: Mapping[str, SiteReview], stand_in: bool = False) -> Self:
        """Pool the sites' parts. With `stand_in`, the forecast is not of the run's own recipe."""
        parts = sites.values()
        adapted = [site.adapted for site in parts if site.adapted]
        return cls(
            _forecast(sites, stand_in),
            {name: member for name, site in sites.items() if (member := _member(site))},
            Counts.pool(adapted, np.ones(len(adapted))).share() if adapted else None,
            familiar_distance(_present(site.distances for site in parts)),
        )


def sum_distances(distances: Vector, blank: float) -> Vector:
    """Return four sums over images: of 1, log d, (log d)², and the distance of a blank page."""
    logs = np.log(distances.clip(min=_LEAST_DISTANCE))
    return np.array([len(logs), logs.sum(), logs @ logs, len(logs) * blank])


def familiar_distance(sums: Iterable[Vector]) -> float | None:
    """Return the distance from the training images beyond which an image is flagged."""
    images, *totals = sum(sums, np.zeros(4))
    if images < 2:
        return None
    mean, square, blank = np.divide(totals, images)
    usual = np.exp(mean + ndtri(_USUAL_SHARE) * np.sqrt(max(square - mean**2, 0)))
    return float(usual + _SHARE_OF_WAY_TO_BLANK * max(blank - usual, 0))


def _forecast(sites: Mapping[str, SiteReview], stand_in: bool) -> Forecast | None:
    shares = {
        name: site.forecast[1:] / site.forecast[0]
        for name, site in sites.items()
        if site.forecast is not None
    }
    if not shares:
        return None
    plain, adapted = np.transpose(list(shares.values()))
    return Forecast(
        low=plain.min(),
        high=plain.max(),
        mean=plain.mean(),
        adapted_mean=adapted.mean(),
        by_site=dict(zip(shares, plain, strict=True)),
        stand_in=stand_in,
    )


def _member(site: SiteReview) -> Member | None:
    if not (site.own and site.shared and site.alone):
        return None
    gain = site.own.gain_over(site.alone)
    return Member(
        kept_back_images=site.own.images[0, 0],
        alone_accuracy=site.alone.share().value,
        shared_accuracy=site.shared.share().value,
        own_accuracy=site.own.share().value,
        gain_interval=(gain.low, gain.high),
    )


def _present(arrays: Iterable[NDArray[Any] | None]) -> list[NDArray[Any]]:
    return [array for array in arrays if array is not None]
