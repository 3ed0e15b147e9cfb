"""Heat maps: the evidence for a stored model's answer, drawn on the image that it is about."""

import hashlib
import io
import math
import os
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from fedsight.core.arrays import Features, Vector
from fedsight.core.cache import Cache
from fedsight.core.errors import InputError
from fedsight.core.files import write_whole
from fedsight.core.names import identity
from fedsight.core.terminal import printable
from fedsight.datasets.images.decoding import with_frames
from fedsight.datasets.images.files import stem_of
from fedsight.datasets.images.scales import among
from fedsight.models.device import as_pixels
from fedsight.models.embedding import cache_keys
from fedsight.models.encoder import Preprocessing, pool_frames
from fedsight.models.evidence import grad_cam, last_spatial_layer
from fedsight.runs.model import StoredModel

_HOT, _OPACITY = "#ff2a00", 0.7
# What the model never saw is shown this much as bright.
_UNSEEN = 0.4
_LONGEST_STEM = 200


class Explainer:
    """Finds the evidence for a model's answers. The encoder is loaded only once it is needed."""

    def __init__(self, model: StoredModel) -> None:
        self.view = model.encoder.preprocessing
        self._model = model.requires_grad_(False)
        self._is_frozen = model.body is model.encoder

    def evidence(self, path: Path, outputs: Sequence[int]) -> Features:
        """Return a map of each frame, for some logits against their rivals."""
        model, parts = self._model, len(self._model.info.task.parts)

        def log_odds(features: Tensor) -> Tensor:
            logits = model.head(pool_frames(features)[None]).view(parts, -1)
            odds = logits.new_zeros(len(outputs))
            for position, output in enumerate(outputs):
                part, label = divmod(output, logits.shape[1])
                rivals = torch.cat([logits[part, :label], logits[part, label + 1 :]])
                odds[position] = logits[part, label] - rivals.logsumexp(dim=0)
            return odds  # type: ignore[no-any-return]

        frames = self.view.normalise(as_pixels(self.view.read(path), model.encoder.device))
        return grad_cam(self._body, self.layer, frames, log_odds)

    def cached_evidence(self, path: Path, output: int) -> Features:
        """Return `evidence` from the cache if it can, which spares a repeated run the encoder."""
        (key,) = cache_keys(self._model.encoder, [path], f"map {self._weights_id} {output}")
        if not (stored := Cache.default().get([key]).get(key)):
            np.save(file := io.BytesIO(), self.evidence(path, [output]))
            Cache.default().put({key: (stored := file.getvalue())})
        maps: Features = np.load(io.BytesIO(stored))
        return maps

    def answered(self, logits: Vector) -> list[int]:
        """Return the outputs of an image's answer: its class, or the findings that are present."""
        (answer,) = self._model.rule.answers(logits[None])
        return (2 * np.flatnonzero(answer) + 1).tolist() if answer.ndim else [int(answer)]

    @cached_property
    def layer(self) -> nn.Module:
        """The layer that the maps come from."""
        return last_spatial_layer(self._body, self._model.encoder.probe_image())

    @property
    def _body(self) -> nn.Module:
        return self._model.encoder.loaded() if self._is_frozen else self._model.body

    @cached_property
    def _weights_id(self) -> str:
        digest, trained = hashlib.sha256(), self._model.head if self._is_frozen else self._model
        for tensor in trained.state_dict().values():
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()


def drawn(image: Image.Image, evidence: Features, view: Preprocessing) -> Image.Image:
    """Return an image in grey, with one frame's evidence in red, and darker where it was cut."""
    left, top, right, bottom = view.box_in(image.size)
    size, grey = (max(right - left, 1), max(bottom - top, 1)), ImageOps.grayscale(image)
    heat = Image.fromarray((255 * _OPACITY * evidence).round().astype(np.uint8))
    seen = grey.crop((left, top, left + size[0], top + size[1])).convert("RGB")
    seen.paste(_HOT, mask=heat.resize(size, Image.Resampling.BICUBIC))
    picture = grey.point(lambda level: round(_UNSEEN * level)).convert("RGB")
    picture.paste(seen, (left, top))
    picture.info = {}  # The file's own may name a patient.
    return picture


class HeatMapFolder:
    """Writes a PNG for each image, under a name that no other of them has."""

    def __init__(self, folder: Path, model: StoredModel, paths: Sequence[Path]) -> None:
        self._folder, self._explainer = folder, Explainer(model)
        paths = list(dict.fromkeys(paths))
        self._names = dict(zip(paths, _unique_names(paths), strict=True))
        self._explainer.layer  # noqa: B018 (refuses a model before any row is written)

    def write(self, path: Path, logits: Vector) -> Path:
        """Write the map for an image's answer, or a case's frames in rows, and return its file."""
        explainer, view = self._explainer, self._explainer.view
        maps = iter(explainer.evidence(path, explainer.answered(logits)))
        frames = with_frames(
            path, lambda f: drawn(f, next(maps), view), view.frames, None, among(view.scales)
        )
        _tiled(frames).save(file := io.BytesIO(), "PNG")
        target = self._folder / self._names[path]
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            write_whole(target, file.getvalue(), private=True)
        except OSError as error:
            raise InputError(
                f"Cannot write {target}: {error.strerror}. Choose another --heat-maps."
            ) from None
        return target


def _unique_names(paths: Sequence[Path]) -> Iterable[str]:
    """Join the folders that tell the files apart to their stems, and number any that are alike."""
    whole = [Path(os.path.abspath(path)) for path in paths]  # noqa: PTH100 (follows no link)
    common, taken = os.path.commonpath([path.parent for path in whole]), set()
    for path in whole:
        stem = printable("_".join([*path.parent.relative_to(common).parts, stem_of(path)]))
        stem = stem.encode()[-_LONGEST_STEM:].decode(errors="ignore").lstrip(".")
        names = (f"{stem}{f'-{number}' * (number > 1)}.png" for number in count(1))
        name = next(name for name in names if identity(name) not in taken)
        taken.add(identity(name))  # A file system may ignore case.
        yield name


def _tiled(frames: Sequence[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(frames)))
    width, height = map(max, zip(*(frame.size for frame in frames), strict=True))
    sheet = Image.new("RGB", (columns * width, math.ceil(len(frames) / columns) * height))
    for number, frame in enumerate(frames):
        sheet.paste(frame, (number % columns * width, number // columns * height))
    return sheet
