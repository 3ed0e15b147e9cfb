"""Measuring the scales of a run's deep images, on its training images alone."""

from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import Path

from fedsight.config import Settings
from fedsight.datasets.federation import Federation
from fedsight.datasets.images.inspection import Look, inspect_images
from fedsight.datasets.images.scales import Scales, scale_of_source, shared


def scales_of(federation: Federation, settings: Settings) -> Scales | None:
    """Return the scales of the sites. Artificial sites are all one source."""
    sources = [list(site.train.paths) for site in federation.sites]
    return measure_scales([[*chain(*sources)]] if federation.partitioned else sources, settings)


def measure_scales(sources: Iterable[Sequence[Path]], settings: Settings) -> Scales | None:
    """Return the scales of these sources' images, or None if each image is to have its own."""
    if settings.scale_by == "image":
        return None
    if settings.epsilon is not None:  # Through a scale, one image could change all the features.
        return ()
    return shared(scale for paths in sources for scale in _measure(paths))


def _measure(paths: Sequence[Path]) -> Scales:
    looks = (look for _, look in inspect_images(paths) if isinstance(look, Look))
    return scale_of_source(
        [(k.lowest, k.highest) for k in looks if k.lowest is not None and k.highest is not None]
    )
