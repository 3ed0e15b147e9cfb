"""Which site holds which images in a simulated federation.

The plan is a pure function of the data and the options, so the server and every site compute it
separately and agree.
"""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, cycle
from pathlib import Path

import numpy as np

from fedsight.config import DEFAULT_SITES
from fedsight.config.site_file import FILE_NAME, EncoderChoice, read_site_file
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.names import identity, spelled_as
from fedsight.datasets.anchors import AnchorOptions, choose_anchors
from fedsight.datasets.catalogue import Catalogue, ImageSet
from fedsight.datasets.images.files import list_folder
from fedsight.datasets.partition import (
    SiteSplits,
    SplitOptions,
    draw_split,
    given_splits,
    held_out_images,
    ready_to_split,
    split_sites,
    withhold_small_classes,
)
from fedsight.datasets.source import Source
from fedsight.datasets.sources.reading import read_data

TEST_SPLIT = "test split"

_MOST_SITES_NAMED = 30


@dataclass(frozen=True)
class FederationOptions:
    """How the images are divided among sites.

    Attributes
    ----------
    encoders
        The sites take these in turn.
    sites, alpha
        The number of artificial sites, and the Dirichlet concentration of their classes.
    one_shot
        Each site keeps its own encoder, as under FedQ.
    private
        The sites add noise, and may send no score.
    given
        The names of the settings that the user gave, who is told if one has no effect.
    """

    split: SplitOptions
    encoders: tuple[EncoderChoice, ...]
    holdout: str | None
    sites: int | None
    alpha: float
    anchors: AnchorOptions | None
    one_shot: bool
    private: bool
    given: Container[str]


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
    subgroups: Mapping[Path, tuple[str, ...]] = field(default_factory=dict)

    @property
    def training_sites(self) -> list[str]:
        """The names of the sites that shape the model."""
        return [site.name for site in self.sites if site.train]

    @property
    def has_findings(self) -> bool:
        """Whether an image may have several findings, which are then the `classes`."""
        return any(site.has_findings for site in self.sites)

    @property
    def sources(self) -> list[tuple[Path, ...]]:
        """The training images of each source. Artificial sites are all one source."""
        by_site = [site.train.paths for site in self.sites]
        return [tuple(chain(*by_site))] if self.partitioned else by_site


def plan_federation(source: Source, options: FederationOptions) -> Federation:
    """Divide the data into sites, splits and anchors."""
    data, catalogue, least = source.data, read_data(source), options.split.min_class_images
    partitioned = options.sites is not None or not catalogue.sites
    if not partitioned and "alpha" in options.given:
        raise InputError(
            f"--alpha has no effect, because {data} has sites of its own. "
            "Add --sites to pool their images and partition them again, or leave --alpha out."
        )
    if source.classes is None:
        catalogue = _without_secret_classes(catalogue, least, partitioned, data)
    catalogue = ready_to_split(catalogue, options.split)

    sites, common_test = _set_test_aside(catalogue, options, partitioned, data)
    anchors, skipped = _anchors(sites, common_test, options)
    sites = [replace(site, train=site.train.without(anchors)) for site in sites]
    if partitioned:
        sites = _artificial_sites(sites, catalogue, options)
    training, others, withheld = _sites_that_train(sites, catalogue, options, data)

    scoring = [SiteSplits(site.name, test=site.test) for site in others]
    scoring.append(SiteSplits(options.holdout or TEST_SPLIT, test=common_test))
    if options.one_shot:
        encoders = _encoders(training, options.encoders, None if partitioned else data)
        nodes = _nodes_for_fedq(training, scoring, encoders, options.private)
    else:
        nodes = [
            SiteData(**vars(site), encoder=options.encoders[0])
            for site in (*training, *scoring)
            if site.train or site.test
        ]
    for split in ("test",) if options.one_shot else ("validation", "test"):
        if not any(getattr(node, split) for node in nodes):
            raise InputError(
                f"{data} has too few images or groups for a {split} split. "
                f"Add some, raise --{split}-fraction, or lower --min-class-images."
            )

    notes = _notes_on_splits(training, others, common_test, catalogue, options)
    return Federation(
        catalogue.classes,
        tuple(nodes),
        empty_sites=tuple(site.name for site in others if not site.test),
        anchors=anchors,
        skipped=tuple(dict.fromkeys(catalogue.skipped + skipped)),
        notes=(*catalogue.notes, *withheld, *notes),
        columns=catalogue.columns,
        partitioned=partitioned,
        splits=(*training, *scoring),
        group_names=catalogue.group_names,
        subgroups=catalogue.subgroups,
    )


