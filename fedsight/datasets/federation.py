"""Which site holds which images in a simulated federation, and which images are FedQ's anchors.

The plan is a pure function of the data and the settings, so the server and every site compute it
separately and agree.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, compress, cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedsight.config import DEFAULT_SITES, Settings
from fedsight.config.site_file import FILE_NAME, EncoderChoice, read_site_file
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import identity, spelled_as
from fedsight.core.seeds import derive_seed
from fedsight.datasets import stored_draws
from fedsight.datasets.catalogue import Catalogue, ImageSet
from fedsight.datasets.copies import are_copies
from fedsight.datasets.images.decoding import content_digest
from fedsight.datasets.images.files import images_under, list_folder, require_folder
from fedsight.datasets.images.inspection import find_unreadable
from fedsight.datasets.partition import (
    SiteSplits,
    dirichlet_partition,
    draw_split,
    given_splits,
    held_out_images,
    note_on_withheld,
    ready_to_split,
    split_sites,
    withhold_small_classes,
)
from fedsight.datasets.sources.reading import read_data

TEST_SPLIT = "test split"

_MOST_SITES_NAMED = 30
_FEWEST_ANCHORS = 2
_LARGEST_ANCHOR_FRACTION = 0.25


@dataclass(frozen=True)
class SiteData(SiteSplits):
    """One site's images and its encoder. A site without training images only scores the model."""

    encoder: EncoderChoice = field(kw_only=True)


@dataclass(frozen=True)
class Federation:
    """The class list, the sites in the order of their nodes, and what was left out.

    `skipped` holds the files that `--skip-unreadable` passed over, and `notes` the warnings about
    how the data was read. `columns` says which of a manifest's columns were taken for what.
    `partitioned` says that the sites are artificial, and come from one pool of images.
    `splits` has each image once, at the site that holds it, however many nodes score it.
    """

    classes: tuple[str, ...]
    sites: tuple[SiteData, ...]
    empty_sites: tuple[str, ...]
    anchors: tuple[Path, ...]
    skipped: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    partitioned: bool = False
    splits: tuple[SiteSplits, ...] = ()
    group_names: Mapping[Path, str] = field(default_factory=dict)

    @property
    def training_sites(self) -> list[str]:
        """The names of the sites that shape the model."""
        return [site.name for site in self.sites if site.train]

    @property
    def sources(self) -> list[tuple[Path, ...]]:
        """The training images of each source. Artificial sites are all one source."""
        by_site = [site.train.paths for site in self.sites]
        return [tuple(chain(*by_site))] if self.partitioned else by_site


class AnchorFiles(NamedTuple):
    """Unlabelled images that every site has, and the unreadable files that were passed over."""

    paths: tuple[Path, ...] = ()
    skipped: tuple[Path, ...] = ()


def for_its_sites(settings: Settings) -> Settings:
    """Fill in the defaults that depend on whether the data has sites of its own."""
    if {"secure_aggregation", "min_class_images"} <= settings.model_fields_set:
        return settings
    return settings.at_sites(real=settings.sites is None and bool(read_data(settings).sites))


def plan_federation(settings: Settings) -> Federation:
    """Divide the data into sites, splits and anchors."""
    catalogue = read_data(settings)
    partitioned = settings.sites is not None or not catalogue.sites
    if not partitioned and "alpha" in settings.model_fields_set:
        raise InputError(
            f"--alpha has no effect, because {settings.data} has sites of its own. "
            "Add --sites to pool their images and partition them again, or leave --alpha out."
        )

    catalogue = ready_to_split(_without_secret_classes(catalogue, settings), settings)
    least = settings.min_class_images
    divide = _artificial_sites if partitioned else _natural_sites
    sites, common_test, anchors = divide(catalogue, settings)
    withheld = [note_on_withheld(site, catalogue.classes, least) for site in sites if site.train]
    sites = [_as_disclosed(site, catalogue, settings) if site.train else site for site in sites]
    training = [site for site in sites if _has_training_images(site, catalogue)]
    others = [site for site in sites if not _has_training_images(site, catalogue)]
    if len(training) < 2:
        names = f" ({training[0].name})" if training else ""
        if any(withheld):
            raise InputError(
                f"Fewer than two sites of {settings.data} have a class with {least} training "
                "images, and a site withholds smaller ones. Add images, or lower "
                "--min-class-images."
            )
        raise InputError(
            f"A federation needs two sites with training images, and {settings.data} gives "
            f"{len(training)}{names}. Add images or sites, or partition the images with --sites "
            "and --alpha. If the sites are one folder further down, point --data there."
        )

    scoring = [SiteSplits(site.name, test=site.test) for site in others]
    scoring.append(SiteSplits(settings.holdout or TEST_SPLIT, test=common_test))
    if settings.one_shot:
        nodes = _nodes_for_fedq(training, scoring, settings, partitioned)
    else:
        nodes = _nodes_for_training(training, scoring, settings)
    if not any(node.test for node in nodes):
        raise _too_few_images("test", settings.data)
    _require_images_for_the_target(training, catalogue.classes, settings)

    return Federation(
        catalogue.classes,
        tuple(nodes),
        empty_sites=tuple(site.name for site in others if not site.test),
        anchors=anchors.paths,
        skipped=tuple(dict.fromkeys(catalogue.skipped + anchors.skipped)),
        notes=(
            *catalogue.notes,
            *filter(None, withheld),
            *_notes_on_splits(training, others, common_test, catalogue, settings),
        ),
        columns=catalogue.columns,
        partitioned=partitioned,
        splits=(*training, *scoring),
        group_names=catalogue.group_names,
    )


