"""Folding and packing change nothing but the rounding, whatever the network's wiring."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn
from torch.nn import functional
from torch.profiler import profile
from torch.testing import assert_close

from fedsight.config.site_file import EncoderChoice
from fedsight.core.cache import Cache
from fedsight.models import cpu_kernels
from fedsight.models.cpu_kernels import can_pack, folded, packed
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.models.loading import load_by_name, load_encoder
from fedsight.models.spec import EncoderSpec
from tests.support.images import DINO, RESNET

# Not `can_pack`: if a new PyTorch drops the operations, these tests must say so.
pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU"
)

CPU = torch.device("cpu")
# How each uses a convolution and a BatchNorm layer, and whether folding leaves no norm to compute.
WIRINGS = {
    "in a row": (lambda m, x: m.norm(m.conv(x)).relu_(), True),
    "with a shortcut": (lambda m, x: m.norm(y := m.conv(x)) + y, False),
    "with an activation between": (lambda m, x: m.norm(m.conv(x).relu_()), False),
    "the convolution twice": (lambda m, x: m.norm(m.conv(x)) + m.conv(x.flip(2)), False),
    "the norm twice": (lambda m, x: m.norm(m.norm(m.conv(x))), False),
    "a computed weight": (lambda m, x: m.norm(functional.conv2d(x, 2 * m.conv.weight)), False),
    "another kind of norm": (
        lambda m, x: m.norm(m.conv(functional.batch_norm(x, None, None, training=True))),
        False,
    ),
    "padding by name": (
        lambda m, x: m.norm(functional.conv2d(x, m.conv.weight, padding="same")),
        True,
    ),
    "a view of the maps": (lambda m, x: m.norm(m.conv(x)).view(len(x), -1, 1, 1), True),
}


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.conv, self.norm, self.wiring = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), wiring

    def forward(self, images):
        return self.wiring(self, images).mean(dim=(2, 3))


class Remembering(nn.Module):
    """Keeps a pass's result in the module, which two threads would mix up."""

    def __init__(self):
        super().__init__()
        self.conv, self.threads = nn.Conv2d(3, 4, 3), set()

    def forward(self, images):
        self.threads.add(threading.get_ident())
        self.maps = self.conv(images)
        return self.maps.mean(dim=(2, 3))


def encoder_of(network):
    torch.manual_seed(0)
    for layer in network.modules():
        if isinstance(layer, nn.BatchNorm2d):  # A new layer does nothing, and would hide a fault.
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                nn.init.uniform_(values, 0.5, 1.5)
    preprocessing = Preprocessing(32, 32, False, "bicubic", (0.0,) * 3, (1.0,) * 3)
    return Encoder(network, preprocessing).place_on(CPU)


def images():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(3, 32, 32, 3, generator=generator).permute(0, 3, 1, 2)


def features_and_gradients(encoder, block):
    encoder.zero_grad()
    with block:
        features = encoder(images())
        features.square().mean().backward()
    gradients = [p.grad.flatten() for p in encoder.parameters() if p.grad is not None]
    return features.detach(), torch.cat(gradients)


def operations_of(encoder, block):
    with torch.no_grad(), profile() as seen, block:
        features = encoder(images())
    return features, {event.key for event in seen.key_averages()}


def assert_unchanged(encoder):
    expected, gradients = features_and_gradients(encoder, nullcontext())
    for got, usual in zip(
        features_and_gradients(encoder, folded(encoder)), (expected, gradients), strict=True
    ):
        assert (got - usual).norm() <= 1e-3 * usual.norm()
    with torch.no_grad(), packed(encoder):
        assert_close(encoder(images()), expected, rtol=1e-3, atol=1e-4 * expected.abs().max())


@pytest.mark.parametrize(("wiring", "folds"), WIRINGS.values(), ids=WIRINGS)
def test_a_pair_is_folded_only_if_nothing_else_uses_it(wiring, folds):
    encoder = encoder_of(Wired(wiring))
    assert_unchanged(encoder)
    _, operations = operations_of(encoder, folded(encoder))
    assert ("aten::batch_norm" not in operations) == folds


@pytest.mark.parametrize(
    "name",
    [
        *("test_resnet", "test_efficientnet", "test_byobnet", "test_nfnet", "test_convnext"),
        *("test_vit", "tf_mobilenetv3_small_075", "repvgg_a0"),
    ],
)
def test_real_architectures_keep_their_features_and_gradients(name):
    options = {"img_size": 32} if "vit" in name else {}
    assert_unchanged(encoder_of(timm.create_model(name, num_classes=0, **options)))


