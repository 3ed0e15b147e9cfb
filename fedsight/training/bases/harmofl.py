"""HarmoFL (Jiang et al., 2022): one Fourier amplitude for all images, and SAM."""

from typing import cast

from torch import Tensor

from fedsight.models.fourier import Harmoniser, amplitude_of
from fedsight.training.bases.fedsam import SharpnessAware
from fedsight.training.loop import LocalRound

_DECAY = 0.1


class Harmonising(SharpnessAware):
    """Measure the site's mean amplitude while the model has none.

    It is a buffer of the model, so the server averages it after round 1, and then it stays.
    """

    radius = 0.05

    def __init__(self, local_round: LocalRound) -> None:
        super().__init__(local_round)
        self._stage = cast(Harmoniser, self.network.get_submodule("harmoniser"))
        self._is_measuring = not self._stage.amplitude.any()
        self._new_share = 1.0  # The first batch starts the running mean.

    def prepare(self, inputs: Tensor) -> Tensor:
        """Update the running mean. The network itself rebuilds the images."""
        if self._is_measuring:
            frames = self._stage.preprocessing.to_pixels(inputs).flatten(end_dim=-4)
            amplitude = amplitude_of(frames).mean(dim=0)
            self._stage.amplitude.lerp_(amplitude, self._new_share)
            self._new_share = _DECAY
        return inputs
