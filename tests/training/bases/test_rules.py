"""Each base's rule at a site, against its equations, on a model with live BatchNorm."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from fedsight.core.errors import InputError
from fedsight.models.encoder import Encoder, FeatureMapView
from fedsight.models.loading import load_by_name
from fedsight.training.bases.amplitude_mix import AmplitudeMix
from fedsight.training.bases.harmofl import Harmonising
from fedsight.training.bases.rsc import SelfChallenging, most_relied_on
from fedsight.training.loop import Descent, LocalRound, train
from tests.support.images import DINO, RESNET
from tests.training import tiny


def trained(base, correction=None, **changes):
    model = tiny.network(base)
    train(
        model,
        tiny.examples(),
        tiny.TASK,
        tiny.recipe(base, **changes),
        seed=0,
        correction=correction,
    )
    return model


def assert_same(model, expected):
    assert_close(model.state_dict(), expected.state_dict(), rtol=1e-4, atol=2e-6)


def rule_of(kind, base):
    network, recipe = tiny.network(base), tiny.recipe(base)
    return kind(LocalRound(network, nn.CrossEntropyLoss(), recipe, {}, Descent(network, recipe)))


def spectrum(inputs):
    return np.fft.rfft2(tiny.PREPROCESSING.to_pixels(inputs).numpy())


@pytest.mark.parametrize("base", ["fedavg", "fednova", "fedcsa", "scaffold"])
def test_plain_sgd(base):
    assert_same(trained(base), tiny.descend(tiny.network(), tiny.gradient))


def test_fedprox_descends_the_loss_plus_the_squared_distance():
    start = [p.detach() for p in tiny.network().parameters()]

    def penalty(model):
        pairs = zip(model.parameters(), start, strict=True)
        return 3 / 2 * sum((y - x).square().sum() for y, x in pairs)

    expected = tiny.descend(tiny.network(), lambda model: tiny.gradient(model, penalty))
    assert_same(trained("fedprox", proximal_mu=3), expected)


def test_scaffold_corrects_the_gradient_before_momentum():
    correction = {name: torch.randn_like(p) for name, p in tiny.network().named_parameters()}

    def corrected(model):
        return [g + c for g, c in zip(tiny.gradient(model), correction.values(), strict=True)]

    assert_same(trained("scaffold", correction), tiny.descend(tiny.network(), corrected))


def test_fedsam_steps_with_the_gradient_uphill_and_counts_each_batch_once():
    model = trained("fedsam")
    assert_same(
        model, tiny.descend(tiny.network(), lambda m: tiny.sharpness_aware_gradient(m, 0.1))
    )
    assert model.get_buffer("encoder.network.1.num_batches_tracked") == 3


def test_harmofl_is_sam_on_images_with_the_mean_amplitude():
    expected = tiny.network("harmofl")
    expected.harmoniser.amplitude += torch.tensor(abs(spectrum(tiny.batch()[0])).mean(axis=0))
    tiny.descend(expected, lambda m: tiny.sharpness_aware_gradient(m, 0.05))
    assert_same(trained("harmofl"), expected)


def test_harmofl_keeps_a_running_mean_until_the_model_has_one():
    rule = rule_of(Harmonising, "harmofl")
    first, second = tiny.batch(seed=1)[0], tiny.batch(seed=2)[0]
    stage = rule.network.harmoniser
    assert torch.equal(stage(first), first)
    rule.prepare(first)
    rule.prepare(second)
    mean = 0.9 * abs(spectrum(first)).mean(axis=0) + 0.1 * abs(spectrum(second)).mean(axis=0)
    Harmonising(rule.round).prepare(second)  # A later round.
    assert np.allclose(stage.amplitude, mean, atol=1e-5)
    rebuilt = mean * np.exp(1j * np.angle(spectrum(first)))
    assert np.allclose(spectrum(stage(first)), rebuilt, atol=1e-4)


def test_amplitude_mix_keeps_the_phase_and_blends_half_the_images_with_another():
    inputs, _ = tiny.batch(400)
    outputs = rule_of(AmplitudeMix, "amplitude-mix").prepare(inputs)
    before, after = spectrum(inputs), spectrum(outputs)
    towards = np.roll(abs(before), 1, axis=0) - abs(before)
    axes = {"axis": (1, 2, 3), "keepdims": True}
    share = ((abs(after) - abs(before)) * towards).sum(**axes) / (towards**2).sum(**axes)
    expected = before * (1 + share * towards / abs(before))
    has_every_frequency = abs(before).min(axis=(1, 2, 3)) > 0.01
    assert np.allclose(after[has_every_frequency], expected[has_every_frequency], atol=1e-3)

    mixed = share.ravel()[(outputs != inputs).flatten(1).any(dim=1)]
    assert 160 < len(mixed) < 240
    assert np.quantile(mixed, [0, 0.5, 1]) == pytest.approx([0, 0.5, 1], abs=0.1)


def test_rsc_mutes_by_hand():
    maps = torch.tensor([[1.0, 5, 2], [9, 0, 0], [0, 0, 1]]).view(1, 3, 1, 3)
    gradient = torch.tensor([1.0, -1, 2]).view(1, 3, 1, 1).expand(1, 3, 1, 3)
    assert most_relied_on(maps, gradient, by_position=False).flatten().tolist() == [0, 0, 1]
    # The positions contribute -8, 5 and 4 to the true logit.
    assert most_relied_on(maps, gradient, by_position=True).flatten().tolist() == [0, 1, 0]


@pytest.mark.parametrize(("seed", "by_position"), [(0, True), (1, False)])
def test_rsc_challenges_the_third_whose_confidence_drops_most(seed, by_position):
    rule, (inputs, labels) = rule_of(SelfChallenging, "rsc"), tiny.batch()
    torch.manual_seed(seed)
    logits = rule.logits(inputs, labels)
    assert rule.network.get_buffer("encoder.network.1.num_batches_tracked") == 1

    head, maps = rule.network.head, rule.network.encoder.network[:3](inputs)
    slope = head.weight[labels][:, :, None, None]
    reliance = (maps * slope).sum(dim=1, keepdim=True) if by_position else slope
    threshold = reliance.flatten(1).quantile(2 / 3, dim=1).view(-1, 1, 1, 1)
    plain, muted = (head(m.mean(dim=(2, 3))) for m in (maps, maps * (reliance < threshold)))
    drop = (plain.softmax(dim=1) - muted.softmax(dim=1))[range(6), labels]
    expected = torch.where((drop >= drop.sort().values[4])[:, None], muted, plain)
    assert_close(logits, expected)
    assert not torch.allclose(logits, plain)
    weight = rule.network.get_parameter("encoder.network.0.weight")
    assert_close(*(torch.autograd.grad(z.square().sum(), weight) for z in (logits, expected)))


def test_rsc_finds_the_feature_map_of_a_resnet_and_of_alexnet_but_refuses_a_transformer():
    from torchvision.models import alexnet

    images = torch.rand(2, 3, 64, 64)
    for encoder, shape in (
        (load_by_name(RESNET, 64), (512, 2, 2)),
        (Encoder(alexnet(), tiny.PREPROCESSING.at_size(64)), (256, 1, 1)),
    ):
        view = FeatureMapView(encoder)
        assert view.maps(images).shape[1:] == shape
        maps, features = view.maps(images), encoder(images)
        encoder.train()
        assert_close(view.features(maps, steady=True), features)
    with pytest.raises(InputError, match="needs a convolutional model"):
        FeatureMapView(load_by_name(DINO, 28))
