import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fedsight.config import Settings
from fedsight.core.errors import InputError
from fedsight.runs.ownership import choose_run_folder
from fedsight.runs.reading import read_rounds
from fedsight.runs.resuming import has_checkpoint, unchanged_since_stored
from fedsight.runs.writing import claim
from tests.support.images import RESNET
from tests.support.in_process import run_in_process

FROZEN = {"model": RESNET, "secure-aggregation": False}


@pytest.fixture
def config(shapes, tmp_path):
    return {"data": shapes, "image-size": 32, "out": tmp_path / "run"}


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_overwriting_replaces_the_run_and_keeps_the_users_own_files(config):
    run_in_process(config | {"method": "fedq", "encoders": RESNET})
    (config["out"] / "notes.txt").write_text("mine")
    (config["out"] / "model.onnx").write_text("an export of the earlier model")
    training = config | FROZEN | {"base": "fedavg", "rounds": 1}
    with pytest.raises(InputError, match="already holds a run"):
        run_in_process(training)
    assert "anchors" in names_in(config["out"].with_suffix(".private"))

    assert run_in_process(training | {"overwrite": True})[0].method == "ga"
    assert names_in(config["out"]) == [
        *("evaluation.json", "model-card.txt", "model.json", "model.safetensors"),
        "notes.txt",
        *("report.html", "result.json", "rounds.jsonl", "settings.json"),
    ]
    assert names_in(config["out"].with_suffix(".private")) == [
        "mistakes.html",
        "own-heads.safetensors",
        "settings.json",
        "split.csv",
    ]


def test_tensorboard_reads_what_rounds_jsonl_holds(config):
    run_in_process(config | FROZEN | {"base": "fedavg", "rounds": 2, "tensorboard": True})
    events = EventAccumulator(str(config["out"] / "tensorboard")).Reload()
    rounds = read_rounds(config["out"])
    for tag, expected in {
        "loss/train": [record.train_loss for record in rounds],
        "accuracy/validation": [record.validation_accuracy for record in rounds],
        "weight/oslo": [record.weights["oslo"] for record in rounds],
        "gap/oslo": [record.gaps["oslo"] for record in rounds],
    }.items():
        assert [event.step for event in events.Scalars(tag)] == [1, 2]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx(expected)


def test_tensorboard_without_its_package_is_refused_before_training(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(InputError, match="--tensorboard needs tensorboard"):
        run_in_process(config | FROZEN | {"tensorboard": True})
    assert not config["out"].exists()


def test_a_report_that_fails_does_not_lose_the_run(config, monkeypatch, capsys):
    monkeypatch.setattr("fedsight.report.page.render", lambda run: 1 / 0)
    result, _ = run_in_process(config | FROZEN | {"base": "fedavg", "rounds": 1})
    assert result.accuracy > 0.5
    assert "the run is stored, but its report is not" in capsys.readouterr().out
    assert not (config["out"] / "report.html").exists()


def test_a_run_that_is_killed_while_it_reports_can_be_resumed(config, monkeypatch):
    monkeypatch.setattr("fedsight.report.page.render", lambda run: sys.exit())
    with pytest.raises(SystemExit):
        run_in_process(config | FROZEN | {"base": "fedavg", "rounds": 1})
    assert has_checkpoint(config["out"])


def test_a_setting_counts_as_inherited_only_if_the_resumed_run_has_its_value(config):
    values = config | FROZEN | {"head-rounds": 10}
    with claim(config["out"], overwrite=False) as writer:
        writer.begin(Settings.parse(values))
    for changes, is_given in (
        ({"resume": True}, False),
        ({"resume": True, "head-rounds": 5}, True),
        ({"overwrite": True}, True),
    ):
        settings = Settings.parse(values | changes)
        assert ("head-rounds" not in unchanged_since_stored(settings)) == is_given


def test_a_folder_that_is_no_run_is_refused_even_with_overwrite(tmp_path):
    (tmp_path / "settings.json").write_text('{"settings": {}}')
    with pytest.raises(InputError, match="not a run"), claim(tmp_path, overwrite=True):
        pass
    assert names_in(tmp_path) == ["settings.json"]


def test_two_runs_cannot_hold_one_folder(tmp_path):
    folder = tmp_path / "run"
    refused = pytest.raises(InputError, match="Another run")
    with claim(folder, overwrite=False), refused, claim(folder, overwrite=True):
        pass
    assert not folder.exists()


def test_runs_without_an_out_get_folders_of_their_own(shapes):
    settings = Settings.parse({"data": shapes})
    assert choose_run_folder(settings) != choose_run_folder(settings)
