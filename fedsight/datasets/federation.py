"""Who holds which images in a simulated federation.

The plan is a pure function of the data and the settings, so the server and every site work it
out alone and agree.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path

import numpy as np

from fedsight.config import Settings
from fedsight.datasets.anchors import choose_anchors
from fedsight.datasets.catalogue import Catalogue
from fedsight.datasets.image_set import ImageSet
from fedsight.datasets.images.files import list_folder
from fedsight.datasets.partition import Share, cut, deal, set_test_aside, withhold_small_classes
from fedsight.datasets.sources.reading import read_data
from fedsight.errors import InputError, listed
from fedsight.names import identity
from fedsight.site_file import FILE_NAME, EncoderChoice, read_site_file

TEST_SPLIT = "test split"


@dataclass(frozen=True)
class SiteData(Share):
    """One site's images and its encoder. A site without training images only scores the model."""

    encoder: EncoderChoice = field(kw_only=True)


@dataclass(frozen=True)
class Federation:
    """The class list, the sites in the order of their nodes, and what was left out.

    `skipped` holds the files that `--skip-unreadable` passed over, and `notes` the warnings about
    how the data was read. `columns` says which of a manifest's columns were taken for what.
    `dealt` tells that the sites are artificial, and come from one pool of images.
    """

    classes: tuple[str, ...]
    sites: tuple[SiteData, ...]
    empty_sites: tuple[str, ...]
    anchors: tuple[Path, ...]
    skipped: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()
    columns: tuple[str, ...] = ()
    dealt: bool = False

    @property
    def training_sites(self) -> list[str]:
        """The names of the sites that shape the model."""
        return [site.name for site in self.sites if site.train]


def plan_federation(settings: Settings) -> Federation:
    """Divide the data into sites, splits and anchors."""
    catalogue = read_data(settings)
    dealt = settings.sites is not None or not catalogue.sites
    if not dealt and "alpha" in settings.model_fields_set:
        raise InputError(
            f"--alpha has no effect, because {settings.data} has sites of its own. "
            "Add --sites to pool their images and deal them anew, or leave --alpha out."
        )

    catalogue = _without_secret_classes(catalogue, settings)
    shares, common_test = set_test_aside(catalogue, settings, dealt)
    anchors, skipped_anchors = choose_anchors(shares, common_test, settings)
    shares = [replace(share, train=share.train.without(anchors)) for share in shares]
    if dealt:
        shares = deal(shares, catalogue, settings)

    training = [share for share in shares if share.train]
    scoring = [Share(share.name, test=share.test) for share in shares if not share.train]
    scoring.append(Share(settings.holdout or TEST_SPLIT, test=common_test))
    if len(training) < 2:
        names = f" ({training[0].name})" if training else ""
        raise InputError(
            f"A federation needs two sites with training images, and {settings.data} gives "
            f"{len(training)}{names}. Add images or sites, or deal the images with --sites and "
            "--alpha. If the sites are one folder further down, point --data there."
        )
    if settings.method == "fedq":
        training = [_as_disclosed(share, catalogue, settings) for share in training]
        sites = _sites_for_fedq(training, scoring, settings, dealt)
    else:
        sites = _sites_for_training(training, scoring, catalogue, settings)
    if not any(site.test for site in sites):
        raise _too_few_images("test", settings.data)

    return Federation(
        catalogue.classes,
        tuple(sites),
        empty_sites=tuple(share.name for share in shares if not share.train and not share.test),
        anchors=anchors,
        skipped=tuple(dict.fromkeys(catalogue.skipped + skipped_anchors)),
        notes=(*catalogue.notes, *_notes_on_splits(catalogue, shares, settings)),
        columns=catalogue.columns,
        dealt=dealt,
    )


