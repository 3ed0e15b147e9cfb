"""Images as Fourier amplitude, which carries their style, and phase, which carries their shapes."""

import torch
from torch import Tensor, nn

from fedsight.models.encoder import Preprocessing

# Rounding to 8 bits alone gives a frequency about this amplitude for each pixel of the side.
_FAINTEST = 1e-3


def amplitude_of(pixels: Tensor) -> Tensor:
    """Return the amplitudes of (..., h, w) images, with shape (..., h, w // 2 + 1)."""
    amplitude: Tensor = torch.fft.rfft2(pixels).abs()
    return amplitude


def with_amplitude(pixels: Tensor, amplitude: Tensor) -> Tensor:
    """Rebuild images from their own phase and another amplitude."""
    spectrum = torch.fft.rfft2(pixels)
    # A frequency that an image lacks has the phase of its rounding error, which differs between
    # machines. The floor leaves such a frequency out.
    phase = spectrum / spectrum.abs().clamp(min=_FAINTEST * pixels.shape[-1])
    rebuilt: Tensor = torch.fft.irfft2(amplitude * phase, s=pixels.shape[-2:])
    return rebuilt


class Harmoniser(nn.Module):
    """HarmoFL's first stage, which gives every image the federation's mean amplitude.

    Until that has been measured it is zero, and images pass unchanged.
    """

    amplitude: Tensor

    def __init__(self, preprocessing: Preprocessing) -> None:
        super().__init__()
        self.preprocessing = preprocessing
        size = preprocessing.size
        self.register_buffer("amplitude", torch.zeros(3, size, size // 2 + 1))

    def forward(self, inputs: Tensor) -> Tensor:
        """Map a normalised batch to another."""
        rebuilt = with_amplitude(self.preprocessing.to_pixels(inputs), self.amplitude)
        return torch.where(self.amplitude.any(), self.preprocessing.normalise(rebuilt), inputs)
