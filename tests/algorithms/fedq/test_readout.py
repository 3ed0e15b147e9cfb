import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.readout import (
    LinearReadout,
    QuotientClassifier,
    evened,
    fit_readout,
)
from fedsight.algorithms.fedq.server import federate
from fedsight.algorithms.fedq.summary import class_means, summarise
from fedsight.algorithms.moments import Gaussians, Moments
from fedsight.core.errors import InputError
from tests.support.embeddings import federate_sites, make_sites

READOUTS = ["prototype", "moments", "transport"]


def test_discriminant_by_hand():
    points, labels = np.array([[0.0, 1], [2, 1], [-4, 0], [-2, 0]]), np.array([0, 0, 2, 2])
    # The covariance is diag(1, 0). Halfway to its mean variance it is diag(3/4, 1/4).
    expected = [[4 / 3, 0, -4], [4, 0, 0], [-(4 / 3 + 4) / 2, -np.inf, -6]]
    assert_allclose(Moments.of(points, labels, 3).discriminant(), expected)


def test_evening_out_by_hand():
    # Lengths of 1 and 7 have the mean 4, so the means are scaled by √4 and √(4/7).
    means, held = np.array([[1.0, 0], [0, 7], [0, 0]]), np.array([True, True, False])
    scaled = means * np.sqrt([[4], [4 / 7], [1]])
    before, after = (Gaussians(rows, np.eye(2), held).discriminant() for rows in (means, scaled))
    assert_allclose(evened(before), after)


def test_moments_add_and_map_as_their_points_do():
    generator = np.random.default_rng(0)
    points, linear_map = generator.normal(size=(9, 4)), generator.normal(size=(4, 3))
    labels = np.arange(9) % 3
    parts = Moments.of(points[:4], labels[:4], 3) + Moments.of(points[4:], labels[4:], 3)
    whole = Moments.of(points @ linear_map, labels, 3)
    assert_allclose(parts.mapped(linear_map).discriminant(), whole.discriminant())


def test_one_image_of_each_class_still_gives_a_classifier():
    assert np.isfinite(Moments.of(np.eye(3), np.arange(3), 3).discriminant()).all()


def test_profiles_are_averaged_by_count():
    def site(direction, count):
        embeddings = np.tile(direction, (count, 1))
        return summarise(embeddings, np.zeros(count, int), np.eye(2), 2, 32, "prototype")

    model = fit_readout([site([1.0, 0], 3), site([0, 1.0], 1)], "prototype")
    assert_allclose(model["profiles"] * np.sqrt(1.01), [[0.75, 0.25], [0, 0]], rtol=1e-6)


@pytest.mark.parametrize("readout", READOUTS)
@given(seed=st.integers(0, 10**6))
def test_rotating_each_sites_embeddings_changes_nothing(readout, seed):
    # No two of these share an encoder. Those that do must stay unrotated for `transport`.
    sites, _ = make_sites(seed, num_sites=4)
    generator = np.random.default_rng(seed)
    rotated = {name: site.rotated(generator) for name, site in sites.items()}
    plain, turned = federate_sites(sites, readout)[0], federate_sites(rotated, readout)[0]

    assert_allclose(
        turned["geometry"], plain["geometry"], atol=0.02 if readout == "transport" else 1e-4
    )
    for name, site in sites.items():
        assert not np.allclose(rotated[name].test, site.test)
        assert_allclose(
            QuotientClassifier(turned, rotated[name].anchors)(rotated[name].test),
            QuotientClassifier(plain, site.anchors)(site.test),
            # `transport` rounds its means and keeps a diagonal, which depend on the axes.
            atol=0.2 if readout == "transport" else 1e-4,
        )


@pytest.mark.parametrize("readout", READOUTS)
def test_a_site_that_arrives_later_with_a_new_encoder_beats_every_site_alone(readout):
    sites, _ = make_sites(0, num_sites=7)
    late = sites.pop("site-6")
    alone = []
    for site in sites.values():
        classify = LinearReadout.of_prototypes(class_means(site.train, site.labels, 12))
        alone.append(np.mean(classify(site.test).argmax(1) == site.test_labels))
    assert late.accuracy(federate_sites(sites, readout)[0]) > max(alone) + 0.15


def test_embeddings_that_cannot_be_classified_are_refused():
    sites, _ = make_sites(0)
    site = sites["site-0"]
    classify = QuotientClassifier(federate_sites(sites, "moments")[0], site.anchors)
    for wrong in (site.test[0], site.test[:, 1:], site.test * np.nan):
        with pytest.raises(InputError, match=r"must be finite, with shape \(n, 20\)"):
            classify(wrong)


@pytest.mark.parametrize("readout", READOUTS)
def test_other_anchors_are_refused_by_the_classifier(readout):
    sites, _ = make_sites(0)
    with pytest.raises(InputError, match="built on 40 anchors, not 39"):
        QuotientClassifier(federate_sites(sites, readout)[0], sites["site-0"].anchors[1:])


@pytest.mark.parametrize(
    ("readout", "limits"),
    [("prototype", {}), ("prototype", {"epsilon": 8}), ("moments", {}), ("transport", {})],
)
def test_a_stored_head_gives_the_models_answers_from_one_row_for_each_class(readout, limits):
    sites, _ = make_sites(0)
    sent = {name: site.contribution(readout, **limits) for name, site in sites.items()}
    model, site = federate(sent, readout)[0], sites["site-0"]
    tensors = LinearReadout.of(model, site.anchors).folded(site.anchors).tensors("one")
    assert sorted(tensor.shape for tensor in tensors.values()) == [(12,), (20,), (20, 12)]
    assert LinearReadout.stored(tensors, "another") is None
    heads = LinearReadout.stored(tensors, "one"), LinearReadout.of(model, site.anchors)
    assert np.array_equal(*(head(site.test).argmax(axis=1) for head in heads))
