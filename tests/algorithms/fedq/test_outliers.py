"""A broken site is left out, and one that only differs stays in."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_equal
from scipy.stats import f_oneway

from fedsight.algorithms.fedq.outliers import Variances
from fedsight.algorithms.fedq.server import Findings, federate
from fedsight.algorithms.fedq.summary import Summary
from tests.support.embeddings import federate_sites, make_sites


@pytest.mark.parametrize(("readout", "held"), [("none", 4), ("prototype", 2)])
def test_honest_sites_with_few_classes_are_not_taken_for_outliers(readout, held):
    for seed in range(15):
        sites, _ = make_sites(seed, num_sites=10, num_classes=10, classes_held=held)
        assert federate_sites(sites, readout)[1].outliers == []


def test_ten_noisy_classes_are_too_few_to_find_an_outlier_without_anchors():
    for seed in range(15):
        sites, _ = make_sites(seed, num_classes=10, classes_held=9, noise=2.5)
        assert federate_sites(sites, "none")[1].outliers == []


def shuffle_labels(site, generator):
    return replace(site, labels=generator.permutation(site.labels))


def randomise_encoder(site, generator):
    train, anchors = (generator.normal(size=x.shape) for x in (site.train, site.anchors))
    return replace(site, train=train, anchors=anchors)


@pytest.mark.parametrize("readout", ["none", "prototype", "moments", "transport"])
@pytest.mark.parametrize("spoil", [shuffle_labels, randomise_encoder])
def test_a_senseless_site_is_named_and_left_out(readout, spoil):
    sites, _ = make_sites(0, num_sites=10, num_classes=24, classes_held=24)
    assert federate_sites(sites, readout)[1].outliers == []
    spoilt = spoil(sites.pop("site-3"), np.random.default_rng(0))
    model, findings = federate_sites(sites | {"site-3": spoilt}, readout)
    assert findings.outliers == ["site-3"]
    assert '"site-3" is left out' in findings.warnings()[0]
    assert_equal(model, federate_sites(sites, readout)[0])


def test_a_site_of_few_images_is_no_outlier():
    sites, _ = make_sites(0, num_sites=10)
    small = sites["site-3"]
    small.train, small.labels = small.train[[0, -1]], small.labels[[0, -1]]
    assert federate_sites(sites, "prototype")[1].outliers == []


def rename_classes(site, _):
    return replace(site, labels=(site.labels + 1) % site.num_classes)


def test_the_analysis_of_variance_by_hand():
    # The classes are {0, 2} and {5, 7, 9}: 43.2 between them and 10 within.
    means, counts = np.array([[1.0], [7.0]]), np.array([2, 3])
    summary = Summary(counts, np.ones(1), np.ones((2, 1)), means, profile_squares=np.array(159.0))
    variances = Variances.of(summary)
    assert variances.ratio == pytest.approx(12.96) == f_oneway([0, 2], [5, 7, 9]).statistic
    assert variances.separation == pytest.approx(11.96 / 2.4)
    assert variances.chance_if(100) < 1e-6 < 0.999 < variances.chance_if(0)


def test_swapped_labels_are_told_from_shuffled_ones():
    sites, _ = make_sites(0, classes_held=12)
    for spoil, reason in ((rename_classes, "other names"), (shuffle_labels, "hardly differ")):
        spoilt = spoil(sites["site-3"], np.random.default_rng(0))
        findings = federate_sites(sites | {"site-3": spoilt}, "moments")[1]
        assert findings.outliers == list(findings.suspects) == ["site-3"]
        assert reason in findings.warnings()[0]


@pytest.mark.parametrize("readout", ["prototype", "moments", "transport"])
@pytest.mark.parametrize("num_sites", [3, 8])
def test_a_site_whose_classes_are_clear_but_look_different_is_kept(readout, num_sites):
    warned = 0
    for seed in range(5):
        sites, _ = make_sites(seed, num_sites, num_classes=5, classes_held=5)
        other_world = make_sites(seed + 100, 1, num_classes=5, classes_held=5)[0]["site-0"]
        sites["site-0"] = replace(other_world, anchors=sites["site-0"].anchors)
        findings = federate_sites(sites, readout)[1]
        assert findings.outliers == []
        warned += any('"site-0" is kept, though' in text for text in findings.warnings())
    assert warned >= 3


@pytest.mark.parametrize(("classes", "is_sure"), [(4, False), (40, True)])
def test_an_encoder_with_weak_and_unrelated_classes_is_left_out_only_if_they_are_many(
    classes, is_sure
):
    sites, _ = make_sites(0, num_classes=classes, classes_held=classes)
    weak = make_sites(9, 1, num_classes=classes, classes_held=classes, noise=0.7)[0]["site-0"]
    sites["site-0"] = replace(weak, anchors=np.random.default_rng(0).permutation(weak.anchors))
    suspects = federate_sites(sites, "moments")[1].suspects
    assert (list(suspects), suspects["site-0"].is_sure) == (["site-0"], is_sure)
    assert not is_sure or "differ little" in suspects["site-0"].reason


def test_too_few_images_to_be_sure_of_shuffled_labels_draw_a_warning():
    sites, _ = make_sites(0, num_classes=4, classes_held=4, noise=2.5)
    sites["site-3"] = shuffle_labels(sites["site-3"], np.random.default_rng(0))
    findings = federate_sites(sites, "moments")[1]
    assert findings.outliers == []
    assert not findings.suspects["site-3"].is_sure


def test_a_large_broken_site_takes_no_honest_one_with_it():
    sites, _ = make_sites(0, classes_held=12)
    large = sites["site-3"]
    large = replace(large, train=np.tile(large.train, (3, 1)), labels=np.tile(large.labels, 3))
    findings = federate_sites(sites | {"site-3": rename_classes(large, None)}, "moments")[1]
    assert findings.outliers == list(findings.suspects) == ["site-3"]


def test_a_site_that_is_named_is_kept_and_still_warned_of():
    sites, _ = make_sites(0, classes_held=12)
    sites["site-3"] = rename_classes(sites["site-3"], None)
    sent = {name: site.contribution("moments") for name, site in sites.items()}
    model, findings = federate(sent, "moments", keep={"site-3"})
    assert findings.outliers == []
    assert model["profile_counts"].sum() == sum(len(site.labels) for site in sites.values())
    assert '"site-3" is kept only because keep-sites names it' in findings.warnings()[0]


def test_a_summary_without_a_spread_cannot_show_shuffled_labels_and_is_only_warned_of():
    sites, _ = make_sites(0, classes_held=12)
    sites["site-3"] = shuffle_labels(sites["site-3"], np.random.default_rng(0))
    sent = {name: site.contribution("prototype") for name, site in sites.items()}
    for contribution in sent.values():
        contribution.arrays["profile_squares"] *= 0
    findings = federate(sent, "prototype")[1]
    assert (findings.refused, findings.outliers, list(findings.suspects)) == ({}, [], ["site-3"])


def test_a_negative_reliability_is_explained():
    (warning,) = Findings(reliability={"lyon": -0.19, "oslo": 0.3}).warnings()
    assert "The reliability of lyon is below 0" in warning
