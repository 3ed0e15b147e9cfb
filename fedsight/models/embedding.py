"""From image files to a frozen encoder's features."""

import hashlib
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from fedsight.datasets.decoding import content_digest, file_state
from fedsight.errors import InputError
from fedsight.models.encoder import Encoder
from fedsight.models.feature_cache import FeatureCache, Features
from fedsight.models.feeding import feed
from fedsight.models.versions import library_versions
from fedsight.models.views import View

# Images are looked up and stored this many at a time, which is the most that a crash loses.
_IMAGES_PER_TRANSACTION = 512
_SECONDS_BETWEEN_REPORTS = 15

logger = logging.getLogger(__name__)


def batch_size_on(device: torch.device) -> int:
    """Return how many images to encode at once. A CPU is quickest while they fit its caches."""
    return 8 if device.type == "cpu" else 32


def padded(images: torch.Tensor) -> torch.Tensor:
    """Fill a batch up to its device's size, with copies.

    Rounding depends on the batch's size. With one size, an image's features are the same bits in
    any company, so that a result does not depend on what was cached before.
    """
    size = batch_size_on(images.device)
    if len(images) < size:
        images = images[torch.arange(size, device=images.device) % len(images)]
    return images.contiguous(memory_format=torch.channels_last)


@torch.inference_mode()
def encode_batch(encoder: Encoder, pixels: torch.Tensor) -> torch.Tensor:
    """Return the features of at most a batch of frames, which are on the encoder's device."""
    features: torch.Tensor = encoder(encoder.preprocessing.normalise(padded(pixels)))
    # A copy, since a transformer's features may be a view that keeps all its tokens in memory.
    return features[: len(pixels)].clone()


def embed(
    encoder: Encoder,
    paths: Sequence[Path],
    cache: FeatureCache,
    description: str = "images",
    view: View | None = None,
) -> Features:
    """Return features of shape (n, width), encoding only the images that the cache lacks.

    With a `view`, they are the features of that view of each image.
    """
    features = np.empty((len(paths), encoder.width), np.float32)
    maker = _identify(encoder) + (view.__name__.encode() if view else b"")
    last_report = time.monotonic()
    for start in range(0, len(paths), _IMAGES_PER_TRANSACTION):
        some = paths[start : start + _IMAGES_PER_TRANSACTION]
        states = {path: file_state(path) for path in some}
        keys = [hashlib.sha256(maker + content_digest(path)).digest() for path in some]
        known = cache.get(keys)
        missing = {key: path for key, path in zip(keys, some, strict=True) if key not in known}
        if missing:
            batches: list[torch.Tensor] = []
            for batch in _encode(encoder, list(missing.values()), view):
                batches.append(batch)
                if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
                    done = start + len(known) + sum(map(len, batches))
                    logger.info("Encoded %d of %d %s", done, len(paths), description)
                    last_report = time.monotonic()
            encoded = dict(zip(missing, torch.cat(batches).cpu().numpy(), strict=True))
            _refuse_overflow(encoder, encoded, missing)
            # A file that was replaced after it was hashed has another image's features.
            steady = [key for key, path in missing.items() if file_state(path) == states[path]]
            cache.put({key: encoded[key] for key in steady})
            known |= encoded
        features[start : start + len(keys)] = [known[key] for key in keys]
    return features


def _identify(encoder: Encoder) -> bytes:
    """Return all that features depend on, apart from the image."""
    arithmetic = f"{encoder.device.type} {encoder.arithmetic}"
    return f"{encoder.fingerprint} {encoder.config_id} {arithmetic} {library_versions()}".encode()


def _encode(encoder: Encoder, paths: Sequence[Path], view: View | None) -> Iterator[torch.Tensor]:
    def read(path: Path) -> Image.Image:
        frame = encoder.preprocessing.read(path)
        return view(frame, int.from_bytes(content_digest(path)[:8])) if view else frame

    readers = [partial(read, path) for path in paths]
    size = batch_size_on(encoder.device)
    batches = (readers[start : start + size] for start in range(0, len(readers), size))
    return (encode_batch(encoder, pixels) for pixels in feed(batches, encoder.device))


def _refuse_overflow(
    encoder: Encoder, encoded: Mapping[bytes, Features], paths: Mapping[bytes, Path]
) -> None:
    for key, vector in encoded.items() if encoder.arithmetic == torch.float16 else ():
        if not np.isfinite(vector).all():
            raise InputError(f"In fp16 the model overflows on {paths[key]}. Use --precision fp32.")
