"""The bases and the options of training, with the real apps."""

import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

from fedsight.client_app import ga as site_ga
from fedsight.client_app import scoring
from fedsight.config import Settings
from fedsight.config.protocol import ValidationReport, to_record
from fedsight.config.registry import BASES
from fedsight.core.errors import InputError, RunError
from fedsight.server_app.selection import Validation, pool_finite
from tests.support.images import RESNET, write_sites
from tests.support.in_process import run_in_process


@pytest.fixture(scope="module")
def few(tmp_path_factory):
    root = tmp_path_factory.mktemp("few")
    write_sites(root, {"lyon": 8, "oslo": 4, "pune": 2})
    return root


@pytest.fixture
def run(few, tmp_path):
    def call(**changes):
        config = {"data": few, "holdout": "pune", "image-size": 32, "rounds": 2, "device": "cpu"}
        config |= {"model": RESNET, "tune": "full", "base": "fedavg"}
        config |= {"out": tmp_path / "run", "overwrite": True, "min-class-images": 1}
        result, grid = run_in_process(config | {k.replace("_", "-"): v for k, v in changes.items()})
        return result, safetensors.numpy.load_file(tmp_path / "run/model.safetensors"), grid

    return call


def test_every_base_makes_a_model_of_its_own_and_ga_changes_each(run, tiny_model):
    heads = set()
    for base in BASES:
        recipe = {"model": tiny_model, "image_size": 40, "head_rounds": 0, "step_damping": False}
        by_sgd = {"freeze_batchnorm": False, "batch_size": 8}
        recipe |= (
            {"tune": "head", "secure_aggregation": False} if BASES[base].closed_form else by_sgd
        )
        recipe["local_steps" if BASES[base].refits_head else "average_rounds"] = 2
        for weighting in ({"step_size": 0}, {"step_size": 0.05}):
            _, model, _ = run(base=base, **recipe, **weighting)
            assert all(np.isfinite(array).all() for array in model.values())
            assert ("harmoniser.amplitude" in model) == BASES[base].harmonises
            heads.add(model["head.weight"].round(7).tobytes())
    assert len(heads) == 2 * len(BASES)


@pytest.mark.parametrize("base", ["scaffold", "fednova"])
def test_server_rules_leave_a_resnets_batchnorm_statistics_to_plain_averaging(
    run, base, tiny_model
):
    recipe = {"freeze_batchnorm": False, "rounds": 1, "model": tiny_model, "image_size": 40}
    (_, averaged, _), (_, model, _) = (
        run(secure_aggregation=False, **recipe),
        run(base=base, **recipe),
    )
    for name, array in model.items():
        assert array.dtype == averaged[name].dtype
        if "running_" in name or "num_batches" in name:
            assert np.array_equal(array, averaged[name]), name


@pytest.mark.parametrize("base", [name for name, base in BASES.items() if base.needs])
def test_a_base_that_cannot_work_with_a_frozen_encoder_says_so(base):
    with pytest.raises(InputError, match=f"--base {base} cannot work with --tune head: it "):
        Settings.parse({"data": "images", "base": base})


def test_a_misspelt_base_is_refused_with_the_nearest():
    with pytest.raises(InputError, match=r'choose among fedavg, .* Did you mean "fedsam"\?$'):
        Settings.parse({"data": "images", "base": "fed-sam"})


def test_fine_tuning_starts_from_the_head_that_was_fitted_first(run):
    _, fitted, _ = run(method="plain", tune="head", rounds=1)
    _, model, grid = run(head_rounds=1, rounds=1, learning_rate=1e-9, secure_aggregation=False)
    ending = ["query.sums", "evaluate", "evaluate", "query.sums", "evaluate.review"]
    assert grid.exchanges == ["query", "train", "train", *ending]
    assert abs(fitted["head.weight"]).max() > 1e-3
    assert np.allclose(model["head.weight"], fitted["head.weight"], atol=1e-6)


def test_averaging_keeps_the_mean_of_the_last_models(run):
    recipe = {"method": "plain", "tune": "head", "learning_rate": 0.001}
    singles = [run(rounds=rounds, **recipe) for rounds in (2, 3)]
    assert [result.kept_round for result, _, _ in singles] == [2, 3]
    result, model, _ = run(rounds=3, average_rounds=2, **recipe)
    mean = sum(single["head.weight"] for _, single, _ in singles) / 2
    assert np.allclose(model["head.weight"], mean, atol=1e-8)
    assert result.averaged_rounds == 2


def test_gaps_can_be_measured_on_training_images(run):
    recipe = {"tune": "head", "validation_fraction": 0.5}
    by_default, on_training = run(**recipe)[0], run(gap_images="training", **recipe)[0]
    assert on_training.gaps["lyon"][1] != by_default.gaps["lyon"][1]


