"""Whole runs on images with several findings, at sites that label different ones."""

import csv
import json

import numpy as np
import onnxruntime
import pytest
from PIL import Image

from fedsight import load
from fedsight.cli import main
from fedsight.config import defaults
from fedsight.core.errors import InputError
from fedsight.runs.reading import read_result
from fedsight.server_app import choice
from tests.support.findings import FINDINGS, LABELLED, write_findings, write_sheet
from tests.support.images import RESNET
from tests.support.in_process import run_in_process
from tests.support.partners import Partners

RECIPE = {"model": RESNET, "tune": "head", "image-size": 32}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_findings(tmp_path_factory.mktemp("findings"))


def simulate(data, out, **more):
    sheet = {"data": data / "all.csv", "label-columns": ",".join(FINDINGS), "out": out}
    return run_in_process(RECIPE | sheet | more)[0]


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run") / "run"
    simulate(data, out)
    return out


def rows_of(path):
    return list(csv.DictReader(path.read_text(encoding="utf-8-sig").splitlines()))


def test_a_masked_run_has_figures_for_each_finding(run):
    result = read_result(run)
    assert result.secure_aggregation
    assert result.accuracy is None
    assert result.macro_auroc == pytest.approx(np.mean([p.auroc for p in result.findings.values()]))
    assert result.macro_auroc > 0.9
    tested = [
        row for row in rows_of(run.with_suffix(".private") / "split.csv") if row["prediction"]
    ]
    for name, point in result.findings.items():
        found = [name in row["prediction"].split("|") for row in tested if row[name] == "1"]
        assert (point.positives, point.sensitivity) == pytest.approx((len(found), np.mean(found)))
        assert point.average_precision_interval
    assert {site: tuple(own.findings) for site, own in result.per_site.items()} == LABELLED
    assert all(site.gain for site in result.per_site.values())
    assert result.forecast.mean > 0.8


def test_the_report_leads_with_the_findings_and_speaks_of_no_accuracy(run):
    page = (run / "report.html").read_text()
    assert page.split("</h1>")[1].split("<tr>")[2].startswith('<th class="name">disc')
    assert "accuracy" not in page.split("<footer>")[0].lower()
    assert "Average precision for stripes" in (run / "model-card.txt").read_text()


def test_a_site_finds_what_it_never_labelled(run, data):
    rows = rows_of(data / "oslo/sheet.csv")
    found = load(run, site="lyon").predict(row["path"] for row in rows)
    right = [
        ("stripes" in own) == (row["stripes"] == "1") for own, row in zip(found, rows, strict=True)
    ]
    assert np.mean(right) > 0.85


def test_predict_load_and_onnx_agree(run, data, fedsight, tmp_path):
    paths, model = sorted(data.glob("pune/*.png"))[:12], load(run)
    confidences = model.confidences(paths)
    present = confidences >= [model.thresholds[name] for name in FINDINGS]
    assert model.predict(paths) == [list(np.array(FINDINGS)[row]) for row in present]

    _, rows, _ = fedsight("predict", run, *paths)
    assert [row["label"] for row in rows] == [
        "|".join(n) or "No Finding" for n in model.predict(paths)
    ]
    assert [float(row["disc_confidence"]) for row in rows] == pytest.approx(confidences[:, 0])

    assert fedsight("export", run, "--out", tmp_path / "model.onnx")[0] == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    images = np.stack([Image.open(path) for path in paths])
    exported, labels = session.run(["confidences", "labels"], {"images": images})
    assert exported == pytest.approx(confidences, abs=0.01)
    assert labels.tolist() == present.tolist()
    stored = json.loads(session.get_modelmeta().custom_metadata_map["thresholds"])
    assert stored == list(model.thresholds.values())


def test_evaluating_the_split_repeats_the_test(run, fedsight, tmp_path):
    split = run.with_suffix(".private") / "split.csv"
    assert fedsight("evaluate", run, split, "--out", tmp_path / "scores")[0] == 0
    again, first = read_result(tmp_path / "scores"), read_result(run)
    for name in FINDINGS:
        for rate in ("auroc", "sensitivity", "specificity", "threshold"):
            expected = getattr(first.findings[name], rate)
            assert getattr(again.findings[name], rate) == pytest.approx(expected)
    assert (tmp_path / "scores/report.html").exists()


def test_images_without_any_finding_show_the_specificity(run, data, capsys, tmp_path):
    rows = [row for row in rows_of(data / "lyon/sheet.csv") if row["disc"] == row["square"] == "0"]
    write_sheet(sheet := tmp_path / "healthy.csv", list(rows[0]), rows)
    assert main(["evaluate", str(run), str(sheet), "--out", str(out := tmp_path / "scores")]) == 0
    assert f"{read_result(out).findings['disc'].specificity:.3f} (" in capsys.readouterr().out
    assert '<th class="name">disc' in (out / "report.html").read_text().split("</header>")[0]


