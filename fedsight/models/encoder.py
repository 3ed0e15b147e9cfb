"""A pretrained network, seen as a map from images to feature vectors."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property
from itertools import chain
from typing import Self

import torch
from torch import Tensor, nn

from fedsight.config import Precision
from fedsight.models.device import arithmetic
from fedsight.models.preprocessing import Preprocessing


class Encoder(nn.Module):
    """A network without its classification layer, with the preprocessing that it was trained on.

    Parameters
    ----------
    network
        Holds the weights.
    preprocessing
        Makes the network's input.
    extract
        Calls the network on a batch and returns features of shape (n, d).
    width
        That d, if it is known. Otherwise the network is tried on an image.
    """

    def __init__(
        self,
        network: nn.Module,
        preprocessing: Preprocessing,
        extract: Callable[[nn.Module, Tensor], Tensor] = nn.Module.__call__,
        width: int | None = None,
    ) -> None:
        super().__init__()
        self.network = network
        self.preprocessing = preprocessing
        self.precision: Precision = "fp32"
        self._extract = extract
        self.eval()
        self.code_id = ""
        # Not in the fingerprint, which must survive a library's rewriting of the model's files.
        self.config_id = ""
        self._bears_channels_last = True
        self.width = width or self._try_out()

    def _try_out(self) -> int:
        """Return the width, and find out whether the network bears the quicker memory layout."""
        try:
            self._lay_out(torch.channels_last)
            _, width = self.probe().shape
        except RuntimeError:  # As from a `view` of a feature map.
            self._bears_channels_last = False
        self._lay_out(torch.contiguous_format)
        if not self._bears_channels_last:
            _, width = self.probe().shape
        return width

    def _lay_out(self, layout: torch.memory_format) -> None:
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=layout)

    def layout_on(self, device: torch.device) -> torch.memory_format:
        """Return the quickest safe layout. MPS has had faults in channels-last backward passes."""
        is_safe = self._bears_channels_last and device.type != "mps"
        return torch.channels_last if is_safe else torch.contiguous_format

    def probe_image(self) -> Tensor:
        """Return a fixed batch of one image."""
        size = self.preprocessing.size
        image = torch.linspace(-1, 1, 3 * size * size, device=self.device).view(1, 3, size, size)
        return image.contiguous(memory_format=torch.channels_last)

    @torch.no_grad()
    def probe(self) -> Tensor:
        """Return the features of a fixed image, after checking that it always gets the same."""
        image = self.probe_image()
        first, second = self(image), self(image)
        if not first.isfinite().all():
            raise ValueError("its features are NaN or infinite")
        if not torch.allclose(first, second, atol=1e-5):
            raise ValueError("it gives an image different features each time")
        features: Tensor = first
        return features

    def forward(self, images: Tensor) -> Tensor:
        """Map a batch of shape (n, 3, size, size) to features of shape (n, width)."""
        if self.layout_on(images.device) == torch.contiguous_format:
            images = images.contiguous()
        kind, dtype = images.device.type, arithmetic(self.precision, images.device)
        with nullcontext() if dtype == torch.float32 else torch.autocast(kind, dtype):
            return self._extract(self.network, images).float()

    def place_on(self, device: torch.device) -> Self:
        """Move the weights, into the layout in which convolutions are quickest."""
        self._lay_out(self.layout_on(device))
        return self.to(device)

    @property
    def arithmetic(self) -> torch.dtype:
        """What `precision` comes to where the encoder is now."""
        return arithmetic(self.precision, self.device)

    @property
    def device(self) -> torch.device:
        """Where the weights are."""
        return next(chain(self.parameters(), self.buffers()), torch.empty(0)).device

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the weights, the preprocessing and `code_id`, as they are when first asked."""
        digest = hashlib.sha256(f"{self.preprocessing!r}{self.code_id}".encode())
        # Values alone are hashed: libraries rename their tensors between versions.
        for part in sorted(map(_hash_tensor, self.network.state_dict().values())):
            digest.update(part)
        return digest.hexdigest()


def _hash_tensor(tensor: Tensor) -> bytes:
    return hashlib.sha256(tensor.cpu().contiguous().numpy().tobytes()).digest()