def _without_secret_classes(catalogue: Catalogue, settings: Settings) -> Catalogue:
    """Leave out the classes that no site has enough of to name, as partner sites would."""
    if settings.min_class_images == 1 or settings.classes is not None:
        return catalogue
    holders = [catalogue.images] if settings.sites else catalogue.sites.values()
    sizes = [
        np.bincount(images.labels, minlength=len(catalogue.classes))
        for images in holders or [catalogue.images]
    ]
    named = np.max(sizes, axis=0) >= settings.min_class_images
    if named.all():
        return catalogue
    if named.sum() < 2:
        raise InputError(
            f"--min-class-images {settings.min_class_images} leaves fewer than two classes of "
            f"{settings.data}. Lower it, or add images."
        )
    note = (
        f"--min-class-images leaves out {np.sum(~named)} of the {len(named)} classes, "
        "because no site has enough of their images."
    )
    return replace(catalogue.with_classes(named), notes=(*catalogue.notes, note))


def _as_disclosed(share: Share, catalogue: Catalogue, settings: Settings) -> Share:
    disclosed = withhold_small_classes(share, catalogue, settings.min_class_images)
    # A site with nothing left still takes part: its summary is empty, and is refused by name.
    return disclosed if disclosed.train else share


def _sites_for_training(
    training: list[Share], scoring: list[Share], catalogue: Catalogue, settings: Settings
) -> list[SiteData]:
    training = cut(training, "validation", settings.validation_fraction, catalogue, settings.seed)
    if not any(share.validation for share in training):
        raise _too_few_images("validation", settings.data)
    model = EncoderChoice.of(settings)
    return [
        SiteData(share.name, share.train, share.validation, share.test, encoder=model)
        for share in (*training, *scoring)
        if share.train or share.test
    ]


def _sites_for_fedq(
    training: list[Share], scoring: list[Share], settings: Settings, dealt: bool
) -> list[SiteData]:
    """Have the test scored under every encoder, since each has a classifier of its own."""
    encoders = _encoders(training, settings, dealt)
    sites = [
        SiteData(share.name, share.train, share.validation, share.test, encoder=encoder)
        for share, encoder in zip(training, encoders, strict=True)
    ]
    if settings.epsilon is not None:
        # A private site may send no score, so nodes outside the federation hold the test images.
        test = ImageSet.join(share.test for share in (*training, *scoring))
        sites = [replace(site, test=ImageSet()) for site in sites]
        scoring = [Share(settings.holdout or TEST_SPLIT, test=test)]
    elif not any(site.test for site in sites):
        test = ImageSet.join(share.test for share in scoring)
        return [replace(site, test=test) for site in sites]
    return sites + [
        SiteData(f"{share.name} ({number})", test=share.test, encoder=encoder)
        for share in scoring
        for number, encoder in enumerate(dict.fromkeys(encoders), start=1)
        if share.test
    ]


def _encoders(shares: list[Share], settings: Settings, dealt: bool) -> list[EncoderChoice]:
    """Deal out the run's encoders in turn, except to a site whose own file names one."""
    folders = list_folder(settings.data)[1] if not dealt and settings.data.is_dir() else []
    files = {identity(f.name): f / FILE_NAME for f in folders if (f / FILE_NAME).exists()}
    return [
        read_site_file(own, refuse_limits=True)
        if (own := files.get(identity(share.name)))
        else EncoderChoice(encoder=name)
        for share, name in zip(shares, cycle(settings.encoders))
    ]


def _notes_on_splits(
    catalogue: Catalogue, shares: list[Share], settings: Settings
) -> Iterator[str]:
    brought = set(catalogue.splits.values())
    if brought and "test" not in brought and settings.holdout is None:
        yield "The data brings no test split, so one is taken from its training images."
    if unused := [share.name for share in shares if share.validation and not share.train]:
        yield f"Not used: the validation images of {listed(unused)}, where nothing is trained."
    if len(catalogue.splits) == len(catalogue.images):
        for split in sorted(brought):
            is_everywhere = split == "test" or all(s.validation for s in shares if s.train)
            if is_everywhere and f"{split}_fraction" in settings.model_fields_set:
                yield f"--{split}-fraction gives way to the data's own {split} split."


def _too_few_images(split: str, root: Path) -> InputError:
    return InputError(
        f"{root} has too few images or groups for a {split} split. "
        f"Add some, or raise --{split}-fraction."
    )
