"""fedsight as a user installs it: outside the checkout, from a wheel and from a git URL."""

import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.images import RESNET
from tests.support.processes import ON_RAY, Watched, result_in

pytestmark = pytest.mark.flower

CHECKOUT = Path(__file__).parents[2]
# No other copy has this version, so it shows which one ran.
VERSION = "0+installed"


def environment():
    return {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def call(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def commit_the_checkout(source):
    shutil.copytree(CHECKOUT / "fedsight", source / "fedsight")
    for name in ("README.md", "LICENSE", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    project = (CHECKOUT / "pyproject.toml").read_text()
    project = re.sub(r"(?m)^version = .*", f'version = "{VERSION}"', project)
    (source / "pyproject.toml").write_text(project)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], [*author, "commit", "--no-gpg-sign", "-m", "Test"]):
        call("git", *command, cwd=source)


def install(requirement, folder):
    """Make an environment with its own fedsight, which borrows this one's other packages."""
    venv.create(folder, symlinks=True)
    python = folder / "bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    for script in Path(sysconfig.get_path("scripts")).glob("fl*"):
        if script.name.startswith(("flwr", "flower")):
            own = Path(shutil.copy(script, folder / "bin"))
            own.write_text(f"#!{python}\n" + script.read_text().partition("\n")[2])
    return folder


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    root = tmp_path_factory.mktemp("installed")
    source = root / "source"
    commit_the_checkout(source)
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", root, source)
    (wheel,) = root.glob("*.whl")
    environments = install(wheel, root / "wheel"), install(f"git+{source.as_uri()}", root / "git")
    shutil.rmtree(source)
    return environments


def test_both_ways_install_every_module_and_the_command(installed, tmp_path):
    def modules(package):
        paths = [*package.rglob("*.py"), *package.glob("report/templates/*")]
        return {path.relative_to(package): path.read_bytes() for path in paths}

    for folder in installed:
        (package,) = folder.glob("lib/*/site-packages/fedsight")
        assert modules(package) == modules(CHECKOUT / "fedsight")
        assert call(folder / "bin/fedsight", "--version", cwd=tmp_path) == f"fedsight {VERSION}\n"


def test_a_run_on_ray_in_another_project_stops_cleanly_at_ctrl_c_and_resumes(
    installed, shapes, tmp_path
):
    here = tmp_path / "my project"
    shutil.copytree(shapes, here / "photos")
    (here / "pyproject.toml").write_text('[project]\nname = "other"')
    command = [installed[0] / "bin/fedsight", "run", "--data", "photos", "--out", "out"]
    command += ["--model", RESNET, "--base=fedavg", "--image-size", 32]
    command += ["--rounds", 40, "--tensorboard"]
    with Watched(*command, *ON_RAY, cwd=here, env=environment()) as run:
        run.wait_for_text("Round 1/")
        ray = run.find("raylet/raylet")
        assert str(installed[0] / "bin/python") in " ".join(ray.cmdline())
        scratch = Path(ray.environ()["RAY_TMPDIR"])
        assert scratch.exists()
        os.killpg(run.process.pid, signal.SIGINT)  # A terminal signals the whole group.
        assert run.finish() == 130
        assert "Traceback" not in run.output
        assert (run.survivors(), scratch.exists()) == ([], False)
    assert not (here / "out/result.json").exists()

    # The stored time limit would start Ray again.
    in_one_process = ["--round-timeout", 12 * 3600, "--sites-at-once", 1]
    with Watched(*command, "--resume", *in_one_process, cwd=here, env=environment()) as run:
        assert run.finish() == 0, run.output
        assert "Resuming after round" in run.output
        assert "Starting Flower" not in run.output
    assert result_in(here / "out")["fedsight_version"] == VERSION
    assert " is right on " in (here / "out/report.html").read_text()
    assert any((here / "out/tensorboard").iterdir())
