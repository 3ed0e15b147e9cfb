"""The labels of images that may each have several findings.

They are an (n, F) array, in which 1 says that a finding is present, 0 that it is absent, and
`UNKNOWN` that nobody looked. A finding is two classes: finding f is absent in class 2f, and present
in class 2f + 1. So a head has 2F logits, and an image is in one class of each known finding.
"""

from collections.abc import Iterable, Sequence
from itertools import compress

from fedsight.core.arrays import Integers, Mask

UNKNOWN = -1
NO_FINDING = "No Finding"


def memberships(labels: Integers) -> Mask:
    """Mark each image's classes, as (n, 2F).

    >>> memberships(np.array([[1, UNKNOWN, 0]])).astype(int).tolist()
    [[0, 1, 0, 0, 1, 0]]
    """
    members: Mask = labels[:, :, None] == (0, 1)
    return members.reshape(len(labels), 2 * labels.shape[1])


def rarer_sizes(labels: Integers) -> Integers:
    """Count the images that have each finding or those that lack it, whichever are fewer."""
    sizes: Integers = memberships(labels).sum(axis=0).reshape(-1, 2).min(axis=1)
    return sizes


def classes_of(finding: int) -> slice:
    """Return the positions of a finding's two classes."""
    return slice(2 * finding, 2 * finding + 2)


def present_in(row: Iterable[int], names: Sequence[str]) -> list[str]:
    """Return the names of one image's findings."""
    return list(compress(names, (label == 1 for label in row)))


def in_one_cell(present: Iterable[str]) -> str:
    """Write an image's findings as `--label-separator '|'` reads them."""
    return "|".join(present) or NO_FINDING
