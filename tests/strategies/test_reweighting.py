import numpy as np
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedsight.strategies.reweighting import weighted_median, weighted_trimmed_mean


@given(st.integers(0, 10**6), st.lists(st.integers(0, 4), min_size=1, max_size=8).filter(any))
def test_a_whole_weight_counts_as_that_many_copies(seed, copies):
    values = np.random.default_rng(seed).normal(size=(len(copies), 2, 3))
    repeated, weights = values.repeat(copies, axis=0), np.array(copies) / sum(copies)
    cut = int(0.3 * len(repeated)) / len(repeated)
    assert_allclose(weighted_median(values, weights), np.median(repeated, axis=0))
    assert_allclose(
        weighted_trimmed_mean(values, weights, cut), scipy.stats.trim_mean(repeated, 0.3)
    )


def test_a_trimmed_outlier_leaves_no_trace():
    values = np.array([-1e30, -1e30, -1e30, 1, 2, 3, 4, 1e30, 1e30, 1e30])
    assert_allclose(weighted_trimmed_mean(values, np.full(10, 0.1), cut=0.3), 2.5)
