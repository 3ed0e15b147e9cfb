"""--subgroups in whole runs, against the answers in their split.csv."""

from collections import defaultdict
from statistics import fmean

import pytest
from sklearn.metrics import roc_auc_score

from fedsight.runs.reading import read_result
from tests.report.runs import text_of
from tests.support.findings import FINDINGS, write_findings, write_sheet
from tests.support.images import RESNET
from tests.support.subgroups import is_in, read_rows, rows_of, write_people


@pytest.fixture
def sheet(shapes, tmp_path):
    rows = rows_of(shapes)
    for row in rows[::4]:  # So that the model makes mistakes.
        row["label"] = "ring"
    return write_people(tmp_path / "sheet.csv", rows)


@pytest.fixture
def run(fedsight, tiny_model, tmp_path):
    def call(sheet, *flags, subgroups="sex,age"):
        model = ("--encoders", f"{tiny_model},{RESNET}")
        model = model if "fedq" in flags else ("--model", tiny_model, "--tune", "head")
        common = ("--image-size", 32, "--subgroups", subgroups, "--out", tmp_path / "run")
        return fedsight("run", "--data", sheet, *model, *common, *flags)

    return call


def with_answers(folder, sheet):
    """Yield each subgroup of a run, with its rows of split.csv."""
    people = {row["path"]: row for row in read_rows(sheet)}
    tested = [
        row for row in read_rows(folder.with_suffix(".private") / "split.csv") if row["prediction"]
    ]
    result = read_result(folder)
    assert list(result.subgroups) == ["sex", "age"]
    for column, subgroups in result.subgroups.items():
        assert sum(own.images for own in subgroups.values()) == len({r["path"] for r in tested})
        for name, subgroup in subgroups.items():
            yield subgroup, [r for r in tested if is_in(people[r["path"]], column, name, subgroup)]


@pytest.mark.parametrize(
    "flags",
    [
        ("--method", "plain", "--sites", 3, "--test-fraction", 0.4),
        ("--holdout", "lyon", "--positive", "ring"),
        ("--method", "fedq", "--anchor-count", 8, "--holdout", "lyon"),
    ],
)
def test_the_figures_are_those_of_the_answers(run, sheet, tmp_path, flags):
    assert run(sheet, *flags)[0] == 0
    assert read_result(tmp_path / "run").accuracy < 0.95
    for subgroup, rows in with_answers(tmp_path / "run", sheet):
        by_image = defaultdict(list)
        for row in rows:  # Under FedQ, each encoder has scored the image.
            by_image[row["path"]].append(row["label"] == row["prediction"])
        assert subgroup.accuracy == pytest.approx(fmean(map(fmean, by_image.values())), abs=1e-6)
        assert subgroup.images == len(by_image)
        if point := subgroup.operating_point:
            found = [row["prediction"] == "ring" for row in rows if row["label"] == "ring"]
            assert point.sensitivity == (pytest.approx(fmean(found)) if found else None)
    assert "By subgroup" in text_of((tmp_path / "run/report.html").read_text())


def test_each_finding_has_its_figures(run, tmp_path):
    sheet = write_people(tmp_path / "sheet.csv", read_rows(write_findings(tmp_path) / "all.csv"))
    assert run(sheet, "--label-columns", ",".join(FINDINGS), "--holdout", "oslo")[0] == 0
    for subgroup, rows in with_answers(tmp_path / "run", sheet):
        for name, rates in subgroup.findings.items():
            truth = [row[name] == "1" for row in rows]
            assert rates.positives == sum(truth)
            if 0 < sum(truth) < len(truth):
                area = roc_auc_score(truth, [float(row[f"{name}_confidence"]) for row in rows])
                assert rates.auroc == pytest.approx(area, abs=0.02)


def test_evaluate_keeps_the_runs_bands_and_names_a_weak_subgroup(run, fedsight, shapes, tmp_path):
    run(sheet := write_people(tmp_path / "sheet.csv", rows_of(shapes)), "--holdout", "lyon")
    rows = [row for row in read_rows(sheet) if row["age"] > "4"]
    for row in rows:
        if row["sex"].strip().lower() == "male":
            row["label"] = "disc" if row["label"] == "ring" else "ring"
    write_sheet(sheet, [*rows[0]], rows)
    new = ("evaluate", tmp_path / "run", sheet, "--out", tmp_path / "new")
    assert fedsight(*new, "--subgroups", "sex,age")[0] == 0
    assert all(own.images == len(rows) for own, rows in with_answers(tmp_path / "new", sheet))
    first, second = (read_result(tmp_path / name) for name in ("run", "new"))
    assert second.subgroups["age"].keys() <= first.subgroups["age"].keys()
    (caution,) = (own.text for own in second.cautions if own.kind == "weak-subgroup")
    assert caution.startswith("The model does clearly worse where “sex” is “Male”. Its accuracy")
    assert "▼" in text_of((tmp_path / "new/report.html").read_text(), "table")

    assert fedsight("evaluate", tmp_path / "run", shapes, *new[3:], "--overwrite")[0] == 0
    assert read_result(tmp_path / "new").subgroups is None


def test_evaluate_withholds_one_patient_even_if_the_run_would_not(run, fedsight, shapes, tmp_path):
    run(sheet := write_people(tmp_path / "sheet.csv", rows_of(shapes / "lyon")), "--sites", 2)
    rows = read_rows(sheet)
    write_sheet(sheet, [*rows[0]], [rows[0] | {"sex": "intersex"}, *rows[1:]])
    fedsight("evaluate", tmp_path / "run", sheet, "--subgroups", "sex", "--out", tmp_path / "new")
    assert read_result(tmp_path / "new").subgroups["sex"]["(others)"].groups == 5


def test_a_wrong_column_is_refused_before_anything_is_written(run, sheet, shapes, tmp_path):
    for data, columns, fix in (
        (sheet, "sex,agee", 'mean "age"'),
        (shapes, "sex", "Give a manifest"),
    ):
        status, _, errors = run(data, subgroups=columns)
        assert (status, fix in errors) == (2, True)
    assert not list(tmp_path.glob("run*"))
