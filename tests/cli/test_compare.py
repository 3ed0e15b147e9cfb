"""`fedsight compare`: which images it takes, when it refuses, and what it says."""

import csv
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

from fedsight.cli import main
from fedsight.evaluation.comparison import Comparison, Difference
from fedsight.evaluation.figures import Estimate
from fedsight.report.terminal import print_comparison
from fedsight.runs.comparing import Compared
from fedsight.runs.reading import read_result
from fedsight.runs.split_list import listed_images
from tests.support.findings import FINDINGS, write_findings, write_sheet
from tests.support.images import CLASSES, RESNET, draw, write_classes
from tests.support.in_process import run_in_process
from tests.support.partners import Partners

TITLES = ["path", "label", "site", "patient"]


@pytest.fixture(scope="module")
def home(shapes, tmp_path_factory):
    """A sheet with two images to a patient. Blends make the classes overlap."""
    home = tmp_path_factory.mktemp("compare")
    rows = [
        dict(zip(TITLES, (path, label, site, f"{site}{label}{int(path.stem) // 2}"), strict=True))
        for path in sorted(shutil.copytree(shapes, home / "images").glob("*/*/*.png"))
        for site, label in [path.parts[-3:-1]]
    ]
    generator = np.random.default_rng(0)
    for row in rows:
        other = draw(generator.choice(CLASSES), generator, 200)
        Image.blend(Image.open(row["path"]), other, generator.uniform(0, 0.9)).save(row["path"])
    write_sheet(home / "all.csv", TITLES, rows)
    return home


@pytest.fixture(scope="module")
def train(home, tiny_model):
    def run(name, **changes):
        config = {"data": home / "all.csv", "image-size": 32, "out": home / name}
        config |= {"min-class-images": 1}
        if changes.get("method") != "fedq":
            config |= {"model": tiny_model, "tune": "head"}
        if not (home / name).exists():
            run_in_process(config | {key.replace("_", "-"): x for key, x in changes.items()})
        return home / name

    return run


@pytest.fixture(scope="module")
def first(train):
    return train("first")


@pytest.fixture
def compare(capsys):
    """Return the output, or the error of a call that must be `refused`."""

    def call(*arguments, refused=False):
        capsys.readouterr()
        status = main(["compare", *map(str, arguments)])
        output, errors = capsys.readouterr()
        assert status == 2 * refused, errors
        return errors if refused else output

    return call


def figures(output, name):
    """Return a figure of both models, overall and then by site."""
    found = re.findall(rf"(?m)(?:^|  ){re.escape(name)} +(\S+) +(\S+) +[+-]", output)
    return [tuple(map(float, pair)) for pair in found]


def images(output):
    return int(re.search(r"Compared on (\d+) image", output)[1])


def kept_back(run):
    return [image for image in listed_images(run) if image.split == "test"]


@pytest.mark.parametrize(
    "changes",
    [{"method": "fedq", "encoders": RESNET}, {"tune": "full", "rounds": 1, "local_steps": 2}],
    ids=["fedq", "tuned"],
)
def test_runs_on_one_split_get_their_own_figures(compare, train, first, request, changes):
    second = train(request.node.callspec.id, split_from=first, seed=3, **changes)
    output, results = compare(first, second), [read_result(run) for run in (first, second)]
    by_site = [[own.per_site[site].accuracy for own in results] for site in results[0].sites]
    expected = [[own.accuracy for own in results], *by_site]
    assert figures(output, "accuracy") == [pytest.approx(pair, abs=6e-4) for pair in expected]
    patients = [image.group for image in kept_back(first)]
    assert f"on {len(patients)} images in {len(set(patients))} groups." in output
    assert "Caution" not in output
    assert expected[0][0] != expected[0][1]


def test_other_splits_leave_only_the_shared_test_or_nothing(compare, train, first, home):
    lyon, oslo = (train(site, holdout=site) for site in ("lyon", "oslo"))
    output = compare(first, lyon)
    assert images(output) == sum(image.site == "lyon" for image in kept_back(first))
    assert f"--split-from {first}" in output
    for data in ([], [home / "all.csv"]):
        assert f"--split-from {lyon}" in compare(lyon, oslo, *data, refused=True)


