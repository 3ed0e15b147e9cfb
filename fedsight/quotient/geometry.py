"""From the sites' summaries to one geometry of the classes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsight.arrays import Integers, Matrix, Vector
from fedsight.quotient.consensus import Observation, estimate_reliabilities, observe, tiles
from fedsight.quotient.gate import Gate, GateEvidence, fit_gate
from fedsight.quotient.linalg import nearest_psd, unit_rows
from fedsight.quotient.low_rank import PairValues
from fedsight.quotient.summary import Summary


@dataclass(frozen=True)
class Fusion:
    """What the server learns about the classes.

    Attributes
    ----------
    geometry : (C, C)
        Their similarity, positive semidefinite.
    direct, anchor : (C, C)
        The two standardised sources. Without anchors there is only the first.
    gate
        What blends them.
    reliabilities : (K,)
        Each site's correlation with the others, or NaN where it cannot be measured.
    """

    geometry: Matrix
    direct: Matrix
    anchor: Matrix | None
    gate: Gate | None
    reliabilities: Vector


class AnchorGeometry:
    """The standardised cosines of the pooled profiles, and 0 for a class that no site holds."""

    def __init__(self, sums: Matrix, counts: Integers, left_out: Summary | None = None) -> None:
        self._sums, self._left_out = sums, left_out
        self._held = (counts if left_out is None else counts - left_out.counts) > 0
        directions = self._directions(slice(None))[self._held]
        cosines = PairValues(directions, directions)
        self.scale = (cosines.mean(), cosines.spread()) if len(directions) > 1 else (0.0, 0.0)

    def block(self, rows: slice = slice(None), columns: slice = slice(None)) -> Matrix:
        """Return a part of the (C, C) matrix."""
        mean, spread = self.scale
        values = self._directions(rows) @ self._directions(columns).T
        values -= mean
        values *= self._held[rows, None] * (1 / spread if spread else 0)
        values *= self._held[columns]
        return values

    def _directions(self, classes: slice) -> Matrix:
        own = 0 if self._left_out is None else self._left_out.profile_sums(classes)
        return unit_rows(self._sums[classes] - own)


def pool_profiles(summaries: Sequence[Summary]) -> tuple[Matrix, Integers]:
    """Return the (C, m) sums of all the sites' profiles, and the (C,) counts."""
    sums = summaries[0].profile_sums()
    for summary in summaries[1:]:
        sums += summary.profile_sums()
    return sums, np.sum([summary.counts for summary in summaries], axis=0)


def fuse(summaries: Sequence[Summary]) -> Fusion:
    """Combine the summaries. Their order matters only to rounding."""
    sites = [observe(summary) for summary in summaries]
    reliabilities = estimate_reliabilities(sites)
    direct, support = _direct_geometry(sites, reliabilities)
    scales = [site.scale for site in sites if site.scale]

    if summaries[0].profiles is None:
        anchor, gate, blend = None, None, direct.astype(np.float64)
    else:
        pooled = AnchorGeometry(*pool_profiles(summaries))
        anchor = pooled.block().astype(np.float32)
        gate = fit_gate(_leave_each_site_out(summaries, sites, reliabilities))
        # Row by row, because temporaries of the whole matrix would double the memory.
        blend = np.empty(direct.shape)
        for row in range(len(blend)):
            blend[row] = gate.blend(direct[row], anchor[row], support[row], len(sites))
        scales = scales or [pooled.scale]  # No site has three classes.

    mean, spread = np.mean(scales or [(0, 0)], axis=0)
    blend *= spread
    blend += mean
    np.fill_diagonal(blend, 1)
    return Fusion(nearest_psd(blend), direct, anchor, gate, reliabilities)


def _direct_geometry(
    sites: Sequence[Observation], reliabilities: Vector
) -> tuple[Matrix, Integers]:
    """Return the consensus D and the support S, as (C, C) matrices."""
    shape = (len(sites[0].inverse_counts),) * 2
    direct, support = np.zeros(shape, np.float32), np.zeros(shape, np.int16)
    for tile in tiles(sites, reliabilities):
        for matrix, values in ((direct, tile.consensus()), (support, tile.support)):
            block = matrix[tile.rows, tile.columns]
            block[:] = values.reshape(block.shape)
    return direct + direct.T, support + support.T


def _leave_each_site_out(
    summaries: Sequence[Summary], sites: Sequence[Observation], reliabilities: Vector
) -> GateEvidence:
    sums, counts = pool_profiles(summaries)
    without_each = [AnchorGeometry(sums, counts, left_out=summary) for summary in summaries]
    evidence = GateEvidence(len(sites))
    for tile in tiles(sites, reliabilities):
        anchor = np.array(
            [others.block(tile.rows, tile.columns).ravel() for others in without_each]
        )
        evidence.add(
            direct=tile.consensus_of_others(),
            anchor=anchor * tile.observed,
            target=tile.values * tile.observed,
            support=(tile.support - 1).clip(min=0),
        )
    return evidence
