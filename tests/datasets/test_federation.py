import shutil

import pytest

from fedsight.core.errors import InputError
from tests.datasets.helpers import SPLITS, as_partner, paths, plan, uses
from tests.support.images import touch_images


def test_the_held_out_site_only_scores(shapes):
    federation = plan(shapes, holdout="oslo")
    assert uses(federation) == {
        "lyon": ("train", "validation", 60),
        "pune": ("train", "validation", 30),
        "oslo": ("test", 45),
    }
    assert federation.training_sites == ["lyon", "pune"]


def test_without_a_held_out_site_each_keeps_a_test_split(shapes):
    assert list(uses(plan(shapes)).values()) == [(*SPLITS, 60), (*SPLITS, 45), (*SPLITS, 30)]


@pytest.mark.parametrize("method", ["ga", "fedq"])
@pytest.mark.parametrize(
    "layout", [{}, {"holdout": "oslo"}, {"sites": 4}, {"sites": 4, "holdout": "oslo"}]
)
def test_every_image_has_exactly_one_use(shapes, method, layout):
    federation = plan(shapes, method=method, **layout)
    uses = [
        *paths(federation, "train"),
        *paths(federation, "validation"),
        *set(paths(federation, "test")),
        *federation.anchors,
    ]
    assert sorted(uses) == sorted(shapes.rglob("*.png"))


def test_the_methods_are_tested_on_the_same_images(shapes):
    tests = [set(paths(plan(shapes, method=m, sites=3), "test")) for m in ("ga", "fedq")]
    assert tests[0] == tests[1]


def test_the_plan_depends_on_the_seed_and_not_on_where_the_folder_is(shapes, tmp_path):
    def relative(root, seed):
        return [path.relative_to(root) for path in paths(plan(root, sites=3, seed=seed), "train")]

    moved = shutil.copytree(shapes, tmp_path / "moved")
    assert relative(shapes, 0) == relative(moved, 0) != relative(shapes, 1)


@pytest.mark.parametrize(
    ("split_by", "expected"),
    [
        (
            "content",
            ["ax3 ay0 ay2 ay3 bx3 by1 by4", "ax2 ay1 bx2 by3", "bx1 by2 bx2", "ax0 by0 by3"],
        ),
        ("order", ["ax2 ay3 bx1 by4", "ay0 bx0", "bx0 by4 bx4 by1", "ax0 ax1 ax3 ax4 ay0 bx1"]),
    ],
)
def test_the_plan_of_a_seed_never_changes(tmp_path, split_by, expected):
    """Published figures and stored runs rest on it."""
    names = (f"{s}/{c}/{s}{c}{n}.png" for s in "ab" for c in "xy" for n in range(5))
    root = touch_images(tmp_path, *names)
    natural = plan(root, split_by=split_by)
    artificial = plan(root, split_by=split_by, method="fedq", sites=2)
    lists = [paths(natural, "test"), paths(natural, "validation")]
    lists += [artificial.anchors, artificial.sites[0].train.paths]
    assert [" ".join(path.stem for path in files) for files in lists] == expected


def test_an_empty_site_folder_is_left_out_by_name(shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    (root / "accra" / "disc").mkdir(parents=True)
    federation = plan(root)
    assert federation.empty_sites == ("accra",)
    assert federation.training_sites == ["lyon", "oslo", "pune"]
    with pytest.raises(InputError, match='"accra" has no images'):
        plan(root, holdout="accra")


def test_a_site_that_the_partition_leaves_empty_is_left_out(shapes):
    federation = plan(shapes, sites=12, alpha=0.02)
    assert federation.empty_sites
    assert len(federation.empty_sites) + len(federation.training_sites) == 12


def test_anchors_leave_most_of_a_small_data_set_to_the_sites(shapes):
    federation = plan(shapes, method="fedq")
    assert len(federation.anchors) == (135 - len(paths(federation, "test"))) // 4
    assert len(plan(shapes, method="fedq", anchor_count=5).anchors) == 5


def test_a_copy_of_a_test_image_is_never_an_anchor(shapes, tmp_path):
    for number, path in enumerate(shapes.rglob("*.png")):
        shutil.copy(path, tmp_path / f"copy-{number}.png")
    federation = plan(shapes, method="fedq", anchors=tmp_path)
    test_contents = {path.read_bytes() for path in paths(federation, "test")}
    assert len(federation.anchors) == len(paths(federation, "train")) == 135 - len(test_contents)
    assert not any(path.read_bytes() in test_contents for path in federation.anchors)


def test_anchors_that_are_all_test_images_are_refused(shapes):
    with pytest.raises(InputError, match="not test images"):
        plan(shapes, method="fedq", holdout="oslo", anchors=shapes / "oslo")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"holdout": "a"}, "needs two sites"),
        ({}, "too few images or groups for a validation split"),
        ({"method": "fedq", "readout": "none"}, "too few images or groups for a test split"),
        ({"alpha": 0.1}, "--alpha has no effect"),
    ],
)
def test_a_federation_that_cannot_be_made_is_refused(tmp_path, settings, message):
    touch_images(tmp_path, "a/cat/1.png", "a/dog/2.png", "b/cat/3.png", "b/dog/4.png")
    with pytest.raises(InputError, match=message):
        plan(tmp_path, **settings)


def test_small_classes_are_withheld_as_at_a_partner_site(tmp_path):
    counts = {"a/ant": 2, "a/cat": 20, "a/dog": 4, "b/ant": 1, "b/cat": 20, "b/dog": 20}
    touch_images(tmp_path, *(f"{at}/{n}.png" for at, count in counts.items() for n in range(count)))
    asked = {"method": "fedq", "readout": "none", "min_class_images": 5}
    federation = plan(tmp_path, **asked)
    assert federation.classes == ("cat", "dog")
    for site, classes in zip(federation.sites, ({"cat"}, {"cat", "dog"}), strict=True):
        partner = as_partner(tmp_path / site.name, federation.classes, True, **asked)
        assert (site.train.paths, site.test.paths) == (partner.train.paths, partner.test.paths)
        assert site.train.labels.tolist() == partner.train.labels.tolist()
        assert {path.parent.name for path in (*site.train.paths, *site.test.paths)} == classes
