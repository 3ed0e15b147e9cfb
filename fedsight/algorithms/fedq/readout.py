"""The read-outs: how the server builds a classifier from the summaries, and how a site uses it.

- `prototype` picks the class whose mean profile has the highest cosine with an image's.
  Under differential privacy it compares mixes of anchors instead: see `privacy`.
- `moments` is one linear discriminant on the profiles.
- `transport` is a linear discriminant in each encoder's own space: see `transport`.

Under one encoder, the model's sums are a `Pooled`, and its classifier is a `LinearReadout`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.special import softmax

from fedsight.algorithms.adaptation import Correction
from fedsight.algorithms.fedq.anchors import CentredSpace, profile_map, same_encoder, signature
from fedsight.algorithms.fedq.compression import CompactMoments
from fedsight.algorithms.fedq.geometry import pool_profiles
from fedsight.algorithms.fedq.options import Readout
from fedsight.algorithms.fedq.privacy import private_map, profiles_as_mixes
from fedsight.algorithms.fedq.summary import Summary
from fedsight.algorithms.fedq.transport import combine, fit_transport
from fedsight.algorithms.linalg import unit_rows
from fedsight.algorithms.moments import Moments
from fedsight.core.arrays import Arrays, Integers, Matrix, Vector
from fedsight.core.errors import InputError

# Maps (n, d) embeddings to (n, C) scores.
Scorer = Callable[[Matrix], Matrix]

# Turns cosines into confidences. It changes no decision, and it is not calibrated.
TEMPERATURE = 0.05

# With fewer classes the origin lies nearer to the common ones, so the means' lengths should differ.
_FEWEST_CLASSES_TO_EVEN = 20
_LEAST_SQUARE = 1e-9
# The start of the names of a site's own head, which takes the place of the model's classifier.
OWN_HEAD = "own_head_"
_PARTS = ("origin", "weights", "biases")


def fit_readout(summaries: Sequence[Summary], readout: Readout) -> Arrays:
    """Return the arrays that `QuotientClassifier` reads."""
    match readout:
        case "none":
            return {}
        case "prototype":
            sums, counts = pool_profiles(summaries)
            return {"profiles": sums / counts.clip(min=1)[:, None], "counts": counts}
        case "moments":
            pooled = Moments.total(summary.anchor_moments() for summary in summaries)
            return {"discriminant": _discriminant(pooled)} | pooled.to_arrays("profile")
        case "transport":
            return fit_transport(summaries)


def _discriminant(moments: Moments) -> Matrix:
    many = np.count_nonzero(moments.counts) >= _FEWEST_CLASSES_TO_EVEN
    return evened(moments.discriminant()) if many else moments.discriminant()


def evened(discriminant: Matrix) -> Matrix:
    """Return the discriminant of classes whose whitened means have more alike lengths.

    A mean's length depends much on how few images it has, and on how they arrived. Each is scaled
    by √(mean length / its length), which is halfway to classifying by the whitened cosine.
    """
    held = np.isfinite(discriminant[-1])
    lengths = np.sqrt(-2 * discriminant[-1, held].clip(max=-_LEAST_SQUARE))
    scales = np.ones(len(held))
    scales[held] = np.sqrt(lengths.mean() / lengths)
    return np.vstack([discriminant[:-1] * scales, discriminant[-1] * scales**2])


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
    def of(cls, model: Mapping[str, NDArray[Any]], anchor_embeddings: Matrix) -> "LinearReadout":
        """Fit the federation's model to the encoder that gave these embeddings of the anchors."""
        model, space = dict(model), CentredSpace(anchor_embeddings)
        _require_own_encoder(model, space)
        if own := cls.stored(model, OWN_HEAD):
            return own
        _require_anchors(model, len(anchor_embeddings))
        if "mixes" in model:
            return cls._of_noised_sums(model, space, profile_map(anchor_embeddings))
        if "profiles" in model:
            return cls.of_prototypes(model["profiles"], profile_map(anchor_embeddings))
        if "discriminant" in model:
            return cls.in_space(space, model["discriminant"], space.profile_map)
        # An app may have kept a model with a finished discriminant for each encoder. It comes
        # straight to `QuotientClassifier`, where no migration can reach it.
        for name, rows in model.items():
            if name.startswith("signature_") and same_encoder(space.anchors[: len(rows)], rows):
                return cls.in_space(space, model[name.replace("signature", "discriminant")])
        return _Transported.of(model, space).readout()

    def folded(self, anchor_embeddings: Matrix) -> Self:
        """Return this as one linear head, since a projection would show what the anchors span.

        The answers are the same. Every image's projection is taken to have the anchors' length.
        """
        if self.projection is None:
            return self
        points = unit_rows(anchor_embeddings)
        origin = points.mean(axis=0) * self.origin.any()  # Only noised sums are centred.
        length = np.linalg.norm(unit_rows(points - origin) @ self.projection, axis=1).mean()
        return type(self)(None, origin, self.projection @ self.weights / (length or 1), self.biases)

    def corrected(self, correction: Correction) -> Self:
        """Return this with a correction that was fitted to its logits and its `place`d points."""
        weights, biases = correction.fold(self.weights, self.biases)
        # A class that neither the federation nor the site has is still never predicted.
        biases[np.isinf(self.biases) & ~weights.any(axis=0)] = -np.inf
        return type(self)(None, self.origin, weights, biases)

    def tensors(self, prefix: str) -> Arrays:
        """Return a head without a projection as a model's tensors."""
        return {prefix + name: getattr(self, name).astype(np.float32, order="C") for name in _PARTS}

    @classmethod
    def stored(cls, model: Arrays, prefix: str) -> Self | None:
        """Undo `tensors`, if the model has that head."""
        names = [prefix + name for name in _PARTS]
        return cls(None, *(model[name] for name in names)) if model.keys() >= {*names} else None

    @classmethod
    def of_prototypes(cls, profiles: Matrix, projection: Matrix | None = None) -> Self:
        """Return the cosine with each class's row of the (C, m) profiles."""
        biases = np.where(profiles.any(axis=1), 0, -np.inf)
        return cls(
            projection, np.zeros(profiles.shape[1]), unit_rows(profiles).T / TEMPERATURE, biases
        )

    @classmethod
    def _of_noised_sums(cls, model: Arrays, space: CentredSpace, to_profiles: Matrix) -> Self:
        """Return the cosine with each class's sum of mixes, to which other sites' profiles add."""
        sums, counts = model["mixes"], model.get("exact_counts")
        if "profiles" in model:
            sums = sums + profiles_as_mixes(model["profiles"], counts, space, to_profiles)
        projection = private_map(space)
        readout = cls.of_prototypes(sums, projection)
        return replace(readout, origin=space.origin @ projection)

    @classmethod
    def in_space(
        cls, space: CentredSpace, discriminant: Matrix, coordinates: Matrix | None = None
    ) -> Self:
        """Return a discriminant on the points of a centred space, or on `points @ coordinates`."""
        weights = discriminant[:-1] if coordinates is None else coordinates @ discriminant[:-1]
        return cls(None, space.origin, weights, discriminant[-1])

    def place(self, embeddings: Matrix) -> Matrix:
        """Return (n, d) embeddings as the weights take them."""
        points = unit_rows(embeddings)
        if self.projection is not None:
            points = points @ self.projection
        return unit_rows(points - self.origin)

    def __call__(self, embeddings: Matrix) -> Matrix:
        """Return (n, C) scores for (n, d) embeddings."""
        result: Matrix = self.place(embeddings) @ self.weights + self.biases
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