def _natural_sites(
    catalogue: Catalogue, settings: Settings
) -> tuple[list[SiteSplits], ImageSet, AnchorFiles]:
    """Return the data's own sites, the test images that belong to none, and the anchors."""
    images_by_site, test = _hold_out(catalogue, settings)
    sites = split_sites(images_by_site, catalogue, settings, keeps_test=settings.holdout is None)
    all_tests = ImageSet.join([test, *(site.test for site in sites)])
    sites, anchors = _set_anchors_aside(sites, all_tests, settings)
    return sites, test, anchors


def _artificial_sites(
    catalogue: Catalogue, settings: Settings
) -> tuple[list[SiteSplits], ImageSet, AnchorFiles]:
    """Set the test images and the anchors aside, and partition the rest among new sites."""
    if settings.holdout is None:
        everything = given_splits("pool", catalogue.images, catalogue)
        sources = draw_split([everything], "test", catalogue, settings)
        test = sources[0].test
    else:
        others, test = _hold_out(catalogue, settings)
        sources = [given_splits(name, images, catalogue) for name, images in others.items()]
    sources, anchors = _set_anchors_aside(sources, test, settings)

    count = settings.sites or DEFAULT_SITES
    names = [f"site-{number:0{len(str(count))}}" for number in range(1, count + 1)]
    if settings.holdout in names:
        raise InputError(
            f'--sites would make a second site called "{settings.holdout}". '
            "Rename the held-out site."
        )
    pool = ImageSet.join(part for site in sources for part in (site.train, site.validation))
    if settings.split_by == "order":
        parts = stored_draws.dirichlet_partition(pool, count, settings.alpha, settings.seed)
    else:
        parts = dirichlet_partition(pool, catalogue.classes, count, settings.alpha, settings.seed)
    sites = split_sites(dict(zip(names, parts, strict=True)), catalogue, settings, keeps_test=False)
    return sites, test, anchors


def _hold_out(catalogue: Catalogue, settings: Settings) -> tuple[dict[str, ImageSet], ImageSet]:
    """Return the images of the sites that take part, and the test images of `--holdout`."""
    if settings.holdout is None:
        return catalogue.sites, ImageSet()
    name = spelled_as(settings.holdout, catalogue.sites)
    if not catalogue.sites:
        raise InputError(
            f'There is no site "{name}" to hold out: {settings.data} has classes but no sites. '
            "Leave --holdout out, or add site folders or a site column."
        )
    if name not in catalogue.sites:
        raise InputError(
            f'There is no site "{name}" to hold out.{did_you_mean(name, catalogue.sites)} '
            f"Set --holdout to one of: {listed(catalogue.sites, _MOST_SITES_NAMED)}."
        )
    if not catalogue.sites[name]:
        raise InputError(f'The held-out site "{name}" has no images. Hold out another site.')

    if settings.split_from and not catalogue.part(catalogue.sites[name], "test"):
        raise InputError(
            f'The run of --split-from tested no image of "{name}". Give --holdout as it had it.'
        )

    test = held_out_images(catalogue, catalogue.sites[name])
    others = {other: images for other, images in catalogue.sites.items() if other != name}
    splits = (given_splits(other, images, catalogue) for other, images in others.items())
    seen = ImageSet.join(part for s in splits for part in (s.train, s.validation))
    _require_apart(test, seen, catalogue.group_names)
    # The test gives way, so that the model is the one that partner sites would train.
    unseen = test.where(~np.isin(test.groups, seen.groups))
    if not unseen:
        raise InputError(
            f'Other sites have copies of all the images of "{name}". Hold out another site.'
        )
    return others, unseen


