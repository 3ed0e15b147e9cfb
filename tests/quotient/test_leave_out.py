"""Leave-one-out scores, against building the model again without each image."""

from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import softmax

from fedsight.evaluation.calibration import fit_temperature, loss_curve
from fedsight.quotient import leave_out
from fedsight.quotient.readout import LinearReadout, fit_readout
from tests.support.embeddings import EmbeddedSite, federate_sites, make_sites


def wide_sites(width=60, classes=5, per_class=6, anchors=40):
    """Two sites on one encoder, with so few images that the model learns them by heart."""
    generator = np.random.default_rng(0)
    centres = 0.4 * generator.normal(size=(classes, width))
    labels = np.repeat(np.arange(classes), per_class)

    def sample(labels):
        return centres[labels] + generator.normal(size=(len(labels), width))

    shared, test_labels = sample(np.arange(anchors) % classes), np.arange(900) % classes
    test = sample(test_labels)
    return {
        name: EmbeddedSite(sample(labels), labels, shared, test, test_labels, classes)
        for name in "ab"
    }


def left_out(sites, name, readout):
    model, _ = federate_sites(sites, readout)
    statistics = leave_out.statistics(
        [site.summary(readout=readout) for site in sites.values()], readout
    )
    site = sites[name]
    return leave_out.left_out_scores(site.train, site.labels, model, statistics, site.anchors)


def rebuilt(sites, name, readout):
    site, rows = sites[name], []
    for index in range(len(site.labels)):
        kept = np.arange(len(site.labels)) != index
        others = sites | {name: replace(site, train=site.train[kept], labels=site.labels[kept])}
        model = fit_readout([own.summary(readout=readout) for own in others.values()], readout)
        rows.append(LinearReadout.of(model, site.anchors)(site.train[[index]])[0])
    return np.array(rows)


def test_prototypes_are_left_out_exactly():
    sites = wide_sites()
    assert_allclose(
        left_out(sites, "a", "prototype")[0], rebuilt(sites, "a", "prototype"), atol=1e-4
    )


@pytest.mark.parametrize("readout", ["moments", "transport"])
def test_a_discriminant_is_left_out_nearly(readout):
    sites = wide_sites()
    site = sites["a"]
    seen = LinearReadout.of(federate_sites(sites, readout)[0], site.anchors)(site.train)
    estimated, _ = left_out(sites, "a", readout)
    exact = rebuilt(sites, "a", readout)

    def error(scores):
        return np.std(scores - exact, axis=1).mean()

    assert error(estimated) < error(seen) / 5


@pytest.mark.parametrize("readout", ["prototype", "moments", "transport"])
def test_left_out_scores_calibrate_where_the_training_scores_mislead(readout):
    sites = wide_sites(width=150, classes=30, per_class=3, anchors=150)
    site = sites["a"]
    score = LinearReadout.of(federate_sites(sites, readout)[0], site.anchors)
    test = score(site.test)
    accuracy = np.mean(test.argmax(axis=1) == site.test_labels)

    def error(curves):
        return abs(softmax(test / fit_temperature(curves), axis=1).max(axis=1).mean() - accuracy)

    assert error(loss_curve(score(own.train), own.labels) for own in sites.values()) > 0.2
    assert error(loss_curve(*left_out(sites, name, readout)) for name in sites) < 0.1


def test_each_encoder_of_transport_gets_its_own_statistics():
    sites, _ = make_sites(0, num_sites=3, num_classes=4, classes_held=4)
    for name in sites:
        estimated, _ = left_out(sites, name, "transport")
        exact = rebuilt(sites, name, "transport")
        centred = [scores - scores.mean(axis=1, keepdims=True) for scores in (estimated, exact)]
        assert np.corrcoef(*(scores.ravel() for scores in centred))[0, 1] > 0.98


@pytest.mark.parametrize("readout", ["prototype", "moments", "transport"])
def test_the_only_image_of_a_class_is_not_scored(readout):
    sites = {
        name: replace(site, train=site.train[first:], labels=site.labels[first:])
        for (name, site), first in zip(wide_sites().items(), (5, 6), strict=True)
    }
    scores, labels = left_out(sites, "a", readout)
    assert (len(labels), labels.min(), np.isfinite(scores).all()) == (24, 1, True)
