"""What can be done with a finished `fedq` run."""

import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from fedsight.runs.reading import read_result
from fedsight.runs.summaries import read_summary
from tests.support.images import DINO, RESNET, write_classes
from tests.support.in_process import run_in_process


@pytest.fixture(scope="module")
def world(shapes, tmp_path_factory):
    """Runs with and without the site "zug". Each trains on all its sites' images."""
    root = tmp_path_factory.mktemp("world")
    data = shutil.copytree(shapes, root / "data")
    common = {
        **{"method": "fedq", "readout": "transport", "encoders": RESNET, "image-size": 56},
        **{"data": data, "holdout": "pune", "anchors": write_classes(root / "anchors", 10)},
    }
    run_in_process(common | {"out": root / "without"})
    write_classes(data / "zug", per_class=8, classes=["ring", "stripes"])
    (data / "zug/site.toml").write_text(f'encoder = "{DINO}"')
    run_in_process(common | {"out": root / "with"})
    shutil.copytree(root / "without", root / "site-copy")
    only_the_servers = shutil.ignore_patterns("0*.safetensors", "own-heads.*", "split.csv")
    shutil.copytree(root / "without.private", root / "site-copy.private", ignore=only_the_servers)
    return root


def model_of(folder):
    return (folder / "model.safetensors").read_bytes()


def summarise_zug(fedsight, world, out, *options):
    arguments = ["--data", world / "data/zug", "--encoder", DINO, "--out", out, *options]
    return fedsight("summarise", world / "site-copy", *arguments)


def test_adding_a_site_gives_the_model_of_a_fresh_run(fedsight, world, tmp_path):
    assert summarise_zug(fedsight, world, tmp_path / "zug")[0] == 0
    out = tmp_path / "run"
    assert fedsight("update", world / "without", "--add", tmp_path / "zug", "--out", out)[0] == 0
    assert model_of(out) == model_of(world / "with") != model_of(world / "without")
    assert read_result(out).sites == ["lyon", "oslo", "zug"]
    assert "No site has tested this model" in (out / "report.html").read_text()
    assert "not chances of being right" in fedsight("predict", out, world / "data/pune/disc")[2]


def test_removing_a_site_gives_the_model_of_a_fresh_run_and_erases_its_summary(
    fedsight, world, tmp_path
):
    run = shutil.copytree(world / "with", tmp_path / "run")
    shutil.copytree(world / "with.private", tmp_path / "run.private")
    assert fedsight("update", run, "--remove", "zug", "--out", run, "--overwrite")[0] == 0
    assert model_of(run) == model_of(world / "without")
    assert "zug" not in (run / "report.html").read_text()
    assert not (run / "evaluation.json").exists()
    assert len(list(run.with_suffix(".private").glob("*.safetensors"))) == 3  # No own heads.
    assert run.with_suffix(".private").stat().st_mode & 0o777 == 0o700


def share_right(rows):
    return sum(Path(row["path"]).parent.name == row["label"] for row in rows) / len(rows)


def test_a_member_predicts_with_its_own_head_and_encoder(fedsight, world):
    def predict(*options):
        return fedsight("predict", world / "with", world / "data/zug", "--site", "zug", *options)

    assert share_right(predict()[1]) == 1
    status, _, errors = predict("--encoder", RESNET)
    assert (status, "works only with that site's encoder" in errors) == (2, True)


