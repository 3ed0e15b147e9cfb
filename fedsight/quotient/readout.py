"""The read-outs: how the server builds a classifier from the summaries, and how a site uses it.

- `prototype` picks the class whose mean profile has the highest cosine with an image's.
- `moments` is one linear discriminant on the profiles.
- `transport` is a linear discriminant in each encoder's own space. The moments of the sites that
  have another encoder are carried there through the anchors.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fedsight.arrays import Arrays, Integers, Matrix, Vector
from fedsight.errors import InputError
from fedsight.quotient.anchors import CentredSpace, profile_map
from fedsight.quotient.geometry import pool_profiles
from fedsight.quotient.linalg import pack_symmetric, unit_rows, unpack_symmetric
from fedsight.quotient.moments import Moments, scores
from fedsight.quotient.options import Readout
from fedsight.quotient.summary import Summary, class_means, present

# Maps (n, d) embeddings to (n, C) scores.
Scorer = Callable[[Matrix], Matrix]

# Turns cosines into confidences. It changes no decision, and it is not calibrated.
TEMPERATURE = 0.05

# An encoder is known by where it puts the first anchors. Unlike a hash of its weights, that
# covers the preprocessing too, works for any model, and survives a change of device or precision.
_SIGNATURE_ANCHORS = 16
_SAME_SPACE_COSINE = 0.98
# Above 0, so that a class which only other encoders hold is still predicted.
_LEAST_TRANSPORT_WEIGHT = 0.02


def fit_readout(summaries: Sequence[Summary], readout: Readout) -> Arrays:
    """Return the arrays that `QuotientClassifier` reads."""
    match readout:
        case "none":
            return {}
        case "prototype":
            sums, counts = pool_profiles(summaries)
            return {"profiles": sums / counts.clip(min=1)[:, None]}
        case "moments":
            pooled = Moments.total(summary.anchor_moments() for summary in summaries)
            return {"discriminant": pooled.discriminant()}
        case "transport":
            return fit_transport(summaries)


@dataclass(frozen=True)
class LinearReadout:
    """The form that every read-out takes under one encoder, which can therefore be exported.

    The scores of an embedding f are unit(unit(f) @ projection − origin) @ weights + biases. A class
    that is never predicted has a bias of −∞. No `projection` stands for the identity.
    """

    projection: Matrix | None
    origin: Vector
    weights: Matrix
    biases: Vector

    @classmethod
    def of(cls, model: Mapping[str, NDArray[Any]], anchor_embeddings: Matrix) -> Self:
        """Fit the federation's model to the encoder that gave these embeddings of the anchors."""
        if "profiles" in model:
            profiles = model["profiles"]
            _require_anchors(anchor_embeddings, profiles.shape[1])
            return cls(
                profile_map(anchor_embeddings),
                np.zeros(profiles.shape[1]),
                unit_rows(profiles).T / TEMPERATURE,
                np.where(profiles.any(axis=1), 0, -np.inf),
            )

        space = CentredSpace(anchor_embeddings)
        if "discriminant" in model:
            weights, biases = model["discriminant"][:-1], model["discriminant"][-1]
            _require_anchors(anchor_embeddings, len(weights))
            weights = space.profile_map @ weights
        elif "pooled_sums" in model:
            _require_anchors(anchor_embeddings, model["pooled_sums"].shape[1])
            discriminant = discriminant_for(space.anchors, dict(model))
            weights, biases = discriminant[:-1], discriminant[-1]
        else:
            raise InputError('The read-out "none" makes no classifier. Run with another read-out.')
        return cls(None, unit_rows(anchor_embeddings).mean(axis=0), weights, biases)

    def __call__(self, embeddings: Matrix) -> Matrix:
        """Return (n, C) scores for (n, d) embeddings."""
        points = unit_rows(embeddings)
        if self.projection is not None:
            points = points @ self.projection
        result: Matrix = unit_rows(points - self.origin) @ self.weights + self.biases
        return result


class QuotientClassifier:
    """The federation's classifier for one encoder, which need not have taken part.

    Parameters
    ----------
    model
        The arrays that `QuotientOneShot` delivers, by name.
    anchor_embeddings : (m, d)
        This encoder's embeddings of the anchors, in the federation's order.
    """

    def __init__(self, model: Mapping[str, NDArray[Any]], anchor_embeddings: Matrix) -> None:
        self._width = np.shape(anchor_embeddings)[-1]
        self._require_embeddings(anchor_embeddings)
        self._score = LinearReadout.of(model, anchor_embeddings)

    def __call__(self, embeddings: Matrix) -> Matrix:
        """Return (n, C) confidences for (n, d) embeddings. They are not calibrated."""
        self._require_embeddings(embeddings)
        confidences: Matrix = softmax(self._score(embeddings), axis=1)
        return confidences

    def _require_embeddings(self, embeddings: Matrix) -> None:
        if np.shape(embeddings)[1:] != (self._width,) or not np.isfinite(embeddings).all():
            raise InputError(
                f"Embeddings must be finite, with shape (n, {self._width}) like the anchors'. "
                f"These have shape {np.shape(embeddings)}."
            )