def _without_secret_classes(
    catalogue: Catalogue, least: int, pooled: bool, data: Path
) -> Catalogue:
    """Leave out the classes that no site has enough of to name, as partner sites would."""
    sizes = [
        (catalogue.part(own, "train") or own).class_sizes(len(catalogue.classes))
        for own in ([catalogue.images] if pooled else catalogue.sites.values())
    ]
    named = np.max(sizes, axis=0) >= least
    if least == 1 or named.all():
        return catalogue
    if catalogue.images.has_findings and not named.any():
        raise InputError(
            f"No finding of {data} is present in {least} training images at any site and absent in "
            "as many, and a site withholds rarer ones. An empty cell is unknown, so write 0 where "
            "a finding is absent. Or add images, or lower --min-class-images."
        )
    if named.sum() < 2 and not catalogue.images.has_findings:
        raise InputError(
            f"Fewer than two classes of {data} have {least} training images at any site, and a "
            "site withholds smaller ones. Add images, or lower --min-class-images."
        )
    kind, images = "classes", "of them"
    if catalogue.images.has_findings:
        kind, images = "findings", "with them and as many known to be without"
    note = (
        f"These {kind} are left out, because no site has {least} training images {images} "
        f"(--min-class-images): {listed(np.array(catalogue.classes)[~named])}."
    )
    return replace(catalogue.with_classes(named), notes=(*catalogue.notes, note))


def _set_test_aside(
    catalogue: Catalogue, options: FederationOptions, partitioned: bool, data: Path
) -> tuple[list[SiteSplits], ImageSet]:
    """Return the data's sites, or what is to be partitioned, and the test images of no site."""
    if options.holdout is not None:
        others, test = _hold_out(options.holdout, catalogue, bool(options.split.earlier), data)
        split = replace(options.split, validation_fraction=None) if partitioned else options.split
        return split_sites(others, catalogue, split, keeps_test=False), test
    if not partitioned:
        return split_sites(catalogue.sites, catalogue, options.split, keeps_test=True), ImageSet()
    everything = given_splits("pool", catalogue.images, catalogue)
    (pool,) = draw_split([everything], "test", catalogue, options.split)
    return [replace(pool, test=ImageSet())], pool.test


def _hold_out(
    name: str, catalogue: Catalogue, has_earlier_split: bool, data: Path
) -> tuple[dict[str, ImageSet], ImageSet]:
    """Return the images of the sites that take part, and the test images of the one held out."""
    name = spelled_as(name, catalogue.sites)
    if not catalogue.sites:
        raise InputError(
            f'There is no site "{name}" to hold out: {data} has classes but no sites. '
            "Leave --holdout out, or add site folders or a site column."
        )
    if name not in catalogue.sites:
        raise InputError(
            f'There is no site "{name}" to hold out.{did_you_mean(name, catalogue.sites)} '
            f"Set --holdout to one of: {listed(catalogue.sites, _MOST_SITES_NAMED)}."
        )
    if not catalogue.sites[name]:
        raise InputError(f'The held-out site "{name}" has no images. Hold out another site.')
    if has_earlier_split and not catalogue.part(catalogue.sites[name], "test"):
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


def _anchors(
    sites: list[SiteSplits], common_test: ImageSet, options: FederationOptions
) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    if options.anchors is None:
        return (), ()
    train = ImageSet.join(site.train for site in sites)
    test = ImageSet.join([common_test, *(site.test for site in sites)])
    return choose_anchors(options.anchors, options.split.draws, train, test)


def _artificial_sites(
    sources: list[SiteSplits], catalogue: Catalogue, options: FederationOptions
) -> list[SiteSplits]:
    """Pool the images, and partition them among new sites."""
    count = options.sites or DEFAULT_SITES
    names = [f"site-{number:0{len(str(count))}}" for number in range(1, count + 1)]
    if options.holdout in names:
        raise InputError(
            f'--sites would make a second site called "{options.holdout}". '
            "Rename the held-out site."
        )
    pool = ImageSet.join(part for site in sources for part in (site.train, site.validation))
    parts = options.split.draws.partition(pool, catalogue.classes, count, options.alpha)
    by_site = dict(zip(names, parts, strict=True))
    return split_sites(by_site, catalogue, options.split, keeps_test=False)


