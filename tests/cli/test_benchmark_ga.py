import csv
import json
import re
import shutil
from unittest.mock import Mock

import pytest
import safetensors.numpy

from fedsight.config import Settings, defaults
from fedsight.config.registry import BASES
from fedsight.core.errors import DivergenceError
from fedsight.experiments import benchmark, ga_trial
from fedsight.experiments.ga_studies import PRESETS
from fedsight.models import embedding, warm
from tests.support.images import DINO, RESNET, write_sites
from tests.support.in_process import run_in_process

RECIPE = {"model": RESNET, "image-size": 32, "rounds": 3, "device": "cpu", "min-class-images": 1}


@pytest.fixture
def sweep(fedsight, shapes, tmp_path):
    def call(*options, data=shapes):
        flags = [f"--{key}={value}" for key, value in RECIPE.items()]
        place = ["--data", data, "--out", tmp_path / "sweep"]
        status, _, errors = fedsight("benchmark", *place, *flags, *options)
        return status, errors

    return call


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def cells_in(folder):
    cells = (json.loads(path.read_text()) for path in (folder / "sweep/cells").iterdir())
    return {(c["base"], c["weighting"], c["holdout"], c["seed"]): c for c in cells}


def unpadded(path):
    return re.sub(" +", " ", path.read_text())


def test_a_sweep_gives_what_single_runs_give_and_encodes_each_image_once(
    sweep, tmp_path, monkeypatch
):
    data = tmp_path / "data"
    write_sites(data, {"$1 | a": 5, "=b": 4, "ç": 3})
    encoded, encode = [], embedding.encode_batch
    monkeypatch.setattr(embedding, "encode_batch", lambda *a: encoded.extend(a[1]) or encode(*a))
    options = ["--bases", "fedavg,scaffold", "--seeds", 2]
    assert sweep(*options, data=data)[0] == 0
    assert len(encoded) == 36 + 3  # The images, and three blank pages that must be unfamiliar.
    cells = cells_in(tmp_path)
    assert len(cells) == 2 * 3 * 3 * 2
    listed = {tuple(row.values())[1:] for row in rows_of(tmp_path / "sweep/runs.csv")}
    for (base, arm, site, seed), cell in cells.items():
        assert (f"{base}, {arm}", f"at {site}", str(seed), str(cell["accuracy"])) in listed

    for name, change in {
        "plain": {"method": "plain"},
        "equal": {"step-size": 0},
        "GA 0.05": {},
    }.items():
        fold = {"base": "scaffold", "holdout": "ç", "seed": 1}
        out = tmp_path / name
        result, _ = run_in_process(RECIPE | fold | change | {"data": data, "out": out})
        cell = cells["scaffold", name, "ç", 1]
        assert cell["accuracy"] == result.accuracy
        records = map(json.loads, (out / "rounds.jsonl").read_text().splitlines())
        for ours, theirs in zip(cell["rounds"], records, strict=True):
            assert ours["validation_loss"] == theirs["validation_loss"]
            assert ours["gaps"] == theirs.get("gaps")

    assert "| at \\$1 \\| a | at =b |" in unpadded(tmp_path / "sweep/report.md")
    for picture in ("weights-and-gaps.png", "loss-surface.png"):
        assert (tmp_path / "sweep" / picture).read_bytes().startswith(b"\x89PNG")


def test_a_sweep_that_tunes_refits_the_head_as_a_run_does(sweep, tmp_path, tiny_model):
    write_sites(tmp_path / "data", {"a": 5, "b": 4, "c": 2})
    recipe = {"model": tiny_model, "tune": "full", "rounds": 2, "local-steps": 2, "holdout": "c"}
    flags = [f"--{key}={value}" for key, value in recipe.items()]
    status, errors = sweep(*flags, "--seeds=1", "--studies=rules", data=tmp_path / "data")
    assert status == 0, errors
    cells = {arm: cell for (_, arm, _, _), cell in cells_in(tmp_path).items()}
    assert cells.keys() == {"equal", "plain", "paper 0.05", "GA 0.05", "authors"}
    assert "| refit, authors minus equal |" in unpadded(tmp_path / "sweep/report.md")

    paper = {"step-damping": False, "gap-images": "training", "secure-aggregation": False}
    out = tmp_path / "run"
    run_in_process(RECIPE | recipe | paper | {"data": tmp_path / "data", "out": out})
    theirs = json.loads((out / "rounds.jsonl").read_text().splitlines()[-1])
    for figure in ("validation_loss", "weights", "gaps"):
        assert cells["paper 0.05"]["rounds"][-1][figure] == theirs[figure]


@pytest.fixture
def untrained(fedsight, shapes, tmp_path, monkeypatch):
    """A sweep that only notes its runs' settings, by base."""
    seen = {}

    def diverge(settings, *_):
        seen[settings.base] = settings
        raise DivergenceError("No run was made")

    def call(*options):
        seen.clear()
        place = ["--data", shapes, "--out", tmp_path / "sweep", "--holdout=oslo", "--studies=bases"]
        status, _, errors = fedsight("benchmark", *place, *options)
        assert status == 0, errors
        return seen

    monkeypatch.setattr(ga_trial, "run_trial", diverge)
    return call


