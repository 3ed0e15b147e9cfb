"""FedQ at a site: the one message that it sends.

`summarise` is the mathematics. `contribute` checks the inputs, applies the site's limits, and adds
fingerprints of the class list and the anchors.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.linalg

from fedsight.algorithms.fedq.anchors import (
    CentredSpace,
    coefficient_map,
    coverage,
    profile_map,
    signature,
)
from fedsight.algorithms.fedq.compression import CompactMoments, quantise
from fedsight.algorithms.fedq.options import Disclosure, Readout
from fedsight.algorithms.fedq.privacy import (
    NOISED_MIXES,
    NOISED_PROFILES,
    add_noise,
    gaussian_sigma,
    unit_mix_sums,
)
from fedsight.algorithms.linalg import pack_symmetric, unit_rows
from fedsight.algorithms.moments import Moments, class_sums
from fedsight.core.arrays import Arrays, Integers, Matrix, Vector
from fedsight.core.errors import InputError


@dataclass(frozen=True)
class Summary:
    """What a site discloses. Rows are zero for a class of which it has no image.

    No rotation of the site's embedding space changes any of it but what only `transport` sends.

    Attributes
    ----------
    counts : (C,)
    eigenvalues, eigenvectors : (r,) and (C, r)
        The top eigenpairs of the Gram matrix of the unit class means.
    profiles, coverage : (C, m) and a scalar
        Each class's mean anchor profile, and how well the anchors cover the site's images.
        Sent for every read-out but `none`.
    profile_squares : a scalar
        For `prototype`: the sum of the profiles' squared lengths.
    anchor_sums, anchor_axes, anchor_rest : (C, m), (k, m) and a scalar
        The `CompactMoments` of the centred profiles φ for `moments`, or of the mixes c for
        `transport`. The scalar is their diagonal.
    own_means, own_steps, own_axes, own_rest : (C, d) in 8 bits, (C,), (k, d) in 16, and a scalar
        For `transport`: the `CompactMoments` in the encoder's own centred space.
    signature, origin, anchor_kernel : (4, d), (d,) and a packed (m + 1, m + 1)
        For `transport`: what identifies the encoder; the point on which its space is centred, in
        that space's unit; and the inner products of the anchors and that point.
    """

    counts: Integers
    eigenvalues: Vector
    eigenvectors: Matrix
    profiles: Matrix | None = None
    coverage: Vector | None = None
    profile_squares: Vector | None = None
    anchor_sums: Matrix | None = None
    anchor_axes: Matrix | None = None
    anchor_rest: Vector | None = None
    own_means: Matrix | None = None
    own_steps: Vector | None = None
    own_axes: Matrix | None = None
    own_rest: Vector | None = None
    signature: Matrix | None = None
    origin: Vector | None = None
    anchor_kernel: Vector | None = None

    def arrays(self) -> Arrays:
        """Return the arrays that are sent, by name."""
        return {name: array for name, array in vars(self).items() if array is not None}

    @property
    def held(self) -> Integers:
        """The classes of which the site has an image."""
        return np.flatnonzero(self.counts)

    def profile_sums(self, classes: slice = slice(None)) -> Matrix:
        """Return the sum of the profiles of each class's images."""
        return self.counts[classes, None].astype(np.float64) * present(self.profiles)[classes]

    def scatter(self) -> Vector:
        """Return the sums of squares between the classes and within them, in anchor coordinates."""
        if self.anchor_sums is not None:
            sums, squares = self.anchor_sums, np.trace(self.anchor_moments().squares)
        else:
            sums, squares = self.profile_sums(), float(present(self.profile_squares))
        of_classes = np.sum(sums**2 / self.counts.clip(min=1)[:, None])
        of_mean = np.sum(sums.sum(axis=0) ** 2) / self.counts.sum()
        return np.array([of_classes - of_mean, squares - of_classes])

    def anchor_moments(self) -> Moments:
        """Return the moments in anchor coordinates."""
        means = present(self.anchor_sums) / self.counts.clip(min=1)[:, None]
        return self._compact(means, self.anchor_axes, self.anchor_rest).expanded()

    def own_moments(self) -> CompactMoments:
        """Return the moments in the encoder's own space."""
        means = present(self.own_means) * present(self.own_steps)[:, None]
        return self._compact(means, self.own_axes, self.own_rest)

    def _compact(self, means: Matrix, axes: Matrix | None, rest: Vector | None) -> CompactMoments:
        parts = self.counts, means, present(axes), np.full(means.shape[1], present(rest))
        return CompactMoments(*(part.astype(np.float64) for part in parts))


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
    if readout == "prototype":
        profiles = unit_rows(embeddings) @ profile_map(anchors)
        arrays["profile_squares"] = np.array(np.sum(profiles**2))
    if readout in ("moments", "transport"):
        space = CentredSpace(anchors)
        points = space.place(embeddings)
    if readout == "moments":
        arrays |= _anchor_arrays(CompactMoments.of(points @ space.profile_map, labels, num_classes))
    own = {}
    if readout == "transport":
        own = transport_arrays(CompactMoments.of(points, labels, num_classes), space.anchors)
        arrays["origin"] = space.origin / space.radius
        with_origin = np.vstack([space.anchors, arrays["origin"]])
        arrays["anchor_kernel"] = pack_symmetric(with_origin @ with_origin.T)
    return Summary(counts.astype(np.int32), **_in_32_bits(arrays), **own)


