"""Embeddings for a sweep, each read from disk once."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import timm
import torch

from fedsight.config import Settings
from fedsight.models.device import choose_device
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder
from fedsight.models.feature_cache import FeatureCache
from fedsight.models.loading import load_encoder
from fedsight.models.preprocessing import Preprocessing
from fedsight.quotient.linalg import Matrix, Vector

UNTRAINED = "an untrained ResNet-18"


class Embedder:
    """Maps an encoder's name and image files to their embeddings."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._encoders: dict[str, Encoder] = {}
        self._known: dict[str, dict[Path, Vector]] = {}

    def __call__(self, name: str, paths: Sequence[Path]) -> Matrix:
        """Return (n, d) embeddings."""
        encoder, known = self._encoder(name), self._known.setdefault(name, {})
        missing = [path for path in paths if path not in known]
        features = embed(encoder, missing, FeatureCache.default(), f"images with {name}")
        known.update(zip(missing, features, strict=True))
        return np.array([known[path] for path in paths]).reshape(-1, encoder.width)

    def fingerprint(self, name: str) -> str:
        """Return a hash of an encoder's weights and preprocessing."""
        return self._encoder(name).fingerprint

    def _encoder(self, name: str) -> Encoder:
        if name not in self._encoders:
            self._encoders[name] = self._load(name).place_on(choose_device(self._settings.device))
        return self._encoders[name]

    def _load(self, name: str) -> Encoder:
        if name != UNTRAINED:
            return load_encoder(name, self._settings.image_size, self._settings.precision)
        torch.manual_seed(0)
        network = timm.create_model("resnet18", num_classes=0, zero_init_last=False)
        return Encoder(network, Preprocessing(64, 64, True, "bilinear", (0.5,) * 3, (0.5,) * 3))
