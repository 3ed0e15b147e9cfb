"""The draws of `--split-by order`, which exist only so that stored runs and sweeps can resume.

Versions up to 0.2 drew by the images' positions. Nothing here may change.
"""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsight.core.seeds import derive_generator
from fedsight.datasets.catalogue import ImageSet, Indices
from fedsight.datasets.images.decoding import content_digest


def sample_groups(
    images: ImageSet, fraction: float, seed: int, split: str, site: str
) -> NDArray[np.bool_]:
    """Mark the images of ⌊fraction · n⌋ of a site's groups, in the classes' proportions."""
    labels, group_of = _label_groups(images)
    generator, count = derive_generator(seed, split, site), int(fraction * len(labels))
    by_class = np.lexsort((generator.random(len(labels)), labels))
    steps = (np.arange(count) + generator.random()) * len(labels) / max(count, 1)
    return np.isin(group_of, by_class[steps.astype(np.int64)])


def dirichlet_partition(
    images: ImageSet, num_sites: int, alpha: float, seed: int
) -> list[ImageSet]:
    """Divide each class's groups among the sites in proportions drawn from Dirichlet(alpha)."""
    labels, group_of = _label_groups(images)
    generator = derive_generator(seed, "deal")
    site_of: Indices = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        shares = generator.dirichlet(np.full(num_sites, alpha))
        ends = np.round(np.cumsum(shares) * len(members))
        site_of[members] = np.searchsorted(ends, np.arange(len(members)), side="right")
    return [images.where(site_of[group_of] == site) for site in range(num_sites)]


def anchors(candidates: Sequence[Path], count: int, test: ImageSet, seed: int) -> tuple[Path, ...]:
    """Draw the anchors from the files whose bytes no test image has."""
    tested = {content_digest(path) for path in test.paths}
    order = derive_generator(seed, "anchors").permutation(len(candidates))
    shuffled = (candidates[index] for index in order)
    return tuple(islice((path for path in shuffled if content_digest(path) not in tested), count))


def _label_groups(images: ImageSet) -> tuple[Indices, Indices]:
    """Return each group's rarest label, and for each image the position of its group."""
    rarest_first = np.lexsort((np.bincount(images.labels)[images.labels], images.groups))
    ids, starts = np.unique(images.groups[rarest_first], return_index=True)
    leaders = rarest_first[starts]
    ordered = np.sort(leaders)
    leader_of_image = leaders[np.searchsorted(ids, images.groups)]
    return images.labels[ordered], np.searchsorted(ordered, leader_of_image)