def test_an_update_names_every_site_that_enters_or_leaves_the_model(fedsight, world, tmp_path):
    def update(source, name, *options):
        assert fedsight("update", source, *options, "--out", tmp_path / name)[0] == 0
        result = read_result(tmp_path / name)
        return [caution.text for caution in result.cautions if caution.kind == "membership"]

    swapped = tmp_path / "swapped"
    for old, new in (("disc", "ring"), ("ring", "stripes"), ("stripes", "disc")):
        shutil.copytree(world / "data/pune" / old, swapped / new)
    options = ["--data", swapped, "--encoder", RESNET, "--out", tmp_path / "summary"]
    fedsight("summarise", world / "with", *options)

    added, heads = update(world / "with", "a", "--add", tmp_path / "summary")
    assert added == "Not added, but left out: “swapped”."
    assert "from before this update" in heads
    assert "summaries of 3 sites" in (tmp_path / "a/report.html").read_text()
    assert fedsight("predict", tmp_path / "a", world / "data/lyon/disc", "--site", "lyon")[0] == 0
    readmitted = "Left out before, and now in the model: “swapped”."
    assert readmitted in update(tmp_path / "a", "b", "--keep-sites", "swapped")
    # One other site is no standard to judge by.
    removed, back, heads = update(tmp_path / "a", "c", "--remove", "oslo", "zug")
    assert (removed, back) == ("Removed as asked: 2 sites.", readmitted)
    assert "own models are dropped" in heads
    update(tmp_path / "b", "d", "--remove", "zug")
    assert read_result(tmp_path / "d").outliers == []


@pytest.mark.parametrize("labelled", [True, False])
def test_a_late_site_adapts_and_evaluates_with_a_new_encoder(fedsight, world, tmp_path, labelled):
    images = pune = world / "data/pune"
    if not labelled:
        (images := tmp_path / "images").mkdir()
        for number, path in enumerate(pune.glob("*/*.png")):
            shutil.copy(path, images / f"{number}.png")
    adapted, scores = tmp_path / "adapted", tmp_path / "scores"
    assert (
        fedsight("adapt", world / "site-copy", images, "--encoder", DINO, "--out", adapted)[0] == 0
    )
    assert model_of(adapted) != model_of(world / "site-copy")
    assert fedsight("evaluate", adapted, pune, "--out", scores)[0] == 0
    result = read_result(scores)
    assert result.accuracy >= 0.9
    (site,) = result.per_site.values()
    assert (site.encoder, result.calibrated) == (DINO, labelled)


def test_a_model_with_noise_is_adapted_only_with_labels(fedsight, shapes, tmp_path):
    private = {"method": "fedq", "readout": "prototype", "epsilon": 8, "encoders": RESNET}
    run_in_process(private | {"image-size": 56, "data": shapes, "out": tmp_path / "run"})
    assert fedsight("adapt", tmp_path / "run", shapes / "pune", "--out", tmp_path / "a")[0] == 0
    assert read_result(tmp_path / "a").accuracy > 0.8
    images = shapes / "lyon/disc"
    status, _, errors = fedsight("adapt", tmp_path / "run", images, "--out", tmp_path / "b")
    assert (status, "cannot be adapted without labels" in errors) == (2, True)


def test_the_run_folder_holds_a_head_for_each_encoder_and_no_anchor_or_covariance(world):
    assert not list((world / "with").rglob("*.png"))
    assert len(list((world / "with.private/anchors").iterdir())) == 30
    tensors = load_file(world / "with/model.safetensors")
    assert {t.shape for t in tensors.values()} == {(3,), (3, 3), (384,), (384, 3), (512,), (512, 3)}


def test_without_the_private_folder_the_runs_encoders_work_and_others_are_refused(
    fedsight, world, tmp_path
):
    both, one = (shutil.copytree(world / name, tmp_path / name) for name in ("with", "without"))
    pune = world / "data/pune"
    for encoder in (RESNET, DINO):
        assert share_right(fedsight("predict", both, pune, "--encoder", encoder)[1]) >= 0.9
    assert fedsight("adapt", both, pune, "--encoder", DINO, "--out", tmp_path / "adapted")[0] == 0
    assert (
        "only with that site's encoder"
        in fedsight("predict", tmp_path / "adapted", pune, "--encoder", RESNET)[2]
    )
    for command in (
        ("predict", one, pune),
        ("summarise", one, "--data", pune, "--out", tmp_path / "s"),
    ):
        status, _, errors = fedsight(*command, "--encoder", DINO)
        assert (status, "needs the anchors, which are in the private folder" in errors) == (2, True)


def test_a_late_site_needs_only_a_copy_without_the_summaries(fedsight, world):
    _, rows, _ = fedsight("predict", world / "site-copy", world / "data/pune", "--encoder", DINO)
    assert share_right(rows) >= 0.9


