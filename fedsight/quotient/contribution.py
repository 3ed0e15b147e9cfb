"""A site's summary with the fingerprints that say what it was made from."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedsight.arrays import Arrays, Integers, Matrix
from fedsight.config import DEFAULT_DELTA, QuotientSettings, Readout
from fedsight.errors import InputError
from fedsight.quotient.privacy import NOISED_SUMS, add_noise, gaussian_sigma, unit_profile_sums
from fedsight.quotient.summary import present, summarise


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
        return NOISED_SUMS in self.arrays


@dataclass(frozen=True)
class Disclosure:
    """A site's limits on what it sends: noise if `epsilon` is set, or else no small class."""

    epsilon: float | None = None
    delta: float = DEFAULT_DELTA
    min_class_images: int = 1

    @classmethod
    def of(cls, settings: QuotientSettings) -> Self:
        """Return the limits that a run's settings ask for."""
        return cls(settings.epsilon, settings.delta, settings.min_class_images)

    def check(self, readout: Readout) -> None:
        """Refuse limits that cannot be kept."""
        if self.epsilon is None:
            return
        if not (0 < self.epsilon < np.inf and 0 < self.delta < 1):
            raise InputError("epsilon must be above 0, and delta between 0 and 1.")
        if readout != "prototype":
            raise InputError(
                f'epsilon protects only the "prototype" read-out, and this run uses "{readout}". '
                "Set the read-out to prototype."
            )
        if self.min_class_images > 1:
            raise InputError(
                "Withholding small classes would break the guarantee of epsilon, since one image "
                "could then add a whole class. Set only one of the two."
            )


def fingerprint(items: Iterable[str]) -> str:
    """Return a short hash of a list, which its order changes."""
    return hashlib.sha256(json.dumps(list(items)).encode()).hexdigest()[:16]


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
    """Make all that a site sends."""
    disclosure.check(readout)
    _check_inputs(embeddings, labels, None if readout == "none" else anchor_embeddings, classes)
    if readout != "none" and anchor_embeddings is None:
        raise InputError(f'The read-out "{readout}" needs the embeddings of the anchors.')

    terms = fingerprint(classes), fingerprint([] if readout == "none" else [anchors_id])
    used = [embeddings] if readout == "none" else [embeddings, present(anchor_embeddings)]
    if not all(np.isfinite(array).all() for array in used):
        if disclosure.epsilon is not None:
            raise InputError("The embeddings hold NaN or infinity. Check the encoder.")
        # Unlike an exception, this lets the server refuse the site by name and go on.
        return Contribution(*terms, {"embeddings": np.array(np.nan, np.float32)})

    if disclosure.epsilon is not None:
        sums = unit_profile_sums(embeddings, labels, present(anchor_embeddings), len(classes))
        sigma = gaussian_sigma(disclosure.epsilon, disclosure.delta)
        return Contribution(*terms, {NOISED_SUMS: add_noise(sums, sigma)}, sigma)
    shared = np.bincount(labels)[labels] >= disclosure.min_class_images
    summary = summarise(
        embeddings[shared], labels[shared], anchor_embeddings, len(classes), rank, readout
    )
    return Contribution(*terms, summary.arrays())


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
