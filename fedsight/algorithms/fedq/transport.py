"""The read-out `transport`: a discriminant in each encoder's own space, from a small message.

Sites that share an encoder add up their moments in its space. The other sites' images arrive as
mixes of the anchors. The receiving site turns those into points with its own embeddings of the
anchors, so these never travel.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import scipy.linalg

from fedsight.algorithms.fedq.anchors import TRANSPORT_RIDGE, same_encoder
from fedsight.algorithms.fedq.compression import CompactMoments
from fedsight.algorithms.fedq.summary import Summary, present
from fedsight.algorithms.linalg import cosines, unpack_symmetric
from fedsight.algorithms.moments import Moments
from fedsight.core.arrays import Arrays, Matrix

# What an image counts for once it is transported. The least is above 0, so that a class which only
# other encoders hold is still predicted.
_LEAST_WEIGHT, _MOST_WEIGHT = 0.01, 0.5
# What is known beforehand, that transport keeps a mean's length, counts as this many classes.
_FACTOR_PRIOR = 5


def fit_transport(summaries: Sequence[Summary]) -> Arrays:
    """Return each encoder's own moments and the others' mixes, and all mixes for a new encoder."""
    model = _mixes(summaries).to_arrays("pooled")
    for index, (members, others) in enumerate(_by_encoder(summaries)):
        own = CompactMoments.total([site.own_moments() for site in members])
        model[f"encoder_{index}_signature"] = present(members[0].signature)
        model |= own.to_arrays(f"encoder_{index}")
        if others:
            model |= _mixes(others).to_arrays(f"others_{index}")
    return model


def _by_encoder(summaries: Sequence[Summary]) -> Iterator[tuple[list[Summary], list[Summary]]]:
    """Yield the sites that have each encoder, and those that do not."""
    for group in group_by_encoder(summaries):
        others = [site for position, site in enumerate(summaries) if position not in group]
        yield [summaries[position] for position in group], others


def group_by_encoder(summaries: Sequence[Summary]) -> list[list[int]]:
    """Return the positions of the sites that share each encoder."""
    signatures = [present(summary.signature) for summary in summaries]
    groups: list[list[int]] = []
    for position, own in enumerate(signatures):
        for group in groups:
            if same_encoder(own, signatures[group[0]]):
                group.append(position)
                break
        else:
            groups.append([position])
    return groups


def _mixes(summaries: Iterable[Summary]) -> Moments:
    return Moments.total(
        site.anchor_moments() * _weight(float(present(site.coverage))) for site in summaries
    )


def _weight(coverage: float) -> float:
    """Return the weight of an image that reaches another encoder through the anchors."""
    # Steep, because on validation images unrelated anchors (0.5 to 0.65) did best far lower.
    return max(_MOST_WEIGHT * float(np.clip(coverage, 0, 1)) ** 4, _LEAST_WEIGHT)


def combine(own: Moments, mixes: Moments, anchors: Matrix) -> Moments:
    """Add other encoders' mixes to an encoder's own moments, given its (m, d) centred anchors."""
    return own + mixes.mapped(anchors * length_factor(own, mixes, anchors))


def length_factor(own: Moments, mixes: Moments, anchors: Matrix) -> float:
    """Return the least-squares factor from the transported class means to the encoder's own.

    It is fitted on the classes that both sides hold, and is below 1 as far as the encoders differ.
    """
    carried = mixes.means @ anchors
    weights = own.counts * mixes.counts / (own.counts + mixes.counts).clip(min=_LEAST_WEIGHT)
    if not (square := weights @ np.vecdot(carried, carried)) > 0:
        return 1.0
    fitted = np.clip(weights @ np.vecdot(carried, own.means) / square, 0, 1)
    classes = np.count_nonzero(weights)
    return float((classes * fitted + _FACTOR_PRIOR) / (classes + _FACTOR_PRIOR))


def fused_geometry(summaries: Sequence[Summary]) -> Matrix:
    """Return the (C, C) cosines of the combined class means, averaged over the encoders."""
    total = np.zeros((len(summaries[0].counts),) * 2)
    for members, others in _by_encoder(summaries):
        anchors, origin, sums = _stand_ins(members)
        counts = np.array([site.counts for site in members], np.float64).sum(axis=0)
        fused = Moments(counts, sums, np.zeros((0, 0)))
        if others:
            mixes = _mixes(others)
            carried = mixes.sums @ anchors * length_factor(fused, mixes, anchors)
            fused = replace(fused, counts=counts + mixes.counts, sums=sums + carried)
        # The geometry is that of the embeddings as they are, so the centring is undone.
        means = np.where(fused.counts[:, None] > 0, fused.means + origin, 0)
        total += cosines(means) * len(members) / len(summaries)
    np.fill_diagonal(total, 1)
    return total


def _stand_ins(members: Sequence[Summary]) -> list[Matrix]:
    """Return points with the inner products of an encoder's anchors, origin and class sums.

    The server lacks the anchors E. But it has EEᵀ, and a mix c gives E f = (EEᵀ + λI) c.
    """
    first = members[0]
    count = present(first.anchor_sums).shape[1]
    kernel = unpack_symmetric(present(first.anchor_kernel), count + 1)
    sums = np.sum([site.own_moments().sums for site in members], axis=0)
    mixed = np.sum([present(site.anchor_sums) for site in members], axis=0, dtype=np.float64)
    among_anchors = kernel[:count, :count]
    ridge = TRANSPORT_RIDGE * among_anchors.diagonal().mean()
    across = np.column_stack([mixed @ among_anchors + ridge * mixed, sums @ present(first.origin)])
    values, vectors = scipy.linalg.eigh(np.block([[kernel, across.T], [across, sums @ sums.T]]))
    return np.split(vectors * np.sqrt(values.clip(min=0)), [count, count + 1])