def test_data_loses_the_seen_images_their_copies_and_their_patients(compare, first, home, tmp_path):
    assert images(compare(first, first, home / "all.csv")) == len(kept_back(first))
    seen = [image for image in listed_images(first) if image.split != "test"]
    new = sorted(write_classes(tmp_path / "new", 4).glob("*/*.png"))
    rows = [{"path": p, "label": p.parent.name, "patient": f"new{n}"} for n, p in enumerate(new)]
    rows[0]["patient"] = seen[0].group.upper()
    Image.open(seen[-1].path).save(tmp_path / "copy.bmp")
    rows.append(rows[1] | {"path": tmp_path / "copy.bmp"})
    write_sheet(tmp_path / "new.csv", ["path", "label", "patient"], rows)
    output = compare(first, first, tmp_path / "new.csv")
    assert images(output) == 10
    assert "has seen them or their groups: 3 images" in output


def test_fedqs_anchors_count_as_seen(compare, train, first, home):
    fedq = train("fedq", split_from=first, seed=3, method="fedq", encoders=RESNET)
    anchors = len([*fedq.with_suffix(".private").glob("anchors/*")])
    trained = len(listed_images(fedq)) - len(kept_back(fedq))
    assert images(compare(fedq, fedq, home / "images")) == 135 - trained - anchors < 135 - trained


@pytest.mark.parametrize("has_labels", [True, False])
def test_an_adapted_model_has_seen_its_sites_images(compare, train, home, tmp_path, has_labels):
    run, adapted = train("lyon", holdout="lyon"), tmp_path / "adapted"
    with (home / "all.csv").open() as file:  # One image of each of 30 patients.
        rows = list(csv.DictReader(file))[::2]
    rows = [row | ({} if has_labels else {"label": ""}) for row in rows]
    write_sheet(tmp_path / "some.csv", TITLES, rows[3:] if has_labels else rows)
    flags = ["--only-site", "Lyon", "--out", str(adapted)]
    assert main(["adapt", str(run), str(tmp_path / "some.csv"), *flags]) == 0
    assert read_result(adapted).adaptation.images == (27 if has_labels else 30)
    if has_labels:
        output = compare(run, adapted)
        assert images(output) == images(compare(adapted, run)) == 6
        assert "all of one class" in output
        assert "Give labelled images" in compare(adapted, adapted, refused=True)
    else:
        assert "has seen each of these images" in compare(run, adapted, refused=True)


def test_adapt_keeps_patients_back_for_compare_and_evaluate(
    compare, train, home, tmp_path, fedsight
):
    run, adapted = train("lyon", holdout="lyon"), tmp_path / "adapted"
    adapt = ("adapt", run, home / "all.csv", "--only-site", "lyon", "--out", adapted, "--keep-back")
    assert "such as 0.5" in fedsight(*adapt, 50)[2]
    assert fedsight(*adapt, 0.5)[0] == 0
    test, used = kept_back(adapted), read_result(adapted).adaptation.images
    assert (used + len(test), 20 <= used <= 40) == (60, True)
    assert len(test) == 2 * len({image.group for image in test})
    listed = adapted.with_suffix(".private") / "split.csv"
    assert fedsight("evaluate", adapted, listed, "--out", tmp_path / "scores")[0] == 0
    output, scores = compare(run, adapted), read_result(tmp_path / "scores")
    assert (images(output), "Caution" in output, scores.test_copies) == (len(test), False, 0)
    assert figures(output, "accuracy")[0][1] == pytest.approx(scores.accuracy, abs=6e-4)


def test_without_its_list_a_model_needs_the_users_word(compare, first, tmp_path):
    copy, new = shutil.copytree(first, tmp_path / "copy"), write_classes(tmp_path / "new", 4)
    adapted, others = tmp_path / "adapted", write_classes(tmp_path / "others", 4)
    assert main(["adapt", str(copy), str(others), "--out", str(adapted)]) == 0
    for run in (copy, adapted):
        for data in ([], [new]):
            assert f"which images {run} has seen" in compare(first, run, *data, refused=True)
        output = compare(first, run, new, "--assume-unseen")
        assert images(output) == 12
        assert f"not checked, that these images are new to {run}" in output
    assert "has seen each" in compare(first, adapted, others, "--assume-unseen", refused=True)


