"""The private page of `fedsight check`: how each site's images look, and some of each class."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import numpy as np

from fedsight.core.errors import InputError
from fedsight.core.files import explaining_write_errors, write_whole
from fedsight.datasets.checking import Survey
from fedsight.datasets.images.inspection import Look, measure_scale
from fedsight.report.pictures import data_uri, thumbnail
from fedsight.report.rendering import filled

T = TypeVar("T")

_TITLE = "The images by site and class"
# Even pictures of noise then keep the page under 15 MB.
_SIDE, _MOST_PICTURES, _MOST_SITES = 96, 1000, 200
_FEWEST_IN_A_SHEET, _MOST_IN_A_SHEET = 2, 9
_SWATCHES = 12
_LUMA = np.array([0.299, 0.587, 0.114])


class SiteLook(NamedTuple):
    """A site's image sizes as (width, height), and its images' mean colours, from 0 to 255.

    The `commonest` size comes with its number of images. `brightness` is at the 5th, 50th and 95th
    percentile, and the `swatches` run from dark to light.
    """

    images: int
    commonest: tuple[tuple[int, int], int]
    smallest: tuple[int, int]
    largest: tuple[int, int]
    brightness: list[float]
    colour: list[int]
    swatches: list[str]

    @classmethod
    def of(cls, looks: Sequence[Look]) -> Self:
        """Describe all of a site's images."""
        sizes = Counter((look.width, look.area // look.width) for look in looks)
        colours = np.array(sorted(map(_colour, looks), key=_LUMA.dot))
        return cls(
            len(looks),
            sizes.most_common(1)[0],
            min(sizes, key=math.prod),
            max(sizes, key=math.prod),
            np.percentile(colours @ _LUMA, (5, 50, 95)).tolist(),
            colours.mean(axis=0).round().astype(int).tolist(),
            [
                own.round().astype(np.uint8).tobytes().hex()
                for own in _spread([*colours], _SWATCHES)
            ],
        )


class Sheet(NamedTuple):
    """Some of a site's images of one class, each as its file's name and its picture."""

    site: str
    images: int
    pictures: list[tuple[str, str]]


def require_free(target: Path) -> None:
    """Refuse a place where the page cannot go, or would replace anything but an earlier one."""
    with explaining_write_errors(target):
        is_free = target.parent.is_dir() and not target.exists()
        if target.is_file():
            with target.open("rb") as file:
                is_free = f"<title>fedsight: {_TITLE}</title>".encode() in file.read(1000)
    if not is_free:
        raise InputError(f"Cannot create {target}. Name a new file, in a folder that exists.")


def write(survey: Survey, target: Path) -> None:
    """Write the page, which only this user can read."""
    paths: dict[str, list[Path]] = {}
    for entry in survey.readable.entries:
        paths.setdefault(entry.site, []).append(entry.path)
    largest = sorted(paths, key=lambda site: -len(paths[site]))[:_MOST_SITES]
    sites = {site: SiteLook.of([survey.looks[p] for p in paths[site]]) for site in sorted(largest)}
    # As in a run, a site's deep images share a scale, so that a dark one stays dark.
    scales = {site: measure_scale(paths[site]) for site in sites}

    by_class = survey.by_class()
    cells = ((name, site) for name, own in by_class.items() for site in own if site in sites)
    shown = list(islice(cells, _MOST_PICTURES // _FEWEST_IN_A_SHEET))
    count = min(_MOST_PICTURES // max(len(shown), 1), _MOST_IN_A_SHEET)
    sheets: dict[str, list[Sheet]] = {}
    for name, site in shown:
        own = sorted(by_class[name][site], key=lambda path: _LUMA @ _colour(survey.looks[path]))
        pictures = [
            (path.name, data_uri(thumbnail(path, _SIDE, scales[site])))
            for path in _spread(own, count)
        ]
        sheets.setdefault(name, []).append(Sheet(site, len(own), pictures))

    page = filled(
        "contact-sheets.html.md",
        title=_TITLE,
        warnings=survey.one_site_warnings(),
        sites=sites,
        more_sites=len(paths) - len(sites),
        sheets=sheets,
        more_sheets=sum(map(len, by_class.values())) - len(shown),
    )
    with explaining_write_errors(target):
        write_whole(target, page.encode(), private=True)


def _colour(look: Look) -> list[float]:
    mean: list[float] = np.frombuffer(look.colours, np.uint8).reshape(-1, 3).mean(axis=0).tolist()
    return mean


def _spread(items: Sequence[T], most: int) -> list[T]:
    """Take the first and the last, and others at even steps between them."""
    steps = np.linspace(0, len(items) - 1, min(most, len(items)))
    return [items[position] for position in steps.round().astype(int)]