def test_wrong_updates_are_refused(fedsight, world, tmp_path):
    def refusal(run, *options):
        status, _, errors = fedsight("update", world / run, *options, "--out", tmp_path / "out")
        assert status == 2
        assert not (tmp_path / "out").exists()
        return errors

    summarise_zug(fedsight, world, tmp_path / "zug")
    summarise_zug(fedsight, world, tmp_path / "empty", "--min-class-images", 99)
    assert not (tmp_path / "empty").exists()
    assert 'Did you mean "lyon"' in refusal("with", "--remove", "lion")
    assert 'no site "lion" to keep' in refusal("with", "--keep-sites", "lion")
    assert "also --remove it" in refusal("with", "--add", tmp_path / "zug")
    assert "is not a site's summary" in refusal("with", "--add", world / "with/model.safetensors")
    assert "No site would be left" in refusal("without", "--remove", "Lyon", "oslo")
    assert "lacks the sites' summaries" in refusal("site-copy", "--remove", "lyon")

    other = shutil.copytree(world / "site-copy", tmp_path / "other/site-copy")
    private = shutil.copytree(world / "site-copy.private", other.with_suffix(".private"))
    shutil.copy(private / "anchors/0001.png", private / "anchors/0000.png")
    (other.parent / "data").symlink_to(world / "data")
    summarise_zug(fedsight, other.parent, tmp_path / "stale")
    assert "other classes or anchors" in refusal("without", "--add", tmp_path / "stale")


def test_a_new_site_with_an_unknown_class_is_refused(fedsight, world, tmp_path):
    write_classes(tmp_path / "site", per_class=1, classes=["rings"])
    options = ["--data", tmp_path / "site", "--encoder", DINO, "--out", tmp_path / "summary"]
    assert 'not list. Did you mean "ring"' in fedsight("summarise", world / "with", *options)[2]


def test_the_runs_changes_to_the_classes_hold_for_a_new_site(fedsight, shapes, tmp_path):
    changes = {"rename-classes": "ring=hoop", "drop-classes": "stripes"}
    config = {"method": "fedq", "encoders": RESNET, "image-size": 56, "data": shapes}
    run_in_process(config | changes | {"out": tmp_path / "run"})
    for name, classes in (("all", ["disc", "ring", "stripes"]), ("one", ["disc"])):
        site = write_classes(tmp_path / name, per_class=2, classes=classes)
        options = ["--data", site, "--encoder", RESNET, "--out", site.with_suffix(".summary")]
        assert "That leaves none" in fedsight("summarise", tmp_path / "run", *options)[2]
        assert fedsight("summarise", tmp_path / "run", *options, "--min-class-images", 2)[0] == 0
        counts = read_summary(site.with_suffix(".summary")).contribution.arrays["counts"]
        assert counts.tolist() == [2, 2 if "ring" in classes else 0]


def test_the_geometry_answers_its_three_questions(fedsight, world):
    def ask(*question):
        return fedsight("geometry", world / "with", *question)

    nearest = {row["class"]: row["neighbour"] for row in ask("--nearest", 1)[1]}
    assert (nearest["disc"], nearest["ring"]) == ("ring", "disc")
    assert [row["cluster"] for row in ask("--clusters", 2)[1]] == ["1", "1", "2"]
    labels = [row["label"] for row in ask("--transfer", "disc=round", "stripes=straight")[1]]
    assert labels == ["round", "round", "straight"]
    assert 'Did you mean "disc"' in ask("--transfer", "disk=round")[2]
    assert ask("--nearest", 0)[:2] == (2, [])


def test_encoders_are_compared(fedsight, shapes):
    options = ["--data", shapes / "pune", "--image-size", 56, "--encoders"]
    (row,) = fedsight("compare-encoders", *options, f"{RESNET},{DINO}")[1]
    assert (row["first"], row["second"], row["energy_at_rank"]) == (RESNET, DINO, "1.000")
    assert 0.7 < float(row["cka"]) < 1
    assert "two different names" in fedsight("compare-encoders", *options, RESNET)[2]
