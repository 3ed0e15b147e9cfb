"""The one message that a site sends."""

from dataclasses import dataclass, fields

import numpy as np
import scipy.linalg

from fedsight.arrays import Arrays, Integers, Matrix, Vector
from fedsight.config import Readout
from fedsight.quotient.anchors import CentredSpace, coverage, profile_map
from fedsight.quotient.linalg import pack_symmetric, unit_rows, unpack_symmetric
from fedsight.quotient.low_rank import PairValues
from fedsight.quotient.moments import Moments, class_sums


@dataclass(frozen=True)
class Summary:
    """What a site discloses. Rows are zero for a class of which it has no image.

    No rotation of the site's embedding space changes any of it but the last three arrays.

    Attributes
    ----------
    counts : (C,)
    eigenvalues, eigenvectors : (r,) and (C, r)
        The top eigenpairs of the Gram matrix of the unit class means.
    profiles, coverage : (C, m) and a scalar
        Each class's mean anchor profile, and how well the anchors cover the site's images.
        Sent for every read-out but `none`.
    anchor_sums, anchor_squares : (C, m) and a packed (m, m)
        Moments of the centred profiles φ for `moments`, or of the mixes c for `transport`.
    own_sums, own_squares, own_anchors : (C, d), a packed (d, d) and (m, d)
        For `transport`: the moments, and the anchors, in the encoder's own centred space.
    """

    counts: Integers
    eigenvalues: Vector
    eigenvectors: Matrix
    profiles: Matrix | None = None
    coverage: Vector | None = None
    anchor_sums: Matrix | None = None
    anchor_squares: Vector | None = None
    own_sums: Matrix | None = None
    own_squares: Vector | None = None
    own_anchors: Matrix | None = None

    def arrays(self) -> Arrays:
        """Return the arrays that are sent, by name."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    @property
    def held(self) -> Integers:
        """The classes of which the site has an image."""
        return np.flatnonzero(self.counts)

    def gram(self) -> PairValues:
        """Return the rank-r Gram matrix of the held classes."""
        vectors = self.eigenvectors[self.held].astype(np.float64)
        return PairValues(vectors * self.eigenvalues, vectors)

    def profile_sums(self, classes: slice = slice(None)) -> Matrix:
        """Return the sum of the profiles of each class's images."""
        return self.counts[classes, None].astype(np.float64) * present(self.profiles)[classes]

    def anchor_moments(self) -> Moments:
        """Return the moments in anchor coordinates."""
        return self._moments(present(self.anchor_sums), present(self.anchor_squares))

    def own_moments(self) -> Moments:
        """Return the moments in the encoder's own space."""
        return self._moments(present(self.own_sums), present(self.own_squares))

    def _moments(self, sums: Matrix, squares: Vector) -> Moments:
        unpacked = unpack_symmetric(squares, sums.shape[1])
        return Moments(self.counts.astype(np.float64), sums.astype(np.float64), unpacked)


def present(array: Matrix | None) -> Matrix:
    """Return an array that the read-out in use calls for."""
    if array is None:
        raise ValueError("The summary was made for another read-out.")
    return array


def class_means(embeddings: Matrix, labels: Integers, num_classes: int) -> Matrix:
    """Return the (C, d) means of the unit embeddings, with zeros for an absent class."""
    counts = np.bincount(labels, minlength=num_classes)
    sums = class_sums(unit_rows(embeddings), labels, num_classes)
    return sums / np.maximum(counts, 1.0)[:, None]


def summarise(
    embeddings: Matrix,
    labels: Integers,
    anchor_embeddings: Matrix | None,
    num_classes: int,
    rank: int,
    readout: Readout,
) -> Summary:
    """Reduce a site's (n, d) embeddings, given its (m, d) embeddings of the anchors."""
    counts = np.bincount(labels, minlength=num_classes)
    means = class_means(embeddings, labels, num_classes)
    # The singular vectors of P are the eigenvectors of PPᵀ, which need not be formed.
    vectors, singular_values, _ = scipy.linalg.svd(unit_rows(means), full_matrices=False)
    rank = min(rank, int(np.count_nonzero(counts)))
    arrays = {"eigenvalues": singular_values[:rank] ** 2, "eigenvectors": vectors[:, :rank]}

    if readout != "none":
        anchors = present(anchor_embeddings)
        # φ is linear, so the mean of the profiles is the profile of the mean.
        arrays["profiles"] = means @ profile_map(anchors)
        arrays["coverage"] = np.array(coverage(embeddings, anchors))
    if readout in ("moments", "transport"):
        space = CentredSpace(anchors)
        points = space.place(embeddings)
        to_anchors = space.profile_map if readout == "moments" else space.coefficient_map
        shared = Moments.of(points @ to_anchors, labels, num_classes)
        arrays |= {"anchor_sums": shared.sums, "anchor_squares": pack_symmetric(shared.squares)}
    if readout == "transport":
        own = Moments.of(points, labels, num_classes)
        arrays |= {"own_sums": own.sums, "own_squares": pack_symmetric(own.squares)}
        arrays["own_anchors"] = space.anchors

    compact = {name: array.astype(np.float32, order="C") for name, array in arrays.items()}
    return Summary(counts.astype(np.int32), **compact)
