"""Drawing splits and sites, with groups and with splits that the data gives."""

from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsight.core.errors import InputError
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.partition import Draws, assign_folds
from tests.datasets.helpers import as_partner, paths, plan, sizes, uses
from tests.support.images import touch_images

class_sizes = st.lists(st.integers(0, 30), min_size=1, max_size=8)
seeds = st.integers(0, 10**6)
CLASSES = [f"class {number}" for number in range(300)]

SPLITS = {"train": 10, "validation": 2, "test": 3}
LAYOUTS = [{}, {"holdout": "c"}, {"sites": 3}, {"sites": 3, "holdout": "c"}]


def image_set(sizes):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    return ImageSet(
        tuple(Path(f"{y}/{n}") for n, y in enumerate(labels)), labels, np.arange(len(labels))
    )


def assert_partition(parts, whole):
    joined = ImageSet.join(parts)
    assert sorted(joined.paths) == sorted(whole.paths)
    assert [int(path.parent.name) for path in joined.paths] == joined.labels.tolist()


def test_a_split_takes_its_fraction_of_each_class():
    images = image_set([4000, 1000])
    counts = np.bincount(images.labels[Draws(0).sample(images, 0.2, "validation", "a")])
    assert counts / [4000, 1000] == pytest.approx(0.2, abs=0.03)


@given(class_sizes, st.floats(0.01, 0.99), st.sampled_from([1, 5]), seeds)
def test_a_class_keeps_its_least_for_training_and_then_reaches_each_split(
    sizes, fraction, least, seed
):
    images = image_set(sizes)
    tested = Draws(seed).sample(images, fraction, "test", "a", least)
    rest = images.where(~tested)
    validates = Draws(seed).sample(rest, fraction, "validation", "a", least)
    for label, size in enumerate(sizes):
        kept = least if size >= least else min(size, 1)
        assert np.sum(rest.labels[~validates] == label) >= kept
        assert (label in images.labels[tested]) == (size > kept)
        assert (label in rest.labels[validates]) == (size > kept + 1)


@pytest.mark.parametrize(
    "place",
    [
        lambda images: Draws(1).sample(images, 0.2, "validation", "a"),
        lambda images: assign_folds(images, 5, seed=1),
    ],
)
def test_other_images_and_their_order_move_nothing(place):
    images = image_set([200, 100])
    some = np.random.default_rng(0).permutation(300)[:150]
    assert place(images.take(some)).tolist() == place(images)[some].tolist()


@given(class_sizes, seeds)
def test_no_fold_has_all_of_a_class_that_has_two_groups(sizes, seed):
    images = image_set(sizes)
    folds = assign_folds(images, 5, seed)
    assert len(set(folds)) >= min(len(images), 2)
    for label, size in enumerate(sizes):
        assert len(set(folds[images.labels == label])) >= min(size, 2)


@given(class_sizes, st.integers(2, 12), st.sampled_from([1e-4, 0.1, 1, 1e4]), seeds)
def test_a_partition_gives_each_image_to_one_site(sizes, num_sites, alpha, seed):
    images = image_set(sizes)
    sites = Draws(seed).partition(images, CLASSES, num_sites, alpha)
    assert len(sites) == num_sites
    assert_partition(sites, images)


def test_a_rare_class_reaches_the_sample_though_its_groups_are_mostly_another():
    labels = np.array([[0, 0, 1]] * 4 + [[0, 0, 0]] * 16).ravel()
    images = ImageSet(image_set([60]).paths, labels, np.repeat(np.arange(20), 3))
    for seed in range(10):
        sampled = Draws(seed).sample(images, 0.05, "validation", "a")
        assert set(labels[sampled]) == set(labels[~sampled]) == {0, 1}


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    sites = Draws(0).partition(image_set([100] * 300), CLASSES, 4, alpha)
    proportions = np.array([np.bincount(site.labels, minlength=300) for site in sites]) / 100
    # Each of a class's 100 images draws its site, which makes the counts Dirichlet-multinomial.
    variance = 0.25 * 0.75 / (4 * alpha + 1) * (1 + 4 * alpha / 100)
    assert proportions.var() == pytest.approx(variance, rel=0.15)


def write_splits(root, **splits_by_site):
    return touch_images(
        root,
        *(
            f"{site}/{split}/{name}/{number}.png"
            for site, splits in splits_by_site.items()
            for split in splits
            for name in ("cat", "dog")
            for number in range(SPLITS.get(split, 10))
        ),
    )


def write_patients(root, patient_of):
    """Write three sites of 20 visits, each with three images in two classes."""
    lines = {
        f"{patient_of(site, visit)}/{site}-{visit}-{shot}.png": (
            f"{'ill' if shot < visit % 3 else 'well'},{site},{patient_of(site, visit)}"
        )
        for site in "abc"
        for visit in range(20)
        for shot in range(3)
    }
    touch_images(root, *lines)
    text = "".join(f"{path},{rest}\n" for path, rest in lines.items())
    (root / "labels.csv").write_text(f"path,label,site,group\n{text}")
    return root / "labels.csv"


