import shutil
from dataclasses import replace

import pytest

from fedsight.core.errors import InputError
from fedsight.datasets.checking import data_warnings, require_readable
from fedsight.datasets.images import inspection
from tests.datasets.helpers import plan, read
from tests.support.images import touch_images

BROKEN = ("lyon/disc/003b.png", "oslo/ring/0.jpg", "pune/only broken/1.png")


@pytest.fixture
def damaged(shapes, tmp_path):
    return touch_images(shutil.copytree(shapes, tmp_path / "data"), *BROKEN)


@pytest.fixture
def decoded(monkeypatch):
    opened, read = [], inspection.with_frames
    monkeypatch.setattr(inspection, "with_frames", lambda p, *a: opened.append(p) or read(p, *a))
    return opened


def outline(federation, root):
    parts = [part for s in federation.sites for part in (s.train, s.validation, s.test)]
    files = [[path.relative_to(root) for path in part.paths] for part in parts]
    numbers = [(part.labels.tolist(), part.groups.tolist()) for part in parts]
    return federation.classes, files, numbers, [a.relative_to(root) for a in federation.anchors]


def test_every_broken_file_is_named_before_training(damaged):
    with pytest.raises(InputError, match="--skip-unreadable") as refusal:
        require_readable(plan(damaged))
    assert all(name in str(refusal.value) for name in BROKEN)


@pytest.mark.parametrize("settings", [{"holdout": "oslo"}, {"method": "fedq", "sites": 3}])
def test_skipping_gives_the_plan_of_data_without_those_files(shapes, damaged, settings):
    federation = plan(damaged, skip_unreadable=True, **settings)
    assert outline(federation, damaged) == outline(plan(shapes, **settings), shapes)
    assert federation.skipped == tuple(damaged / name for name in BROKEN)
    assert "Skipped as unreadable" in "".join(data_warnings(federation))


def test_broken_anchors_are_skipped_too(shapes, damaged):
    settings = {"method": "fedq", "holdout": "oslo", "skip_unreadable": True}
    federation = plan(shapes, anchors=damaged / "lyon", **settings)
    assert (len(federation.anchors), federation.skipped) == (60, (damaged / BROKEN[0],))


def test_a_file_that_a_manifest_lists_in_vain_is_unreadable(damaged):
    manifest = damaged / "labels.csv"
    manifest.write_text("path,label\nlyon/disc/000.png,a\nlyon/ring/000.png,b\ngone.png,b\n")
    assert read(manifest, skip_unreadable=True).skipped == (damaged / "gone.png",)


def test_a_readable_image_is_decoded_again_only_if_it_changes(damaged, decoded):
    read(damaged, skip_unreadable=True)
    assert len(decoded) == 135 + len(BROKEN)
    decoded.clear()
    touch_images(damaged, "lyon/disc/000.png")
    skipped = read(damaged, skip_unreadable=True).skipped
    assert set(decoded) == set(skipped) == {damaged / n for n in (*BROKEN, "lyon/disc/000.png")}


def test_a_cache_that_cannot_be_written_changes_nothing(damaged, monkeypatch):
    monkeypatch.setenv("FEDSIGHT_CACHE", str(damaged / BROKEN[0]))
    assert len(read(damaged, skip_unreadable=True).skipped) == len(BROKEN)


def test_a_second_plan_opens_no_image(shapes, monkeypatch):
    plan(shapes)
    monkeypatch.setattr("PIL.Image.open", lambda path: pytest.fail(f"{path} was opened"))
    assert plan(shapes).training_sites == ["lyon", "oslo", "pune"]


def test_data_with_nothing_readable_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"No image of .* can be read"):
        read(touch_images(tmp_path, "cat/1.png", "dog/2.png"), skip_unreadable=True)


def test_a_misspelt_class_at_the_held_out_site_draws_a_warning(shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    assert list(data_warnings(plan(root, holdout="oslo"))) == []
    (root / "oslo/ring").rename(root / "oslo/rings")
    alike, warning = data_warnings(plan(root, holdout="oslo"))
    assert '"ring" and "rings"' in alike
    assert '"rings" has test images but no training image' in warning
    assert 'Did you mean "ring"' in warning


def test_a_class_is_not_taken_for_a_misspelling_of_one_that_the_test_has_too(shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    (root / "oslo/disc").rename(root / "oslo/string")
    (warning,) = data_warnings(plan(root, holdout="oslo"))
    assert warning.endswith("so they will all count as wrong.")


def test_patient_folders_under_classes_draw_a_warning(tmp_path):
    touch_images(
        tmp_path, *(f"{c}/{c}-patient/{n}.png" for c in ("ill", "well") for n in range(20))
    )
    assert "No two sites share a class" in "".join(data_warnings(plan(tmp_path)))


def test_a_run_warns_of_all_that_check_does_without_full_paths(shapes, tmp_path):
    root = shutil.copytree(shapes, tmp_path / "data")
    (root / "pune/disc").rename(root / "pune/Disc ")
    shutil.copy(root / "lyon/ring/000.png", root / "pune/ring/copy.png")
    touch_images(root, "lyon/disc/broken.png")
    merged, skipped, parted = data_warnings(plan(root, holdout="oslo", skip_unreadable=True))
    assert '"Disc " as "disc"' in merged
    assert skipped == "Skipped as unreadable: lyon/disc/broken.png."
    assert "different sites, which" in parted
    assert ": lyon/ring/000.png equals pune/ring/copy.png." in parted


def test_a_site_alone_warns_of_nothing_that_other_sites_may_explain(shapes):
    federation = plan(shapes, holdout="oslo")
    for site in federation.sites:
        assert list(data_warnings(replace(federation, sites=(site,)))) == []