def _sites_that_train(
    sites: list[SiteSplits], catalogue: Catalogue, options: FederationOptions, data: Path
) -> tuple[list[SiteSplits], list[SiteSplits], list[str]]:
    """Return the sites that have training images, the others, and notes on what they withhold."""
    training: list[SiteSplits] = []
    others: list[SiteSplits] = []
    least, withheld = options.split.min_class_images, list[str]()
    for site in sites:
        disclosed, note = withhold_small_classes(site, catalogue.classes, least)
        if site.train:
            withheld += filter(None, [note])
            # Under FedQ, a site with nothing left sends an empty summary, which is refused by name.
            site = site if options.one_shot and not disclosed.train else disclosed
        # All of a site's training images may have been drawn for validation.
        trains = site.train or catalogue.part(site.validation, "train")
        (training if trains else others).append(site)
    if len(training) >= 2:
        return training, others, withheld
    if withheld:
        raise InputError(
            f"Fewer than two sites of {data} have a class with {least} training images, and a "
            "site withholds smaller ones. Add images, or lower --min-class-images."
        )
    names = f" ({training[0].name})" if training else ""
    raise InputError(
        f"A federation needs two sites with training images, and {data} gives "
        f"{len(training)}{names}. Add images or sites, or partition the images with --sites "
        "and --alpha. If the sites are one folder further down, point --data there."
    )


def _encoders(
    sites: list[SiteSplits], choices: tuple[EncoderChoice, ...], root: Path | None
) -> list[EncoderChoice]:
    """Assign the run's encoders in turn, except to a site whose folder has a file naming one."""
    folders = list_folder(root)[1] if root and root.is_dir() else []
    files = {identity(f.name): f / FILE_NAME for f in folders if (f / FILE_NAME).exists()}
    return [
        read_site_file(own, refuse_limits=True) if (own := files.get(identity(site.name))) else turn
        for site, turn in zip(sites, cycle(choices))
    ]


def _nodes_for_fedq(
    training: list[SiteSplits],
    scoring: list[SiteSplits],
    encoders: list[EncoderChoice],
    private: bool,
) -> list[SiteData]:
    """Have the test scored under every encoder, since each has a classifier of its own."""
    nodes = [SiteData(**vars(site), encoder=e) for site, e in zip(training, encoders, strict=True)]
    test = ImageSet.join(site.test for site in (*training, *scoring))
    if private:  # A private site sends no score, so nodes outside the federation hold the test.
        nodes = [replace(node, test=ImageSet()) for node in nodes]
        scoring = [replace(scoring[-1], test=test)]
    elif not any(node.test for node in nodes):
        return [replace(node, test=test) for node in nodes]
    return nodes + [
        SiteData(f"{site.name} ({number})", test=site.test, encoder=encoder)
        for site in scoring
        for number, encoder in enumerate(dict.fromkeys(encoders), start=1)
        if site.test
    ]


def _notes_on_splits(
    training: list[SiteSplits],
    others: list[SiteSplits],
    common_test: ImageSet,
    catalogue: Catalogue,
    options: FederationOptions,
) -> Iterator[str]:
    if options.holdout is not None:
        site = catalogue.sites[spelled_as(options.holdout, catalogue.sites)]
        if seen := len(held_out_images(catalogue, site)) - len(common_test):
            yield (
                f"The test leaves out {seen:,} of the held-out site's images, because another "
                "site has a copy of them, or of an image of their group."
            )
    given = set(catalogue.splits.values())
    if given and "test" not in given and options.holdout is None:
        yield "The data brings no test split, so one is taken from its training images."
    if unused := [site.name for site in others if site.validation]:
        yield f"Not used: the validation images of {listed(unused)}, where nothing is trained."
    if len(catalogue.splits) == len(catalogue.images):
        for split in sorted(given):
            if f"{split}_fraction" in options.given and (
                split == "test" or all(catalogue.part(s.validation, split) for s in training)
            ):
                yield f"--{split}-fraction gives way to the data's own {split} split."