def own_head_tensors(space: CentredSpace, head: LinearReadout | None) -> Arrays:
    """Return the tensors that, laid over a model's, give one site's classifier.

    Without a `head` the site keeps the shared classifier, also after an update of the model.
    """
    known_by = {f"{OWN_HEAD}signature": signature(space.anchors).astype(np.float32)}
    return known_by | (head.tensors(OWN_HEAD) if head else {})


def has_own_head(model: Arrays) -> bool:
    """Tell whether a site's `own_head_tensors` are laid over a model."""
    return f"{OWN_HEAD}signature" in model


def has_classifier(model: Arrays) -> bool:
    """Tell whether `LinearReadout.of` can read a model."""
    return bool(model.keys() & {"discriminant", "profiles", "mixes", "pooled_sums"})


def _require_own_encoder(model: Arrays, space: CentredSpace) -> None:
    own = model.get(f"{OWN_HEAD}signature")
    if own is not None and not same_encoder(own, signature(space.anchors)):
        raise InputError(
            "This model was fitted to one site, and works only with that site's encoder. "
            "Name it with --encoder, or give the site's site.toml with --site-file."
        )


def _require_anchors(model: Arrays, given: int) -> None:
    if "discriminant" in model:
        expected = len(model["discriminant"]) - 1
    elif names := model.keys() & {"profiles", "mixes", "pooled_sums"}:
        expected = model[names.pop()].shape[1]
    else:
        raise InputError('The read-out "none" makes no classifier. Run with another read-out.')
    if given != expected:
        raise InputError(
            f"The model was built on {expected} anchors, not {given}. "
            "Embed the federation's own anchors."
        )


