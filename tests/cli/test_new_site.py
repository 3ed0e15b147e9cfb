"""`evaluate`, `adapt` and unfamiliar images, as a site that took no part uses them."""

import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps

import fedsight as library
from fedsight.algorithms import adaptation
from fedsight.runs.model import load_stored_model
from fedsight.runs.reading import read_info, read_model, read_result
from fedsight.runs.split_list import read_split_list
from tests.support.images import RESNET, write_classes
from tests.support.in_process import run_in_process


@pytest.fixture(scope="module")
def run(shapes, tmp_path_factory):
    out = tmp_path_factory.mktemp("closed-form") / "run"
    recipe = {"model": RESNET, "image-size": 32, "holdout": "oslo"}
    run_in_process(recipe | {"data": shapes, "out": out})
    return out


@pytest.fixture(scope="module")
def faded(tmp_path_factory):
    """A site whose images have little contrast, on which the run's model fails."""
    folder = write_classes(tmp_path_factory.mktemp("new") / "faded", per_class=20)
    for path in folder.rglob("*.png"):
        ImageOps.colorize(Image.open(path).convert("L"), "#604070", "#6c4c7c").save(path)
    return folder


def without_labels(paths, folder):
    folder.mkdir()
    for number, path in enumerate(paths):
        shutil.copy(path, folder / f"{number}.png")
    return folder


def accuracy(run, folder):
    paths = sorted(folder.rglob("*.png"))
    return np.mean(np.array(library.load(run).predict(paths)) == [p.parent.name for p in paths])


def kinds(folder):
    return {caution.kind for caution in read_result(folder).cautions}


@pytest.mark.parametrize("kind", ["frozen", "fine-tuned", "harmofl", "prototype"])
def test_evaluate_at_the_held_out_site_repeats_the_runs_test(
    kind, runs, shapes, fedsight, tmp_path
):
    folder, result = runs[kind]
    assert fedsight("evaluate", folder, shapes / "oslo", "--out", tmp_path / "scores")[0] == 0
    scored = read_result(tmp_path / "scores")
    assert (scored.accuracy, scored.made_by) == (pytest.approx(result.accuracy), "evaluate")
    assert scored.balanced_accuracy == pytest.approx(result.balanced_accuracy)
    assert "of 45 images that it was given" in (tmp_path / "scores/report.html").read_text()


def test_evaluate_takes_sites_manifests_and_some_of_the_classes(run, shapes, fedsight, tmp_path):
    fedsight("evaluate", run, shapes, "--out", tmp_path / "sites")
    by_site = read_result(tmp_path / "sites").per_site
    assert {name: site.test_images for name, site in by_site.items()} == {
        "lyon": 60,
        "oslo": 45,
        "pune": 30,
    }
    rows = "".join(f"{path},Ring\n" for path in (shapes / "oslo/ring").iterdir())
    (tmp_path / "rings.csv").write_text(f"path,finding\n{rows}")
    flags = ("--label-column", "finding", "--out", tmp_path / "rings")
    assert fedsight("evaluate", run, tmp_path / "rings.csv", *flags)[0] == 0
    assert read_result(tmp_path / "rings").accuracy == accuracy(run, shapes / "oslo/ring")
    assert kinds(tmp_path / "rings") == {"small-test", "untested-class"}

    status, _, errors = fedsight("predict", tmp_path / "rings", shapes)
    assert status == 2
    assert "holds scores, and no model" in errors


def test_adapting_without_labels_helps_a_real_lab_as_the_run_said(real_data, fedsight, tmp_path):
    cells, run, adapted = real_data / "blood-cells", tmp_path / "run", tmp_path / "adapted"
    recipe = {"model": RESNET, "image-size": 64, "method": "plain"}
    result, _ = run_in_process(recipe | {"data": cells, "holdout": "jiangxi", "out": run})
    images = without_labels(sorted(cells.glob("jiangxi/*/*.png")), tmp_path / "images")
    assert fedsight("adapt", run, images, "--out", adapted)[0] == 0
    assert accuracy(adapted, cells / "jiangxi") == pytest.approx(result.adapted_accuracy)
    assert result.adapted_accuracy > result.accuracy + 0.05
    assert read_result(adapted).adaptation.matched_colours

    few = without_labels(sorted(images.iterdir())[::4], tmp_path / "few")
    assert fedsight("adapt", run, few, "--out", tmp_path / "from-few")[0] == 0
    assert read_result(tmp_path / "from-few").accuracy is None
    assert {"untested", "few-images"} <= kinds(tmp_path / "from-few")


