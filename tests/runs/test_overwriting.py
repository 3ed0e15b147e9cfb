"""A command deletes or replaces only what a run wrote, and never an input."""

import json
import shutil
from pathlib import Path

import pytest

from fedsight.cli import main
from fedsight.core.errors import InputError
from fedsight.runs.reading import find_private
from tests.support.images import touch_images, write_sites
from tests.support.in_process import run_in_process


@pytest.fixture(scope="module")
def configs(tmp_path_factory, tiny_model):
    data = write_sites(tmp_path_factory.mktemp("few"), {"lyon": 9, "oslo": 9, "pune": 9})
    common = {"data": data, "image-size": 32, "overwrite": True}
    training = {"model": tiny_model, "base": "fedavg", "rounds": 1, "tensorboard": True}
    training |= {"tune": "full", "secure-aggregation": False}
    fedq = {"method": "fedq", "encoders": tiny_model, "anchor-count": 4}
    return {"ga": common | training, "fedq": common | fedq}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "project"


@pytest.fixture(scope="module")
def finished(configs, tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    for method, config in configs.items():
        run_in_process(config | {"out": root / method})
    return root


@pytest.fixture
def earlier(finished, out):
    """Put a finished run of a method in `out`."""

    def copy(method):
        for suffix in ("", ".private"):
            shutil.copytree(finished / f"{method}{suffix}", f"{out}{suffix}")

    return copy


@pytest.fixture
def run(configs, out):
    return lambda method, **changes: run_in_process(configs[method] | {"out": out} | changes)[0]


def contents(folder):
    files = filter(lambda path: path.is_file(), folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def command(*arguments):
    return main([str(argument) for argument in arguments])


@pytest.mark.parametrize(("first", "second"), [("ga", "fedq"), ("fedq", "ga"), ("fedq", "fedq")])
def test_the_users_files_stay_in_folders_that_have_a_runs_names(earlier, run, out, first, second):
    earlier(first)
    own = ("anchors/0100.png", "private/notes/a.txt", "tensorboard/events.out.tfevents.1")
    touch_images(out, *own)
    run(second)
    left, listed = contents(out), json.loads((out / "settings.json").read_text())["files"]
    assert left.keys() == {*own, *listed, "report.html", "model-card.txt"}
    assert [left[name].decode() for name in own] == list(own)


@pytest.mark.parametrize(
    "name", ["/encoder.safetensors", ".private/anchors/0000.png", ".private/anchors"]
)
def test_a_users_file_in_the_way_is_refused_and_the_earlier_run_stays(earlier, run, out, name):
    earlier("ga")
    path = Path(f"{out}{name}")
    before = contents(out)
    touch_images(path.parent, path.name)
    with pytest.raises(InputError, match=f"{path.name} is in the way"):
        run("fedq")
    assert before.items() <= contents(out).items()


def test_nothing_is_deleted_through_a_link_or_outside_the_folder(earlier, run, out, tmp_path):
    earlier("fedq")
    anchors = out.with_suffix(".private") / "anchors"
    anchors.rename(tmp_path / "kept")
    anchors.symlink_to(tmp_path / "kept")
    touch_images(tmp_path, "a.txt", "b.txt")
    stored = json.loads((out / "settings.json").read_text())
    stored["files"] += ["../a.txt", str(tmp_path / "b.txt")]
    (out / "settings.json").write_text(json.dumps(stored))
    run("ga")
    assert len(contents(tmp_path / "kept")) == 4
    assert sorted(path.name for path in tmp_path.glob("*.txt")) == ["a.txt", "b.txt"]


@pytest.mark.parametrize("place", ["private", "anchors/all", "unfinished-run/anchors"])
def test_images_in_a_place_of_the_run_are_refused(earlier, run, configs, out, place):
    earlier("ga")
    before = contents(out) | {
        f"{place}/{name}": content for name, content in contents(configs["ga"]["data"]).items()
    }
    with pytest.raises(InputError, match=f"{place} is an input"):
        run("ga", data=shutil.copytree(configs["ga"]["data"], out / place, dirs_exist_ok=True))
    assert contents(out) == before


def test_the_earlier_runs_own_files_are_not_replaced_when_they_are_inputs(
    earlier, run, configs, out, tmp_path
):
    earlier("fedq")
    before, anchors = contents(out), out.with_suffix(".private") / "anchors"
    linked = shutil.copytree(configs["ga"]["data"], tmp_path / "linked")
    (linked / "lyon/ring/more.png").symlink_to(anchors / "0000.png")
    for method, changes in (
        ("fedq", {"anchors": anchors}),
        ("ga", {"weights": out / "model.safetensors"}),
        ("ga", {"data": linked}),
    ):
        with pytest.raises(InputError, match="is an input"):
            run(method, **changes)
    assert contents(out) == before


@pytest.mark.parametrize("way", ["source", "model file", "site file", "evaluate"])
def test_an_input_is_not_replaced_however_it_is_reached(
    earlier, configs, tiny_model, out, tmp_path, capsys, way
):
    earlier("ga")
    data = shutil.copytree(configs["ga"]["data"], tmp_path / "data")
    sources, weights = tmp_path / "sources.toml", out / "model.safetensors"
    sources.write_text('[[source]]\ndata = "project.private/split.csv"\n')
    for name in ("model.toml", "data/lyon/site.toml"):
        (tmp_path / name).write_text(f'encoder = "{tiny_model}"\nweights = "{weights}"\n')
    shutil.copytree(out, tmp_path / "copy")
    before, plain = contents(tmp_path), ("--data", configs["ga"]["data"])
    arguments = {
        "source": ("run", "--data", sources, "--model", tiny_model),
        "model file": ("run", *plain, "--model", tmp_path / "model.toml"),
        "site file": ("run", "--data", data, "--method", "fedq", "--encoders", tiny_model),
        "evaluate": ("evaluate", tmp_path / "copy", sources),
    }
    assert command(*arguments[way], "--out", out, "--overwrite") == 2
    assert "is an input" in capsys.readouterr().err
    assert contents(tmp_path) == before


def test_images_elsewhere_in_the_folder_are_read_and_kept(earlier, run, configs, out):
    earlier("ga")
    run("fedq", data=shutil.copytree(configs["ga"]["data"], out / "photos"))
    assert contents(out / "photos") == contents(configs["ga"]["data"])


def test_update_keeps_the_summary_that_it_adds(earlier, out, tmp_path, capsys):
    earlier("fedq")
    before = contents(out)
    assert command("update", out, "--remove", "lyon", "--out", tmp_path / "less") == 0
    adding = (
        "--add",
        out.with_suffix(".private") / "0001.safetensors",
        "--out",
        out,
        "--overwrite",
    )
    assert command("update", tmp_path / "less", *adding) == 2
    assert "0001.safetensors is an input" in capsys.readouterr().err
    assert contents(out) == before


def test_the_private_folder_is_replaced_with_its_run_but_for_the_users_files(earlier, run, out):
    earlier("fedq")
    private = touch_images(out.with_suffix(".private"), "report.html")
    private.chmod(0o755)
    run("ga")
    listed = json.loads((private / "settings.json").read_text())["files"]
    assert contents(private).keys() == {*listed, "mistakes.html", "report.html"}
    assert "0001.safetensors" not in listed
    assert all(path.stat().st_mode & 0o077 == 0 for path in (private, private / "split.csv"))


def test_a_renamed_run_never_loses_its_private_folder_or_gets_anothers(earlier, run, out, tmp_path):
    earlier("fedq")
    before, march = contents(tmp_path / "project.private"), out.rename(tmp_path / "march")
    run("ga")
    assert contents(tmp_path / "project.1.private") == before
    other = shutil.copytree(tmp_path / "project.private", tmp_path / "march.private")
    assert find_private(march, "split.csv") is None
    shutil.rmtree(other)
    (tmp_path / "project.1.private").rename(other)
    assert find_private(march, "split.csv") == other / "split.csv"


def test_the_private_folder_lies_beside_the_run_however_that_is_named(run, out, monkeypatch):
    out.mkdir()
    monkeypatch.chdir(out)
    run("ga", out=".")
    (link := out.with_name("latest")).symlink_to(out)
    assert find_private(Path()) == find_private(link) == out.with_suffix(".private")


def test_private_and_shared_folders_are_never_mixed(earlier, run, out, tmp_path):
    earlier("ga")
    before = contents(touch_images(tmp_path, "mine.private/a.txt"))
    for name, message in (
        ("project.private", "ends in .private"),
        ("project/more", "lies inside the run folder"),
        ("mine", "mine.private holds files that are not a run"),
    ):
        with pytest.raises(InputError, match=message):
            run("ga", out=tmp_path / name)
    assert contents(tmp_path) == before


def test_a_report_replaces_no_file_that_the_runs_own_is_a_link_to(earlier, out, tmp_path):
    earlier("ga")
    touch_images(tmp_path, "mine.html")
    (out / "report.html").unlink()
    (out / "report.html").symlink_to(tmp_path / "mine.html")
    assert command("report", out, "--out", tmp_path / "mine.html") == 2
    assert command("report", out) == 0
    assert (tmp_path / "mine.html").read_text() == "mine.html"


def test_a_benchmark_keeps_out_of_the_users_folders(configs, tiny_model, out, capsys):
    data = configs["ga"]["data"]
    flags = ("--data", data, "--model", tiny_model, "--rounds", 2)
    before = contents(touch_images(out, "sweep.json", "report.md"))
    for folder, message in ((out, "not a sweep"), (data / "sweep", "lies inside --data")):
        assert command("benchmark", *flags, "--out", folder) == 2
        assert message in capsys.readouterr().err
    assert contents(out) == before
    assert not (data / "sweep").exists()


def test_provision_keeps_the_users_gitignore(out, capsys):
    before = contents(touch_images(out, ".gitignore"))
    assert command("provision", out, "--host", "localhost", "--sites", "lyon") == 2
    assert ".gitignore would be replaced" in capsys.readouterr().err
    assert contents(out) == before
