"""An identifier is planted wherever data may hold one, and no shared file or message has it."""

import base64
import csv
import json
import pickle
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file

import fedsight
from fedsight.cli import main
from fedsight.client_app.partner.answering import run_name
from fedsight.core.errors import InputError
from fedsight.deployment.submissions import as_submitted, for_the_sites
from fedsight.runs.reading import read_result
from tests.datasets.images.test_dicom import write_dicom
from tests.support.images import write_classes, write_sites
from tests.support.partners import Partners

NAME = "Okonkwo"
SITES = ("lyon", "oslo", "pune")


def plant(image, patient, as_dicom):
    """Replace an image by one with the name in its folder, its file name and its tags."""
    path, picture = image.parent / patient / f"{NAME}_{image.stem}", Image.open(image).copy()
    image.unlink()
    if as_dicom:
        tags = {"PatientName": NAME, "PatientID": patient}
        return write_dicom(path.with_suffix(".dcm"), picture, "RGB", np.uint8, **tags)
    path.parent.mkdir(exist_ok=True)
    exif = Image.Exif()
    exif[0x010E] = NAME  # The image's description.
    picture.save(path.with_suffix(".jpg"), exif=exif, comment=NAME)
    return path.with_suffix(".jpg")


def write_sheet(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("path", "label", "site", "patient", "remarks", "ward"), *rows])
    return path


@pytest.fixture(scope="module")
def home(tmp_path_factory, tiny_model):
    """A folder with the name, which holds the data, the model and all that is written."""
    home = tmp_path_factory.mktemp(NAME)
    shutil.copytree(tiny_model, home / "model")
    write_classes(home / f"{NAME}-public", 2)
    data, everyone = write_sites(home / "sites", dict.fromkeys(SITES, 10)), []
    for site in SITES:
        rows = []
        for number, image in enumerate(sorted((data / site).glob("*/*.png"))):
            patient = f"{NAME}-{site}-{number}"
            path = plant(image, patient, as_dicom=number % 2)
            # Four patients in all have the name in place of a value that others share.
            remarks = f"Seen with Mrs {NAME}" if site == "pune" and number % 8 == 2 else "Seen"
            rows.append((path, image.parent.name, site, patient, remarks, f"Of {patient}"))
        # Each of these is warned of by name: a damaged file, a copy, and a patient spelt two ways.
        first, *others = rows[0]
        first.with_stem(f"{NAME}_damaged").write_bytes(b"damaged")
        shutil.copy(first, first.with_stem(f"{NAME}_copy"))
        rows.append((first.with_stem(f"{NAME}_damaged"), *others))
        rows.append((first.with_stem(f"{NAME}_copy"), *others[:2], others[2].upper(), "", ""))
        if site == "lyon":  # A stray folder has made a class of one image.
            rows[1] = (rows[1][0], NAME, *rows[1][2:])
        write_sheet(data / site / f"{NAME}.csv", rows)
        everyone += rows
    write_sheet(home / f"{NAME}.csv", everyone)
    return home


def command(*arguments):
    assert main([str(argument) for argument in arguments]) == 0


def holds_the_name(content):
    return NAME.lower().encode() in content.lower()


def assert_safe_to_send(path):
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    assert files
    for file in files:
        assert not holds_the_name(bytes(file.relative_to(path.parent)) + file.read_bytes()), file
        assert file.suffix not in (".jpg", ".dcm"), file
        assert b"data:image/jpeg" not in file.read_bytes(), file


def flags_of(method, home):
    if method == "fedq":
        return {"method": "fedq", "encoders": home / "model", "anchor-count": 8}
    return {"model": home / "model", "weights": home / "model/model.safetensors"}


def as_arguments(flags):
    return [part for key, value in flags.items() for part in (f"--{key}", value)]


