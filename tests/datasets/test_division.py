"""Splits that the data brings, and groups."""

from itertools import combinations

import pytest

from fedsight.errors import InputError
from tests.datasets.helpers import paths, plan, sizes
from tests.support.images import touch_images

SPLITS = {"train": 10, "validation": 2, "test": 3}
LAYOUTS = [{}, {"holdout": "c"}, {"sites": 3}, {"sites": 3, "holdout": "c"}]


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
    federation = plan(root, method=method, **layout)
    trainers, tested = ("[ab]", "c") if "holdout" in layout else ("*", "*")
    train = {*paths(federation, "train"), *federation.anchors}
    assert train == set(root.glob(f"{trainers}/train/*/*"))
    assert set(paths(federation, "test")) == set(root.glob(f"{tested}/test/*/*"))
    if method == "ga":
        assert set(paths(federation, "validation")) == set(root.glob(f"{trainers}/validation/*/*"))


def test_a_split_that_the_data_lacks_comes_out_of_its_training_images(tmp_path):
    no_test = plan(write_splits(tmp_path / "1", a=["train", "validation"], b=["train"]))
    assert sizes(no_test) == {"a": (16, 4, 4), "b": (14, 2, 4)}
    assert "brings no test split" in no_test.notes[0]
    no_validation = plan(write_splits(tmp_path / "2", a=["train", "test"], b=["train"]))
    assert sizes(no_validation) == {"a": (17, 3, 6), "b": (17, 3, 0)}


def test_a_site_that_brings_no_splits_is_split_as_usual(tmp_path):
    federation = plan(write_splits(tmp_path, a=SPLITS, b=["."]))
    assert sizes(federation) == {"a": (20, 4, 6), "b": (14, 2, 4)}


def test_a_site_with_only_test_images_scores_the_model(tmp_path):
    root = write_splits(tmp_path, a=["train"], b=["train"], c=["test"], d=["validation"])
    federation = plan(root, test_fraction=0.5)
    assert sizes(federation) == {"a": (17, 3, 0), "b": (17, 3, 0), "c": (0, 0, 6)}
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
