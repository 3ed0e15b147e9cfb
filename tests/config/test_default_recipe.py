"""What a run does with the settings that it is not given."""

import pytest

from fedsight.cli import main
from fedsight.config import Settings
from fedsight.core.errors import InputError
from fedsight.runs.demo import demo_settings
from fedsight.runs.resuming import complete

SIGLIP, RESNET = "google/siglip-base-patch16-224", "timm/resnet18.a1_in1k"
DINO = "facebook/dinov2-small"


def recipe(settings):
    return settings.model, settings.tune, settings.base, settings.rounds


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (SIGLIP, "auto", "discriminant", 5)),
        ({"method": "plain"}, (SIGLIP, "auto", "discriminant", 1)),
        ({"model": "a/b"}, ("a/b", "head", "discriminant", 5)),
        ({"weights": "siglip.pt"}, (SIGLIP, "head", "discriminant", 5)),
        ({"rounds": 7}, (SIGLIP, "head", "discriminant", 7)),
        ({"average-rounds": 2, "augment": "none"}, (SIGLIP, "head", "discriminant", 5)),
        ({"base": "scaffold", "learning-rate": 0.1}, (SIGLIP, "head", "scaffold", 20)),
        ({"tune": "lora"}, (DINO, "lora", "refit", 10)),
        ({"tune": "lora", "model": "a/b"}, ("a/b", "lora", "refit", 10)),
        ({"tune": "full", "augment": "stain"}, (DINO, "full", "refit", 10)),
        ({"tune": "full", "learning-rate": 0.01}, (RESNET, "full", "fedavg", 20)),
        ({"tune": "lora", "local-epochs": 2}, (DINO, "lora", "fedavg", 20)),
        ({"tune": "full", "base": "harmofl"}, (RESNET, "full", "harmofl", 20)),
    ],
)
def test_the_recipe_follows_from_what_is_given_and_survives_storing(given, expected):
    settings = Settings.parse({"data": "images", **given})
    assert recipe(settings) == expected
    assert recipe(Settings.parse(settings.to_run_config())) == expected
    assert recipe(Settings.parse(settings.resolved())) == expected
    assert not list(settings.without_effect())


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"freeze-encoder": True}, 'There is no setting "freeze-encoder"'),
        ({"tune": "lora", "base": "discriminant"}, "Use --tune head"),
        ({"base": "rsc"}, "--base rsc cannot work with --tune head.* Use --tune full"),
        ({"tune": "auto", "base": "fedavg"}, "--tune auto chooses the base itself"),
        ({"tune": "lora", "method": "fedq"}, "--tune does not apply to --method fedq"),
    ],
)
def test_a_way_of_tuning_that_contradicts_another_setting_is_refused(given, message):
    with pytest.raises(InputError, match=message):
        Settings.parse({"data": "images", **given})


@pytest.mark.parametrize("limit", [{"epsilon": 1}, {"readout": "none"}])
def test_a_threshold_is_refused_where_sites_send_no_scores_by_class(limit):
    with pytest.raises(InputError, match=f"--positive cannot work with --{min(limit)}"):
        Settings.parse({"data": "images", "method": "fedq", "positive": "malignant", **limit})


def test_the_learning_rate_falls_to_a_tenth_after_its_share_of_the_rounds():
    given = {"base": "fedavg", "rounds": 40, "learning-rate": 0.001, "learning-rate-drop": 0.8}
    rates = map(Settings.parse({"data": "images", **given}).learning_rate_in, range(1, 41))
    assert list(rates) == pytest.approx([0.001] * 32 + [0.0001] * 8)


@pytest.mark.parametrize(("tune", "rate"), [("head", 0.03), ("lora", 0.001), ("full", 0.01)])
def test_the_learning_rate_follows_from_what_is_tuned(tune, rate):
    assert (
        Settings.parse({"data": "images", "tune": tune, "base": "fedavg"}).learning_rate_in(1)
        == rate
    )


def test_a_second_data_flag_does_not_replace_the_first(capsys):
    assert main(["run", "--data", "lyon", "--data", "oslo"]) == 2
    assert "List several sources in a TOML file" in capsys.readouterr().err


def test_the_demo_tunes_a_small_model_unless_it_is_told_otherwise():
    assert recipe(demo_settings({}))[:3] == (RESNET, "full", "refit")
    for frozen in ({"tune": "head"}, {"base": "discriminant"}):
        assert recipe(settings := demo_settings(frozen))[:3] == (RESNET, "head", "discriminant")
        assert not list(settings.without_effect())


@pytest.mark.parametrize(
    ("flag", "remedy", "with_others"),
    [
        ("--augment flip", "--tune full", ""),
        ("--head-rounds 3", "--tune lora", ""),
        ("--learning-rate 0.1", "--base fedavg", ""),
        ("--batch-size 16", "--base fedavg", ""),
        ("--local-steps 5", "--tune full", ""),
        ("--local-epochs 2", "--base fedavg", "--tune full --base refit"),
        ("--proximal-mu 1", "--base fedprox", ""),
        ("--min-weight 0.4", "--method ga", "--method plain"),
        ("--validation-fraction 0.3", "--positive", "--method fedq"),
    ],
)
def test_a_flag_without_effect_is_refused_with_the_one_that_makes_it_apply(
    capsys, shapes, flag, remedy, with_others
):
    assert main(["run", "--data", str(shapes), *f"{flag} {with_others}".split()]) == 2
    error = capsys.readouterr().err
    assert f"{flag.split()[0]} has no effect" in error
    assert remedy in error
    words = f"{flag} {with_others} {remedy} disc".replace("--", "").split()
    mended = Settings.parse({"data": "images", **dict(zip(words[::2], words[1::2], strict=False))})
    assert not list(mended.without_effect())


@pytest.mark.parametrize(
    ("tune", "froze", "expected"),
    [(None, True, "head"), (None, False, "full"), ("lora", False, "lora")],
)
def test_a_stored_run_keeps_what_it_trained(tune, froze, expected):
    stored = {"method": "ga", "data": "images", "tune": tune, "freeze-encoder": froze}
    assert Settings.parse(complete(stored)).tune == expected
