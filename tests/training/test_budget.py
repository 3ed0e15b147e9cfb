"""The steps of the base `refit`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from fedsight.client_app.specs import local_training
from fedsight.config import Settings
from fedsight.models.classifier import get_weights, trainable_part
from fedsight.models.encoder import Encoder
from fedsight.models.spec import ClassifierSpec
from fedsight.training.examples import Examples
from fedsight.training.loop import Budget, train
from tests.training import tiny


def recipe(**changes):
    return local_training(Settings(data=".", tune="full", base="refit", **changes))


@pytest.mark.parametrize(
    ("server_round", "step", "share"),
    [
        (1, 1, 0.005 / 0.075 / 3),
        (1, 6, 0.4),
        (5, 2, 2 / 3),
        (5, 20, 1),
        (9, 10, 0.52),
        (10, 20, 0.02),
    ],
)
def test_the_rate_warms_up_in_the_run_and_in_each_round_and_then_falls(server_round, step, share):
    assert Budget(20, server_round, 10, False).share_of_rate(step) == pytest.approx(share)


@pytest.mark.parametrize("images", [3, 300])
def test_the_steps_do_not_depend_on_the_number_of_images(images):
    outcome = train(tiny.network(), tiny.examples(images), tiny.TASK, recipe(local_steps=4), seed=0)
    assert outcome.steps == 4


def test_a_class_is_drawn_in_proportion_to_n_over_n_plus_10():
    labels = np.repeat([0, 1, 2], [990, 40, 10])
    examples = Examples.of_features(np.zeros((len(labels), 1), np.float32), labels)
    torch.manual_seed(0)
    draws = examples.draws(tiny.TASK.draw_weights(examples.labels), 4, 5000, torch.device("cpu"))
    shares = torch.cat([drawn for _, drawn in draws]).bincount() / 20_000
    assert shares.tolist() == pytest.approx(np.array([0.99, 0.8, 0.5]) / 2.29, abs=0.01)


@pytest.mark.parametrize(("rate", "moved"), [(None, 0.002 * 0.5), (0.01, 0.01)])
def test_an_unset_rate_follows_the_size_of_the_weights(rate, moved):
    network = tiny.network()
    weight = network.encoder.network[0].weight
    weight.data = 0.5 * weight.data.sign()
    before, one_step = weight.detach().clone(), recipe(learning_rate=rate, weight_decay=0)
    one_step = replace(one_step, budget=replace(one_step.budget, steps=1, server_round=5))
    train(network, tiny.examples(), tiny.TASK, one_step, seed=0)
    # Adam's first step moves each weight by the rate, of which a round's first step has a third.
    assert (weight.detach() - before).abs().median() == pytest.approx(moved / 3, rel=0.01)


def test_only_the_inner_matrices_and_the_head_move():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 6, 6), nn.Flatten(), nn.LayerNorm(6), nn.Linear(6, 6)
    encoder = Encoder(nn.Sequential(*layers), tiny.PREPROCESSING)
    network = trainable_part(encoder, 3, ClassifierSpec(frozen=False))
    before = get_weights(network)
    train(network, tiny.examples(), tiny.TASK, recipe(), seed=0)
    moved = {name for name, after in get_weights(network).items() if (after != before[name]).any()}
    assert moved == {"encoder.network.3.weight", "head.weight", "head.bias"}
