"""Which PyTorch `make setup` asks for. pip is a script that only notes its calls."""

import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def write_program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def installs(folder, *arguments, system="Linux", has_driver=False, index_status=0):
    shutil.copy(ROOT / "Makefile", folder)
    shutil.copytree(ROOT / "locks", folder / "locks")
    (folder / "pyproject.toml").touch()
    pip = f'echo "$*" >> calls; case "$*" in *--index-url*) exit {index_status};; esac'
    write_program(folder / ".venv/bin/python", pip)
    write_program(folder / "bin/uname", f"echo {system}")
    if has_driver:
        write_program(folder / "bin/nvidia-smi", "")
    for name in ("make", "rm", "touch", "true"):
        (folder / "bin" / name).symlink_to(shutil.which(name))
    command = ["make", "setup", "PYTHON=true", *arguments]
    subprocess.run(command, cwd=folder, env={"PATH": str(folder / "bin")}, check=True)
    return (folder / "calls").read_text().splitlines()


@pytest.mark.parametrize("index_status", [0, 1], ids=["reachable", "out of reach"])
def test_a_machine_without_a_gpu_tries_the_cpu_build_and_then_installs_the_rest(
    index_status, tmp_path
):
    first, rest = installs(tmp_path, index_status=index_status)
    assert all(word in first for word in ("/cpu ", "--retries 0", "--no-deps torch torchvision"))
    assert "--editable" in rest
    assert all("--constraint locks/" in call for call in (first, rest))


@pytest.mark.parametrize(
    ("arguments", "machine"),
    [((), {"has_driver": True}), ((), {"system": "Darwin"}), (("CPU_INDEX=",), {})],
)
def test_other_machines_ask_only_their_usual_index(arguments, machine, tmp_path):
    (call,) = installs(tmp_path, *arguments, **machine)
    assert "--index-url" not in call
