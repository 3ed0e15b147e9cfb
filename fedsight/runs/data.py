"""A run's data: the one place where its settings become the values that `datasets` takes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.datasets.anchors import AnchorOptions
from fedsight.datasets.catalogue import Catalogue, ImageSet
from fedsight.datasets.federation import Federation, FederationOptions, plan_federation
from fedsight.datasets.images.inspection import measure_scale
from fedsight.datasets.images.scales import Scales, shared
from fedsight.datasets.partition import Draws, SplitOptions
from fedsight.datasets.source import Source
from fedsight.datasets.sources.reading import read_data
from fedsight.runs import migrations
from fedsight.runs.split_list import read_split_of
from fedsight.runs.subgroups import SubgroupColumns


def source_of(settings: Settings) -> Source:
    """Return how the run's data is read."""
    source = Source.of(settings.data, settings, settings.layout)
    return replace(
        source,
        classes=settings.classes,
        skip_unreadable=settings.skip_unreadable,
        subgroups=settings.subgroups or (),
    )


def catalogue_of(settings: Settings) -> Catalogue:
    """Return the images that `--data` names."""
    return read_data(source_of(settings))


def subgroups_of(settings: Settings, data: Catalogue | Federation) -> SubgroupColumns:
    """Return the columns that `--subgroups` names, which may be none."""
    return SubgroupColumns(settings.subgroups or (), data.subgroups, settings.min_class_images)


def for_its_sites(settings: Settings) -> Settings:
    """Fill in the defaults that depend on whether the data has sites of its own."""
    if {"secure_aggregation", "min_class_images"} <= settings.model_fields_set:
        return settings
    return settings.at_sites(real=settings.sites is None and bool(catalogue_of(settings).sites))


def draws_of(settings: Settings) -> Draws:
    """Return the run's way to draw its splits."""
    return migrations.draws_for(settings.split_by, settings.seed)


def split_options(settings: Settings) -> SplitOptions:
    """Return how each site's images are split. FedQ needs validation only for a threshold."""
    validates = not settings.one_shot or bool(settings.positive and settings.epsilon is None)
    return SplitOptions(
        draws_of(settings),
        settings.test_fraction,
        settings.validation_fraction if validates else None,
        settings.min_class_images,
        read_split_of(settings.split_from) if settings.split_from else None,
    )


def anchor_options(settings: Settings) -> AnchorOptions | None:
    """Return how the anchors are chosen, if the run has any."""
    if not settings.one_shot or settings.readout == "none":
        return None
    return AnchorOptions(
        settings.anchor_count, settings.anchors, settings.skip_unreadable, settings.frames
    )


def federation_of(settings: Settings) -> Federation:
    """Divide the data into sites, splits and anchors, and refuse a target that it cannot meet."""
    if settings.one_shot:
        encoders = tuple(EncoderChoice(encoder=name) for name in settings.encoders)
    else:
        encoders = (EncoderChoice.of(settings.model, settings.weights),)
    options = FederationOptions(
        split=split_options(settings),
        encoders=encoders,
        holdout=settings.holdout,
        sites=settings.sites,
        alpha=settings.alpha,
        anchors=anchor_options(settings),
        one_shot=settings.one_shot,
        private=settings.epsilon is not None,
        given=settings.model_fields_set,
    )
    federation = plan_federation(source_of(settings), options)
    validation = ImageSet.join(site.validation for site in federation.splits)
    task = settings.task_for(federation.classes, federation.has_findings)
    task.require_images_for_threshold(validation.labels)
    return federation


def scales_of(sources: Iterable[Sequence[Path]], settings: Settings) -> Scales | None:
    """Return the scales of these sources' deep images, or None if each image is to have its own."""
    if settings.scale_by == "image":
        return None
    if settings.epsilon is not None:  # Through a scale, one image could change all the features.
        return ()
    return shared(scale for paths in sources for scale in measure_scale(paths))
