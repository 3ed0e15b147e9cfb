"""Grad-CAM finds its layer in any kind of network, and then a mark that the head goes by."""

import re

import numpy as np
import pytest
import timm
import torch
import transformers as hf
from torch import nn

from fedsight.core.errors import InputError
from fedsight.models.evidence import grad_cam, last_spatial_layer

VIT = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VIT |= {"intermediate_size": 32, "image_size": 128, "patch_size": 16}
SWIN = {"img_size": 128, "embed_dim": 16, "depths": (1, 1, 1), "num_heads": (1, 2, 2)}


class Pooled(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, images):
        return self.model(images).pooler_output


def of_timm(name, **options):
    return lambda: timm.create_model(name, num_classes=0, **options)


NETWORKS = {
    "resnet": (of_timm("test_resnet"), "layer4"),
    "convnext": (of_timm("test_convnext"), "stages"),
    "swin": (of_timm("swin_tiny_patch4_window7_224", **SWIN, window_size=4), "norm"),
    "class token": (of_timm("test_vit", img_size=128), "blocks.5.norm1"),
    "mean of tokens": (of_timm("test_vit", img_size=128, global_pool="avg"), "blocks"),
    "registers": (
        lambda: Pooled(hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(**VIT))),
        "model.encoder.layer.1.norm1",
    ),
    "pooling by attention": (
        lambda: Pooled(hf.SiglipVisionModel(hf.SiglipVisionConfig(**VIT))),
        "post_layernorm",
    ),
}


def marked(row, column):
    """Return a plain image with a mark in one of its 4 × 4 squares."""
    image = torch.full((1, 3, 128, 128), -0.5)
    image[0, 0, 32 * row : 32 * row + 32, 32 * column : 32 * column + 32] = 3
    return image


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_map_peaks_on_the_mark_and_in_the_frame_that_has_it(kind):
    torch.manual_seed(0)
    build, name = NETWORKS[kind]
    network, plain = build().eval().requires_grad_(False), marked(9, 9)
    for own, values in network.named_parameters():
        if re.search("position|probe|self_attn", own):  # Untrained, these would lose a mark.
            values /= 100
    layer = last_spatial_layer(network, plain)
    assert {module: own for own, module in network.named_modules()}[layer].endswith(name)

    head = (network(marked(1, 1)) - network(plain)).T
    for row, column in ((1, 2), (2, 0)):
        frames = torch.cat([plain, marked(row, column)])
        maps = grad_cam(network, layer, frames, lambda features: features.mean(dim=0) @ head)
        frame, *place = np.unravel_index(maps.argmax(), maps.shape)
        assert (frame, *(4 * at // maps.shape[1] for at in place)) == (1, row, column)
        assert (maps.min(), maps.max()) == (0, 1)


def test_a_network_with_no_grid_is_refused():
    network = nn.Sequential(nn.Flatten(), nn.Linear(3 * 128 * 128, 2))
    with pytest.raises(InputError, match="can have no heat maps"):
        last_spatial_layer(network, marked(0, 0))
