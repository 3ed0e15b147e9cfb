"""From image files to a frozen encoder's features.

The cache knows an altered view of an image by its function's name, so a view that changes needs
a new name.
"""

import hashlib
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageFilter

from fedsight.algorithms.colours import colours_of
from fedsight.core.arrays import Features, Mask, Matrix
from fedsight.core.cache import Cache
from fedsight.core.errors import InputError
from fedsight.core.progress import report_progress
from fedsight.datasets.images.decoding import (
    DECODING_VERSION,
    content_digest,
    file_state,
    first_by_content,
)
from fedsight.models.cpu_kernels import is_packed, packed_once
from fedsight.models.device import Case, Reader, as_pixels, feed, map_on_each_core
from fedsight.models.encoder import Encoder, Preprocessing, pool_frames

# Takes the square that a model sees, and a seed that follows from the image's content.
View = Callable[[Image.Image, int], Image.Image]

_LIBRARIES = (
    *("fedsight", "pillow", "pydicom", "python-gdcm", "nibabel", "av"),
    *("timm", "torch", "torchvision", "transformers"),
)
_NARROWEST_CROP = 0.5
_STAIN_MIX, _STAIN_GAIN, _STAIN_SHIFT = 0.2, 0.4, 0.15
_WIDEST_BLUR = 0.01  # As a share of the image's side.

_IMAGES_FOR_COLOURS = 200
# Darker pixels are a border or padding. They show no stain, and would swamp the spread of density.
_IS_LIT = [255 * (brightness > 16) for brightness in range(256)]

# Images are looked up and stored this many at a time, which is the most that a crash loses.
_IMAGES_PER_TRANSACTION = 512
_SECONDS_BETWEEN_REPORTS = 15

_GPU_BATCH, _CPU_BATCH = 32, 8
_PIXELS_FOR_A_CORE = 2 * 224 * 224

logger = logging.getLogger(__name__)


def altered_view(frame: Image.Image, seed: int) -> Image.Image:
    """Return the image as another site might have taken it: closer, recoloured and less sharp.

    How its features move shows which of their directions tell of the camera, not of the class.
    """
    generator, side = np.random.default_rng(seed), frame.width
    crop = side * generator.uniform(_NARROWEST_CROP, 1)
    left, top = generator.uniform(0, side - crop, 2)
    view = frame.resize(frame.size, Image.Resampling.BICUBIC, (left, top, left + crop, top + crop))

    # Stains add up in optical density, which is minus the logarithm of the light that passes.
    density = -np.log((np.asarray(view) + 1.0) / 256)
    mix = np.eye(3) + generator.uniform(-_STAIN_MIX, _STAIN_MIX, (3, 3))
    gain = np.exp(generator.uniform(-_STAIN_GAIN, _STAIN_GAIN))
    density = gain * density @ mix + generator.uniform(-_STAIN_SHIFT, _STAIN_SHIFT, 3)
    view = Image.fromarray((256 * np.exp(-density) - 1).clip(0, 255).round().astype(np.uint8))
    return view.filter(ImageFilter.GaussianBlur(side * generator.uniform(0, _WIDEST_BLUR)))


def blank_view(frame: Image.Image, seed: int) -> Image.Image:
    """Return a white page, which is as far from the training images as a wrong image is."""
    return Image.new("RGB", frame.size, "white")


def matched_view(preprocessing: Preprocessing) -> View:
    """Return the view that an encoder would have with this preprocessing's match of colours."""

    def view(frame: Image.Image, seed: int) -> Image.Image:
        return preprocessing.recolour(frame)

    view.__name__ = str(preprocessing.colour_match)
    return view


def measure_colours(preprocessing: Preprocessing, paths: Sequence[Path]) -> Matrix:
    """Return the (2, 3) colours of a site's frames before any match, whatever their order."""
    some, cache = [paths[i] for i in first_by_content(paths, _IMAGES_FOR_COLOURS)], Cache.default()
    reading = f"{preprocessing.scales} {preprocessing.frames} {library_versions()}"
    framing = f"colours {preprocessing} {reading}"
    key = hashlib.sha256(framing.encode() + b"".join(map(content_digest, some))).digest()
    if known := cache.get([key]):
        return colours_of(np.frombuffer(known[key]))
    counts = np.zeros(3 * 256)
    for frame in chain.from_iterable(map(replace(preprocessing, colour_match=None).read, some)):
        counts += frame.histogram(frame.convert("L").point(_IS_LIT))
    cache.put({key: counts.tobytes()})
    return colours_of(counts)


