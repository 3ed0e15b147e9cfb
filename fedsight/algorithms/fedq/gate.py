"""Step 4 of `server.fuse`: the learned gate, which blends two estimates of how alike classes are.

The consensus D averages what the sites measured directly, so it knows a pair of classes only from
the sites that hold both. The anchor geometry A compares the classes by their similarity to the
anchors, which are public images that every site embeds. It knows every pair, but less exactly.
The gate α is the share of D in the blend, and depends on how many sites hold the pair.
docs/fedq.md describes the whole method.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
import scipy.optimize
from scipy.special import expit

from fedsight.algorithms.fedq.geometry import AnchorGeometry, SiteGram, pool_profiles, tiles
from fedsight.algorithms.fedq.summary import Summary
from fedsight.core.arrays import Integers, Matrix, Vector

# Where every pair has the same support, only a + b·S/K is determined. A faint ridge picks one.
_RIDGE = 1e-6


@dataclass(frozen=True)
class Gate:
    """α = σ(bias + slope · S/K) for a pair of classes that S of K sites hold; 0 if none does."""

    bias: float = 0.0
    slope: float = 0.0

    def alpha(self, support: Integers, num_sites: int) -> Vector:
        """Return α for each pair.

        >>> Gate(bias=-1, slope=2).alpha(np.array([0, 5]), num_sites=10).tolist()
        [0.0, 0.5]
        """
        return np.where(support > 0, expit(self.bias + self.slope * support / num_sites), 0)

    def blend(self, direct: Matrix, anchor: Matrix, support: Integers, num_sites: int) -> Matrix:
        """Return α·D + (1 − α)·A."""
        blended = np.empty(direct.shape)
        # Row by row, because temporaries of the whole matrix would double the memory.
        for row in range(len(blended)):
            alpha = self.alpha(support[row], num_sites)
            blended[row] = alpha * direct[row] + (1 - alpha) * anchor[row]
        return blended


def moments_by_support(
    direct: Matrix, anchor: Matrix, target: Matrix, support: Integers, num_sites: int
) -> Matrix:
    """Return the 3 × 3 products of (K, P) values, summed over the pairs that have each support.

    α depends on a pair through its support alone. So the squared error is a quadratic form in
    these K small matrices, however many classes there are.
    """
    moments, columns = np.zeros((num_sites, 3, 3)), (direct, anchor, target)
    for i, j in combinations_with_replacement(range(3), 2):
        products = np.einsum("kp,kp->p", columns[i], columns[j])
        moments[:, i, j] = moments[:, j, i] = np.bincount(support, products, num_sites)
    return moments


def fit_gate(moments: Matrix) -> Gate:
    """Fit α·D + (1 − α)·γ·A to each left-out site by least squares.

    The scale γ only serves the fit. Noisy targets shrink it, so it stays out of the blend.
    """
    supports = np.arange(len(moments))
    total_square = moments[:, 2, 2].sum()
    if total_square == 0 or not moments[1:].any():
        return Gate()

    def error(parameters: Vector) -> float:
        bias, slope, scale = parameters
        alpha = Gate(bias, slope).alpha(supports, num_sites=len(moments) - 1)
        mix = np.stack([alpha, (1 - alpha) * scale, -np.ones_like(alpha)], axis=1)
        unexplained = np.einsum("si,sij,sj", mix, moments, mix) / total_square
        return float(unexplained + _RIDGE * (bias**2 + slope**2))

    best = scipy.optimize.minimize(error, [0, 0, 1], jac="3-point", options={"gtol": 1e-10})
    return Gate(bias=float(best.x[0]), slope=float(best.x[1]))


def leave_each_site_out(
    summaries: Sequence[Summary], sites: Sequence[SiteGram], reliabilities: Vector
) -> Matrix:
    """Return the moments of each site's entries with the D and A that the other sites give."""
    sums, counts = pool_profiles(summaries)
    without_each = [AnchorGeometry(sums, counts, left_out=summary) for summary in summaries]
    moments = np.zeros((len(sites), 3, 3))
    for tile in tiles(sites, reliabilities):
        anchor = np.array(
            [others.block(tile.rows, tile.columns).ravel() for others in without_each]
        )
        moments += moments_by_support(
            direct=tile.consensus_of_others(),
            anchor=anchor * tile.observed,
            target=tile.values * tile.observed,
            support=(tile.support - 1).clip(min=0),
            num_sites=len(sites),
        )
    return moments
