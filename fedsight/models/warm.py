"""Encoders that are loaded only once an image needs them, and then stay loaded.

A deployed site starts a process for each message, and after the first its features are cached.
Their keys come from the model, though, so a note on disk keeps what loading it would tell.
"""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor, nn

from fedsight.config import Precision, Settings
from fedsight.errors import InputError, RunError
from fedsight.locations import cache_folder
from fedsight.models import loading
from fedsight.models.encoder import Encoder
from fedsight.models.feature_cache import NOTES_FOLDER, library_versions
from fedsight.models.own_model import load_choice
from fedsight.models.preprocessing import Preprocessing
from fedsight.outputs import replacing
from fedsight.site_file import EncoderChoice

_FACTS = ("preprocessing", "width", "fingerprint", "config_id")


class _Note(BaseModel):
    """What an encoder is. It holds while the files at `source` have the hash `files`."""

    source: str
    files: str
    preprocessing: Preprocessing
    width: int
    fingerprint: str
    config_id: str


class _Placeholder(nn.Module):
    """Stands on a device in the network's place, and loads it at the first call."""

    def __init__(self, load: Callable[[torch.device], Encoder]) -> None:
        super().__init__()
        self.register_buffer("place", torch.empty(0))
        self._load = cache(load)

    def forward(self, images: Tensor) -> Tensor:
        features: Tensor = self._load(images.device)(images)
        return features


def load_deferred(
    choice: EncoderChoice, image_size: int | None, precision: Precision, whole_image: bool
) -> Encoder:
    """Return what `load_choice` would, for encoding only: its weights may not be there to read."""

    def load() -> Encoder:
        return load_choice(choice, image_size, precision, whole_image)

    name = choice.encoder or ""
    only_weights = choice.weights and loading.is_built_in(name)
    # A factory's code and torchvision's downloads are in no files that we know of.
    if not name or (name.startswith("torchvision/") and not only_weights):
        return load()

    asked = f"{choice!r} {image_size} {whole_image} {library_versions()}"
    path = cache_folder() / NOTES_FOLDER / f"{hashlib.sha256(asked.encode()).hexdigest()}.json"
    with suppress(OSError, ValidationError, InputError):
        note = _Note.model_validate_json(path.read_bytes())
        if note.files == _hash_files(note.source, choice):
            return _from_note(note, load, precision)

    source, files = "", None
    with suppress(OSError):  # Such as a missing file, which loading will explain.
        source = "" if only_weights else loading.source_of(name)
        files = _hash_files(source, choice)
    encoder = load()
    if files and files == _hash_files(source, choice):
        facts = {fact: getattr(encoder, fact) for fact in _FACTS}
        _write(path, _Note(source=source, files=files, **facts))
    return encoder


def _from_note(note: _Note, load: Callable[[], Encoder], precision: Precision) -> Encoder:
    def load_as_noted(device: torch.device) -> Encoder:
        # Tensors that are made in inference mode cannot be changed outside it.
        with torch.inference_mode(False):
            real = load()
            if any(getattr(real, fact) != getattr(note, fact) for fact in _FACTS):
                raise RunError("The model's files changed during the run. Run it again.")
            return real.requires_grad_(False).place_on(device)

    encoder = Encoder(_Placeholder(load_as_noted), note.preprocessing, width=note.width)
    encoder.fingerprint, encoder.config_id = note.fingerprint, note.config_id
    encoder.precision = precision
    return encoder


def _hash_files(source: str, choice: EncoderChoice) -> str:
    """Hash all that a model is read from."""
    own = sorted(filter(Path.is_file, loading.folder_of(source).iterdir())) if source else []
    digest = hashlib.sha256()
    for path in filter(None, (*own, choice.weights)):
        with path.open("rb") as file:
            digest.update(os.fsencode(path.name) + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def _write(path: Path, note: _Note) -> None:
    # A note that cannot be kept costs time and nothing else.
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as draft:
            draft.touch(mode=0o600)
            draft.write_text(note.model_dump_json(), encoding="utf-8")


def warm_encoder(
    choice: EncoderChoice, settings: Settings, device: torch.device, frozen: bool
) -> Encoder:
    """Return a shared encoder. Unless it is frozen, the caller must first set all its weights."""
    # The server of a fine-tuning run asks for a frozen one too, to read its weights.
    only_encodes = frozen and (settings.freeze_encoder or settings.method == "fedq")
    arguments = (choice, settings.image_size, settings.precision, settings.whole_image)
    return _load(*arguments, device, frozen, only_encodes)


@lru_cache(maxsize=8)
def _load(
    choice: EncoderChoice,
    image_size: int | None,
    precision: Precision,
    whole_image: bool,
    device: torch.device,
    frozen: bool,
    only_encodes: bool,
) -> Encoder:
    load = load_deferred if only_encodes else load_choice
    encoder = load(choice, image_size, precision, whole_image)
    return encoder.requires_grad_(not frozen).place_on(device)