def test_a_partner_compares_its_copies_and_the_server_cannot(compare, shapes, tmp_path):
    partners, config = Partners(tmp_path / "kits", shapes), {"image-size": 32, "tune": "head"}
    result = partners.submit(config | {"model": RESNET, "out": tmp_path / "run"})
    (copy,) = partners.copies_at("lyon")
    output = compare(copy, copy)
    assert images(output) == result.per_site["lyon"].test_images
    assert "also trained at oslo, pune, whose images are not listed here" in output
    assert "Cannot tell which" in compare(tmp_path / "run", tmp_path / "run", refused=True)


def test_several_findings_are_compared_one_by_one(compare, train, tmp_path):
    sheet = write_findings(tmp_path, images=50) / "all.csv"
    run = train("findings", data=sheet, label_columns=",".join(FINDINGS))
    with (run.with_suffix(".private") / "split.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["split"] == "test" and row["disc"]]
    area = metrics.roc_auc_score(
        *([float(r[k]) for r in rows] for k in ("disc", "disc_confidence"))
    )
    output = compare(run, run)
    assert figures(output, 'AUROC for "disc"')[0] == pytest.approx((area, area), abs=6e-4)
    assert "B's macro AUROC may be" in output
    assert figures(compare(run, run, sheet), "macro AUROC") == figures(output, "macro AUROC")
    assert "same kind" in compare(run, train("first"), refused=True)


def test_a_threshold_is_applied_as_the_run_applied_it(compare, train, first):
    run = train("threshold", split_from=first, positive="ring", specificity=0.7)
    output, point = compare(first, run), read_result(run).operating_point
    for rate in ("sensitivity", "specificity"):
        assert figures(output, rate)[0][1] == pytest.approx(getattr(point, rate), abs=6e-4)
    assert 'AUROC for "ring"' in output.splitlines()[-1]


def test_changed_labels_and_moved_images_ask_for_the_data(compare, train, first, home, tmp_path):
    image = kept_back(first)[0]
    sheet = (home / "all.csv").read_text().replace(f"{image.path},disc", f"{image.path},ring")
    (tmp_path / "mended.csv").write_text(sheet)
    mended = train("mended", data=tmp_path / "mended.csv", split_from=first)
    assert "different labels to 1 test image" in compare(first, mended, refused=True)
    assert images(compare(first, mended, tmp_path / "mended.csv")) == len(kept_back(first))
    moved = (home / "images").rename(tmp_path / "moved")
    try:
        assert "has moved or changed" in compare(first, first, refused=True)
        assert images(compare(first, first, moved)) == len(kept_back(first))
    finally:
        moved.rename(home / "images")


def test_wrong_calls_are_refused(compare, train, first, home):
    fewer = train("fewer", drop_classes="ring")
    for arguments, message in (
        ([fewer], "different classes"),
        ([home / "none"], "does not exist"),
        ([first, "--assume-unseen"], "--assume-unseen is for DATA"),
        ([first, "--label-column", "x"], "--label-column is for DATA"),
        ([first, home / "all.csv", "--only-site", "lyons"], 'Did you mean "lyon"'),
    ):
        assert message in compare(first, *arguments, refused=True)


@pytest.mark.parametrize(
    ("lead", "other", "sentence"),
    [
        (0.1, 0, "B is better than A: its accuracy is 0.100 higher."),
        (-0.1, -0.1, "B is worse than A: its accuracy is 0.100 lower."),
        (
            0.1,
            -0.1,
            "B is better than A: its accuracy is 0.100 higher, though it is worse in AUROC.",
        ),
        (
            0.01,
            0.1,
            "There are too few images to tell which is better: B's accuracy may be anywhere from "
            "0.040 lower to 0.060 higher than A's.",
        ),
    ],
)
def test_the_last_sentence_goes_by_the_first_figure(capsys, lead, other, sentence):
    found = {
        name: Difference(0.5, 0.5 + gain, Estimate(value=gain, low=gain - 0.05, high=gain + 0.05))
        for name, gain in (("accuracy", lead), ("AUROC", other))
    }
    print_comparison(("a", "b"), Compared(Comparison(9, 9, found), {}, ["Mind this."]))
    assert capsys.readouterr().out.splitlines()[-2:] == ["Caution: Mind this.", sentence]
