from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.partition import dirichlet_partition, split_off

class_sizes = st.lists(st.integers(0, 30), min_size=1, max_size=8)
generators = st.integers(0, 10**6).map(np.random.default_rng)


def image_set(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return ImageSet(tuple(Path(f"{y}/{n}") for n, y in enumerate(labels)), labels)


def assert_partition(parts, whole):
    joined = ImageSet.join(parts)
    assert sorted(joined.paths) == sorted(whole.paths)
    assert [int(path.parent.name) for path in joined.paths] == joined.labels.tolist()


@given(class_sizes, st.floats(0.01, 0.99), generators)
def test_a_split_takes_each_class_in_proportion(sizes, fraction, generator):
    images = image_set(sizes)
    rest, sample = split_off(images, fraction, generator)
    assert_partition([rest, sample], images)
    assert len(sample) == int(fraction * len(images))
    due = np.array(sizes) * len(sample) / max(len(images), 1)
    assert np.abs(np.bincount(sample.labels, minlength=len(sizes)) - due).max() < 1


@given(class_sizes, st.integers(2, 12), st.sampled_from([1e-4, 0.1, 1, 1e4]), generators)
def test_a_partition_gives_each_image_to_one_site(sizes, num_sites, alpha, generator):
    images = image_set(sizes)
    shares = dirichlet_partition(images, num_sites, alpha, generator)
    assert len(shares) == num_sites
    assert_partition(shares, images)


def test_a_file_without_a_group_keeps_its_own_wherever_it_goes():
    first, second = image_set([2]), image_set([0, 3])
    joined = ImageSet.join([first, second])
    assert len(set(joined.groups)) == 5
    assert joined.take(np.arange(2, 5)).groups.tolist() == second.groups.tolist()


def test_a_rare_class_reaches_the_sample_though_its_groups_are_mostly_another():
    labels = np.array([[0, 0, 1]] * 4 + [[0, 0, 0]] * 16).ravel()
    images = ImageSet(image_set([60]).paths, labels, np.repeat(np.arange(20), 3))
    for seed in range(10):
        _, sample = split_off(images, 0.25, np.random.default_rng(seed))
        assert np.bincount(sample.labels).tolist() == [14, 1]


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    shares = dirichlet_partition(image_set([100] * 300), 4, alpha, np.random.default_rng(0))
    proportions = np.array([np.bincount(share.labels, minlength=300) for share in shares]) / 100
    assert proportions.var() == pytest.approx(0.25 * 0.75 / (4 * alpha + 1), rel=0.15)
