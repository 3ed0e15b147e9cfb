"""Checkouts and virtual environments as a user would have them."""

import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from fedsight.runtime.checkout import stop_superlink
from tests.support.processes import Watched
from tests.support.requirements import skip_unless

ROOT = Path(__file__).parents[2]
TRACKED = ("pyproject.toml", "flwr.toml", "env.sh", "LICENSE", "README.md", ".gitignore")


@contextmanager
def checkout_in(parent, environment=sys.prefix):
    """A copy of the project whose .venv is this environment."""
    folder = parent / "a checkout"
    for name in ("fedsight", "examples"):
        shutil.copytree(ROOT / name, folder / name)
    for name in TRACKED:
        shutil.copy(ROOT / name, folder)
    (folder / ".venv").symlink_to(environment)
    try:
        yield folder
    finally:
        stop_superlink(folder)


def shell(checkout, command, home):
    """Run a command in a shell that has sourced env.sh."""
    variables = os.environ | {"HOME": str(home), "HF_HOME": HF_HOME}
    return Watched("bash", "-c", f"source env.sh && {command}", cwd=checkout, env=variables)


def cached_environment(cache, packages):
    """Return an environment with these packages, which pytest's cache keeps between sessions."""
    key = hashlib.sha256(repr((sys.version, ROOT, packages)).encode()).hexdigest()[:8]
    folder = cache.mkdir(f"venv-{key}")
    if not (folder / "complete").exists():
        venv.create(folder, clear=True, symlinks=True, with_pip=True)
        pip_install(folder, *packages)
        (folder / "complete").touch()
    return folder


def pip_install(environment, *arguments):
    command = [environment / "bin/python", "-I", "-m", "pip", "install", "--quiet", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    skip_unless(done.returncode == 0, f"needs pip to install {arguments}: {done.stderr[-300:]}")


def lend_packages(environment):
    """Let an environment see this one's packages after its own, so that it needs no torch."""
    packages = sysconfig.get_path("purelib", "venv", {"base": environment})
    Path(packages, "lent.pth").write_text(f"{ROOT}\n{sysconfig.get_path('purelib')}\n")
