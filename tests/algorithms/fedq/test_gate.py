import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.gate import Gate, fit_gate, moments_by_support


def test_blend_by_hand():
    gate = Gate(bias=0, slope=2 * np.log(3))  # α is 3/4 at half support, and 9/10 at full.
    blend = gate.blend(np.full(3, 10.0), np.full(3, 2.0), np.array([0, 2, 4]), num_sites=4)
    assert_allclose(blend, [2, 8, 9.2])


def test_the_fit_recovers_the_gate_behind_the_targets_whatever_the_anchors_scale():
    generator = np.random.default_rng(0)
    direct, anchor = generator.normal(size=(2, 3000))
    support = generator.integers(0, 10, 3000)
    target = Gate(-1, 3).blend(direct, 0.3 * anchor, support, num_sites=9)
    gate = fit_gate(moments_by_support(direct[None], anchor[None], target[None], support, 10))
    assert (gate.bias, gate.slope) == pytest.approx((-1, 3), abs=0.02)


def test_without_evidence_the_gate_is_even():
    ones = np.ones((1, 3))
    unshared = moments_by_support(0 * ones, ones, ones, np.zeros(3, dtype=int), num_sites=2)
    assert fit_gate(np.zeros((3, 3, 3))) == fit_gate(unshared) == Gate(0, 0)
