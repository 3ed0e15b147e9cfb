"""A run's data: the one place where its settings become the values that `datasets` takes."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from fedsight.config import Settings
from fedsight.datasets import federation as planning
from fedsight.datasets import source_scales
from fedsight.datasets.catalogue import Catalogue
from fedsight.datasets.federation import Federation
from fedsight.datasets.images.scales import Scales
from fedsight.datasets.sources.reading import read_data


def catalogue_of(settings: Settings) -> Catalogue:
    """Return the images that `--data` names."""
    return read_data(settings)


def for_its_sites(settings: Settings) -> Settings:
    """Fill in the defaults that depend on whether the data has sites of its own."""
    return planning.for_its_sites(settings)


def federation_of(settings: Settings) -> Federation:
    """Divide the data into sites, splits and anchors."""
    return planning.plan_federation(settings)


def scales_of(sources: Iterable[Sequence[Path]], settings: Settings) -> Scales | None:
    """Return the scales of these sources' deep images, or None if each image is to have its own."""
    return source_scales.measure_scales(sources, settings)