def test_a_tuned_model_follows_a_labs_clusters_as_the_run_said(
    real_data, fedsight, tmp_path, monkeypatch
):
    # So short a tuning leaves the evidence for clusters in doubt.
    monkeypatch.setattr(adaptation, "_LEAST_EXPLAINED", 0)
    monkeypatch.setattr(adaptation, "_CLEARLY_MORE", 0)
    monkeypatch.setattr(adaptation, "_looks_new", lambda *_: True)
    cells, run, adapted = real_data / "blood-cells", tmp_path / "run", tmp_path / "adapted"
    recipe = {"model": RESNET, "image-size": 32, "tune": "full", "rounds": 1, "local-steps": 3}
    result, _ = run_in_process(recipe | {"data": cells, "holdout": "cellavision", "out": run})
    images = without_labels(sorted(cells.glob("cellavision/*/*")), tmp_path / "images")
    assert fedsight("adapt", run, images, "--out", adapted)[0] == 0
    scores = tmp_path / "scores"
    assert fedsight("evaluate", adapted, cells / "cellavision", "--out", scores)[0] == 0
    assert read_result(scores).accuracy == pytest.approx(result.adapted_accuracy)
    twice = tmp_path / "twice"
    assert fedsight("adapt", adapted, images, "--out", twice)[0] == 0
    first, second, third = (read_model(f).tensors["head.weight"] for f in (run, adapted, twice))
    assert not np.allclose(first, second)  # A shift moves only the biases.
    assert np.array_equal(second, third)


@pytest.fixture(scope="module")
def dim(shapes, tmp_path_factory):
    """The held-out site's images under a dim, blue lamp."""
    folder = shutil.copytree(shapes / "oslo", tmp_path_factory.mktemp("new") / "dim")
    for path in folder.rglob("*.png"):
        pixels = np.asarray(Image.open(path)) * [0.12, 0.15, 0.4]
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    return folder


def test_the_model_and_its_file_match_colours_once(run, dim, shapes, fedsight, tmp_path):
    paths = sorted(dim.rglob("*.png"))
    images, once, twice = without_labels(paths, tmp_path / "bare"), tmp_path / "1", tmp_path / "2"
    assert fedsight("adapt", run, images, "--out", once)[0] == 0
    assert read_result(once).adaptation.matched_colours
    before, after = (load_stored_model(folder, None, "cpu") for folder in (run, once))
    lit = before.features_of([shapes / "oslo" / path.relative_to(dim) for path in paths])
    apart = [np.linalg.norm(model.features_of(paths) - lit) for model in (before, after)]
    assert apart[1] < 0.75 * apart[0]

    assert fedsight("export", once)[0] == 0
    session = onnxruntime.InferenceSession(once / "model.onnx")
    (exported,) = session.run(["confidences"], {"images": np.asarray(Image.open(paths[0]))[None]})
    matched, unmatched = (library.load(folder).confidences(paths[0]) for folder in (once, run))
    assert np.log(exported) == pytest.approx(np.log(matched), rel=0.02, abs=0.01)
    assert np.log(exported) != pytest.approx(np.log(unmatched), rel=0.02, abs=0.01)

    assert fedsight("adapt", once, images, "--out", twice)[0] == 0
    assert read_info(twice).colour_match == read_info(once).colour_match
    assert accuracy(twice, dim) >= accuracy(once, dim)


def test_a_training_site_loses_nothing_and_with_labels_gets_no_match(
    run, shapes, fedsight, tmp_path
):
    bare = without_labels(sorted(shapes.glob("lyon/*/*.png")), tmp_path / "bare")
    for images, out in ((bare, tmp_path / "a"), (shapes / "lyon", tmp_path / "b")):
        assert fedsight("adapt", run, images, "--out", out)[0] == 0
        assert accuracy(out, shapes / "lyon") >= accuracy(run, shapes / "lyon")
    assert read_info(out).colour_match is None


def test_one_common_class_is_no_reason_to_change_the_model(run, shapes, fedsight, tmp_path):
    paths = [*sorted(shapes.glob("*/ring/*.png")), *shapes.glob("lyon/*/000.png")]
    out = tmp_path / "adapted"
    assert fedsight("adapt", run, without_labels(paths, tmp_path / "images"), "--out", out)[0] == 0
    assert not read_result(out).adaptation.changed
    assert "unchanged" in kinds(out)
    assert library.load(out).confidences(paths) == pytest.approx(
        library.load(run).confidences(paths)
    )


