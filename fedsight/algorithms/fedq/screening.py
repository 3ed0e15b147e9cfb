"""Which summaries the server refuses: the malformed, and those made for another federation."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from fedsight.algorithms.fedq.options import Readout
from fedsight.algorithms.fedq.privacy import NOISED_MIXES, NOISED_PROFILES
from fedsight.algorithms.fedq.summary import Contribution, Summary
from fedsight.algorithms.moments import Moments
from fedsight.core.arrays import Arrays

_OTHER_CLASSES = "it was made with another class list; give every site the same, in the same order"
_OTHER_ANCHORS = "it was made with other anchors; give every site the same, in the same order"

_VARIANCES = ("anchor_rest", "own_rest", "own_diagonal")
_SLACK = 1e-3
_ROUNDING = 0.05  # Of means in 8 bits.

# The axes of each array. M, N and D stand for a packed square of side m, m + 1 or d.
_GEOMETRY = {"counts": "C", "eigenvalues": "r", "eigenvectors": "Cr"}
_PROTOTYPE = _GEOMETRY | {"profiles": "Cm", "coverage": ""}
_MOMENTS = _PROTOTYPE | {"anchor_sums": "Cm", "anchor_axes": "km", "anchor_rest": ""}
_OWN = {"own_means": "Cd", "own_steps": "C", "own_axes": "kd"}
_ENCODER = {"signature": "sd", "origin": "d", "anchor_kernel": "N"}
_TRANSPORT = _MOMENTS | _OWN | {"own_rest": ""} | _ENCODER
_AXES = {"none": _GEOMETRY, "prototype": _PROTOTYPE, "moments": _MOMENTS, "transport": _TRANSPORT}
_WHOLE = _PROTOTYPE | {"anchor_sums": "Cm", "anchor_squares": "M"}
_FORMAT_1 = _WHOLE | {"own_sums": "Cd", "own_squares": "D", "own_anchors": "md"}
_FORMAT_2 = _WHOLE | _OWN | {"own_diagonal": "d"} | _ENCODER
_OTHER_FORMS = {
    "prototype": [_PROTOTYPE | {"profile_squares": ""}],
    "moments": [_WHOLE],
    "transport": [_FORMAT_1, _FORMAT_2],
}
_NOISED = {NOISED_MIXES: "Cm", NOISED_PROFILES: "Cm"}


def find_unusable(contributions: Mapping[str, Contribution], readout: Readout) -> dict[str, str]:
    """Return why each unusable contribution is refused.

    The class list and the anchors that count are those of the largest group of sites that agree.
    """
    faults = {
        site: fault
        for site, contribution in contributions.items()
        if (fault := _malformed(contribution.arrays, readout))
    }
    made_with = {
        site: _fingerprints(sent) for site, sent in contributions.items() if site not in faults
    }
    groups = Counter(made_with.values()).most_common(2)
    is_tied = len(groups) == 2 and groups[0][1] == groups[1][1]
    for site, own in made_with.items():
        # In a tie, each group is compared with the other, so that both are refused.
        agreed = groups[1][0] if is_tied and own == groups[0][0] else groups[0][0]
        if own != agreed:
            faults[site] = _OTHER_CLASSES if own[0] != agreed[0] else _OTHER_ANCHORS
    return dict(sorted(faults.items()))


def _fingerprints(contribution: Contribution) -> tuple[tuple[str, int], tuple[str, int]]:
    """Identify the class list and the anchors, each by its hash and its length."""
    sizes = _sizes(contribution.arrays)
    return (contribution.classes_id, sizes["C"]), (contribution.anchors_id, sizes.get("m", 0))


def _sizes(arrays: Arrays) -> dict[str, int]:
    """Return the length of each axis as the arrays first give it."""
    sizes: dict[str, int] = {}
    for name, axes in (_TRANSPORT | _FORMAT_1 | _NOISED).items():
        if name in arrays:
            sizes = dict(zip(axes, arrays[name].shape, strict=False)) | sizes
    sides = {"M": sizes.get("m", 0), "N": sizes.get("m", 0) + 1, "D": sizes.get("d", 0)}
    return sizes | {axis: side * (side + 1) // 2 for axis, side in sides.items()}


def _malformed(arrays: Arrays, readout: Readout) -> str | None:
    for name, array in arrays.items():
        if array.dtype.kind not in ("iu" if name in ("counts", "own_means") else "f"):
            return f'its "{name}" has the wrong type, {array.dtype}; make it again'
        if not np.isfinite(array).all():
            return f'its "{name}" holds NaN or infinity; check the encoder'
    is_noised = readout == "prototype" and len(arrays) == 1 and arrays.keys() < _NOISED.keys()
    forms = [_AXES[readout], *_OTHER_FORMS.get(readout, ())]
    forms = [{name: _NOISED[name] for name in arrays}] if is_noised else forms
    expected = next((form for form in forms if form.keys() == arrays.keys()), None)
    if expected is None:
        return f'it does not hold the arrays of the read-out "{readout}"; make it for that one'
    sizes = _sizes(arrays)
    for name, axes in expected.items():
        if arrays[name].shape != tuple(sizes.get(axis) for axis in axes):
            return f'its "{name}" has the wrong shape, {arrays[name].shape}; make it again'
    if is_noised:
        return None
    if arrays["counts"].min(initial=0) < 0 or not arrays["counts"].any():
        return "it counts no images; check its data and the classes that it withholds"
    return None if _is_possible(arrays) else "no images could give it; make it again"


def _is_possible(arrays: Arrays) -> bool:
    """Tell whether points of length at most 1 could have these means and second moments."""
    if "profiles" in arrays and np.linalg.norm(arrays["profiles"], axis=1).max() > 1 + _SLACK:
        return False
    for space in ("anchor", "own"):
        if f"{space}_squares" in arrays:
            moments = Moments.from_arrays(arrays | {f"{space}_counts": arrays["counts"]}, space)
            if np.sum(moments.means * moments.sums) > np.trace(moments.squares) * (1 + _SLACK):
                return False
    if any(arrays.get(name, np.zeros(1)).min() < 0 for name in _VARIANCES):
        return False
    if "anchor_sums" not in arrays:
        return True
    summary = Summary.read(arrays)
    squares = [np.trace(summary.anchor_moments().squares)]
    if summary.own_means is not None:
        own = summary.own_moments()
        squares.append(np.sum(own.means * own.sums) + np.sum(own.axes**2) + own.diagonal.sum())
    return bool(max(squares) <= summary.counts.sum() * (1 + _ROUNDING))