def test_plain_measures_no_loss_for_ga_and_only_fedcsa_tells_its_class_counts(run):
    for base, extra in (("fedavg", set()), ("fedcsa", {"class-counts"})):
        _, _, grid = run(method="plain", base=base, tune="head")
        sent = {key for r in grid.replies for key in r.content.get("metrics", ())}
        assert sent == extra | {"num-examples", "local-steps", "train-loss"} | {
            *("validation-loss", "validation-images", "validation-correct")
        }


def test_the_floor_the_cap_and_the_decay_reach_the_strategy(run):
    recipe = {"tune": "head", "step_size": 0.2, "step_damping": False}
    for option, largest in (({"step_decay": False}, 0.7), ({"min_weight": 0.45}, 0.55)):
        weights = run(**recipe, **option)[0].weights
        assert max(values[-1] for values in weights.values()) == pytest.approx(largest)
    with pytest.raises(InputError, match="--max-weight"):
        run(max_weight=0.4, **recipe)


def test_balanced_accuracy_by_hand_prefers_the_model_that_finds_the_rare_class():
    def pooled(*correct_by_site):
        return Validation.pool(
            {
                site: ValidationReport(
                    validation_loss=1,
                    validation_images=10,
                    validation_correct=sum(correct),
                    validation_images_by_class=[9, 1, 0],
                    validation_correct_by_class=correct,
                )
                for site, correct in enumerate(correct_by_site)
            }
        )

    ignores, finds = pooled([9, 0, 0], [9, 0, 0]), pooled([6, 1, 0], [6, 0, 0])
    assert (ignores.accuracy, ignores.balanced_accuracy) == (0.9, 0.5)
    assert (finds.accuracy, finds.balanced_accuracy) == (0.65, pytest.approx((2 / 3 + 1 / 2) / 2))
    assert finds.rank > ignores.rank


def test_rare_classes_options_reach_the_run(run, shapes, tmp_path):
    data = shutil.copytree(shapes, tmp_path / "data")
    for path in data.glob("*/ring/*.png"):
        if int(path.stem) >= 4:
            path.unlink()
    recipe = {"data": data, "tune": "head", "rounds": 4, "validation_fraction": 0.3}
    result, model, _ = run(class_weighted=True, select_by="balanced-accuracy", **recipe)
    lines = (tmp_path / "run/rounds.jsonl").read_text().splitlines()
    scores = [json.loads(line)["validation_balanced_accuracy"] for line in lines]
    assert result.validation_balanced_accuracy == scores[result.kept_round - 1] == max(scores)
    assert model["head.bias"][1] > run(**recipe)[1]["head.bias"][1]


def test_a_linear_head_starts_the_same_whether_or_not_the_encoder_was_loaded(run):
    recipe = {"head": "linear", "tune": "head", "rounds": 1, "image_size": 33}
    cold, warm = run(**recipe)[1], run(**recipe)[1]
    assert np.array_equal(cold["head.weight"], warm["head.weight"])


def test_the_server_refuses_a_setting_without_effect_too(run):
    with pytest.raises(InputError, match="--proximal-mu has no effect"):
        run(proximal_mu=1)


@pytest.mark.parametrize("method", ["ga", "plain"])
@pytest.mark.parametrize("broken", ["update", "train-loss", "validation-loss"])
def test_a_site_that_sends_nan_is_left_out_of_that_round_by_name(
    run, monkeypatch, tmp_path, method, broken
):
    on_train = site_ga.on_train

    def break_it(site, request):
        reply = on_train(site, request)
        if (site.data.name, request["config"]["server-round"]) == ("oslo", 2):
            if broken == "update":
                reply["arrays"].update(to_record({"head.bias": np.full(3, np.nan, np.float32)}))
            else:
                reply["metrics"][broken] = np.nan
        return reply

    monkeypatch.setattr(site_ga, "on_train", break_it)
    result, model, _ = run(
        method=method, tune="head", rounds=3, average_rounds=3, secure_aggregation=False
    )
    assert np.isfinite(model["head.bias"]).all()
    assert [value is None for value in (result.gaps or result.weights)["oslo"]] == [0, 1, 0]
    lines = (tmp_path / "run/rounds.jsonl").read_text().splitlines()
    assert [json.loads(line).get("left_out") for line in lines] == [None, ["oslo"], None]


def test_a_model_cannot_win_by_giving_nan_at_the_hardest_site():
    def report(correct, loss):
        return ValidationReport(
            validation_loss=loss, validation_images=10, validation_correct=correct
        )

    assert pool_finite({"easy": report(9, 0.5), "hard": report(3, np.nan)}, 1) == Validation(
        accuracy=0.45, loss=0.5
    )


def test_a_kept_model_that_gives_nan_at_a_site_fails_by_its_name(run, monkeypatch):
    evaluate = scoring.evaluate

    def break_it(network, examples, task, batch_size):
        answers = evaluate(network, examples, task, batch_size)
        if len(answers) == 6:  # The held-out site's test.
            answers.logits[0] = np.nan
        return answers

    monkeypatch.setattr(scoring, "evaluate", break_it)
    with pytest.raises(RunError, match='gives NaN at site "pune"'):
        run(tune="head")
