import numpy as np
import pytest
from numpy.testing import assert_allclose

from fedsight.algorithms.fedq.anchors import (
    CentredSpace,
    coefficient_map,
    coverage,
    profile_map,
    whitening,
)
from fedsight.algorithms.fedq.geometry import gram_of
from fedsight.algorithms.fedq.readout import LinearReadout
from fedsight.algorithms.fedq.summary import class_means, summarise
from fedsight.algorithms.linalg import unit_rows
from tests.support.embeddings import dense, make_sites

EMBEDDINGS = np.array([[3.0, 0], [0, 5], [2, 0]])
LABELS = np.array([0, 0, 2])


def test_summary_by_hand():
    # Class 0 averages the two axes, class 1 is absent, and class 2 lies on the first axis.
    summary = summarise(EMBEDDINGS, LABELS, np.eye(2), num_classes=3, rank=32, readout="prototype")
    cosine = np.sqrt(0.5)
    assert summary.counts.tolist() == [2, 0, 1]
    assert_allclose(summary.eigenvalues, [1 + cosine, 1 - cosine], rtol=1e-6)
    assert_allclose(dense(gram_of(summary)), [cosine], rtol=1e-6)
    assert_allclose(summary.profiles, np.array([[0.5, 0.5], [0, 0], [1, 0]]) / np.sqrt(1.01))


def test_rank_one_keeps_the_largest_eigenpair():
    summary = summarise(EMBEDDINGS, LABELS, np.eye(2), num_classes=3, rank=1, readout="none")
    assert_allclose(dense(gram_of(summary)), [(1 + np.sqrt(0.5)) / 2], rtol=1e-6)


def test_whitening_by_hand():
    # The eigenvalues are 3 and 1, on (1, 1) and (1, -1); a ridge of 0.5 adds 1 to each.
    along, across = 1 / np.sqrt(4), 1 / np.sqrt(2)
    expected = np.array([[along + across, along - across], [along - across, along + across]]) / 2
    assert_allclose(whitening(np.array([[2.0, 1], [1, 2]]), ridge=0.5), expected)


def test_class_profile_is_the_mean_of_its_images_profiles():
    site = make_sites(0)[0]["site-0"]
    each = unit_rows(site.train) @ profile_map(site.anchors)
    label = site.labels[-1]
    assert_allclose(site.summary().profiles[label], each[site.labels == label].mean(0), atol=1e-6)


def test_repeated_anchors_do_not_break_the_whitening():
    assert np.isfinite(profile_map(np.ones((5, 3)))).all()


def test_a_class_without_a_prototype_is_never_predicted():
    # The point faces away from both prototypes, so a row of zeros would have the best cosine.
    scores = LinearReadout.of_prototypes(np.array([[1.0, 0], [0, 0], [0, 1]]))(
        np.array([[-1.0, -2]])
    )
    assert scores.argmax() == 0
    assert scores[0, 1] == -np.inf


def test_a_site_alone_uses_its_class_means():
    classifier = LinearReadout.of_prototypes(class_means(EMBEDDINGS, LABELS, 3))
    confidences = classifier(np.array([[1.0, 0.1], [0.6, 1]]))
    assert confidences.argmax(axis=1).tolist() == [2, 0]


def test_the_mix_of_anchors_by_hand():
    # Centred, these anchors are ±(1, -1)/√2. So EEᵀ has the eigenvalues 2 and 0, and λ is 0.3.
    space = CentredSpace(np.eye(2))
    assert_allclose(space.anchors[:1] @ coefficient_map(space.anchors), [[1 / 2.3, -1 / 2.3]])


def test_coverage_is_full_for_images_like_the_anchors_and_low_for_others():
    site = make_sites(0)[0]["site-5"]
    unrelated = np.random.default_rng(0).normal(size=site.train.shape)
    assert coverage(site.train, site.anchors) > 0.95
    assert coverage(unrelated, site.anchors) < 0.5


@pytest.mark.parametrize(
    ("readout", "floats"),
    [
        ("none", 100 + 32 + 100 * 32),
        ("prototype", 3332 + 100 * 256 + 2),
        ("moments", 28933 + 100 * 256 + 10 * 256 + 1),
        ("transport", 57094 + 100 * 384 // 4 + 100 + 10 * 384 // 2 + 5 * 384 + 1 + 257 * 258 // 2),
    ],
)
def test_the_size_of_each_readouts_summary(readout, floats):
    embeddings = np.random.default_rng(0).normal(size=(456, 384))
    summary = summarise(embeddings[:200], np.arange(200) % 100, embeddings[200:], 100, 32, readout)
    assert sum(array.nbytes for array in summary.arrays().values()) == 4 * floats
