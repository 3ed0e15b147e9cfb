"""Each setting is declared once, and everything else agrees with the declaration."""

import tomllib
from pathlib import Path

import pytest

from fedsight.config import DEFAULT_SITES, GROUPS, Settings, key_of
from fedsight.core.errors import InputError
from fedsight.runtime.app_bundle import COMPONENTS

ROOT = Path(__file__).parents[2]
FLOWER_APP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["flwr"]["app"]


def test_pyproject_lists_every_setting_and_repeats_no_default():
    assert FLOWER_APP["config"] == {key_of(name): "" for names in GROUPS.values() for name in names}


def test_each_setting_is_in_one_group_unless_only_stored_runs_have_it():
    grouped = [name for names in GROUPS.values() for name in names]
    assert sorted([*grouped, "split_by"]) == sorted(Settings.model_fields)


def test_the_connection_has_nodes_for_the_default_sites_and_their_test_split():
    connection = tomllib.loads((ROOT / "flwr.toml").read_text())["superlink"]["local-sim"]
    assert connection["options"]["num-supernodes"] >= DEFAULT_SITES + 1


def test_fedsight_run_and_flwr_run_start_the_same_apps():
    assert FLOWER_APP["components"] == COMPONENTS


@pytest.mark.parametrize(
    "given",
    [
        {"augment": "none", "freeze-batchnorm": False, "holdout": 7, "model": "./weights"},
        {"method": "fedq", "encoders": "a/b, c/d", "anchors": "~/anchors", "alpha": "0.1"},
    ],
)
def test_settings_survive_the_run_config_and_a_change_of_folder(given, tmp_path, monkeypatch):
    settings = Settings.parse({"data": "images", **given})
    config = settings.to_run_config()
    assert all(isinstance(value, bool | int | float | str) for value in config.values())
    monkeypatch.chdir(tmp_path)
    assert Settings.parse(FLOWER_APP["config"] | config) == settings


def test_a_misspelt_key_is_refused_with_the_nearest():
    with pytest.raises(InputError, match='Did you mean "rounds"'):
        Settings.parse({"data": "images", "round": 3})
