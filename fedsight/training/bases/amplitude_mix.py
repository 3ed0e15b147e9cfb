"""Amplitude mix (Xu et al., 2021), within a site's own batch."""

from typing import cast

import torch
from torch import Tensor

from fedsight.models.device import to_device
from fedsight.models.encoder import Encoder
from fedsight.models.fourier import amplitude_of, with_amplitude
from fedsight.training.bases.fedavg import LocalRule

_PROBABILITY = 0.5


class AmplitudeMix(LocalRule):
    """Give half the images some of another's style, and keep their shapes."""

    def prepare(self, inputs: Tensor) -> Tensor:
        """Mix each chosen image's amplitude with its neighbour's, in a share λ ~ U(0, 1)."""
        preprocessing = cast(Encoder, self.network.get_submodule("encoder")).preprocessing
        draws = torch.rand(2, len(inputs), *[1] * (inputs.ndim - 1))
        chance, share = to_device(draws, inputs.device)
        pixels = preprocessing.to_pixels(inputs)
        own = amplitude_of(pixels)
        # A batch is shuffled, so its neighbour is a random other image.
        mixed = with_amplitude(pixels, own.lerp(own.roll(1, dims=0), share))
        return torch.where(chance < _PROBABILITY, preprocessing.normalise(mixed), inputs)
