"""Which summaries the server refuses: the malformed, and those made for another federation."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedsight.algorithms.fedq.options import Readout
from fedsight.algorithms.fedq.privacy import NOISED_MIXES, NOISED_PROFILES
from fedsight.algorithms.fedq.summary import Contribution, Summary, present
from fedsight.core.arrays import Arrays

_OTHER_CLASSES = "it was made with another class list; give every site the same, in the same order"
_OTHER_ANCHORS = "it was made with other anchors; give every site the same, in the same order"

_SLACK = 1e-3
_ROUNDING = 0.05  # Of means in 8 bits.

# The axes of each array. N stands for a packed square of side m + 1.
_GEOMETRY = {"counts": "C", "eigenvalues": "r", "eigenvectors": "Cr"}
_PROFILES = _GEOMETRY | {"profiles": "Cm", "coverage": ""}
_MOMENTS = _PROFILES | {"anchor_sums": "Cm", "anchor_axes": "km", "anchor_rest": ""}
_OWN = {"own_means": "Cd", "own_steps": "C", "own_axes": "ld", "own_rest": "", "signature": "sd"}
# Without these, `transport` takes its geometry from the gate.
_ORIGIN = {"origin": "d", "anchor_kernel": "N"}
_FORMS = {
    "none": [_GEOMETRY],
    "prototype": [
        _PROFILES | {"profile_squares": ""},
        {NOISED_MIXES: "Cm"},
        {NOISED_PROFILES: "Cm"},
    ],
    "moments": [_MOMENTS],
    "transport": [_MOMENTS | _OWN | _ORIGIN, _MOMENTS | _OWN],
}


def find_unusable(contributions: Mapping[str, Contribution], readout: Readout) -> dict[str, str]:
    """Return why each unusable contribution is refused.

    The class list and the anchors that count are those of the largest group of sites that agree.
    """
    faults, made_with = {}, {}
    for site, sent in contributions.items():
        try:
            sizes = _sizes(sent.arrays, readout)
            if not sent.is_noised:
                _require_possible(Summary(**sent.arrays))
        except _UnusableError as fault:
            faults[site] = str(fault)
        else:
            made_with[site] = (sent.classes_id, sizes["C"]), (sent.anchors_id, sizes.get("m"))
    groups = Counter(made_with.values()).most_common(2)
    is_tied = len(groups) == 2 and groups[0][1] == groups[1][1]
    for site, own in made_with.items():
        # In a tie, each group is compared with the other, so that both are refused.
        agreed = groups[1][0] if is_tied and own == groups[0][0] else groups[0][0]
        if own != agreed:
            faults[site] = _OTHER_CLASSES if own[0] != agreed[0] else _OTHER_ANCHORS
    return dict(sorted(faults.items()))


class _UnusableError(Exception):
    """Why a summary is refused."""


def _sizes(arrays: Arrays, readout: Readout) -> dict[str, int]:
    """Return the length of each axis, if the arrays are those of the read-out and agree on it."""
    for name, array in arrays.items():
        if array.dtype.kind not in ("iu" if name in ("counts", "own_means") else "f"):
            raise _UnusableError(f'its "{name}" has the wrong type, {array.dtype}; make it again')
        if not np.isfinite(array).all():
            raise _UnusableError(f'its "{name}" holds NaN or infinity; check the encoder')
    form = next((form for form in _FORMS[readout] if form.keys() == arrays.keys()), None)
    if form is None:
        raise _UnusableError(
            f'it does not hold the arrays of the read-out "{readout}"; make it for that one'
        )
    sizes: dict[str, int] = {}
    for name in form:
        shape = arrays[name].shape
        axes = (
            "d" if name == "own_rest" and shape else form[name]
        )  # It may be one for each feature.
        if axes == "N":
            sizes["N"] = (sizes["m"] + 1) * (sizes["m"] + 2) // 2
        sizes = dict(zip(axes, shape, strict=False)) | sizes
        if shape != tuple(sizes.get(axis) for axis in axes):
            raise _UnusableError(f'its "{name}" has the wrong shape, {shape}; make it again')
    return sizes


def _require_possible(summary: Summary) -> None:
    """Refuse means and second moments that no points of length at most 1 could have."""
    if summary.counts.min(initial=0) < 0 or not summary.counts.any():
        raise _UnusableError(
            "it counts no images; check its data and the classes that it withholds"
        )
    longest = 0 if summary.profiles is None else np.linalg.norm(summary.profiles, axis=1).max()
    squares, variances = [0.0], [0.0]
    if summary.anchor_sums is not None:
        squares.append(np.trace(summary.anchor_moments().squares))
        variances.append(float(present(summary.anchor_rest)))
    if summary.own_means is not None:
        own = summary.own_moments()
        squares.append(np.sum(own.means * own.sums) + np.sum(own.axes**2) + own.diagonal.sum())
        variances.append(own.diagonal.min(initial=0))
    most = summary.counts.sum() * (1 + _ROUNDING)
    if longest > 1 + _SLACK or min(variances) < 0 or max(squares) > most:
        raise _UnusableError("no images could give it; make it again")