@pytest.mark.parametrize("every", [10, 1000], ids=["some labels", "no labels"])
def test_a_sheet_with_empty_labels_gives_both_kinds_of_row(run, faded, fedsight, tmp_path, every):
    paths = enumerate(sorted(faded.rglob("*.png")), start=1)
    rows = "".join(f"{path},{'' if n % every else path.parent.name}\n" for n, path in paths)
    (tmp_path / "sheet.csv").write_text(f"path,label\n{rows}")
    status, _, errors = fedsight("adapt", run, tmp_path / "sheet.csv", "--out", tmp_path / "out")
    assert status == 0, errors
    used = read_result(tmp_path / "out").adaptation
    assert (used.images, used.unlabelled) == ((6, 54) if used.labelled else (60, 0))
    assert used.labelled == (every == 10)
    assert accuracy(tmp_path / "out", faded) >= accuracy(run, faded) + 0.1 * used.labelled


def test_adapting_to_labels_shows_before_and_after_and_exports(run, faded, fedsight, tmp_path):
    out = tmp_path / "adapted"
    assert fedsight("adapt", run, faded, "--out", out)[0] == 0
    result = read_result(out)
    assert result.adaptation.before.value == pytest.approx(accuracy(run, faded))
    assert result.adaptation.gain.low > 0
    assert result.accuracy > 0.9
    assert "Before adapting" in (out / "report.html").read_text()

    assert fedsight("export", out)[0] == 0
    path = faded / "ring/000.png"
    session = onnxruntime.InferenceSession(out / "model.onnx")
    (exported,) = session.run(["confidences"], {"images": np.asarray(Image.open(path))[None]})
    assert exported == pytest.approx(library.load(out).confidences(path), abs=0.02)


def test_the_after_figure_is_not_from_images_that_were_fitted(run, faded, fedsight, tmp_path):
    paths = np.random.default_rng(0).permutation(sorted(faded.rglob("*.png")))
    labels = ["disc", "ring", "stripes"] * 20
    rows = "".join(f"{path},{label}\n" for path, label in zip(paths, labels, strict=True))
    (tmp_path / "random.csv").write_text(f"path,label\n{rows}")
    fedsight("adapt", run, tmp_path / "random.csv", "--out", tmp_path / "adapted")
    fitted = np.mean(np.array(library.load(tmp_path / "adapted").predict(paths)) == labels)
    assert read_result(tmp_path / "adapted").accuracy < fitted - 0.1


@pytest.mark.parametrize(
    "method", [{"model": RESNET}, {"method": "fedq", "encoders": RESNET, "anchor-count": 16}]
)
def test_adapting_measures_a_scale_that_no_image_alone_shows(method, fedsight, tmp_path):
    noise, data, run = np.random.default_rng(0).random, tmp_path / "data", tmp_path / "run"
    for site, white in {"lyon": 64000, "oslo": 64000, "pune": 4000}.items():
        for number in range(40):
            (folder := data / site / "ny"[number % 2]).mkdir(parents=True, exist_ok=True)
            values = white * noise((32, 32)) / (1 if number % 2 else 40)
            Image.fromarray(values.astype(np.uint16)).save(folder / f"{number}.png")
    run_in_process(method | {"data": data, "holdout": "pune", "image-size": 32, "out": run})
    bare = without_labels(sorted(data.glob("pune/*/*")), tmp_path / "bare")
    for images, out in ((bare, tmp_path / "a"), (data / "pune", tmp_path / "b")):
        assert fedsight("adapt", run, images, "--out", out)[0] == 0
        assert read_info(out).scales == ((0, 4096, 32),)
        assert accuracy(out, data / "pune") == 1
    assert read_result(out).adaptation.before.value == accuracy(run, data / "pune")