def _require_anchors(anchor_embeddings: Matrix, expected: int) -> None:
    if len(anchor_embeddings) != expected:
        raise InputError(
            f"The model was built on {expected} anchors, not {len(anchor_embeddings)}. "
            "Embed the federation's own anchors."
        )


# The read-out `transport`.


def fit_transport(summaries: Sequence[Summary]) -> Arrays:
    """Return each encoder's discriminant, and pooled moments for an encoder that comes later."""
    everyone = _transported(summaries)
    model = {
        "pooled_counts": everyone.counts,
        "pooled_sums": everyone.sums,
        "pooled_squares": pack_symmetric(everyone.squares),
    }
    for index, (anchors, moments) in enumerate(moments_by_space(summaries)):
        model[f"signature_{index}"] = anchors[:_SIGNATURE_ANCHORS]
        model[f"discriminant_{index}"] = moments.discriminant()
    return model


def moments_by_space(summaries: Sequence[Summary]) -> Iterator[tuple[Matrix, Moments]]:
    """Yield each encoder's centred anchors, and the moments of all the sites in its space."""
    everyone = _transported(summaries)
    for members in group_by_space(summaries):
        anchors = present(summaries[members[0]].own_anchors).astype(np.float64)
        moments = Moments.total(summaries[member].own_moments() for member in members)
        if len(members) < len(summaries):
            others = everyone - _transported(summaries[member] for member in members)
            moments += others.mapped(anchors)
        yield anchors, moments


def _transported(summaries: Iterable[Summary]) -> Moments:
    return Moments.total(
        site.anchor_moments() * _transport_weight(float(present(site.coverage)))
        for site in summaries
    )


def _transport_weight(coverage: float) -> float:
    """Return the weight of an image that reaches another encoder through the anchors."""
    # Steep, because on validation images unrelated anchors (0.5 to 0.65) did best at about 0.1.
    return max(float(np.clip(coverage, 0, 1)) ** 4, _LEAST_TRANSPORT_WEIGHT)


def group_by_space(summaries: Sequence[Summary]) -> list[list[int]]:
    """Return the positions of the sites that share each encoder."""
    anchors = [present(summary.own_anchors) for summary in summaries]
    groups: list[list[int]] = []
    for position, own in enumerate(anchors):
        for group in groups:
            if _same_space(own, anchors[group[0]][:_SIGNATURE_ANCHORS]):
                group.append(position)
                break
        else:
            groups.append([position])
    return groups


def _same_space(anchors: Matrix, signature: Matrix) -> bool:
    """Tell whether an encoder's centred anchors are those of which this is the signature."""
    own = anchors[:_SIGNATURE_ANCHORS]
    return own.shape == signature.shape and np.vecdot(own, signature).mean() > _SAME_SPACE_COSINE


def space_of(anchors: Matrix, model: Arrays) -> int | None:
    """Return the model's number for the encoder that has these centred anchors, if it knows it."""
    for name, signature in model.items():
        if name.startswith("signature_") and _same_space(anchors, signature):
            return int(name.removeprefix("signature_"))
    return None


def discriminant_for(anchors: Matrix, model: Arrays) -> Matrix:
    """Return the discriminant of the encoder that has these centred anchors, known or new."""
    if (index := space_of(anchors, model)) is not None:
        return model[f"discriminant_{index}"]
    squares = unpack_symmetric(model["pooled_squares"], len(anchors))
    pooled = Moments(model["pooled_counts"], model["pooled_sums"], squares)
    return pooled.mapped(anchors).discriminant()


# Classifiers that need no federation, to compare with.


def own_prototypes(embeddings: Matrix, labels: Integers, num_classes: int) -> Scorer:
    """Return the classifier of a site that has only its own class means."""
    return partial(prototype_scores, prototypes=class_means(embeddings, labels, num_classes))


def own_discriminant(
    embeddings: Matrix, labels: Integers, anchor_embeddings: Matrix, num_classes: int
) -> Scorer:
    """Return the discriminant of images that are all in one place, under one encoder."""
    space = CentredSpace(anchor_embeddings)
    discriminant = Moments.of(space.place(embeddings), labels, num_classes).discriminant()
    return lambda points: scores(space.place(points), discriminant)


def prototype_scores(points: Matrix, prototypes: Matrix) -> Matrix:
    """Return (n, C) scores by cosine, and −∞ for a class whose prototype is all zeros."""
    similarities = unit_rows(points) @ unit_rows(prototypes).T
    similarities[:, ~prototypes.any(axis=1)] = -np.inf
    return similarities / TEMPERATURE
