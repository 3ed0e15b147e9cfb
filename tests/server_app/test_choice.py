"""`--tune auto`, with the real apps. The tests set a threshold or a score to reach each outcome."""

import json
import re
import tomllib
from unittest.mock import Mock

import pytest

from fedsight.client_app.partner import answering
from fedsight.config import defaults
from fedsight.core.errors import InputError, OutOfMemoryError, RunError
from fedsight.runs.reading import read_settings_file
from fedsight.runs.resuming import parse_resumed, parse_run_config, parse_simulated
from fedsight.runs.writing import RunWriter, claim
from fedsight.server_app import choice
from fedsight.server_app.transport import PartnerTransport
from tests.server_app.test_resume import fail
from tests.support.images import write_sites
from tests.support.in_process import run_in_process
from tests.support.partners import Partners

TRAINING = ("lyon", "oslo", "pune")


@pytest.fixture(scope="module")
def sites(tmp_path_factory):
    root = tmp_path_factory.mktemp("four")
    return write_sites(root, {"lyon": 10, "oslo": 9, "pune": 8, "rome": 4})


@pytest.fixture
def config(sites, tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(defaults, "TRIAL_ROUNDS", 1)
    monkeypatch.setitem(defaults._REFIT, "rounds", 2)
    monkeypatch.setitem(defaults._REFIT, "local_steps", 2)
    monkeypatch.setattr(choice, "_GOOD_ENOUGH", 2)
    recipe = {"model": tiny_model, "image-size": 24, "tune": "auto"}
    return recipe | {"data": sites, "holdout": "rome", "out": tmp_path / "run"}


@pytest.fixture
def tuning_wins(monkeypatch):
    monkeypatch.setattr(choice, "_frozen_forecast", lambda *_: dict.fromkeys(TRAINING, 0.0))


def model_of(config):
    return (config["out"] / "model.safetensors").read_bytes()


def said_by(logger, level, monkeypatch):
    said = []
    monkeypatch.setattr(logger, level, lambda text, *values: said.append(text % values))
    return said


def direct(config, tune):
    other = config | {"tune": tune, "out": config["out"].with_name("direct")}
    run_in_process(other)
    return model_of(other)


@pytest.mark.parametrize(
    ("trials", "chosen"),
    [
        ([(0.67, 0.55, 0.8)], "strong"),
        ([(0.57, 0.67, 0.77)], "strong"),
        ([(0.65, 0.55, 0.8), (0.56, 0.66, 0.76)], "frozen"),
        ([(0.9, 0.49, 0.9), (0.8, 0.51, 0.8)], "mild"),
        ([(0.4, 0.7, 0.69), (0.9, 0.49, 0.9)], "frozen"),
    ],
)
def test_a_trial_wins_by_seven_points_unless_it_is_ten_behind_at_the_site_left_out(
    config, monkeypatch, trials, chosen
):
    scores = [dict(zip(TRAINING, row, strict=True)) for row in [(0.5, 0.6, 0.7), *trials]]
    found = iter(scores)
    monkeypatch.setattr(choice, "_frozen_forecast", lambda *_: next(found))
    monkeypatch.setattr(choice, "_trial", lambda *_: (next(found), 1))
    result, _ = run_in_process(config)
    assert result.choice.candidate == chosen
    assert list(result.choice.scores.values()) == scores
    settings = json.loads((config["out"] / "settings.json").read_text())["settings"]
    assert ("tint" in settings["augment"]) == (chosen == "mild")
    assert settings["tune"] == ("head" if chosen == "frozen" else "full")


def test_a_run_that_chose_to_tune_resumes_to_the_model_of_one_that_was_told_to(
    config, tuning_wins, monkeypatch
):
    said = said_by(choice.logger, "info", monkeypatch)
    fail(config, RunWriter, "record_checkpoint", call=2)
    assert said[-2].startswith("Tuning will take about")
    assert said[-1].startswith("The run chose to tune")
    result, grid = run_in_process(config | {"resume": True})
    assert grid.exchanges.count("train") == 1
    assert result.choice.candidate == "strong"
    assert "left “oslo” out" in result.choice.reason
    assert result.forecast.stand_in
    assert "chose to tune" in (config["out"] / "report.html").read_text()
    assert model_of(config) == direct(config, "full")


@pytest.mark.parametrize("score", [0, 1])
def test_a_run_config_resumes_what_was_chosen_once_it_has_what_the_error_asks_for(
    config, monkeypatch, score
):
    monkeypatch.setattr(choice, "_frozen_forecast", lambda *_: dict.fromkeys(TRAINING, 0.5))
    monkeypatch.setattr(choice, "_trial", lambda *_: (dict.fromkeys(TRAINING, score), 1))
    fail(config, RunWriter, "record_checkpoint", call=1)
    config["resume"] = True
    with pytest.raises(InputError, match="Add them as") as raised:
        parse_run_config(config)
    added = tomllib.loads("\n".join(re.findall(r"[\w-]+=[^ ]*[^ ,]", str(raised.value))))
    assert added["tune"] == ("full" if score else "head")
    assert parse_run_config(config | added).resolved() == parse_resumed(config).resolved()


@pytest.mark.parametrize("chosen", ["frozen", "strong", "mild"])
@pytest.mark.parametrize(
    "named",
    [
        {},
        {"tune": "auto", "model": defaults.MODELS["head"]},
        {"tune": "auto", "base": "discriminant"},
    ],
)
def test_the_command_that_began_a_run_resumes_what_it_chose(sites, tmp_path, named, chosen):
    flags = {"data": sites, "out": tmp_path / "run"} | named
    settings = parse_simulated(flags).as_candidate(chosen)
    with claim(flags["out"], overwrite=False) as writer:
        writer.begin(settings)
    resumed = parse_resumed(flags | {"resume": True})
    assert resumed.resolved() == settings.resolved() | {"resume": True}


def test_the_cause_that_stopped_a_trial_is_shown_but_not_stored(config, tuning_wins, monkeypatch):
    said = said_by(choice.logger, "warning", monkeypatch)
    monkeypatch.setattr(choice, "_trial", Mock(side_effect=InputError("Cannot read smith.png.")))
    assert run_in_process(config)[0].choice.candidate == "frozen"
    assert "smith.png" in said[0]
    assert not any(b"smith.png" in path.read_bytes() for path in config["out"].iterdir())


def test_a_run_that_fails_in_its_trial_can_go_on_without_one(config, tuning_wins):
    error = fail(config, choice, "_trial", 1, OutOfMemoryError("Memory ran out."), RunError)
    assert "With --tune head" in str(error)
    assert run_in_process(config | {"resume": True, "tune": "head"})[0].choice is None


def test_trials_that_lose_leave_no_trace_in_the_frozen_model(config, monkeypatch):
    monkeypatch.setattr(choice, "_ALLOWANCE", -2)
    result, _ = run_in_process(config)
    assert list(result.choice.scores) == ["frozen", "strong", "mild"]
    # The sites' classes are of one size, so balancing them changes little.
    assert result.choice.scores["frozen"] == pytest.approx(result.forecast.by_site, abs=0.01)
    assert model_of(config) == direct(config, "head")


def test_the_held_out_site_has_no_part_in_the_choice(config, tuning_wins, tmp_path):
    other = write_sites(tmp_path / "other", {"lyon": 10, "oslo": 9, "pune": 8, "york": 7})
    first, _ = run_in_process(config)
    second, _ = run_in_process(config | {"data": other, "holdout": "york", "overwrite": True})
    assert first.choice == second.choice


@pytest.mark.parametrize(
    ("changes", "reason"),
    [({"sites": 3, "holdout": ""}, "one pool"), ({"quorum": 2}, "--quorum"), ({}, "already")],
)
def test_a_run_that_needs_or_allows_no_trial_says_why(config, monkeypatch, changes, reason):
    monkeypatch.setattr(choice, "_GOOD_ENOUGH", 0)
    result, _ = run_in_process(config | changes)
    assert (result.choice.candidate, result.choice.scores) == ("frozen", None)
    assert reason in result.choice.reason


@pytest.mark.parametrize(("least_sites", "chosen"), [(2, "strong"), (3, "frozen")])
def test_partners_take_part_in_the_trial_as_far_as_their_limits_allow(
    config, tuning_wins, tmp_path, monkeypatch, least_sites, chosen
):
    monkeypatch.setattr(PartnerTransport, "poll_seconds", 0)
    limits = {"encoder": config["model"], "secure_aggregation": least_sites}
    partners = Partners(tmp_path / "kits", config.pop("data"), **limits)
    said = said_by(answering.logger, "error", monkeypatch)
    result = partners.submit(config)
    assert result.secure_aggregation
    assert result.choice.candidate == chosen
    refusal = "trial of tuning, because it adds its update only among 3 sites or more"
    assert (refusal in "".join(said)) == (chosen == "frozen")
    for site in partners.names:  # The choice has the other sites' scores.
        (copy,) = partners.copies_at(site)
        assert read_settings_file(copy).choice is None