@pytest.mark.parametrize("method", ["ga", "fedq"])
def test_no_command_writes_the_name_to_a_shared_file(home, method, capsys):
    out, pune = home / method, home / "sites/pune" / f"{NAME}.csv"
    run, skip = out / "run", "--skip-unreadable"
    common = as_arguments(flags_of(method, home) | {"data": home / f"{NAME}.csv", "image-size": 32})
    for column in ("patient", "path", "ward"):
        assert main(["run", *map(str, common), skip, "--subgroups", column, "--out", str(run)]) == 2
    divided = ("--subgroups", "remarks,label")
    command("run", *common, skip, *divided, "--out", run, *["--tensorboard"] * (method == "ga"))
    command("export", run)
    command("report", run, "--out", out / "report.html")
    command(
        "evaluate", run, pune, skip, *divided, "--site-column", "none", "--out", out / "evaluated"
    )
    assert read_result(out / "evaluated").subgroups["remarks"]["(others)"].groups == 5
    command("adapt", run, pune, skip, "--out", out / "adapted")
    command("adapt", run, home / "sites", skip, "--out", out / "adapted-without-labels")
    capsys.readouterr()
    command("compare", run, out / "adapted")
    assert not holds_the_name(capsys.readouterr().out.replace(str(out), "").encode())
    sweep = ("--holdout", "pune", "--rounds", 2, "--studies", "bases", "--bases", "discriminant")
    if method == "fedq":
        site = ("--data", pune, "--name", "rome", "--encoder", home / "model", skip)
        command("summarise", run, *site, "--out", out / "rome.safetensors")
        command("update", run, "--add", out / "rome.safetensors", "--out", out / "updated")
        sweep = ("--studies", "readouts")
    command("benchmark", *common, skip, *sweep, "--seeds", 1, "--out", out / "sweep")

    for path in out.iterdir():
        if path.suffix != ".private":
            assert_safe_to_send(path)
    # Pictures are private, but one may be copied from a gallery or a heat map into a paper.
    command("predict", run, home / "sites/pune/ring", "--heat-maps", out / "maps")
    pages = "".join(page.read_text() for page in out.glob("*.private/mistakes.html"))
    embedded = list(map(base64.b64decode, re.findall(r'base64,([^"]+)', pages)))
    maps = [path.read_bytes() for path in (out / "maps").iterdir()]
    assert min(len(embedded), len(maps)) > 0
    assert not any(map(holds_the_name, embedded + maps))
    for name in ("split.csv", "settings.json", "warnings.txt", "mistakes.html"):
        assert holds_the_name((out / "run.private" / name).read_bytes()), name
    count = (out / "run.private/warnings.txt").read_text().count("\n\n")
    for name in ("result.json", "report.html", "model-card.txt"):
        assert f"Warnings about the data: {count}." in (run / name).read_text(), name


@pytest.mark.parametrize("method", ["ga", "fedq"])
def test_no_message_between_the_server_and_a_site_has_the_name(home, method, monkeypatch):
    partners, sent = Partners(home / f"kits-{method}", home / "sites"), []
    for site in SITES:
        sheet = home / "sites" / site / f"{NAME}.csv"
        partners.write_file(site, data=str(sheet), site_column="none", encoder=str(home / "model"))
    push = partners.push_messages
    monkeypatch.setattr(partners, "push_messages", lambda ms: sent.extend(ms) or push(ms))
    config = {key: str(value) for key, value in flags_of(method, home).items()}
    config |= {"anchors": home / f"{NAME}-public"} if method == "fedq" else {}
    out = home / f"partners-{method}"
    config |= {"image-size": 32, "skip-unreadable": True, "subgroups": "remarks,label"}
    assert partners.submit(config | {"out": out}).subgroups

    assert len(sent) == len(partners.replies) > 3 * len(SITES)
    for message in (partners._config, *sent, *partners.replies.values()):
        assert not holds_the_name(pickle.dumps(message))
    (copy,) = partners.copies_at("lyon")
    for path in (out, copy, partners.folder / "lyon/sent.jsonl"):
        assert_safe_to_send(path)
    for name in ("warnings.txt", "mistakes.html"):
        assert holds_the_name((copy.with_suffix(".private") / name).read_bytes())


def test_the_page_of_check_is_private_and_its_pictures_have_no_tags(home):
    page = home / "sites.html"
    assert main(["check", str(home / f"{NAME}.csv"), "--out", str(page)]) == 2  # Damaged files.
    assert page.stat().st_mode & 0o077 == 0
    assert "Private: this page" in page.read_text()
    assert holds_the_name(page.read_bytes())
    pictures = re.findall(r'base64,([^"]+)', page.read_text())
    assert pictures
    assert not any(holds_the_name(base64.b64decode(picture)) for picture in pictures)


