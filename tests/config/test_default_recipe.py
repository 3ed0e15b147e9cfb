"""What a run does with the settings that it is not given."""

import pytest

from fedsight.cli import main
from fedsight.config import Settings
from fedsight.demo import demo_settings
from fedsight.errors import InputError

SIGLIP, RESNET = "google/siglip-base-patch16-224", "timm/resnet18.a1_in1k"
DINO = "facebook/dinov2-small"


def recipe(settings):
    return settings.model, settings.freeze_encoder, settings.base, settings.rounds


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (SIGLIP, True, "discriminant", 5)),
        ({"method": "plain"}, (SIGLIP, True, "discriminant", 1)),
        ({"step-size": 0.1, "augment": "none"}, (SIGLIP, True, "discriminant", 5)),
        ({"model": "a/b", "freeze-encoder": True}, ("a/b", True, "discriminant", 5)),
        ({"model": "a/b", "base": "discriminant", "rounds": 3}, ("a/b", True, "discriminant", 3)),
        # A setting of SGD keeps its meaning.
        ({"rounds": 7}, (SIGLIP, True, "fedavg", 7)),
        ({"freeze-encoder": True, "learning-rate": 0.1}, (SIGLIP, True, "fedavg", 20)),
        ({"base": "scaffold"}, (SIGLIP, True, "scaffold", 20)),
        # So does each way of asking for fine-tuning.
        ({"model": "a/b"}, ("a/b", False, "fedavg", 20)),
        ({"freeze-encoder": False}, (RESNET, False, "fedavg", 20)),
        ({"augment": "stain"}, (RESNET, False, "fedavg", 20)),
        ({"freeze-batchnorm": False}, (RESNET, False, "fedavg", 20)),
        ({"base": "harmofl"}, (RESNET, False, "harmofl", 20)),
        ({"weights": "r18.pt"}, (RESNET, False, "fedavg", 20)),
        ({"weights": "r18.pt", "freeze-encoder": True}, (RESNET, True, "discriminant", 5)),
        ({"tune": "head", "model": "a/b"}, ("a/b", True, "discriminant", 5)),
        ({"tune": "lora"}, (DINO, False, "fedavg", 20)),
        ({"tune": "lora", "freeze-encoder": False, "model": "a/b"}, ("a/b", False, "fedavg", 20)),
        ({"tune": "full"}, (RESNET, False, "fedavg", 20)),
    ],
)
def test_the_recipe_follows_from_what_is_given_and_survives_storing(given, expected):
    settings = Settings.parse({"data": "images", **given})
    assert recipe(settings) == expected
    assert recipe(Settings.parse(settings.to_run_config())) == expected
    assert recipe(Settings.parse(settings.resolved())) == expected
    assert not list(Settings.parse(settings.resolved()).without_effect())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tune": "lora", "freeze-encoder": True}, "--tune lora contradicts --freeze-encoder"),
        ({"tune": "head", "freeze-encoder": False}, "--tune head contradicts --no-freeze-encoder"),
        ({"tune": "lora", "base": "discriminant"}, "Leave --tune lora out"),
        ({"tune": "head", "base": "rsc"}, "--base rsc cannot work with --tune head"),
        ({"tune": "lora", "method": "fedq"}, "--tune does not apply to --method fedq"),
    ],
)
def test_a_way_of_tuning_that_contradicts_another_setting_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        Settings.parse({"data": "images", **given})


@pytest.mark.parametrize("limit", [{"epsilon": 1}, {"min-class-images": 2}, {"readout": "none"}])
def test_a_threshold_is_refused_where_sites_send_no_scores_by_class(limit):
    with pytest.raises(InputError, match=f"--positive cannot work with --{min(limit)}"):
        Settings.parse({"data": "images", "method": "fedq", "positive": "malignant", **limit})


def test_a_second_data_flag_does_not_replace_the_first(capsys):
    assert main(["run", "--data", "lyon", "--data", "oslo"]) == 2
    assert "List several sources in a TOML file" in capsys.readouterr().err


def test_the_demo_runs_the_default_recipe():
    assert recipe(demo_settings({})) == recipe(Settings.parse({"data": "images"}))


def test_the_closed_form_refuses_fine_tuning_and_warns_of_sgds_settings():
    given = {"data": "images", "base": "discriminant"}
    with pytest.raises(InputError, match="Leave --no-freeze-encoder out"):
        Settings.parse(given | {"freeze-encoder": False})
    assert list(Settings.parse(given | {"momentum": 0.5}).without_effect()) == [
        "--momentum has no effect with --base discriminant."
    ]


def test_a_floor_that_plain_does_not_use_is_a_warning():
    settings = Settings.parse({"data": "images", "method": "plain", "min-weight": 0.4})
    settings.check_weight_limits(num_sites=3)
    assert list(settings.without_effect()) == ["--min-weight has no effect with --method plain."]
    with pytest.raises(InputError, match="must be below 1/3"):
        settings.changed(method="ga").check_weight_limits(num_sites=3)
