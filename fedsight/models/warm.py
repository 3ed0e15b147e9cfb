"""Encoders that are loaded only once an image needs them, and then stay loaded.

A later run usually finds its features cached, and then needs no model.
Their keys depend on the model, though, so the model's metadata is cached on disk too.
"""

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache, partial
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from fedsight.config.site_file import EncoderChoice
from fedsight.core.cache import Cache
from fedsight.core.errors import InputError, RunError
from fedsight.models.embedding import library_versions
from fedsight.models.encoder import Encoder, Preprocessing
from fedsight.models.hub import model_folder
from fedsight.models.loading import is_built_in, load_encoder, source_of
from fedsight.models.lora import with_adapters
from fedsight.models.spec import EncoderSpec

_FIELDS = ("preprocessing", "width", "fingerprint", "config_id", "revision")
# Hashing a larger file takes longer than looking its hash up.
_LARGE_FILE_BYTES = 2**24
# A second change within one tick of a file system's clock would leave the same times.
_SETTLED_SECONDS = 60


class _Metadata(BaseModel):
    """An encoder apart from its weights. Valid while the files at `source` hash to `files`."""

    source: str
    files: str
    preprocessing: Preprocessing
    width: int
    fingerprint: str
    config_id: str
    revision: str | None


class _Deferred(Encoder):
    """Stands on a device in an encoder's place, and loads it when it is first needed."""

    def __init__(self, metadata: _Metadata, load: Callable[[], Encoder]) -> None:
        super().__init__(nn.Module(), metadata.preprocessing, width=metadata.width)
        self.register_buffer("place", torch.empty(0))
        self.fingerprint, self.config_id = metadata.fingerprint, metadata.config_id
        self.revision = metadata.revision
        self._load_once = cache(partial(self._load_and_verify, load))

    def forward(self, images: Tensor) -> Tensor:
        return self.loaded().forward(images)

    def loaded(self) -> Encoder:
        real = self._load_once(self.device)
        real.precision = self.precision
        return real

    def _load_and_verify(self, load: Callable[[], Encoder], device: torch.device) -> Encoder:
        # Tensors that are made in inference mode cannot be changed outside it.
        with torch.inference_mode(False):
            real = load()
            if any(getattr(real, field) != getattr(self, field) for field in _FIELDS):
                raise RunError("The model's files changed during the run. Run it again.")
            return real.requires_grad_(False).place_on(device)


@lru_cache(maxsize=8)
def frozen_encoder(spec: EncoderSpec, device: torch.device) -> Encoder:
    """Return the process's shared encoder. To read its weights, ask for `loaded()`."""
    return load_deferred(spec).requires_grad_(False).place_on(device)


@lru_cache(maxsize=2)
def trainable_encoder(spec: EncoderSpec, device: torch.device, lora_rank: int | None) -> Encoder:
    """Return the process's shared encoder to train. The caller must first set all its weights."""
    if lora_rank:
        return with_adapters(frozen_encoder(spec, device).loaded(), lora_rank)
    return load_encoder(spec).requires_grad_(True).place_on(device)


def load_deferred(spec: EncoderSpec) -> Encoder:
    """Return what `load_encoder` would, for encoding only: its weights may not be there to read."""
    choice, load = spec.choice, partial(load_encoder, spec)
    name = choice.encoder or ""
    only_weights = choice.weights and is_built_in(name)
    # A factory's code and torchvision's downloads are in no files that we know of.
    if not name or (name.startswith("torchvision/") and not only_weights):
        return load()

    asked = f"{replace(spec, precision='fp32')!r} {library_versions()}"
    store, key = Cache.default(), hashlib.sha256(asked.encode()).digest()
    with suppress(OSError, ValidationError, InputError):
        metadata = _Metadata.model_validate_json(store.get([key]).get(key, b""))
        if metadata.files == _hash_files(metadata.source, choice):
            deferred = _Deferred(metadata, load)
            deferred.precision = spec.precision
            return deferred

    source, files = "", None
    with suppress(OSError):  # Such as a missing file, which loading will explain.
        source = "" if only_weights else source_of(name)
        files = _hash_files(source, choice)
    encoder = load()
    if files and files == _hash_files(source, choice):
        fields = {field: getattr(encoder, field) for field in _FIELDS}
        metadata = _Metadata(source=source, files=files, **fields)
        store.put({key: metadata.model_dump_json().encode()})
    return encoder


def _hash_files(source: str, choice: EncoderChoice) -> str:
    """Hash all that a model is read from."""
    own = sorted(filter(Path.is_file, model_folder(source).iterdir())) if source else []
    digest = hashlib.sha256(os.fsencode(own[0].parent.name) if own else b"")  # The revision.
    for path in filter(None, (*own, choice.weights)):
        digest.update(os.fsencode(path.name) + _hash_file(path))
    return digest.hexdigest()


def _hash_file(path: Path) -> bytes:
    """Return a file's hash. That of a large one is cached until the file changes."""
    store, status = Cache.default(), path.stat()
    state = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    key = hashlib.sha256(f"hash {state}".encode() + os.fsencode(path)).digest()
    is_settled = time.time() - max(status.st_mtime, status.st_ctime) >= _SETTLED_SECONDS
    keeps = is_settled and status.st_size >= _LARGE_FILE_BYTES
    if keeps and (known := store.get([key])):
        return known[key]
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").digest()
    if keeps:
        store.put({key: digest})
    return digest
