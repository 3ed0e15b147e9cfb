"""How versions up to 0.2 split the images: by their positions. Nothing here may change."""

from collections.abc import Sequence
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedsight.core.names import Split
from fedsight.core.seeds import derive_generator
from fedsight.datasets.catalogue import Catalogue, ImageSet, Indices
from fedsight.datasets.images.decoding import content_digest
from fedsight.datasets.partition import Draws, sample_in_proportion


class DrawsByOrder(Draws):
    """The draws with which a stored run or sweep resumes."""

    def grouped(self, catalogue: Catalogue) -> Catalogue:
        """Leave copies apart."""
        return catalogue

    def identify(self, catalogue: Catalogue) -> str:
        """Return a hash that the groups' names do not change."""
        return catalogue.identify()

    def sample(
        self, images: ImageSet, fraction: float, split: Split, site: str, least: int = 1
    ) -> NDArray[np.bool_]:
        """Mark the images of ⌊fraction · n⌋ of a site's groups, in the classes' proportions."""
        labels, group_of = _label_groups(images)
        generator = derive_generator(self.seed, split, site)
        return np.isin(group_of, sample_in_proportion(labels, fraction, generator))

    def partition(
        self, images: ImageSet, classes: Sequence[str], num_sites: int, alpha: float
    ) -> list[ImageSet]:
        """Divide each class's groups among the sites in proportions drawn from Dirichlet(alpha)."""
        labels, group_of = _label_groups(images)
        generator = derive_generator(self.seed, "deal")
        site_of: Indices = np.empty(len(labels), dtype=np.int64)
        for label in np.unique(labels):
            members = generator.permutation(np.flatnonzero(labels == label))
            shares = generator.dirichlet(np.full(num_sites, alpha))
            ends = np.round(np.cumsum(shares) * len(members))
            site_of[members] = np.searchsorted(ends, np.arange(len(members)), side="right")
        return [images.where(site_of[group_of] == site) for site in range(num_sites)]

    def anchors(self, candidates: Sequence[Path], count: int, test: ImageSet) -> tuple[Path, ...]:
        """Draw the anchors from the files whose bytes no test image has."""
        tested = {content_digest(path) for path in test.paths}
        order = derive_generator(self.seed, "anchors").permutation(len(candidates))
        shuffled = (candidates[index] for index in order)
        return tuple(islice((p for p in shuffled if content_digest(p) not in tested), count))


def _label_groups(images: ImageSet) -> tuple[Indices, Indices]:
    """Return each group's rarest label, and for each image the position of its group."""
    rarest_first = np.lexsort((np.bincount(images.labels)[images.labels], images.groups))
    ids, starts = np.unique(images.groups[rarest_first], return_index=True)
    leaders = rarest_first[starts]
    ordered = np.sort(leaders)
    leader_of_image = leaders[np.searchsorted(ids, images.groups)]
    return images.labels[ordered], np.searchsorted(ordered, leader_of_image)
