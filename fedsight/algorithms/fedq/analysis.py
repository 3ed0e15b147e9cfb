"""Using a geometry of the classes without a classifier, and comparing two encoders' geometries."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import scipy.stats
from scipy.cluster import hierarchy

from fedsight.algorithms.fedq.geometry import FEWEST_CLASSES
from fedsight.algorithms.fedq.options import DEFAULT_RANK
from fedsight.algorithms.linalg import off_diagonal, unit_rows
from fedsight.core.arrays import Integers, Matrix
from fedsight.core.errors import InputError


def nearest_classes(geometry: Matrix, count: int = 5) -> Integers:
    """Return the (C, count) other classes that are most like each class, nearest first.

    >>> geometry = np.array([[1, 0.2, 0.7], [0.2, 1, 0.1], [0.7, 0.1, 1]])
    >>> nearest_classes(geometry, count=1).tolist()
    [[2], [0], [0]]
    """
    _require_count(count)
    others = np.where(np.eye(len(geometry), dtype=bool), -np.inf, geometry)
    return np.argsort(-others, axis=1, kind="stable")[:, : min(count, len(geometry) - 1)]


def transfer_labels(geometry: Matrix, known: Mapping[int, str], count: int = 1) -> list[str]:
    """Give every class a label that only some have, by a vote of its nearest labelled classes.

    A class that has a label keeps it, and a tie goes to the nearer class.

    >>> geometry = np.array([[1, 0.2, 0.7], [0.2, 1, 0.1], [0.7, 0.1, 1]])
    >>> transfer_labels(geometry, {0: "animal", 1: "vehicle"})
    ['animal', 'vehicle', 'animal']
    """
    _require_count(count)
    if not known or not all(0 <= index < len(geometry) for index in known):
        raise InputError(f"Label at least one class, by its number from 0 to {len(geometry) - 1}.")
    labelled = np.array(sorted(known))
    voters = labelled[np.argsort(-geometry[:, labelled], axis=1, kind="stable")[:, :count]]
    votes = [Counter(known[voter] for voter in row).most_common(1)[0][0] for row in voters]
    return [known.get(index, vote) for index, vote in enumerate(votes)]


def cluster_classes(geometry: Matrix, count: int) -> Integers:
    """Return each class's group among `count`, by average linkage. Groups count from 0.

    >>> geometry = np.array([[1, 0.2, 0.7], [0.2, 1, 0.1], [0.7, 0.1, 1]])
    >>> cluster_classes(geometry, count=2).tolist()
    [0, 1, 0]
    """
    _require_count(count)
    if count > len(geometry):
        raise InputError(f"{len(geometry)} classes cannot make {count} groups. Ask for fewer.")
    if count == 1:
        return np.zeros(len(geometry), dtype=np.int64)
    similarities = off_diagonal(geometry).astype(np.float64)
    tree = hierarchy.linkage(similarities.max() - similarities, method="average")
    groups: Integers = hierarchy.cut_tree(tree, n_clusters=count)[:, 0]
    return groups


def neighbour_overlap(geometry: Matrix, reference: Matrix, count: int = 5) -> float:
    """Return the mean share of a class's nearest classes on which two geometries agree."""
    found, wanted = nearest_classes(geometry, count), nearest_classes(reference, count)
    return float((found[:, :, None] == wanted[:, None, :]).any(axis=2).mean())


def _require_count(count: int) -> None:
    if count < 1:
        raise InputError(f"The count cannot be {count}: it must be at least 1.")


@dataclass(frozen=True)
class EncoderComparison:
    """Measures on two encoders' unit class means P and Q, and their Gram matrices G and H.

    Attributes
    ----------
    cka
        The cosine of G and H after centring. 1 is the same structure.
    spearman
        The rank correlation of their entries off the diagonal. 1 is the same order.
    relative_frobenius
        ‖G − H‖ over the mean of ‖G‖ and ‖H‖. 0 is the same matrix.
    procrustes_residual
        The least ‖PR − Q‖/‖Q‖ over rotations R. 0 is a rotated copy.
    energy_at_rank
        The share of the trace of (G + H)/2 that its top r eigenvalues hold.
    """

    cka: float
    spearman: float
    relative_frobenius: float
    procrustes_residual: float
    energy_at_rank: float


def compare_encoders(first: Matrix, second: Matrix, rank: int = DEFAULT_RANK) -> EncoderComparison:
    """Compare two encoders by their (C, d₁) and (C, d₂) means of the same classes."""
    if len(first) != len(second) or len(first) < FEWEST_CLASSES:
        raise InputError(
            f"Encoders are compared on the same {FEWEST_CLASSES} classes or more, "
            f"not on {len(first)} and {len(second)}."
        )
    if rank < 1:
        raise InputError(f"rank cannot be {rank}: it must be at least 1.")
    p, q = unit_rows(first), unit_rows(second)
    g, h = p @ p.T, q @ q.T
    centred_g, centred_h = ((x - x.mean(axis=0)) @ (x - x.mean(axis=0)).T for x in (p, q))
    norm = np.linalg.norm
    # The best rotation attains the nuclear norm of PᵀQ, whatever the two widths.
    squared_residual = norm(p) ** 2 + norm(q) ** 2 - 2 * norm(p.T @ q, "nuc")
    spectrum = scipy.linalg.eigvalsh(g + h)[::-1]
    return EncoderComparison(
        cka=float(np.sum(centred_g * centred_h) / (norm(centred_g) * norm(centred_h))),
        spearman=float(scipy.stats.spearmanr(off_diagonal(g), off_diagonal(h)).statistic),
        relative_frobenius=float(2 * norm(g - h) / (norm(g) + norm(h))),
        procrustes_residual=float(np.sqrt(max(squared_residual, 0)) / norm(q)),
        energy_at_rank=float(spectrum[:rank].sum() / spectrum.sum()),
    )