def _require_apart(test: ImageSet, others: ImageSet, names: Mapping[Path, str]) -> None:
    held_out = {identity(names[path]): path for path in test.paths if path in names}
    for path in others.paths:
        if path in names and (twin := held_out.get(identity(names[path]))):
            raise InputError(
                f"A group spans the held-out site and another, which inflates the score: it has "
                f"both {twin} and {path}. If each site numbers its own groups, put the site's "
                "name before the number. Otherwise keep the group at one."
            )


def _require_images_for_the_target(
    sites: list[SiteSplits], classes: Sequence[str], settings: Settings
) -> None:
    """Refuse a target now, if it would be found unattainable only after the last round."""
    if target := settings.target_among(classes):
        images = sum(target.is_about(site.validation.labels).sum() for site in sites)
        if images < target.fewest_images:
            rate = "specificity" if target.specificity else "sensitivity"
            raise InputError(
                f"A {rate} of {target.share:g} can be set only on {target.fewest_images:,} or more "
                f"validation images that are {'not ' if target.specificity else ''}"
                f'"{target.name}", and the sites have {images:,}. Lower --{rate}, raise '
                "--validation-fraction, or add images."
            )


def _has_training_images(site: SiteSplits, catalogue: Catalogue) -> bool:
    """Tell whether a site had training images before its validation split was drawn."""
    return bool(site.train or catalogue.part(site.validation, "train"))


def _without_secret_classes(catalogue: Catalogue, settings: Settings) -> Catalogue:
    """Leave out the classes that no site has enough of to name, as partner sites would."""
    if settings.min_class_images == 1 or settings.classes is not None:
        return catalogue
    holders = [catalogue.images] if settings.sites else catalogue.sites.values()
    sizes = [
        np.bincount(
            (catalogue.part(images, "train") or images).labels, minlength=len(catalogue.classes)
        )
        for images in holders or [catalogue.images]
    ]
    named = np.max(sizes, axis=0) >= settings.min_class_images
    if named.all():
        return catalogue
    if named.sum() < 2:
        raise InputError(
            f"Fewer than two classes of {settings.data} have {settings.min_class_images} training "
            "images at any site, and a site withholds smaller ones. Add images, or lower "
            "--min-class-images."
        )
    note = (
        f"These classes are left out, because no site has {settings.min_class_images} training "
        f"images of them (--min-class-images): {listed(np.array(catalogue.classes)[~named])}."
    )
    return replace(catalogue.with_classes(named), notes=(*catalogue.notes, note))


def _nodes_for_training(
    training: list[SiteSplits], scoring: list[SiteSplits], settings: Settings
) -> list[SiteData]:
    """Return the sites that train or score, which all start from the run's one model."""
    if not any(site.validation for site in training):
        raise _too_few_images("validation", settings.data)
    model = EncoderChoice.of(settings)
    return [
        SiteData(site.name, site.train, site.validation, site.test, encoder=model)
        for site in (*training, *scoring)
        if site.train or site.test
    ]


def _nodes_for_fedq(
    training: list[SiteSplits], scoring: list[SiteSplits], settings: Settings, partitioned: bool
) -> list[SiteData]:
    """Have the test scored under every encoder, since each has a classifier of its own."""
    encoders = _encoders(training, settings, partitioned)
    nodes = [
        SiteData(site.name, site.train, site.validation, site.test, encoder=encoder)
        for site, encoder in zip(training, encoders, strict=True)
    ]
    if settings.epsilon is not None:
        # A private site may send no score, so nodes outside the federation hold the test images.
        test = ImageSet.join(site.test for site in (*training, *scoring))
        nodes = [replace(node, test=ImageSet()) for node in nodes]
        scoring = [SiteSplits(settings.holdout or TEST_SPLIT, test=test)]
    elif not any(node.test for node in nodes):
        test = ImageSet.join(site.test for site in scoring)
        return [replace(node, test=test) for node in nodes]
    return nodes + [
        SiteData(f"{site.name} ({number})", test=site.test, encoder=encoder)
        for site in scoring
        for number, encoder in enumerate(dict.fromkeys(encoders), start=1)
        if site.test
    ]


def _as_disclosed(site: SiteSplits, catalogue: Catalogue, settings: Settings) -> SiteSplits:
    disclosed = withhold_small_classes(site, catalogue, settings.min_class_images)
    # Under FedQ, a site with nothing left sends an empty summary, which is refused by name.
    return site if settings.one_shot and not disclosed.train else disclosed