# The sums behind a model, from which a site fits a head of its own.


@dataclass(frozen=True)
class Pooled(ABC):
    """The federation's sums as one encoder sees them. `moments` are those that its sites add to."""

    space: CentredSpace
    moments: Moments

    @abstractmethod
    def sent(self, embeddings: Matrix, labels: Integers) -> Moments:
        """Return what a site with these images adds to `moments`."""

    @abstractmethod
    def readout(self) -> LinearReadout:
        """Return the shared classifier, as one linear head."""

    @abstractmethod
    def means(self) -> Matrix:
        """Return the (C, d) class means, among the points that the head's weights take."""


def has_sums(model: Mapping[str, NDArray[Any]]) -> bool:
    """Tell whether `pooled_in` can read a model. One with noise keeps no sums."""
    return bool(model.keys() & {"counts", "profile_sums", "pooled_sums"})


def pooled_in(model: Arrays, anchor_embeddings: Matrix) -> Pooled:
    """Return a model's sums under the encoder that gave these embeddings of the anchors."""
    _require_anchors(model, len(anchor_embeddings))
    space = CentredSpace(anchor_embeddings)
    if "profiles" in model:
        counts, width = model["counts"].astype(np.float64), len(anchor_embeddings)
        moments = Moments(counts, counts[:, None] * model["profiles"], np.zeros((width, width)))
        return _Prototypes(space, moments, profile_map(anchor_embeddings), anchor_embeddings)
    if "profile_sums" in model:
        return _Profiles(space, Moments.from_arrays(model, "profile"))
    return _Transported.of(model, space)


@dataclass(frozen=True)
class _Prototypes(Pooled):
    projection: Matrix
    anchor_embeddings: Matrix

    def sent(self, embeddings: Matrix, labels: Integers) -> Moments:
        return Moments.of(unit_rows(embeddings) @ self.projection, labels, len(self.moments.counts))

    def readout(self) -> LinearReadout:
        held = self.moments.counts[:, None] > 0
        readout = LinearReadout.of_prototypes(self.moments.means * held, self.projection)
        return readout.folded(self.anchor_embeddings)

    def means(self) -> Matrix:
        return self.moments.means @ self.projection.T


class _Profiles(Pooled):
    def sent(self, embeddings: Matrix, labels: Integers) -> Moments:
        profiles = self.space.place(embeddings) @ self.space.profile_map
        return CompactMoments.of(profiles, labels, len(self.moments.counts)).expanded()

    def readout(self) -> LinearReadout:
        discriminant = _discriminant(self.moments)
        return LinearReadout.in_space(self.space, discriminant, self.space.profile_map)

    def means(self) -> Matrix:
        # The transposed map takes a profile to the nearest point that the anchors span.
        return self.moments.means @ self.space.profile_map.T


@dataclass(frozen=True)
class _Transported(Pooled):
    mixes: Moments | None

    @classmethod
    def of(cls, model: Arrays, space: CentredSpace) -> Self:
        for index in count():
            encoder, others = f"encoder_{index}", f"others_{index}"
            if f"{encoder}_signature" not in model:
                break
            if same_encoder(model[f"{encoder}_signature"], signature(space.anchors)):
                mixes = Moments.from_arrays(model, others) if f"{others}_sums" in model else None
                return cls(space, CompactMoments.from_arrays(model, encoder).expanded(), mixes)
        return cls(space, Moments.from_arrays(model, "pooled").mapped(space.anchors), None)

    def sent(self, embeddings: Matrix, labels: Integers) -> Moments:
        points = self.space.place(embeddings)
        return CompactMoments.of(points, labels, len(self.moments.counts)).as_sent().expanded()

    def readout(self) -> LinearReadout:
        return LinearReadout.in_space(self.space, _discriminant(self._combined))

    def means(self) -> Matrix:
        return self._combined.means

    @cached_property
    def _combined(self) -> Moments:
        if self.mixes is None:
            return self.moments
        return combine(self.moments, self.mixes, self.space.anchors)


def own_discriminant(
    embeddings: Matrix, labels: Integers, anchor_embeddings: Matrix, num_classes: int
) -> Scorer:
    """Return the discriminant of images that are all in one place, under one encoder."""
    space = CentredSpace(anchor_embeddings)
    moments = Moments.of(space.place(embeddings), labels, num_classes)
    return LinearReadout.in_space(space, _discriminant(moments))