def batch_size_of(encoder: Encoder) -> int:
    """Return how many images to encode at once. A core is quickest while they fit its caches."""
    if is_packed(encoder):
        return max(min(_PIXELS_FOR_A_CORE // encoder.preprocessing.size**2, _CPU_BATCH), 1)
    return _CPU_BATCH if encoder.device.type == "cpu" else _GPU_BATCH


def padded(images: torch.Tensor, encoder: Encoder) -> torch.Tensor:
    """Fill a batch up to the encoder's size, with copies.

    Rounding depends on the batch's size. With one size, an image's features are the same bits in
    any company, so that a result does not depend on what was cached before.
    """
    size = batch_size_of(encoder)
    if len(images) < size:
        images = images[torch.arange(size, device=images.device) % len(images)]
    return images.contiguous(memory_format=torch.channels_last)


@torch.inference_mode()
def encode_batch(encoder: Encoder, pixels: torch.Tensor) -> torch.Tensor:
    """Return the features of at most a batch of frames, which are on the encoder's device."""
    inputs = encoder.preprocessing.normalise(padded(pixels, encoder))
    with packed_once(encoder):
        return encoder.batch_limit.map(encoder, inputs)[: len(pixels)]


def encode_cases(
    encode: Callable[[torch.Tensor], torch.Tensor], cases: Sequence[Case], encoder: Encoder
) -> torch.Tensor:
    """Return the (n, d) features of cases. `encode` takes a batch of their frames, from 0 to 1."""
    frames, size = list(chain(*cases)), batch_size_of(encoder)
    batches = (frames[start : start + size] for start in range(0, len(frames), size))
    features = torch.cat([encode(as_pixels(batch, encoder.device)) for batch in batches])
    if len(frames) == len(cases):
        return features
    return torch.stack(list(map(pool_frames, features.split([len(case) for case in cases]))))


def embed(
    encoder: Encoder,
    paths: Sequence[Path],
    description: str = "images",
    view: View | None = None,
    cache: Cache | None = None,
) -> Features:
    """Return features of shape (n, width), encoding only the images that the cache lacks.

    With a `view`, they are the features of that view of each image.
    """
    cache = cache or Cache.default()
    features = np.empty((len(paths), encoder.width), np.float32)
    last_report = time.monotonic()
    for start in range(0, len(paths), _IMAGES_PER_TRANSACTION):
        some = paths[start : start + _IMAGES_PER_TRANSACTION]
        states = {path: file_state(path) for path in some}
        keys = cache_keys(encoder, some, view.__name__ if view else "")
        known = {key: np.frombuffer(found, np.float32) for key, found in cache.get(keys).items()}
        missing = {key: path for key, path in zip(keys, some, strict=True) if key not in known}
        if missing:
            batches: list[torch.Tensor] = []
            for batch in _encode(encoder.loaded(), list(missing.values()), view):
                batches.append(batch)
                done = start + len(known) + sum(map(len, batches))
                report_progress(f"Encoding {description}", done, len(paths))
                if time.monotonic() - last_report > _SECONDS_BETWEEN_REPORTS:
                    logger.info("Encoded %d of %d %s", done, len(paths), description)
                    last_report = time.monotonic()
            encoded = dict(zip(missing, torch.cat(batches).cpu().numpy(), strict=True))
            _refuse_overflow(encoder, encoded, missing)
            # A file that was replaced after it was hashed has another image's features.
            unchanged = [key for key, path in missing.items() if file_state(path) == states[path]]
            cache.put({key: encoded[key].tobytes() for key in unchanged})
            known |= encoded
        features[start : start + len(keys)] = [known[key] for key in keys]
    report_progress(f"Encoding {description}", len(paths), len(paths))
    return features


def are_cached(encoder: Encoder, paths: Sequence[Path]) -> Mask:
    """Mark the images that `embed` would not have to encode."""
    keys = cache_keys(encoder, paths)
    known = Cache.default().get(keys)
    return np.array([key in known for key in keys], bool)


def cache_keys(encoder: Encoder, paths: Sequence[Path], kind: str = "") -> list[bytes]:
    """Return the keys of images' features, or of another `kind` of result of the encoder."""
    prefix = _identify(encoder) + kind.encode()
    return [hashlib.sha256(prefix + content_digest(path)).digest() for path in paths]


@lru_cache
def library_versions() -> str:
    """Return the libraries' versions without importing them, after that of our own decoding."""
    found = [f"decoding=={DECODING_VERSION}"]
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            found.append(f"{name}=={version(name)}")
    return " ".join(found)


def _identify(encoder: Encoder) -> bytes:
    """Return all that features depend on, apart from the image."""
    kernels = f" packed {batch_size_of(encoder)}" if is_packed(encoder) else ""
    arithmetic = f"{encoder.device.type} {encoder.arithmetic}{kernels}"
    model = f"{encoder.fingerprint} {encoder.config_id} {encoder.preprocessing.scales}"
    model += f" {encoder.preprocessing.frames} frames"
    match = encoder.preprocessing.colour_match or ""
    return f"{model} {arithmetic} {library_versions()}{match}".encode()


def _encode(encoder: Encoder, paths: Sequence[Path], view: View | None) -> Iterator[torch.Tensor]:
    def read(path: Path) -> Case:
        frames = encoder.preprocessing.read(path)
        if view:  # All the frames of a case change alike.
            seed = int.from_bytes(content_digest(path)[:8])
            return [view(frame, seed) for frame in frames]
        return frames

    def encode(cases: Sequence[Case]) -> torch.Tensor:
        return encode_cases(partial(encode_batch, encoder), cases, encoder)

    readers: list[Reader] = [partial(read, path) for path in paths]
    size, device = batch_size_of(encoder), encoder.device
    batches = (readers[start : start + size] for start in range(0, len(readers), size))
    if is_packed(encoder):
        packed_once(encoder)  # Before the threads, which would each make their own.
        return map_on_each_core(lambda batch: encode([reader() for reader in batch]), batches)
    return map(encode, feed(batches, device))


def _refuse_overflow(
    encoder: Encoder, encoded: Mapping[bytes, Features], paths: Mapping[bytes, Path]
) -> None:
    for key, vector in encoded.items() if encoder.arithmetic == torch.float16 else ():
        if not np.isfinite(vector).all():
            raise InputError(f"In fp16 the model overflows on {paths[key]}. Use --precision fp32.")