def test_the_server_gets_back_the_paths_that_the_sites_are_not_sent(tmp_path):
    config = {"out": f"/{NAME}/march", "anchors": f"/{NAME}", "encoders": f"timm/a,/{NAME}/b"}
    sent = for_the_sites(tmp_path, config)
    assert not holds_the_name(repr(sent).encode())
    assert (sent["encoders"], run_name(sent)) == ("timm/a,./b", "march")
    assert as_submitted(tmp_path, sent) == as_submitted(tmp_path, config) == config


def test_a_run_that_is_stopped_leaves_nothing_private_in_its_folder(home, monkeypatch):
    out = home / "stopped"
    flags = flags_of("ga", home) | {"data": home / f"{NAME}.csv", "image-size": 32, "out": out}
    with monkeypatch.context() as patch:
        patch.setattr("fedsight.server_app.ga.select_model", lambda *_: 1 / 0)
        assert main(["run", "--skip-unreadable", *map(str, as_arguments(flags))]) == 1
    assert_safe_to_send(out)
    private = {path.name for path in home.glob("stopped.private/unfinished-run/*")}
    assert private == {"checkpoint.safetensors", "flower.log", "settings.json"}
    command("run", "--out", out, "--resume")
    assert_safe_to_send(out)


def test_a_local_encoder_is_found_by_the_private_folder_or_the_cache(
    shapes, tiny_model, tmp_path, monkeypatch, capsys
):
    run = tmp_path / "run"
    command("run", "--data", shapes, "--model", tiny_model, "--image-size", 32, "--out", run)
    assert not json.loads((run / "model.json").read_text())["encoder"].startswith("/")
    copy = shutil.copytree(run, tmp_path / "copy")
    assert fedsight.load(copy).classes
    monkeypatch.setenv("FEDSIGHT_CACHE", str(tmp_path / "another machine"))
    assert fedsight.load(run).classes == fedsight.load(copy, encoder=tiny_model).classes
    with pytest.raises(InputError, match=r"not on this machine.*--encoder"):
        fedsight.load(copy)
    assert main(["run", "--out", str(copy), "--resume"]) == 2
    assert "move its private folder to" in capsys.readouterr().err
    command("run", "--data", shapes, "--model", tiny_model, "--out", copy, "--resume")


@pytest.mark.parametrize("kind", ["head", "full", "fedq"])
def test_the_models_two_files_do_all_that_the_run_folder_does(shapes, tiny_model, tmp_path, kind):
    start = load_file(f"{tiny_model}/model.safetensors")
    start["conv1.0.weight"] = -start["conv1.0.weight"]
    save_file(start, weights := tmp_path / "weights.safetensors")
    flags = {"model": tiny_model, "weights": weights, "tune": kind, "rounds": 1}
    if kind == "fedq":
        flags = {"method": "fedq", "encoders": tiny_model, "anchor-count": 8}
    flags |= {"positive": "ring", "sensitivity": 0.6, "validation-fraction": 0.4, "image-size": 32}
    run, alone = tmp_path / "run", tmp_path / "alone"
    command("run", "--data", shapes, *as_arguments(flags), "--out", run)
    weights.unlink()
    alone.mkdir()
    for name in ("model.json", "model.safetensors"):
        shutil.copy(run / name, alone)

    # At a member, the private folder would keep its test images out of the adapting.
    newcomer = write_classes(tmp_path / "rome", 10)
    images, found = sorted(shapes.glob("pune/*/00[01].png")), []
    for model in (run, alone):
        scored, adapted = (tmp_path / f"{model.name}-{name}" for name in ("scored", "adapted"))
        command("evaluate", model, shapes / "pune", "--out", scored)
        command("adapt", model, newcomer, "--out", adapted)
        classifiers = [fedsight.load(folder) for folder in (model, adapted)]
        answers = [(each.threshold, each.confidences(images).tolist()) for each in classifiers]
        found.append((read_result(scored).accuracy, answers))
        assert read_result(adapted).operating_point.target_sensitivity == 0.6
    assert found[0] == found[1]
    if kind == "head":
        command("export", alone)
        assert b"from a confidence of" in (alone / "model.onnx").read_bytes()
