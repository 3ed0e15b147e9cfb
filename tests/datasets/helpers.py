from fedsight.config import Settings
from fedsight.config.site_file import PartnerFile
from fedsight.datasets.images.decoding import with_frames
from fedsight.datasets.own_images import read_own_images, split_own_images
from fedsight.runs.data import catalogue_of, federation_of, source_of, split_options

SPLITS = ("train", "validation", "test")


def read(data, **settings):
    return catalogue_of(Settings.parse({"data": data, **settings}))


def plan(data, **settings):
    return federation_of(Settings.parse({"data": data, **settings}))


def as_partner(folder, classes, keeps_test, **settings):
    """Return the splits that a partner site makes of its own folder."""
    file = PartnerFile(name=folder.name, data=folder)
    run = Settings.parse({"data": folder, **settings})
    own = read_own_images(file, classes, source_of(run), run.disclosure)
    return split_own_images(own, file.name, split_options(run), True, keeps_test)[0]


def paths(federation, split):
    return [path for site in federation.sites for path in getattr(site, split).paths]


def sizes(federation):
    return {s.name: (len(s.train), len(s.validation), len(s.test)) for s in federation.sites}


def uses(federation):
    """Return the splits in which each site has images, and the number of those."""
    return {
        name: (*(split for split, size in zip(SPLITS, counts, strict=True) if size), sum(counts))
        for name, counts in sizes(federation).items()
    }


def rows(catalogue):
    """Return each image's file name, class, site and split, in the catalogue's order."""
    return [
        (path.name, catalogue.classes[label], site, catalogue.splits.get(path))
        for site, images in (catalogue.sites or {None: catalogue.images}).items()
        for path, label in zip(images.paths, images.labels, strict=True)
    ]


def open_image(path, wanted_side=None):
    return with_frames(path, lambda image: image, 0, wanted_side)[0]
