import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.gate import Gate, GateEvidence, fit_gate


def test_blend_by_hand():
    gate = Gate(bias=0, slope=2 * np.log(3))  # α is 3/4 at half support, and 9/10 at full.
    blend = gate.blend(np.full(3, 10.0), np.full(3, 2.0), np.array([0, 2, 4]), num_sites=4)
    assert_allclose(blend, [2, 8, 9.2])


def test_the_fit_recovers_the_gate_behind_the_targets_whatever_the_anchors_scale():
    generator = np.random.default_rng(0)
    direct, anchor = generator.normal(size=(2, 3000))
    support = generator.integers(0, 10, 3000)
    target = Gate(-1, 3).blend(direct, 0.3 * anchor, support, num_sites=9)
    evidence = GateEvidence(num_sites=10)
    for half in (slice(1000), slice(1000, None)):
        evidence.add(direct[None, half], anchor[None, half], target[None, half], support[half])
    gate = fit_gate(evidence)
    assert (gate.bias, gate.slope) == pytest.approx((-1, 3), abs=0.02)


def test_without_evidence_the_gate_is_even():
    unshared = GateEvidence(num_sites=2)
    unshared.add(np.zeros((1, 3)), np.ones((1, 3)), np.ones((1, 3)), np.zeros(3, dtype=int))
    assert fit_gate(GateEvidence(num_sites=3)) == fit_gate(unshared) == Gate(0, 0)