def test_a_sweep_with_refit_has_its_recipe_and_keeps_it(untrained, tmp_path):
    seen = untrained("--tune=full", "--batch-size=16", "--seeds=1")
    assert f"Fine-tuning {DINO} for 10 rounds" in unpadded(tmp_path / "sweep/report.md")
    terms = json.loads((tmp_path / "sweep/sweep.json").read_text())["terms"]
    assert (terms["model"], terms["image-size"], list(seen)) == (DINO, 112, ["refit"])

    seen = untrained("--bases=refit,fedavg", "--seeds=2")
    for settings in (seen["refit"], seen["fedavg"]):
        assert (settings.model, settings.image_size, settings.batch_size) == (DINO, 112, 16)


def test_refit_differs_from_fedavg_only_in_what_a_sweep_looks_after():
    refit, fedavg = (
        Settings.parse({"data": ".", "tune": "full", "base": base}).resolved()
        for base in ("refit", "fedavg")
    )
    differing = {key for key in refit if refit[key] != fedavg[key]}
    assert differing == {"base", "rounds", *benchmark._OF_THE_RECIPE}


@pytest.mark.parametrize("options", [["--tune=full", "--bases=all"], ["--preset=pacs"]])
def test_all_the_bases_are_those_of_sgd(untrained, tiny_model, options):
    seen = untrained(*options, "--model", tiny_model, "--seeds=1")
    assert seen.keys() == BASES.keys() - {"refit", "discriminant"}


def test_runs_at_another_default_rate_are_not_continued(sweep, tiny_model, monkeypatch):
    options = ["--model", tiny_model, "--tune=full", "--holdout=oslo", "--seeds=1"]
    monkeypatch.setattr(ga_trial, "run_trial", Mock(side_effect=DivergenceError("No run")))
    assert sweep(*options)[0] == 0
    monkeypatch.setattr(defaults, "_RELATIVE_LEARNING_RATE", 0.5)
    assert "another learning rate" in sweep(*options)[1]


def test_a_sweep_of_the_closed_form_tells_of_new_sites_and_of_members(sweep, shapes, tmp_path):
    options = ["--bases", "discriminant", "--holdout", "oslo", "--seeds", 1]
    assert sweep(*options, "--studies", "bases,joining")[0] == 0
    fold = {"base": "discriminant", "holdout": "oslo", "data": shapes, "out": tmp_path / "run"}
    result, _ = run_in_process(RECIPE | fold | {"secure-aggregation": False})
    figures = {
        (row["table"].partition(":")[0], row["measure"]): float(row["mean"])
        for row in rows_of(tmp_path / "sweep/results.csv")
        if row["row"] == "discriminant, GA 0.05"
    }
    members = [result.per_site[name].own_accuracy for name in result.sites]
    for measure, expected in {
        "accuracy": result.accuracy,
        "adapted without labels": result.adapted_accuracy,
        "forecast's error": abs(result.forecast.mean - result.accuracy),
        "own model": sum(members) / 2,
    }.items():
        assert figures["Each base", measure] == pytest.approx(expected)

    (joined,) = (tmp_path / "sweep/cells").glob("*_joins.json")
    small = json.loads(joined.read_text())["members"]["oslo"]
    assert small["kept_back_images"] == 45 - 3 * 5
    assert figures["A site with five images of each class", "gain"] == pytest.approx(
        small["own_accuracy"] - small["alone_accuracy"]
    )


def test_a_stopped_sweep_continues_but_only_on_the_same_terms(sweep, tmp_path, monkeypatch):
    trials, run_trial = [], ga_trial.run_trial

    def stop_at_the_third(*arguments):
        trials.append(arguments[0])
        if len(trials) == 3:
            raise KeyboardInterrupt
        return run_trial(*arguments)

    monkeypatch.setattr(ga_trial, "run_trial", stop_at_the_third)
    recipe = ["--bases=fedavg", "--no-step-damping"]
    options = [*recipe, "--holdout", "oslo", "--seeds", 1, "--studies"]
    assert sweep(*options, "bases")[0] == 130
    assert sweep(*options, "bases")[0] == 0
    assert len(trials) == 4

    assert sweep(*options, "ablation")[0] == 0
    assert len(trials) == 4 + 7
    moved = {
        name: abs(cell["rounds"][1]["weights"]["lyon"] - 0.5)
        for (_, name, _, _), cell in cells_in(tmp_path).items()
    }
    assert moved["GA 0.2 without decay"] == pytest.approx(0.2)
    assert moved["GA 0.01"] == pytest.approx(0.01 * 2 / 3)
    report = (tmp_path / "sweep/report.md").read_text()
    assert "Each base: differences" in report
    assert "Step size and decay" in report
    assert "holds a sweep with --rounds 3" in sweep(*options, "bases", "--rounds", 4)[1]


