"""The versions that `make setup` installs. `make lock` writes them."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


@pytest.mark.parametrize(("flower", "has_extras"), [("1.42", True), ("1.26.1", False)])
def test_a_lock_pins_every_dependency_within_its_range_and_names_no_host(flower, has_extras):
    text = (ROOT / f"locks/flower-{flower}.txt").read_text()
    assert "/" not in text
    pins = {}
    for pin in map(Requirement, text.splitlines()):
        (exact,) = pin.specifier
        pins.setdefault(pin.name, []).append(exact.version)
    assert pins["flwr"][0].startswith(flower)

    extras = PROJECT["optional-dependencies"].values() if has_extras else ()
    for wanted in map(Requirement, sum(extras, PROJECT["dependencies"])):
        if wanted.name != PROJECT["name"]:
            versions = pins[canonicalize_name(wanted.name)]
            assert all(version in wanted.specifier for version in versions), wanted