def test_a_finding_that_is_never_absent_is_left_out(data, tmp_path):
    rows = [row | {"disc": row["disc"].strip("0")} for row in rows_of(data / "all.csv")]
    write_sheet(tmp_path / "all.csv", list(rows[0]), rows)
    assert simulate(tmp_path, tmp_path / "run").classes == ["square", "stripes"]
    warnings = (tmp_path / "run.private/warnings.txt").read_text()
    assert "known to be without (--min-class-images): disc." in warnings


def test_adapting_changes_only_the_findings_that_the_site_labels(run, data, fedsight, tmp_path):
    assert fedsight("adapt", run, data / "lyon/sheet.csv", "--out", tmp_path / "own")[0] == 0
    paths, shared, own = sorted(data.glob("oslo/*.png"))[:8], load(run), load(tmp_path / "own")
    assert own.thresholds["stripes"] == pytest.approx(shared.thresholds["stripes"])
    same = np.isclose(own.confidences(paths), shared.confidences(paths), rtol=1e-3).all(axis=0)
    assert same.tolist() == [False, False, True]
    assert read_result(tmp_path / "own").adaptation.gain

    assert fedsight("adapt", run, data / "lyon", "--out", tmp_path / "unlabelled")[0] == 0
    assert load(tmp_path / "unlabelled").thresholds == pytest.approx(shared.thresholds)
    assert all((tmp_path / name / "report.html").exists() for name in ("own", "unlabelled"))


def test_partners_that_label_different_findings_get_the_simulations_model(run, data, tmp_path):
    for site in LABELLED:
        (tmp_path / "sites" / site).mkdir(parents=True)
    partners = Partners(tmp_path / "kits", tmp_path / "sites")
    for site, labelled in LABELLED.items():
        partners.write_file(site, data=str(data / site / "sheet.csv"), label_columns=labelled)
    result = partners.submit(RECIPE | {"out": tmp_path / "run"})
    assert result.findings == read_result(run).findings
    assert result.per_site["lyon"].findings is None
    (copy,) = partners.copies_at("lyon")
    assert tuple(read_result(copy).per_site["lyon"].findings) == LABELLED["lyon"]
    assert "findings_by_site" in (copy / "report.html").read_text()

    partners.write_file("pune", data=str(data / "pune/sheet.csv"), label_column="square")
    with pytest.raises(InputError, match='site "pune" gives each image one class'):
        partners.submit(RECIPE | {"out": tmp_path / "mixed"})


@pytest.mark.parametrize(
    "recipe",
    [
        {"sites": 3, "specificity": 0.8},
        {"base": "fedavg", "rounds": 4, "class-weighted": True},
        {"tune": "full", "rounds": 2, "local-steps": 2},
    ],
    ids=["ga", "sgd", "refit"],
)
def test_each_way_to_train_learns_them(data, tmp_path, recipe):
    result = simulate(data, tmp_path / "run", holdout="oslo", **recipe)
    assert result.macro_auroc > 0.85
    assert result.gaps
    assert "accuracy" not in (tmp_path / "run/report.html").read_text().split("<footer>")[0].lower()


def test_the_trial_of_tuning_goes_by_macro_auroc(data, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "TRIAL_ROUNDS", 1)
    monkeypatch.setitem(defaults._REFIT, "rounds", 1)
    monkeypatch.setitem(defaults._REFIT, "local_steps", 2)
    monkeypatch.setattr(choice, "_GOOD_ENOUGH", 2)
    found = simulate(data, tmp_path / "run", tune="auto", model=tiny_model).choice
    means = {name: np.mean(list(by_site.values())) for name, by_site in found.scores.items()}
    assert min(means.values()) > 0.6
    assert "went by the macro AUROC" in found.reason
    assert f"strong changes reached {means['strong']:.3f}" in found.reason


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        (["--method", "fedq"], "FedQ needs one class for each"),
        (["--positive", "disc"], "each gets a threshold of its own"),
        (["--base", "fedcsa"], "goes by an image's one class"),
    ],
)
def test_what_needs_one_class_says_so(data, fedsight, tmp_path, flags, reason):
    sheet = ["--data", data / "all.csv", "--label-columns", ",".join(FINDINGS)]
    status, _, errors = fedsight("run", *sheet, "--out", tmp_path / "run", *flags)
    assert status == 2
    assert reason in errors


def test_class_folders_cannot_test_findings(run, shapes, fedsight, tmp_path):
    status, _, errors = fedsight("evaluate", run, shapes / "lyon", "--out", tmp_path / "scores")
    assert status == 2
    assert "--label-columns or --label-separator" in errors


def test_check_counts_the_images_that_have_and_that_lack_each_finding(data, capsys):
    assert main(["check", str(data / "all.csv"), "--label-columns", ",".join(FINDINGS)]) == 0
    lines = map(str.split, capsys.readouterr().out.splitlines())
    present, absent = (list(map(int, cells[1:])) for cells in lines if cells[:1] == ["lyon"])
    assert np.add(present, absent).tolist() == [70, 70, 0]
