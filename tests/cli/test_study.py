"""A clinical study from its run to its ONNX file, checked against its own list of predictions."""

import csv
import json
import shutil
from datetime import date, timedelta

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from sklearn import metrics

import fedsight as library
from fedsight.core.errors import InputError, RunError
from fedsight.report.model_card import model_card
from fedsight.runs.reading import read_evaluation, read_model, read_result
from tests.support.images import CLASSES, RESNET, draw, write_sites
from tests.support.in_process import run_in_process
from tests.support.partners import Partners

RECIPE = {"model": RESNET, "image-size": 32}
FEDQ = {"method": "fedq", "encoders": RESNET, "image-size": 32}
TARGET = {"rename-classes": "ring=+ring", "positive": "+Ring", "specificity": 0.8}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Each site has a manifest, with two images to a patient. Blends make the classes overlap."""
    root = tmp_path_factory.mktemp("study")
    write_sites(root / "images", {"lyon": 28, "oslo": 20, "pune": 16})
    generator, rows = np.random.default_rng(0), []
    for path in sorted(root.glob("images/*/*/*.png")):
        other = draw(generator.choice(CLASSES), generator, 200)
        Image.blend(Image.open(path), other, generator.uniform(0, 0.9)).save(path)
        site, label = path.parts[-3:-1]
        rows.append([path, label, site, f"{site}-{label}-P{int(path.stem) // 2}"])
    for name in ("all", "lyon", "oslo", "pune"):
        with (root / f"{name}.csv").open("w") as file:
            own = (row for row in rows if name in ("all", row[2]))
            csv.writer(file).writerows([["path", "label", "site", "patient"], *own])
    return root


@pytest.fixture(scope="module")
def run(data):
    config = {"data": data / "all.csv", "holdout": "oslo", "out": data / "run"}
    run_in_process(RECIPE | TARGET | config)
    return data / "run"


def split_of(folder, split=None):
    with (folder.with_suffix(".private") / "split.csv").open() as file:
        return [row for row in csv.DictReader(file) if split in (None, row["split"])]


def assert_rates_of(rows, point):
    truth, found = ([row[key] == "'+ring" for row in rows] for key in ("label", "prediction"))
    scores = [float(row["positive_confidence"]) for row in rows]
    assert found == [score >= point.threshold for score in scores]
    specificity, sensitivity = metrics.recall_score(truth, found, average=None)
    assert (point.sensitivity, point.specificity) == pytest.approx((sensitivity, specificity))
    assert point.auroc == pytest.approx(metrics.roc_auc_score(truth, scores), abs=0.01)
    assert 0.5 < point.auroc < 1


def assert_figures_of(folder):
    """Every figure of a run must count the very answers that it lists."""
    result, rows = read_result(folder), split_of(folder, "test")
    figures = read_evaluation(folder, result)
    names = [name.replace("+", "'+") for name in result.classes]

    def columns(rows):
        return [[names.index(row[key]) for row in rows] for key in ("label", "prediction")]

    assert result.accuracy == pytest.approx(metrics.accuracy_score(*columns(rows)))
    assert result.balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(*columns(rows))
    )
    confusion = metrics.confusion_matrix(*columns(rows))
    assert all(confusion[true, answer] == n for true, answer, n in figures.by_class.confusion)
    claimed = sum(band.images * band.confidence for band in figures.confidence)
    assert claimed == pytest.approx(sum(float(row["confidence"]) for row in rows))
    for name, site in result.per_site.items():
        if site.scored_on == "test":
            own = columns([row for row in rows if row["site"] == name])
            assert site.accuracy == pytest.approx(metrics.accuracy_score(*own))
            assert site.shared_accuracy in (None, site.accuracy)


def test_the_result_is_that_of_the_listed_predictions(run):
    result, rows = read_result(run), split_of(run, "test")
    assert {row["site"] for row in rows} == {"oslo"}
    assert_rates_of(rows, result.operating_point)
    assert_figures_of(run)
    assert result.operating_point.validation.specificity >= 0.8
    assert "rough-threshold" in [caution.kind for caution in result.cautions]
    assert result.per_site["lyon"].by_class.keys() == {"+ring", "disc", "stripes"}
    page = (run / "report.html").read_text()
    assert all(text in page for text in ("ROC curve", "Precision-recall", "Accuracy by group"))
    shared = run.rglob("*.*")
    assert not any(b"-P1" in path.read_bytes() for path in shared)
    assert (run.with_suffix(".private") / "split.csv").stat().st_mode & 0o077 == 0


def test_the_list_fed_back_gives_the_same_run(run, tmp_path):
    config = {"data": run.with_suffix(".private") / "split.csv", "holdout": "oslo", "out": tmp_path}
    again, _ = run_in_process(RECIPE | TARGET | config | {"rename-classes": None, "seed": 5})
    assert again.operating_point.threshold == read_result(run).operating_point.threshold
    assert split_of(tmp_path) == split_of(run)
    assert not [caution for caution in again.cautions if caution.kind == "data"]


def test_the_threshold_travels_to_predict_python_and_onnx(fedsight, run, data, tmp_path):
    point, listed = read_result(run).operating_point, split_of(run, "test")
    paths, expected = [row["path"] for row in listed], [row["prediction"] for row in listed]
    by_path = {row["path"]: row for row in fedsight("predict", run, data / "oslo.csv")[1]}
    assert [by_path[path]["label"] for path in paths] == expected

    model, names = library.load(run), [name.removeprefix("'") for name in expected]
    assert (model.positive, model.threshold, model.predict(paths)) == (
        "+ring",
        point.threshold,
        names,
    )
    assert [model.classes[label] for label in model.confidences(paths).argmax(axis=1)] != names

    assert fedsight("export", run, "--out", tmp_path / "model.onnx")[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (labels,) = session.run(["labels"], {"images": np.stack(list(map(Image.open, paths)))})
    assert [model.classes[label] for label in labels] == names
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert (metadata["positive"], metadata["threshold"]) == ("+ring", point.threshold)
    card = metadata["model_card"]
    assert card == (run / "model-card.txt").read_text()
    low, high = point.sensitivity_interval
    assert f"+ring: {point.sensitivity:.3f} (95% interval {low:.3f} to {high:.3f})" in card
    assert all(text in card for text in (RESNET, "lyon, pune", "threshold is rough"))
    assert any(str(date.today() - timedelta(days)) in card for days in (0, 1))


def test_a_sites_own_model_says_that_it_has_no_threshold(fedsight, run, data):
    _, rows, errors = fedsight("predict", run, data / "images/lyon/ring/000.png", "--site", "lyon")
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert 'no threshold for "+ring"' in errors


def test_predict_answers_by_group_from_a_sheet_without_labels(fedsight, run, data, tmp_path):
    listed, sheet = split_of(run, "test"), tmp_path / "new.csv"
    sheet.write_text("Bild;Fall\n" + "".join(f"{r['path']};{r['group']}\n" for r in listed))
    flags = ("--path-column", "Bild", "--group-column", "Fall", "--by-group")
    status, rows, _ = fedsight("predict", run, sheet, *flags)
    assert (status, len(rows), {row["images"] for row in rows}) == (0, 30, {"2"})
    truth, found = ["ring" in row["group"] for row in rows], ["ring" in r["label"] for r in rows]
    by_group = read_result(run).operating_point.by_group
    rates = metrics.recall_score(truth, found, average=None).tolist()
    assert rates == pytest.approx([by_group.specificity, by_group.sensitivity])
    right = [row["label"].removeprefix("'+") in row["group"] for row in rows]
    assert np.mean(right) == pytest.approx(read_result(run).group_accuracy)
    assert "needs a manifest" in fedsight("predict", run, data / "images", "--by-group")[2]
    assert "Name it with --path-column" in fedsight("predict", run, sheet)[2]


def test_evaluate_keeps_the_threshold_and_adapt_sets_it_again(fedsight, run, data, tmp_path):
    def made_by(command, source, images, name):
        assert fedsight(command, source, images, "--out", tmp_path / name)[0] == 0
        result = read_result(tmp_path / name)
        return result.operating_point, [caution.kind for caution in result.cautions]

    point = read_result(run).operating_point
    scored, _ = made_by("evaluate", run, data / "oslo.csv", "scored")
    assert (scored.threshold, scored.sensitivity) == (point.threshold, point.sensitivity)
    assert_rates_of(split_of(tmp_path / "scored"), scored)
    assert_figures_of(tmp_path / "scored")

    adapted, kinds = made_by("adapt", run, data / "images/oslo", "adapted")
    result = read_result(tmp_path / "adapted")
    assert result.adaptation.before.value == pytest.approx(read_result(run).accuracy)
    gain = adapted.validation.auroc - point.auroc
    assert result.adaptation.auroc_gain.value == pytest.approx(gain, abs=0.01)
    assert ("adaptation-hurt" in kinds) == (result.adaptation.auroc_gain.value < 0)
    ring = read_evaluation(tmp_path / "adapted", result).by_class.classes[0]
    assert ring.sensitivity.value == pytest.approx(adapted.validation.sensitivity)
    assert adapted.threshold == library.load(tmp_path / "adapted").threshold != point.threshold
    assert adapted.validation.specificity >= 0.8
    assert (adapted.sensitivity, "untested-threshold" in kinds) == (None, True)

    unlabelled = shutil.copytree(data / "images/oslo", tmp_path / "unlabelled/all").parent
    kept, kinds = made_by("adapt", run, unlabelled, "kept")
    assert kept.threshold == pytest.approx(point.threshold, rel=0.2)
    assert ("untested-threshold" in kinds, "threshold-leaves-out" in kinds) == (True, False)
    again, _ = made_by("adapt", tmp_path / "adapted", unlabelled, "again")
    assert (kept.set_in_adapting, again.set_in_adapting) == (False, True)

    shutil.copytree(data / "images/oslo/disc", tmp_path / "healthy/disc")
    assert "one-class-test" in made_by("evaluate", run, tmp_path / "healthy", "one-class")[1]


@pytest.mark.parametrize("method", ["ga", "fedq"])
def test_partner_sites_find_what_a_simulation_finds_and_keep_their_rows(data, tmp_path, method):
    anchors = write_sites(tmp_path / "anchors", {"public": 8})
    config = (RECIPE if method == "ga" else FEDQ | {"anchors": anchors}) | TARGET
    simulated, _ = run_in_process(
        config | {"data": data / "all.csv", "out": tmp_path / "simulated"}
    )
    assert_rates_of(split_of(tmp_path / "simulated", "test"), simulated.operating_point)
    assert_figures_of(tmp_path / "simulated")

    partners = Partners(tmp_path / "sites", data / "images")
    for site in partners.names:
        partners.write_file(site, data=str(data / f"{site}.csv"))
    own_words = tmp_path / "pune.csv"
    own_words.write_text((data / "pune.csv").read_text().replace(",disc,", ",Scheibe,"))
    partners.write_file("pune", data=str(own_words), rename_classes={"Scheibe": "disc"})
    for wrong, message in (
        ({"positive": "rings"}, "Set --positive"),
        ({"drop-classes": "x"}, "any site"),
    ):
        with pytest.raises(InputError, match=message):
            partners.submit(config | wrong | {"out": tmp_path / "run"})
    deployed = partners.submit(config | {"out": tmp_path / "run"})
    assert deployed.operating_point == simulated.operating_point
    assert deployed.group_accuracy == simulated.group_accuracy is not None
    assert not (tmp_path / "run.private/split.csv").exists()

    (copy,) = partners.copies_at("pune")
    assert split_of(copy) == [r for r in split_of(tmp_path / "simulated") if r["site"] == "pune"]
    assert library.load(copy).threshold == deployed.operating_point.threshold
    assert "This site's figures by class" in (copy / "report.html").read_text().replace(
        "&#39;", "'"
    )
    assert "Sensitivity for +ring" in (copy / "model-card.txt").read_text()
    assert "logits" not in (partners.folder / "pune/sent.jsonl").read_text()


def test_partners_with_too_few_images_get_their_model_and_a_caution(shapes, tmp_path):
    config = {"positive": "ring", "sensitivity": 0.99, "out": tmp_path / "run"}
    result = Partners(tmp_path / "sites", shapes).submit(RECIPE | config)
    assert result.cautions[0].kind == "no-threshold"
    assert "99 or more validation images that are “ring”" in result.cautions[0].text
    assert result.operating_point.auroc_interval
    assert library.load(tmp_path / "run").threshold is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--positive rings", 'Did you mean "ring"'),
        ("--specificity 0.9", "Name it with --positive"),
        ("--positive ring --specificity 0.9 --sensitivity 0.9", "cannot be set to both"),
        ("--positive ring --specificity 90", "such as 0.9 for 90%"),
        ("--positive ring --sensitivity 1", "below 1"),
        ("--positive ring --specificity 0.99", '99 or more validation images that are not "ring"'),
    ],
)
def test_a_wrong_target_is_refused_before_the_run(fedsight, shapes, tmp_path, flags, message):
    status, _, errors = fedsight("run", "--data", shapes, "--out", tmp_path, *flags.split())
    assert (status, message in errors) == (2, True), errors


def test_evaluate_scores_only_the_test_of_a_split_list(fedsight, run, tmp_path):
    assert (
        fedsight(
            "evaluate", run, run.with_suffix(".private") / "split.csv", "--out", tmp_path / "out"
        )[0]
        == 0
    )
    assert read_result(tmp_path / "out").accuracy == read_result(run).accuracy


def test_patients_of_two_sites_or_two_sheets_stay_apart(fedsight, run, data, tmp_path):
    images, first, second = (
        sorted(data.glob("images/oslo/ring/*")),
        *(tmp_path / n for n in ("a.csv", "b.csv")),
    )
    first.write_text(f"path,site,patient\n{images[0]},x,P1\n{images[1]},y,P1\n")
    second.write_text(f"path,patient\n{images[2]},P1\n")
    assert [row["group"] for row in fedsight("predict", run, first, "--by-group")[1]] == [
        "x/P1",
        "y/P1",
    ]
    rows = fedsight("predict", run, first, second, images[3], "--by-group")[1]
    assert [row["images"] for row in rows] == ["1"] * 4


def test_each_of_fedqs_encoders_has_its_own_threshold_and_figures(data, tiny_model, tmp_path):
    config = {"encoders": f"{RESNET},{tiny_model}", "holdout": "oslo", "out": tmp_path}
    result, _ = run_in_process(FEDQ | TARGET | config | {"data": data / "all.csv"})
    fingerprint, alone = next(
        item for item in result.per_encoder.items() if "lyon" in item[1].sites
    )
    rows = [row for row in split_of(tmp_path, "test") if row["encoder"] == RESNET]
    assert_rates_of(rows, alone.operating_point)
    assert library.load(tmp_path, encoder=RESNET).threshold == alone.operating_point.threshold
    card = model_card(result, read_model(tmp_path).info, RESNET, fingerprint)
    assert f"AUROC: {alone.operating_point.auroc:.3f}" in card
    # The held-out site's images are no training site's own.
    assert result.per_site["lyon"].scored_on == "validation"


def test_the_threshold_needs_the_quorum_too(shapes, tmp_path):
    partners = Partners(tmp_path / "sites", shapes)

    def fail_next_time(reply):
        partners.faults["lyon", "evaluate"] = lambda reply: None
        return reply

    partners.faults |= {
        ("pune", "evaluate"): lambda reply: None,
        ("lyon", "evaluate"): fail_next_time,
    }
    config = {"positive": "ring", "quorum": 2, "round-timeout": 3, "out": tmp_path / "run"}
    with pytest.raises(RunError, match="In the threshold, only 1 of 3 training sites counted"):
        partners.submit(RECIPE | config | {"method": "plain"})
