"""Seeded ways to divide labelled images, which never part a group."""

import numpy as np
from numpy.typing import NDArray

from fedsight.datasets.image_set import ImageSet, Indices


def sample_in_proportion(
    labels: NDArray[np.integer], fraction: float, generator: np.random.Generator
) -> Indices:
    """Return the positions of ⌊fraction · n⌋ labels, in the classes' proportions."""
    count = int(fraction * len(labels))
    by_class = np.lexsort((generator.random(len(labels)), labels))
    # Even steps along the class-sorted list stratify without rounding small classes away.
    steps = (np.arange(count) + generator.random()) * len(labels) / max(count, 1)
    return np.sort(by_class[steps.astype(np.int64)])


def sample_groups(
    images: ImageSet, fraction: float, generator: np.random.Generator
) -> NDArray[np.bool_]:
    """Mark the images of a sample of the groups, in the classes' proportions."""
    labels, group_of = _label_groups(images)
    return np.isin(group_of, sample_in_proportion(labels, fraction, generator))


def split_off(
    images: ImageSet, fraction: float, generator: np.random.Generator
) -> tuple[ImageSet, ImageSet]:
    """Return the rest, and a sample of the groups in the classes' proportions."""
    sampled = sample_groups(images, fraction, generator)
    return images.where(~sampled), images.where(sampled)


def deal_by_dirichlet(
    images: ImageSet, num_sites: int, alpha: float, generator: np.random.Generator
) -> list[ImageSet]:
    """Share each class's groups among the sites in proportions drawn from Dirichlet(alpha).

    A site may receive nothing.
    """
    labels, group_of = _label_groups(images)
    site_of: Indices = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        members = generator.permutation(np.flatnonzero(labels == label))
        shares = generator.dirichlet(np.full(num_sites, alpha))
        ends = np.round(np.cumsum(shares) * len(members))
        site_of[members] = np.searchsorted(ends, np.arange(len(members)), side="right")
    site_of_image = site_of[group_of]
    return [images.where(site_of_image == site) for site in range(num_sites)]


def deal_into_folds(images: ImageSet, count: int, generator: np.random.Generator) -> Indices:
    """Return each image's fold of a cross-validation. A class's groups go to the folds in turn."""
    labels, group_of = _label_groups(images)
    turns: Indices = np.lexsort((generator.random(len(labels)), labels)).argsort()
    return turns[group_of] % count


def _label_groups(images: ImageSet) -> tuple[Indices, Indices]:
    """Return a label for each group, and for each image the position of its group.

    A group counts as its rarest class, which is the one that a split could most easily miss.
    Groups are in the order of the images, so the values of their ids change no draw.
    """
    rarest_first = np.lexsort((np.bincount(images.labels)[images.labels], images.groups))
    ids, starts = np.unique(images.groups[rarest_first], return_index=True)
    leaders = rarest_first[starts]
    ordered = np.sort(leaders)
    leader_of_image = leaders[np.searchsorted(ids, images.groups)]
    return images.labels[ordered], np.searchsorted(ordered, leader_of_image)
