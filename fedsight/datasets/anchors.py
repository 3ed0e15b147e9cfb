"""Choosing FedQ's anchors: unlabelled images that every site has, and that no test holds."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from fedsight.config import Settings
from fedsight.datasets.image_set import ImageSet
from fedsight.datasets.images.decoding import content_digest
from fedsight.datasets.images.files import images_under, require_folder
from fedsight.datasets.images.inspection import find_unreadable
from fedsight.datasets.partition import Share
from fedsight.errors import InputError
from fedsight.seeds import derive_generator

_FEWEST_ANCHORS = 2
_LARGEST_SHARE_OF_DATA = 0.25


def choose_anchors(
    shares: list[Share], common_test: ImageSet, settings: Settings
) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """Return the anchors if the method has any, and the files of `--anchors` that were skipped."""
    if settings.method != "fedq" or settings.readout == "none":
        return (), ()
    test = ImageSet.join([common_test, *(share.test for share in shares)])
    if settings.anchors:
        return anchors_in_folder(settings.anchors, test, settings)
    return _from_data(ImageSet.join(share.train for share in shares), test, settings), ()


def anchors_in_folder(
    folder: Path, test: ImageSet, settings: Settings
) -> tuple[tuple[Path, ...], tuple[Path, ...]]:
    """Return the anchors that are drawn from a folder, and its files that were skipped."""
    require_folder(folder, "--anchors")
    files = list(images_under(folder))
    skipped = find_unreadable(files) if settings.skip_unreadable else {}
    files = [path for path in files if path not in skipped]
    anchors = _draw(files, settings.anchor_count, test, settings.seed)
    if len(anchors) < _FEWEST_ANCHORS:
        raise InputError(
            f"{folder} holds fewer than {_FEWEST_ANCHORS} images that are not test "
            "images. Point --anchors at unlabelled images like the sites' own, or leave it out."
        )
    return anchors, tuple(skipped)


def _from_data(candidates: ImageSet, test: ImageSet, settings: Settings) -> tuple[Path, ...]:
    """Return some of the candidates, leaving three quarters of them to the sites."""
    count = min(settings.anchor_count, int(_LARGEST_SHARE_OF_DATA * len(candidates)))
    anchors = _draw(candidates.paths, count, test, settings.seed)
    if len(anchors) < _FEWEST_ANCHORS:
        raise InputError(
            f"{len(candidates)} training images leave too few that differ from the test images "
            "to set anchors aside. Add images, or name a folder with --anchors."
        )
    return anchors


def _draw(candidates: Sequence[Path], count: int, test: ImageSet, seed: int) -> tuple[Path, ...]:
    # Contents are compared, so that a renamed copy of a test image is caught too.
    test_contents = {content_digest(path) for path in test.paths}
    order = derive_generator(seed, "anchors").permutation(len(candidates))
    shuffled = (candidates[index] for index in order)
    allowed = (path for path in shuffled if content_digest(path) not in test_contents)
    return tuple(islice(allowed, count))
