import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from fedsight.client_app.specs import classifier_spec
from fedsight.core.errors import InputError
from fedsight.models.classifier import get_weights, set_weights, trainable_part
from fedsight.models.encoder import Encoder
from fedsight.models.loading import load_by_name
from fedsight.models.lora import fixed_factor, merge_adapters
from fedsight.models.spec import ClassifierSpec
from fedsight.training.bases.fedavg import weighted_mean
from fedsight.training.loop import train
from tests.support.images import DINO
from tests.training.tiny import PREPROCESSING, RATE, TASK, batch, examples, recipe, settings

SPEC = ClassifierSpec(frozen=False, head="linear", lora_rank=2)


def pretrained():
    """Convolutions, BatchNorm, and torch's own transformer layer, which has a fast path."""
    torch.manual_seed(0)
    tokens = nn.Conv2d(3, 4, 1), nn.Conv2d(4, 6, 3, stride=3), nn.BatchNorm2d(6), nn.Flatten(2)
    attention = nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    return Encoder(nn.Sequential(*tokens, attention, nn.Flatten()), PREPROCESSING)


def tuned(seed, encoder=None):
    network = trainable_part(encoder or pretrained(), 3, SPEC)
    train(network, examples(seed=seed), TASK, recipe("fedavg", tune="lora"), seed)
    return network


def merged(weights):
    network = trainable_part(pretrained(), 3, SPEC)
    set_weights(network, weights)
    merge_adapters(network.encoder)
    return network


def test_the_fixed_factor_is_the_same_for_ever():
    # SHAKE256 of no bytes begins with 0100 0110, and the weight's root mean square is 5.
    factor = fixed_factor("", torch.tensor([[1.0, -7.0]]), rank=4)
    assert factor.tolist() == [[-5, 5], [-5, -5], [-5, 5], [5, -5]]


def test_merging_adds_the_product_to_the_weight():
    layers = nn.Sequential(nn.Flatten(), nn.Linear(108, 5), nn.Linear(5, 2))
    before = layers[2].weight.detach().clone()
    network = trainable_part(Encoder(layers, PREPROCESSING), 3, SPEC)
    sent = {"encoder.network.2.lora_B.default.weight": np.float32([[1, 0], [2, -3]])}
    set_weights(network, get_weights(network) | sent)
    merge_adapters(network.encoder)
    first, second = fixed_factor("2", before, rank=2)
    change = network.encoder.network[2].weight - before
    assert_close(change, torch.stack([first, 2 * first - 3 * second]))


def test_the_mean_of_what_the_sites_send_is_the_mean_of_their_whole_models():
    sent, shares = [get_weights(tuned(seed)) for seed in (1, 2)], [0.8, 0.2]
    mean = {name: weighted_mean((own[name] for own in sent), shares) for name in sent[0]}
    first, second = (merged(own).encoder.state_dict() for own in sent)
    for name, values in merged(mean).encoder.named_parameters():
        assert_close(values, 0.8 * first[name] + 0.2 * second[name])
    for name in ("network.1.weight", "network.4.linear1.weight"):
        assert (first[name] - second[name]).abs().max() > 1e-3


@torch.no_grad()
def logits(network):
    return network.eval()(batch()[0])


def test_training_changes_only_what_is_sent():
    encoder = pretrained()
    network = tuned(1, encoder)
    assert encoder.fingerprint == pretrained().fingerprint
    sent = get_weights(network)
    assert {name.removeprefix("encoder.network.") for name in sent} == {
        *(f"{layer}.lora_B.default.weight" for layer in ("1", "4.linear1", "4.linear2")),
        *("2.running_mean", "2.running_var", "2.num_batches_tracked", "head.weight", "head.bias"),
    }
    assert_close(logits(merged(sent)), logits(network))
    assert merged(sent).encoder.state_dict().keys() == encoder.state_dict().keys()


@pytest.mark.parametrize(("base", "uses_adam"), [("fedavg", True), ("scaffold", False)])
def test_the_first_step_is_adams_unless_the_base_reads_gradients_from_it(base, uses_adam):
    network = trainable_part(pretrained(), 3, SPEC).train()
    adapter = network.encoder.network[1].lora_B["default"].weight
    (slope,) = torch.autograd.grad(cross_entropy(network(batch()[0]), batch()[1]), adapter)
    train(network, examples(), TASK, recipe(base, tune="lora", local_epochs=1), seed=0)
    assert_close(adapter, -RATE * (slope.sign() if uses_adam else slope), atol=1e-4, rtol=0.01)


def test_dinov2_small_starts_as_it_was_and_sends_under_two_percent():
    encoder, spec = load_by_name(DINO, 28), classifier_spec(settings("fedavg", tune="lora"))
    network = trainable_part(encoder, 7, spec)
    assert_close(network.encoder.probe(), encoder.probe())
    sent = sum(array.nbytes for array in get_weights(network).values())
    assert sent < 0.02 * sum(values.nbytes for values in encoder.parameters())


def test_a_model_with_nothing_to_adapt_is_refused():
    with pytest.raises(InputError, match="and this one has none"):
        trainable_part(Encoder(nn.Flatten(), PREPROCESSING), 3, SPEC)