def test_other_splits_or_weights_are_refused_but_a_failed_call_binds_nothing(
    sweep, shapes, tiny_model, tmp_path
):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    options = [
        "--bases=fedavg",
        "--model",
        model,
        "--holdout=oslo",
        "--seeds=1",
        "--studies=bases",
    ]

    def manifest(validated):
        splits = {True: "val", False: "train"}
        rows = [
            f"{path},{path.parent.name},{path.parts[-3]},{splits[validated in path.stem]}"
            for path in sorted(shapes.glob("*/*/00[0-3].png"))
        ]
        (tmp_path / "data.csv").write_text("\n".join(["path,label,site,split", *rows]))
        return tmp_path / "data.csv"

    assert "--max-weight" in sweep(*options, "--max-weight", 0.4, data=manifest("1"))[1]
    status, errors = sweep(*options, data=manifest("1"))
    assert status == 0, errors
    assert "other images, classes or splits" in sweep(*options, data=manifest("2"))[1]

    weights = safetensors.numpy.load_file(model / "model.safetensors")
    safetensors.numpy.save_file(
        weights | {"bn1.bias": weights["bn1.bias"] + 1}, model / "model.safetensors"
    )
    warm.frozen_encoder.cache_clear()
    assert "other weights in --model" in sweep(*options, data=manifest("1"))[1]


def test_a_base_that_does_not_suit_the_model_is_refused_before_any_run(sweep, tmp_path):
    status, errors = sweep("--model", DINO, "--tune=full", "--bases", "fedavg,rsc")
    assert (status, "needs a convolutional model" in errors) == (2, True)
    assert not (tmp_path / "sweep").exists()


def test_a_failure_in_training_is_a_message(sweep, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError("cannot allocate memory")

    monkeypatch.setattr(ga_trial, "run_trial", run_out_of_memory)
    status, errors = sweep()
    assert (status, "Change --batch-size" in errors) == (1, True)


def test_a_run_that_diverges_is_reported_and_the_sweep_goes_on(sweep, tmp_path):
    options = ["--bases=fedavg", "--seeds", 1, "--holdout", "oslo", "--learning-rate", 1e30]
    assert sweep(*options)[0] == 0
    assert "| fedavg, plain | diverged |" in unpadded(tmp_path / "sweep/report.md")
    assert {row["value"] for row in rows_of(tmp_path / "sweep/runs.csv")} == {""}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--bases", "fedavg,scafold"], 'Did you mean "scaffold"'),
        (["--bases", "rsc"], "cannot work with --tune head"),
        (["--momentum", "0.5"], "such as --base fedavg"),
        (["--bases=fedavg,discriminant", "--proximal-mu=1"], "only with --base fedprox"),
        (["--studies", "gate"], 'There is no study "gate"'),
        (["--alphas", "0.1"], "--alphas does not apply to --method ga"),
        (["--positive", "ring"], "compares models without a threshold"),
        (["--holdout", "olso"], 'Did you mean "oslo"'),
        (["--tune", "auto"], "could choose another recipe for each run"),
        (["--preset", "pacs", "--bases", "refit"], "do not suit refit"),
        (["--step-size", "0"], "the same as equal weights"),
    ],
)
def test_a_wrong_call_is_refused_before_any_run(sweep, tmp_path, options, message):
    status, errors = sweep(*options)
    assert (status, message in errors) == (2, True), errors
    assert not (tmp_path / "sweep").exists()


def test_the_presets_are_the_papers_protocol():
    models = {}
    for name, preset in PRESETS.items():
        s = Settings.parse({"data": "images", **preset})
        models[name] = s.model.split("/")[1].split(".")[0]
        assert (s.rounds, s.local_epochs, s.batch_size, s.step_size) == (40, 5, 16, 0.05)
        assert (s.learning_rate_in(32), s.learning_rate_in(33)) == (0.001, 0.0001)
    assert list(models.values()) == ["resnet18", "resnet18", "resnet50", "alexnet"]


def test_a_preset_runs_when_it_is_scaled_down(sweep, tmp_path, tiny_model):
    write_sites(tmp_path / "data", {"a": 4, "b": 4, "c": 1})
    smaller = ["--model", tiny_model, "--rounds", 2, "--local-epochs", 1, "--seeds", 1]
    part = ["--bases", "fedavg", "--holdout", "c", "--studies", "bases"]
    assert sweep("--preset", "pacs", *smaller, *part, data=tmp_path / "data")[0] == 0
    terms = json.loads((tmp_path / "sweep/sweep.json").read_text())["terms"]
    assert (terms["head"], terms["gap-images"], terms["tune"]) == ("linear", "training", "full")
    assert all(cell["accuracy"] is not None for cell in cells_in(tmp_path).values())