def _encoders(
    sites: list[SiteSplits], settings: Settings, partitioned: bool
) -> list[EncoderChoice]:
    """Assign the run's encoders in turn, except to a site whose own file names one."""
    folders = list_folder(settings.data)[1] if not partitioned and settings.data.is_dir() else []
    files = {identity(f.name): f / FILE_NAME for f in folders if (f / FILE_NAME).exists()}
    return [
        read_site_file(own, refuse_limits=True)
        if (own := files.get(identity(site.name)))
        else EncoderChoice(encoder=name)
        for site, name in zip(sites, cycle(settings.encoders))
    ]


def _set_anchors_aside(
    sites: list[SiteSplits], test: ImageSet, settings: Settings
) -> tuple[list[SiteSplits], AnchorFiles]:
    """Choose the anchors if the method has any, and take them out of the training images."""
    if not settings.one_shot or settings.readout == "none":
        return sites, AnchorFiles()
    if settings.anchors:
        anchors = anchors_in_folder(settings.anchors, test, settings)
    else:
        anchors = _anchors_in_data(ImageSet.join(site.train for site in sites), test, settings)
    return [replace(site, train=site.train.without(anchors.paths)) for site in sites], anchors


def anchors_in_folder(folder: Path, test: ImageSet, settings: Settings) -> AnchorFiles:
    """Draw the anchors from a folder, leaving out copies of the test images."""
    require_folder(folder, "--anchors")
    files = list(images_under(folder))
    skipped = find_unreadable(files) if settings.skip_unreadable else {}
    files = [path for path in files if path not in skipped]
    anchors = _draw_anchors(files, settings.anchor_count, test, settings)
    if len(anchors) < _FEWEST_ANCHORS:
        raise InputError(
            f"{folder} holds fewer than {_FEWEST_ANCHORS} images that are not test "
            "images. Point --anchors at unlabelled images like the sites' own, or leave it out."
        )
    return AnchorFiles(anchors, tuple(skipped))


def _anchors_in_data(candidates: ImageSet, test: ImageSet, settings: Settings) -> AnchorFiles:
    """Draw the anchors from the training images, leaving three quarters to the sites."""
    count = min(settings.anchor_count, int(_LARGEST_ANCHOR_FRACTION * len(candidates)))
    anchors = _draw_anchors(candidates.paths, count, test, settings)
    if len(anchors) < _FEWEST_ANCHORS:
        raise InputError(
            f"{len(candidates)} training images leave too few that differ from the test images "
            "to set anchors aside. Add images, or name a folder with --anchors."
        )
    return AnchorFiles(anchors)


def _draw_anchors(
    candidates: Sequence[Path], count: int, test: ImageSet, settings: Settings
) -> tuple[Path, ...]:
    if settings.split_by == "order":
        return stored_draws.anchors(candidates, count, test, settings.seed)
    allowed = compress(candidates, ~are_copies(candidates, test.paths))

    def draw(path: Path) -> int:
        return derive_seed(settings.seed, "anchor", content_digest(path).hex())

    return tuple(sorted(allowed, key=draw)[:count])


def _notes_on_splits(
    training: list[SiteSplits],
    others: list[SiteSplits],
    common_test: ImageSet,
    catalogue: Catalogue,
    settings: Settings,
) -> Iterator[str]:
    if settings.holdout is not None:
        site = catalogue.sites[spelled_as(settings.holdout, catalogue.sites)]
        if seen := len(held_out_images(catalogue, site)) - len(common_test):
            yield (
                f"The test leaves out {seen:,} of the held-out site's images, because another "
                "site has a copy of them, or of an image of their group."
            )
    given = set(catalogue.splits.values())
    if given and "test" not in given and settings.holdout is None:
        yield "The data brings no test split, so one is taken from its training images."
    if unused := [site.name for site in others if site.validation]:
        yield f"Not used: the validation images of {listed(unused)}, where nothing is trained."
    if len(catalogue.splits) == len(catalogue.images):
        for split in sorted(given):
            if f"{split}_fraction" in settings.model_fields_set and (
                split == "test" or all(catalogue.part(s.validation, split) for s in training)
            ):
                yield f"--{split}-fraction gives way to the data's own {split} split."


def _too_few_images(split: str, root: Path) -> InputError:
    return InputError(
        f"{root} has too few images or groups for a {split} split. "
        f"Add some, raise --{split}-fraction, or lower --min-class-images."
    )
