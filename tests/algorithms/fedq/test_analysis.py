from dataclasses import astuple

import numpy as np
import pytest
from scipy.stats import ortho_group

from fedsight.algorithms.fedq.analysis import neighbour_overlap
from fedsight.core.errors import InputError
from fedsight.fedq import cluster_classes, compare_encoders, nearest_classes, transfer_labels


def on_a_line(*positions):
    return -np.abs(np.subtract.outer(positions, positions)).astype(float)


def test_nearest_classes_leave_out_the_class_itself():
    assert nearest_classes(on_a_line(0, 1, 3), count=9).tolist() == [[1, 2], [0, 2], [1, 0]]


def test_neighbour_overlap_by_hand():
    # The nearest classes are 1, 0, 1, 2 on one line, and 1, 0, 3, 2 on the other.
    assert neighbour_overlap(on_a_line(0, 1, 3, 7), on_a_line(0, 1, 6, 7), count=1) == 0.75


def test_transfer_takes_a_vote_and_keeps_the_known_labels():
    geometry, known = on_a_line(0, 1, 3, 4), {1: "near", 2: "far", 3: "far"}
    assert transfer_labels(geometry, known, count=2) == ["near", "near", "far", "far"]
    assert transfer_labels(geometry, known, count=3) == ["far", "near", "far", "far"]


def test_clusters_split_at_the_widest_gaps():
    assert cluster_classes(on_a_line(0, 10, 1, 30, 11), 3).tolist() == [0, 1, 0, 2, 1]
    with pytest.raises(InputError, match="2 classes cannot make 3 groups"):
        cluster_classes(on_a_line(0, 1), 3)


def test_a_rotated_copy_in_more_dimensions_has_the_same_structure():
    means = np.random.default_rng(0).normal(size=(8, 5))
    copy = means @ ortho_group.rvs(9, random_state=0)[:5]
    assert astuple(compare_encoders(means, copy)) == pytest.approx((1, 1, 0, 0, 1), abs=1e-6)


def test_diagnostics_by_hand():
    # One encoder confuses classes 0 and 1, and the other classes 0 and 2.
    measures = compare_encoders(np.eye(2)[[0, 0, 1]], np.eye(2)[[0, 1, 0]], rank=1)
    assert measures.cka == pytest.approx(1 / 4)
    assert measures.spearman == pytest.approx(-1 / 2)
    assert measures.relative_frobenius == pytest.approx(2 / np.sqrt(5))
    assert measures.procrustes_residual == pytest.approx(np.sqrt((6 - 2 * np.sqrt(5)) / 3))
    assert measures.energy_at_rank == pytest.approx((2 + np.sqrt(2)) / 6)