def assert_patients_in_one_split(federation):
    patients = [{path.parent.name for path in paths(federation, split)} for split in SPLITS]
    assert all(patients)
    assert not any(first & second for first, second in combinations(patients, 2))


@pytest.mark.parametrize("method", ["ga", "fedq"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_image_stays_in_the_split_that_it_came_in(tmp_path, method, layout):
    root = write_splits(tmp_path, a=SPLITS, b=SPLITS, c=SPLITS)
    even = {"alpha": 100} if "sites" in layout else {}  # Each then gets some validation images.
    federation = plan(root, method=method, **layout, **even)
    trainers, tested = ("[ab]", "c") if "holdout" in layout else ("*", "*")
    train = {*paths(federation, "train"), *federation.anchors}
    assert train == set(root.glob(f"{trainers}/train/*/*"))
    assert set(paths(federation, "test")) == set(root.glob(f"{tested}/test/*/*"))
    if method == "ga":
        assert set(paths(federation, "validation")) == set(root.glob(f"{trainers}/validation/*/*"))


def test_a_split_that_the_data_lacks_comes_out_of_its_training_images(tmp_path):
    no_test = plan(write_splits(tmp_path / "1", a=["train", "validation"], b=["train"]))
    assert uses(no_test) == {"a": (*SPLITS, 24), "b": (*SPLITS, 20)}
    assert sizes(no_test)["a"][1] == 4
    assert "brings no test split" in no_test.notes[0]
    no_validation = plan(write_splits(tmp_path / "2", a=["train", "test"], b=["train"]))
    assert uses(no_validation) == {"a": (*SPLITS, 26), "b": ("train", "validation", 20)}
    assert sizes(no_validation)["a"][2] == 6


def test_a_site_that_brings_no_splits_is_split_as_usual(tmp_path):
    federation = plan(write_splits(tmp_path, a=SPLITS, b=["."]))
    assert (sizes(federation)["a"], uses(federation)["b"]) == ((20, 4, 6), (*SPLITS, 20))


def test_a_site_with_only_test_images_scores_the_model(tmp_path):
    root = write_splits(tmp_path, a=["train"], b=["train"], c=["test"], d=["validation"])
    federation = plan(root, test_fraction=0.5)
    assert uses(federation) == dict.fromkeys("ab", ("train", "validation", 20)) | {"c": ("test", 6)}
    assert federation.notes == (
        "Not used: the validation images of d, where nothing is trained.",
        "--test-fraction gives way to the data's own test split.",
    )
    assert sizes(plan(root, method="fedq", readout="none")) == {"a": (20, 0, 6), "b": (20, 0, 6)}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_group_spans_two_splits_or_two_artificial_sites(tmp_path, layout):
    manifest = write_patients(tmp_path, lambda site, visit: f"{site}{visit}")
    for seed in range(3):
        federation = plan(manifest, seed=seed, **layout)
        assert_patients_in_one_split(federation)
        owners = {
            (path.parent.name, group, site.name)
            for site in federation.sites
            for part in (site.train, site.validation, site.test)
            for path, group in zip(part.paths, part.groups, strict=True)
        }
        assert len(owners) == len({group for _, group, _ in owners}) == 60


def test_a_patient_of_several_sites_is_in_one_split_and_cannot_be_held_out(tmp_path):
    manifest = write_patients(
        tmp_path, lambda site, visit: visit if visit % 2 else f"{site}{visit}"
    )
    for seed in range(5):
        assert_patients_in_one_split(plan(manifest, seed=seed))
    with pytest.raises(InputError, match="A group spans the held-out site and another"):
        plan(manifest, holdout="c")


def test_each_site_has_validation_images_even_if_only_one_brings_them(tmp_path):
    write_splits(tmp_path, lyon=["train", "val", "test"], oslo=["train", "test"])
    assert all(validation for _, validation, _ in sizes(plan(tmp_path)).values())


def test_fedq_scores_a_test_only_site_apart_from_the_others_own_tests(tmp_path):
    write_splits(tmp_path, lyon=["train", "test"], oslo=["train", "test"], pune=["test"])
    federation = plan(tmp_path, method="fedq")
    holders = {site.name: {p.parts[-4] for p in site.test.paths} for site in federation.sites}
    assert holders == {
        "lyon": {"lyon"},
        "oslo": {"oslo"},
        "pune (1)": {"pune"},
        "pune (2)": {"pune"},
    }


@pytest.mark.parametrize("method", [{"method": "ga"}, {"method": "fedq", "readout": "none"}])
@pytest.mark.parametrize("splits", [["."], ["train"], ["train", "validation"], SPLITS])
@pytest.mark.parametrize("holdout", [None, "c"])
def test_a_partner_site_has_the_splits_of_the_simulation(tmp_path, method, splits, holdout):
    root = write_splits(tmp_path, a=splits, b=splits, c=splits)
    federation = plan(root, holdout=holdout, seed=3, **method)
    for site in federation.sites[:2]:
        partner = as_partner(root / site.name, federation.classes, not holdout, seed=3, **method)
        # Under a hold-out, a simulated FedQ site also scores the held-out site's images.
        for split in ("train", "validation") if holdout else SPLITS:
            assert getattr(partner, split).paths == getattr(site, split).paths