def test_a_norm_that_follows_its_batches_is_left_alone():
    encoder = encoder_of(Wired(WIRINGS["in a row"][0])).train()
    before = encoder.network.norm.running_mean.clone()
    _, operations = operations_of(encoder, folded(encoder))
    assert "aten::batch_norm" in operations
    assert not torch.equal(encoder.network.norm.running_mean, before)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("name", "kernel"), [(RESNET, "convolution"), (DINO, "linear")])
def test_a_pretrained_model_uses_the_packed_kernels(name, kernel, precision):
    encoder = load_by_name(name, 32).place_on(CPU)
    expected, _ = operations_of(encoder, nullcontext())
    encoder.precision = precision
    if precision == "bf16" and not can_pack(CPU, torch.bfloat16):
        pytest.skip("needs a CPU that oneDNN has bf16 for")
    features, operations = operations_of(encoder, packed(encoder))
    assert f"mkldnn::_{kernel}_pointwise" in operations
    assert (features - expected).norm() < {"fp32": 1e-4, "bf16": 0.1}[precision] * expected.norm()


@pytest.fixture
def encode(shapes, tmp_path_factory):
    def on_threads(encoder, threads):
        torch.set_num_threads(threads)
        cache = Cache(tmp_path_factory.mktemp("cache") / "features")
        return embed(encoder, sorted(shapes.rglob("*.png"))[:30], cache=cache)

    usual = torch.get_num_threads()
    yield on_threads
    torch.set_num_threads(usual)


def test_features_are_the_same_bits_on_any_number_of_cores(encode):
    encoder = load_by_name(RESNET, 64).place_on(CPU)
    assert_array_equal(encode(encoder, 1), encode(encoder, 3))
    with ThreadPoolExecutor(1) as later:
        assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 3


def test_a_factorys_model_runs_as_it_is(encode):
    encoder = load_encoder(EncoderSpec(EncoderChoice(factory=f"{__name__}:Remembering"), 16))
    encode(encoder, 3)
    assert len(encoder.network.threads) == 1
    assert "mkldnn::_convolution_pointwise" not in operations_of(encoder, packed(encoder))[1]


def test_the_two_kinds_of_kernel_agree_but_do_not_share_a_cache(shapes, tmp_path, monkeypatch):
    paths, cache = sorted(shapes.rglob("*.png"))[:3], Cache(tmp_path / "features")
    quick = embed(load_by_name(RESNET, 64), paths, cache=cache)
    monkeypatch.setattr(cpu_kernels, "_OPERATIONS", ["_one_that_pytorch_lacks"])
    plain = embed(load_by_name(RESNET, 64), paths, cache=cache)
    assert cache.usage()[0] == 6
    assert not np.array_equal(quick, plain)
    assert_allclose(quick, plain, atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"scale": 0.5, "dropout_p": 0.0}, {"is_causal": True}])
def test_attention_written_out_is_pytorchs(options):
    query, key, value = torch.randn(3, 2, 2, 5, 8, generator=torch.Generator().manual_seed(0))
    found = cpu_kernels._attention(query.bfloat16(), key.bfloat16(), value.bfloat16(), **options)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, **options)
    torch.testing.assert_close(found.float(), expected, atol=0.04, rtol=0)


def test_attention_written_out_is_not_rounded_more_for_what_the_keys_share():
    query, key, value = torch.randn(3, 2, 2, 50, 8, generator=torch.Generator().manual_seed(0))
    inputs = [each.bfloat16() for each in (query, key + 40, value)]
    expected = functional.scaled_dot_product_attention(*(each.float() for each in inputs))
    assert_close(cpu_kernels._attention(*inputs).float(), expected, atol=0.02, rtol=0)


def test_gelu_is_the_one_asked_for_up_to_the_rounding_of_its_type():
    values = torch.linspace(-6, 6, 97)
    asked = functional.gelu(values, approximate="tanh")
    assert torch.equal(cpu_kernels._gelu(values, "tanh"), asked)
    found = cpu_kernels._gelu(values.bfloat16(), "tanh")
    assert_close(found.float(), asked, atol=0.0005, rtol=2**-8)
