"""Programs and scripts that were written against the release keep working. Additions are free."""

import json
import pkgutil
import tomllib
from pathlib import Path

import pytest

from fedsight.config import Settings
from fedsight.runs.resuming import WITHOUT_EFFECT, complete
from tests.release.interface import describe, parameters_of

STORED = Path(__file__).with_name("stored")
RELEASED = json.loads((STORED / "interface.json").read_text())
# This takes any arguments and passes them on, so that a base may have a `start` of its own.
PASSED_ON = {
    "fedsight.strategies.GeneralizationAdjustment.start": "flwr.serverapp.strategy.FedAvg.start"
}
# The changelog has the step that restores each of these defaults.
NEW_DEFAULTS = {("fedsight.fedq.summary_reply", "min_class_images"): "5"}
# What was taken away on purpose. The changelog has the upgrade step for each.
REMOVED = {"freeze-encoder", "--freeze-encoder", "--no-freeze-encoder"}


def kept(released):
    return {key: value for key, value in released.items() if key not in REMOVED}


@pytest.fixture(scope="module")
def today():
    return describe()


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_public_name_takes_the_calls_that_it_took(name):
    then = RELEASED["python"][name]
    now = parameters_of(pkgutil.resolve_name(PASSED_ON.get(name, name)))
    assert (then is None) == (now is None)
    positional = [each for each in then or () if each[1].startswith("POSITIONAL")]
    assert [each[0] for each in (now or [])[: len(positional)]] == [each[0] for each in positional]

    by_name = {name: (kind, default) for name, kind, default in now or ()}
    for parameter, kind, default in then or ():
        kind_now, default_now = by_name.pop(parameter)
        assert kind_now == kind or (kind_now == "POSITIONAL_OR_KEYWORD" and "VAR" not in kind)
        assert NEW_DEFAULTS.get((name, parameter), default) in (None, default_now), parameter
    assert all(default is not None or "VAR" in kind for kind, default in by_name.values())


@pytest.mark.parametrize("name", RELEASED["commands"])
def test_a_command_takes_the_arguments_that_it_took(today, name):
    now = dict(today["commands"][name])
    for flag, (count, required, choices) in kept(RELEASED["commands"][name]).items():
        count_now, required_now, choices_now = now.pop(flag)
        assert (count_now, required_now) in ((count, required), (count, False), ("?", False)), flag
        assert not choices_now or set(choices_now) >= set(choices) > set(), flag
    assert [flag for flag, (_, required, _) in now.items() if required] == []


@pytest.mark.parametrize("part", ["settings", "site-file"])
def test_keys_and_their_choices_stay(today, part):
    for key, choices in kept(RELEASED[part]).items():
        assert set(choices) <= set(today[part][key]), key


def test_flwr_run_accepts_every_released_key():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    assert kept(RELEASED["settings"]).keys() <= project["tool"]["flwr"]["app"]["config"].keys()


@pytest.mark.parametrize("run", ["ga", "frozen", "fedq"])
def test_each_new_setting_says_what_value_a_released_run_had(run):
    settings = complete(json.loads((STORED / run / "settings.json").read_text())["settings"])
    resolved = Settings.parse(settings).resolved()
    lacking = resolved.keys() - settings.keys() - WITHOUT_EFFECT
    assert not lacking, "Add these to ADDED_SETTINGS in fedsight/runs/migrations.py."
    assert {key: resolved[key] for key in settings} == settings