def test_adapting_fits_nothing_of_the_runs_test_or_of_its_patients(shapes, fedsight, tmp_path):
    run, sheet = tmp_path / "run", tmp_path / "sheet.csv"
    run_in_process({"model": RESNET, "image-size": 32, "data": shapes, "out": run})
    own = [i for i in read_split_list(tmp_path / "run.private/split.csv") if i.site == "lyon"]
    tested = [image for image in own if image.split == "test"]
    assert fedsight("adapt", run, shapes / "lyon", "--out", tmp_path / "a")[0] == 0
    assert read_result(tmp_path / "a").adaptation.images == len(own) - len(tested) < len(own)

    first, second = sorted(write_classes(tmp_path / "more", 2, ["ring"]).rglob("*.png"))
    for path, colour in ((first, "red"), (second, "blue")):
        Image.new("RGB", (32, 32), colour).save(path)
    rows = "".join(f"{i.path},{i.label},{'p1' if i == tested[0] else ''}\n" for i in own)
    sheet.write_text(f"path,label,group\n{rows}{first},NA,p1\n{second},NA,p2\n")
    assert fedsight("adapt", run, sheet, "--out", tmp_path / "b")[0] == 0
    assert read_result(tmp_path / "b").adaptation.unlabelled == 1


def test_a_fine_tuned_run_adapts_too(runs, faded, fedsight, tmp_path):
    assert fedsight("adapt", runs["harmofl"][0], faded, "--out", tmp_path / "adapted")[0] == 0
    assert accuracy(tmp_path / "adapted", faded) > 0.9


def test_unsafe_adaptations_are_refused_and_leave_nothing(run, shapes, fedsight, tmp_path):
    rings = sorted(shapes.glob("*/ring/*.png"))
    write_classes(tmp_path / "one-class", 9, ["ring"])
    write_classes(tmp_path / "one-each", 1)
    misspelt = write_classes(tmp_path / "misspelt", 3)
    (misspelt / "ring").rename(misspelt / "rings")
    for source, images, complaint in (
        (run, without_labels(rings[:29], tmp_path / "few"), "at least 30 images"),
        (run, tmp_path / "one-class", 'All the labelled images are of the class "ring"'),
        (run, tmp_path / "one-each", "at least 4 labelled images"),
        (run, misspelt, 'Did you mean "ring"?'),
        (run, tmp_path / "nowhere", "does not exist"),
    ):
        status, _, errors = fedsight("adapt", source, images, "--out", tmp_path / "out")
        assert (status, complaint in errors) == (2, True), errors
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("command", ["adapt", "evaluate"])
def test_the_run_itself_is_never_replaced(command, run, faded, fedsight):
    before = (run / "result.json").read_bytes()
    assert fedsight(command, run, faded, "--out", run, "--overwrite")[0] == 2
    assert (run / "result.json").read_bytes() == before


def test_a_wrong_kind_of_image_is_flagged(run, shapes, fedsight, tmp_path, caplog):
    board = np.indices((32, 32)).sum(axis=0) % 2 * np.uint8(255)
    Image.fromarray(board.astype(np.uint8)).save(tmp_path / "board.png")
    Image.new("RGB", (600, 800), "white").save(tmp_path / "blank.png")
    usual = sorted((shapes / "lyon").rglob("*.png"))
    model = library.load(run)
    assert model.unfamiliar(sorted(tmp_path.glob("*.png"))) == [True, True]
    assert np.mean(model.unfamiliar(usual)) < 0.05
    model.predict(tmp_path / "blank.png")
    assert "1 of 1 image is unlike the training images" in caplog.text

    status, rows, errors = fedsight("predict", run, tmp_path / "blank.png", usual[0])
    assert (status, list(rows[0])) == (0, ["path", "label", "confidence"])
    assert "1 of 2 images is unlike" in errors
    assert "blank.png" in errors
    _, rows, _ = fedsight("predict", run, tmp_path / "blank.png", usual[0], "--flag-unfamiliar")
    assert [row["unfamiliar"] for row in rows] == ["true", "false"]


def test_a_run_that_cannot_flag_says_so(runs, shapes, fedsight):
    status, _, errors = fedsight("predict", runs["fedq"][0], shapes, "--flag-unfamiliar")
    assert status == 2
    assert "cannot tell unfamiliar images" in errors


def test_predict_takes_a_members_own_head_with_its_own_calibration(run, shapes, fedsight):
    path = shapes / "lyon/ring/000.png"
    _, (row,), _ = fedsight("predict", run, path, "--site", "lyon")
    own = library.load(run, site="lyon").confidences(path)
    assert (row["label"], float(row["confidence"])) == ("ring", pytest.approx(own.max(), abs=1e-4))
    assert library.load(run, site="lyon").class_shares not in (None, library.load(run).class_shares)
    status, _, errors = fedsight("predict", run, path, "--site", "oslo")
    assert status == 2
    assert "fedsight adapt" in errors
