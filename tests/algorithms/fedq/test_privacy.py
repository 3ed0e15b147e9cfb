from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_equal
from scipy.stats import norm

from fedsight.algorithms.fedq.anchors import CentredSpace, profile_map
from fedsight.algorithms.fedq.privacy import (
    add_noise,
    gaussian_sigma,
    private_map,
    profiles_as_mixes,
    unit_mix_sums,
)
from fedsight.algorithms.fedq.server import federate
from fedsight.algorithms.linalg import unit_rows
from fedsight.algorithms.moments import class_sums
from fedsight.core.errors import InputError
from tests.support.embeddings import make_sites


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-6), (2, 1e-5), (8, 1e-3)])
def test_sigma_spends_exactly_delta(epsilon, delta):
    # δ is the mass by which one output's density exceeds e^ε times that of its neighbour.
    sigma = gaussian_sigma(epsilon, delta)
    outputs, step = np.linspace(-12 * sigma, 12 * sigma, 400_001, retstep=True)
    excess = norm.pdf(outputs, 1, sigma) - np.exp(epsilon) * norm.pdf(outputs, 0, sigma)
    assert excess.clip(min=0).sum() * step == pytest.approx(delta, rel=1e-3)


@given(st.integers(0, 10**6), st.floats(1e-3, 1e6))
def test_one_image_of_any_size_moves_the_sums_by_one(seed, scale):
    site = make_sites(seed, num_sites=1)[0]["site-0"]
    site.train[0] *= scale
    with_it = unit_mix_sums(site.train, site.labels, site.anchors, 12)
    without = unit_mix_sums(site.train[1:], site.labels[1:], site.anchors, 12)
    assert np.linalg.norm(with_it - without) == pytest.approx(1)


def test_the_noise_has_the_given_size_and_no_seed_repeats_it():
    draws = []
    for _ in range(2):
        np.random.seed(0)  # noqa: NPY002
        draws.append(add_noise(np.zeros((300, 300)), sigma=1.994))
    assert draws[0].std() == pytest.approx(1.994, rel=0.02)
    assert not np.array_equal(*draws)


@pytest.mark.parametrize(("epsilon", "sigma"), [(2, 1.994), (8, 0.600)])
def test_what_a_site_sends_is_its_sums_plus_noise_of_the_scale_that_its_budget_needs(
    epsilon, sigma
):
    site = make_sites(0)[0]["site-0"]
    sums = unit_mix_sums(site.train, site.labels, site.anchors, 12)
    sent = [site.contribution("prototype", epsilon=epsilon) for _ in range(50)]
    noise = np.array([each.arrays["noised_mixes"] - sums for each in sent])
    assert noise.std() == pytest.approx(sigma, rel=0.03)
    assert abs(noise.mean()) < 0.05 * sigma


def test_the_map_by_hand():
    # Of the 6 anchors ±x, ±x and ±y, the kernel has the eigenvalues 4 and 2. The second is λ.
    anchors = np.array([[1.0, 0], [1, 0], [0, 1], [-1, 0], [-1, 0], [0, -1]])
    assert_allclose(private_map(CentredSpace(anchors)), (anchors / [6, 4]).T, atol=1e-12)


@pytest.mark.parametrize("has_counts", [True, False])
def test_sums_of_profiles_are_converted_to_nearly_the_sums_of_mixes(has_counts):
    site = make_sites(0, classes_held=12)[0]["site-0"]
    # Real embeddings share a mean.
    site = replace(site, train=site.train + 1, anchors=site.anchors + 1)
    summary, space = site.summary(), CentredSpace(site.anchors)
    counts = summary.counts if has_counts else None
    converted = profiles_as_mixes(summary.profile_sums(), counts, space, profile_map(site.anchors))
    mixes = unit_mix_sums(site.train, site.labels, site.anchors, 12)
    assert np.linalg.norm(converted - mixes) < 0.5 * np.linalg.norm(mixes)


@pytest.mark.parametrize("old_sites", [6, 3])
def test_noised_sums_of_format_1_still_count_also_beside_new_ones(old_sites):
    sites, _ = make_sites(0, classes_held=4)
    sent = {name: site.contribution("prototype", epsilon=300) for name, site in sites.items()}
    without = dict(list(sent.items())[3:])
    for name, site in list(sites.items())[:old_sites]:
        sums = class_sums(unit_rows(site.train @ profile_map(site.anchors)), site.labels, 12)
        sent[name] = replace(sent[name], arrays={"noised_sums": sums})
    model, findings = federate(sent, "prototype")
    assert findings.refused == {}
    accuracy = sites["site-0"].accuracy
    assert accuracy(model) > accuracy(federate(without, "prototype")[0]) + 0.1


def test_only_noised_sums_leave_the_site_for_absent_classes_too():
    sent = make_sites(0)[0]["site-0"].contribution("prototype", epsilon=2)
    arrays = sent.arrays
    assert sent.noise_scale == pytest.approx(1.994, abs=1e-3)
    assert list(arrays) == ["noised_mixes"]
    assert arrays["noised_mixes"].shape == (12, 40)
    assert arrays["noised_mixes"].std(axis=1).min() > 1


@pytest.mark.parametrize("private_sites", [6, 3])
def test_noised_sums_give_a_classifier_and_a_geometry_also_beside_plain_ones(private_sites):
    sites, _ = make_sites(0)
    sent = {
        name: site.contribution("prototype", epsilon=100 if index < private_sites else None)
        for index, (name, site) in enumerate(sites.items())
    }
    model, findings = federate(sent, "prototype")
    assert sites["site-0"].accuracy(model) > 0.8
    assert np.diag(model["geometry"]) == pytest.approx(np.ones(12))
    assert findings.refused == {}


@pytest.mark.parametrize("epsilon", [2, 0.1])
def test_one_very_private_site_does_not_drown_the_others(epsilon):
    sites, _ = make_sites(0)
    plain = {name: site.contribution("prototype") for name, site in sites.items()}
    private = {"private": sites["site-0"].contribution("prototype", epsilon=epsilon)}
    before, after = (federate(sent, "prototype")[0] for sent in (plain, plain | private))
    assert sites["site-1"].accuracy(after) > sites["site-1"].accuracy(before) - 0.05


@pytest.mark.parametrize(
    ("readout", "limits", "message"),
    [
        ("moments", {"epsilon": 2}, 'protects only the "prototype"'),
        ("prototype", {"epsilon": 2, "min_class_images": 3}, "would break the guarantee"),
        ("prototype", {"epsilon": 0}, "must be above 0"),
    ],
)
def test_a_site_refuses_to_send_what_its_budget_does_not_cover(readout, limits, message):
    with pytest.raises(InputError, match=message):
        make_sites(0)[0]["site-0"].contribution(readout, **limits)


def test_a_withheld_class_leaves_no_trace_in_any_array():
    site = make_sites(0)[0]["site-0"]
    kept = np.bincount(site.labels)[site.labels] >= 6
    assert 0 < kept.sum() < len(kept)
    never_had_them = replace(site, train=site.train[kept], labels=site.labels[kept])
    assert_equal(
        site.contribution("transport", min_class_images=6).arrays,
        never_had_them.contribution("transport").arrays,
    )


def test_a_site_that_withholds_everything_is_refused_by_name():
    sent = {
        name: site.contribution("transport", min_class_images=99 if name == "site-1" else 1)
        for name, site in make_sites(0)[0].items()
    }
    assert list(federate(sent, "transport")[1].refused) == ["site-1"]