def _anchor_arrays(moments: CompactMoments) -> Arrays:
    rest = np.array(moments.diagonal.mean())
    return _in_32_bits(
        {"anchor_sums": moments.sums, "anchor_axes": moments.axes, "anchor_rest": rest}
    )


def transport_arrays(own: CompactMoments, anchors: Matrix) -> Arrays:
    """Return what `transport` sends of the moments in a space with these centred anchors."""
    codes, steps = quantise(own.means)
    rest = np.array(own.diagonal.mean())
    exact = {"own_steps": steps, "own_rest": rest, "signature": signature(anchors)}
    rounded = {"own_means": codes, "own_axes": own.axes.astype(np.float16, order="C")}
    return _anchor_arrays(own.mapped(coefficient_map(anchors))) | _in_32_bits(exact) | rounded


def _in_32_bits(arrays: Arrays) -> Arrays:
    return {name: array.astype(np.float32, order="C") for name, array in arrays.items()}


def class_means(embeddings: Matrix, labels: Integers, num_classes: int) -> Matrix:
    """Return the (C, d) means of the unit embeddings, with zeros for an absent class."""
    counts = np.bincount(labels, minlength=num_classes)
    sums = class_sums(unit_rows(embeddings), labels, num_classes)
    return sums / np.maximum(counts, 1.0)[:, None]


def present(array: Matrix | None) -> Matrix:
    """Return an array that the read-out in use calls for."""
    if array is None:
        raise ValueError("The summary was made for another read-out.")
    return array


@dataclass(frozen=True)
class Contribution:
    """The arrays of a `Summary` or, under differential privacy, only the noised class sums.

    `noise_scale` is the noise's σ, which follows from ε and δ and says nothing of the images.
    """

    classes_id: str
    anchors_id: str
    arrays: Arrays
    noise_scale: float = 0.0

    @property
    def is_noised(self) -> bool:
        """Whether the site sent noised sums."""
        return bool(self.arrays.keys() & {NOISED_MIXES, NOISED_PROFILES})


def contribute(
    embeddings: Matrix,
    labels: Integers,
    anchor_embeddings: Matrix | None,
    *,
    classes: Sequence[str],
    anchors_id: str,
    rank: int,
    readout: Readout,
    disclosure: Disclosure,
) -> Contribution:
    """Return all that a site sends, within its limits."""
    disclosure.check(readout)
    _check_inputs(embeddings, labels, None if readout == "none" else anchor_embeddings, classes)
    if readout != "none" and anchor_embeddings is None:
        raise InputError(f'The read-out "{readout}" needs the embeddings of the anchors.')

    ids = fingerprint(classes), fingerprint([] if readout == "none" else [anchors_id])
    used = [embeddings] if readout == "none" else [embeddings, present(anchor_embeddings)]
    if not all(np.isfinite(array).all() for array in used):
        if disclosure.epsilon is not None:
            raise InputError("The embeddings hold NaN or infinity. Check the encoder.")
        # Unlike an exception, this lets the server refuse the site by name and go on.
        return Contribution(*ids, {"embeddings": np.array(np.nan, np.float32)})

    if disclosure.epsilon is not None:
        sums = unit_mix_sums(embeddings, labels, present(anchor_embeddings), len(classes))
        sigma = gaussian_sigma(disclosure.epsilon, disclosure.delta)
        return Contribution(*ids, {NOISED_MIXES: add_noise(sums, sigma)}, sigma)
    shared = disclosure.allows(labels)
    summary = summarise(
        embeddings[shared], labels[shared], anchor_embeddings, len(classes), rank, readout
    )
    return Contribution(*ids, summary.arrays())


def fingerprint(items: Iterable[str]) -> str:
    """Return a short hash of a list, which its order changes."""
    return hashlib.sha256(json.dumps(list(items)).encode()).hexdigest()[:16]


def _check_inputs(
    embeddings: Matrix, labels: Integers, anchors: Matrix | None, classes: Sequence[str]
) -> None:
    if embeddings.ndim != 2 or labels.shape != (len(embeddings),):
        raise InputError(
            f"The embeddings have shape {embeddings.shape} and the labels {labels.shape}. "
            "They must be (n, d) and (n,)."
        )
    if labels.dtype.kind not in "iu" or not np.isin(labels, np.arange(len(classes))).all():
        raise InputError(f"Labels must be integers from 0 to {len(classes) - 1}.")
    if anchors is not None and (anchors.shape[1:] != embeddings.shape[1:] or len(anchors) < 2):
        raise InputError(
            f"The anchors' embeddings have shape {anchors.shape}. They must be "
            f"(m, {embeddings.shape[1]}) with m at least 2, from the encoder of the images."
        )
