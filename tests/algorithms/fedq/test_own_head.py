"""A FedQ site's choice of head, on made-up sites."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.own_head import choose_own_head, unseen_logits
from fedsight.algorithms.fedq.readout import LinearReadout, fit_readout, pooled_in
from fedsight.core.errors import InputError
from fedsight.evaluation.calibration import fit_calibration, margin_counts
from fedsight.evaluation.rule import Rule
from tests.support.embeddings import EmbeddedSite, make_sites

READOUTS = ["prototype", "moments", "transport"]


def model_of(sites, readout):
    return fit_readout([site.summary(readout=readout) for site in sites.values()], readout)


def folds_of(site):
    return np.arange(len(site.labels)) % 5


def head_of(site, model, in_model=True):
    pooled = pooled_in(model, site.anchors)
    return choose_own_head(pooled, site.train, site.labels, folds_of(site), in_model)


def wide_sites(width=100, classes=20, per_class=3, count=2, signal=0.4):
    """Sites on one encoder, with so few images that a model learns them by heart."""
    generator = np.random.default_rng(0)
    centres = signal * generator.normal(size=(classes, width))
    labels = np.repeat(np.arange(classes), per_class)

    def sample(labels):
        return centres[labels] + generator.normal(size=(len(labels), width))

    anchors, test_labels = sample(np.arange(width) % classes), np.arange(600) % classes
    test = sample(test_labels)
    return {
        name: EmbeddedSite(sample(labels), labels, anchors, test, test_labels, classes)
        for name in range(count)
    }


@pytest.mark.parametrize("readout", READOUTS)
def test_a_fold_is_scored_as_by_a_federation_that_never_had_it(readout, monkeypatch):
    monkeypatch.setattr("fedsight.algorithms.fedq.compression._NUMBERS_IN_AXES", 60)
    sites, _ = make_sites(0, num_sites=3, classes_held=12)
    site = sites["site-0"]
    sites["twin"] = replace(site, train=site.train + 0.3)
    pooled, folds = pooled_in(model_of(sites, readout), site.anchors), folds_of(site)
    scores = unseen_logits(pooled, site.train, site.labels, folds)
    rest = replace(site, train=site.train[folds != 0], labels=site.labels[folds != 0])
    rebuilt = LinearReadout.of(model_of(sites | {"site-0": rest}, readout), site.anchors)
    expected = rebuilt.folded(site.anchors)(site.train[folds == 0])
    assert_allclose(scores[folds == 0], expected, rtol=0.01, atol=0.05)


@pytest.mark.parametrize("readout", READOUTS)
def test_those_scores_calibrate_where_the_training_scores_mislead(readout):
    sites = wide_sites(width=150, classes=30)
    model = model_of(sites, readout)
    score = LinearReadout.of(model, sites[0].anchors)
    test = score(sites[0].test)
    accuracy = np.mean(test.argmax(axis=1) == sites[0].test_labels)

    def error(margins):
        confidences = Rule(calibration=fit_calibration(margins)).confidences(test)
        return abs(confidences[np.arange(len(test)), test.argmax(axis=1)].mean() - accuracy)

    assert error(margin_counts(score(site.train), site.labels) for site in sites.values()) > 0.2
    unseen = [(head_of(site, model).logits["shared"], site.labels) for site in sites.values()]
    assert error(margin_counts(*each) for each in unseen) < 0.1


@pytest.mark.parametrize("readout", READOUTS)
@pytest.mark.parametrize("in_model", [True, False])
def test_a_site_that_the_federation_misleads_is_no_worse_than_alone(readout, in_model):
    sites, _ = make_sites(0, classes_held=12)
    site = sites.pop("site-0")
    site = replace(site, labels=(site.labels + 1) % 12, test_labels=(site.test_labels + 1) % 12)
    model = model_of(sites | ({"site-0": site} if in_model else {}), readout)
    own = head_of(site, model, in_model)
    alone = np.mean(own.candidates["alone"](site.test).argmax(axis=1) == site.test_labels)
    assert site.accuracy(model) < 0.4 < 0.8 < alone <= site.accuracy(model | own.tensors)
    assert fit_calibration([margin_counts(own.logits[own.choice], site.labels)])


def test_a_small_site_among_many_like_it_keeps_the_shared_model():
    sites = wide_sites(count=12, signal=0.3)
    model = model_of(sites, "transport")
    own = head_of(sites[0], model)
    assert fit_calibration([margin_counts(own.logits[own.choice], sites[0].labels)])
    assert (own.choice, list(own.tensors)) == ("shared", ["own_head_signature"])
    assert sites[0].accuracy(model | own.tensors) == sites[0].accuracy(model)


def test_a_site_never_gives_up_the_classes_that_it_lacks():
    sites, _ = make_sites(0, classes_held=6)
    site = replace(sites["site-0"], labels=(sites["site-0"].labels + 1) % 12)
    model = model_of(sites | {"site-0": site}, "moments")
    own = LinearReadout.of(model | head_of(site, model).tensors, site.anchors)
    assert np.isfinite(own.biases).sum() == np.count_nonzero(model["profile_counts"]) > 6


@pytest.mark.parametrize("readout", READOUTS)
@pytest.mark.parametrize("images", [1, 2])
def test_a_site_with_next_to_no_images_gets_a_head(readout, images):
    sites, _ = make_sites(0, classes_held=12)
    site = sites["site-0"]
    site.train, site.labels = site.train[[0, -1][:images]], site.labels[[0, -1][:images]]
    model = model_of(sites, readout)
    assert site.accuracy(model | head_of(site, model).tensors) > 0.7


def test_an_own_head_refuses_another_encoder_even_of_its_width():
    sites, _ = make_sites(0)
    site, model = sites["site-0"], model_of(sites, "moments")
    tensors = model | head_of(site, model).tensors
    with pytest.raises(InputError, match="works only with that site's encoder"):
        site.rotated(np.random.default_rng(0)).accuracy(tensors)
