"""Making an `Encoder` of a model that transformers saved.

Its families differ in how they are called, which output stands for the image, and what their
processors do beyond their stated settings. So the preprocessing is checked against the model's own
processor, on images made for the purpose.
"""

import hashlib
import inspect
import json
import logging
import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from fedsight.config.site_file import Pooling
from fedsight.core.cache import Cache
from fedsight.datasets.images.decoding import file_state
from fedsight.models.device import as_pixels
from fedsight.models.embedding import library_versions
from fedsight.models.encoder import Correction, Encoder, Preprocessing, check_pooling, pool_tokens
from fedsight.models.weights import USE_A_FACTORY, WrongEncoderError, is_head, require_fit

_CONVNEXT_SQUASHES_FROM = 384
_USUAL_CROP = 224 / 256
_CLASS_TOKENS = ("cls_token", "class_token", "class_embedding")
_OTHER_TOKENS = ("distillation_token", "register_tokens")

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Features:
    """Calls a network, and takes the image's features from its output.

    Attributes
    ----------
    pooling
        Without one, the network's pooled output is used, or else its first token.
    extra_tokens
        How many tokens come before the patches.
    interpolate
        The input is not of the size that the network has positions for.
    bgr
        The network takes blue first.
    """

    pooling: Pooling | None
    extra_tokens: int
    interpolate: bool
    bgr: bool

    def __call__(self, network: nn.Module, images: Tensor) -> Tensor:
        output = self.output(network, images)
        pooled: Tensor | None = getattr(output, "pooler_output", None)
        if pooled is not None and self.pooling is None:
            return pooled.flatten(1)
        hidden: Tensor = output.last_hidden_state
        if hidden.ndim == 4 and self.pooling is None:
            return hidden.mean(dim=(2, 3))
        return pool_tokens(hidden, self.pooling or "class", self.extra_tokens)

    def output(self, network: Any, images: Tensor) -> Any:
        inputs: dict[str, Any] = {"pixel_values": images.flip(1) if self.bgr else images}
        if self.interpolate:
            inputs["interpolate_pos_encoding"] = True
        if _takes(network, "spatial_shapes"):
            inputs |= _as_patches(inputs["pixel_values"], network.config.patch_size)
        if _takes(network, "noise"):  # ViT-MAE sorts the patches by it, even if it hides none.
            count = (images.shape[-1] // network.config.patch_size) ** 2
            inputs["noise"] = torch.arange(count, device=images.device).expand(images.shape[0], -1)
        return network(**inputs)


def from_transformers(folder: Path, image_size: int | None, pooling: Pooling | None) -> Encoder:
    """Load a vision model, or the vision half of an image-text model. Runs none of its code."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    _refuse_own_code(folder)
    processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
    network = _load_network(folder)
    if _takes(network, "spatial_shapes"):
        # NaFlex checks the shapes that `_as_patches` makes, in a way that ONNX cannot express.
        os.environ.setdefault("TRANSFORMERS_DISABLE_TORCH_CHECK", "1")

    stated = _stated_preprocessing(processor)
    coloured, bgr = _with_its_colours(stated, processor)
    native = _with_its_crop(coloured, bgr, processor)
    preprocessing = native.at_size(image_size)
    interpolate = preprocessing.size != native.size and _takes(network, "interpolate_pos_encoding")
    class_tokens = _count_tokens(network, _CLASS_TOKENS)
    extra_tokens = class_tokens + _count_tokens(network, _OTHER_TOKENS)
    check_pooling(pooling, class_tokens > 0)

    plain = _Features(None, extra_tokens, interpolate, bgr=False)
    # Trying a network takes three passes, which is more than a prediction does.
    cache, key = Cache.default(), _key_of_trial(folder, preprocessing, pooling)
    width, only_tokens = json.loads(cache.get([key]).get(key, "[null, false]"))
    faults = [] if native == stated and not bgr else ["ignored part of its preprocessing"]
    if pooling is None and _has_untrained_pooler(network):
        pooling = "class" if class_tokens else "mean"
        faults.append("used its pooler, which was never trained")
    elif pooling is None and not class_tokens and not width:
        only_tokens = _gives_only_tokens(network, plain, preprocessing)
    if only_tokens:
        pooling = "mean"
        faults.append("took its first patch for a class token")

    encoder = Encoder(network, preprocessing, replace(plain, pooling=pooling, bgr=bgr), width)
    # An encoder that is given its width takes this layout untried.
    if not width and encoder.layout_on(encoder.device) == torch.channels_last:
        cache.put({key: json.dumps([encoder.width, only_tokens]).encode()})
    encoder.code_id = (pooling or "") + (" bgr" if bgr else "")
    if faults:
        encoder.correction = Correction(" and ".join(faults), stated.at_size(image_size), plain)
    return encoder


def _key_of_trial(folder: Path, preprocessing: Preprocessing, pooling: Pooling | None) -> bytes:
    """Return a hash of all that decides what trying the network shows."""
    files = [(path, file_state(path)) for path in sorted(folder.iterdir())]
    asked = f"trial {files} {preprocessing} {pooling} {library_versions()}"
    return hashlib.sha256(asked.encode() + (folder / "config.json").read_bytes()).digest()


def _refuse_own_code(folder: Path) -> None:
    """Keep transformers from putting a class of its own in the place of the model's."""
    import transformers

    built_in = {name.casefold() for name in dir(transformers)}
    for path in (folder / "config.json", *sorted(folder.glob("*processor_config.json"))):
        for role, place in json.loads(path.read_bytes()).get("auto_map", {}).items():
            if role not in ("AutoModel", "AutoModelForImageClassification", "AutoImageProcessor"):
                continue
            place = str(place if isinstance(place, str) else next(filter(None, place)))
            if place.rpartition(".")[2].casefold() not in built_in:
                raise WrongEncoderError(
                    f"{path} asks for code that comes with the model, {place}, and fedsight never "
                    f"runs such code. {USE_A_FACTORY}"
                )
            logger.warning(
                "Warning: the model comes with code, %s, which is not run. "
                "The class of that name in transformers is used instead.",
                place,
            )


def _load_network(folder: Path) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.model_type == "vit_mae":
        config.mask_ratio = 0.0
    saved_as = (config.architectures or [""])[0]
    whole, report = transformers.AutoModel.from_pretrained(
        folder,
        config=config,
        trust_remote_code=False,
        dtype=torch.float32,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # So that they are in the report, to be named.
    )
    network: nn.Module = getattr(whole, "vision_model", whole)
    half = "" if network is whole else "vision_model."

    missing = sorted(key for key in report["missing_keys"] if key.startswith(half))
    if any("pooler" in key for key in missing):
        # Classification checkpoints such as ViT's lack the pooler, which would be left random.
        network.pooler = None  # type: ignore[assignment]

    # In a model for a task, such as classification, all that is outside the base is the head.
    for_a_task = saved_as != type(whole).__name__ and hasattr(transformers, saved_as)
    inside = {whole.base_model_prefix, *(name.partition(".")[0] for name in whole.state_dict())}
    unused = [
        key
        for key in sorted(report["unexpected_keys"])
        if key.startswith(half)
        and not is_head(key.removeprefix(f"{whole.base_model_prefix}."))
        and not (for_a_task and key.partition(".")[0] not in inside)
        and not key.endswith("mask_token")
    ]
    misshapen = sorted(key for key, *_ in report["mismatched_keys"])
    require_fit(
        f"The weights in {folder}",
        [key for key in missing if "pooler" not in key],
        unused,
        misshapen,
        "Its config.json describes another model than they were saved from. Save or copy it again.",
    )
    return network


def _takes(network: nn.Module, argument: str) -> bool:
    return argument in inspect.signature(network.forward).parameters


def _count_tokens(network: nn.Module, kinds: tuple[str, ...]) -> int:
    tokens = (t for name, t in network.named_parameters() if name.rpartition(".")[2] in kinds)
    return sum(token.numel() // token.shape[-1] for token in tokens)


def _has_untrained_pooler(network: nn.Module) -> bool:
    """Find the random layer that ViTModel adds to any checkpoint. Training would move its bias."""
    dense = getattr(getattr(network, "pooler", None), "dense", None)
    return isinstance(dense, nn.Linear) and not dense.bias.any()


@torch.no_grad()
def _gives_only_tokens(network: nn.Module, features: _Features, view: Preprocessing) -> bool:
    output = features.output(network, torch.zeros(1, 3, view.size, view.size))
    return getattr(output, "pooler_output", None) is None and output.last_hidden_state.ndim == 3


def _as_patches(images: Tensor, patch: int) -> dict[str, Tensor]:
    """Return square images as NaFlex takes them: cut up, with the shape of the grid."""
    count, side = images.shape[0], images.shape[-1] // patch
    grid = images.reshape(count, 3, side, patch, side, patch).permute(0, 2, 4, 3, 5, 1)
    return {
        "pixel_values": grid.reshape(count, side * side, 3 * patch * patch),
        "pixel_attention_mask": images.new_ones(count, side * side, dtype=torch.int32),
        "spatial_shapes": images.new_full((count, 2), side, dtype=torch.int64),
    }


def _stated_preprocessing(processor: Any) -> Preprocessing:
    """Return what the settings that most processors share come to."""
    if patches := getattr(processor, "max_num_patches", None):
        size = resize = math.isqrt(patches) * processor.patch_size
        squash = True
    else:
        shortest_edge = processor.size.get("shortest_edge")
        size = resize = shortest_edge or processor.size["height"]
        squash = shortest_edge is None
        if getattr(processor, "crop_pct", None) and shortest_edge:
            squash = size >= _CONVNEXT_SQUASHES_FROM
            resize = size if squash else int(size / processor.crop_pct)
        elif getattr(processor, "do_center_crop", False):
            size = processor.crop_size["height"]
    normalises = getattr(processor, "do_normalize", False)
    return Preprocessing(
        size=size,
        resize=resize,
        squash=squash,
        interpolation=Image.Resampling(processor.resample).name.lower(),
        mean=tuple(processor.image_mean) if normalises else (0.0, 0.0, 0.0),
        std=tuple(processor.image_std) if normalises else (1.0, 1.0, 1.0),
    )


def _with_its_colours(stated: Preprocessing, processor: Any) -> tuple[Preprocessing, bool]:
    """Measure the processor's mean and deviation on plain colours, and whether blue comes first."""

    def value_of(colour: str) -> Tensor:
        output = _process(processor, Image.new("RGB", (stated.resize,) * 2, colour))
        return output[:, output.shape[1] // 2, output.shape[2] // 2].double()

    black, white, red = map(value_of, ("black", "white", "red"))
    bgr = bool((red - black).abs().argmax() == 2)
    std = 1 / (white - black)
    measured = torch.stack([-black * std, std]).numpy()[:, :: -1 if bgr else 1]
    if np.allclose(measured, [stated.mean, stated.std], atol=1e-4):
        return stated, bgr
    # Rounded, so that every machine finds the same fingerprint. Adding 0 turns -0 into 0.
    mean, deviation = (tuple(float(f"{x:.5g}") + 0 for x in row) for row in measured)
    return replace(stated, mean=mean, std=deviation), bgr


def _with_its_crop(stated: Preprocessing, bgr: bool, processor: Any) -> Preprocessing:
    """Return the framing under which an image of ramps comes out as it does from the processor."""
    probe = _ramps(3 * stated.resize, 2 * stated.resize)
    theirs = _process(processor, probe)
    if theirs.shape[1:] != (stated.size, stated.size):  # It keeps an image's shape, and we cannot.
        probe = _ramps(stated.resize, stated.resize)
        theirs = _process(processor, probe)
    pixels = stated.to_pixels(theirs.flip(0) if bgr else theirs)

    # LeViT's and PoolFormer's enlarge the image by more than they state.
    share = getattr(processor, "crop_pct", None) or _USUAL_CROP
    for candidate in (stated, replace(stated, resize=int(stated.resize / share))):
        (ours,) = as_pixels([candidate.frame(probe)], pixels.device)
        if ours.shape == pixels.shape and _is_rounding(ours - pixels, 1 / candidate.resize):
            return candidate
    raise WrongEncoderError(
        f"The model's {type(processor).__name__} prepares images in a way that fedsight cannot "
        f"repeat. {USE_A_FACTORY}"
    )


def _is_rounding(difference: Tensor, step: float) -> bool:
    """Allow for a grey level, and for a corner or a side that is one pixel, or `step`, off."""
    shift = difference.mean(dim=(1, 2), keepdim=True)
    stretch = (difference - shift).abs().mean(dim=(1, 2))
    return bool(shift.abs().max() < 1 / 255 + step and stretch.max() < 1 / 255 + step / 4)


def _ramps(width: int, height: int) -> Image.Image:
    """Return an image in which red tells the column, and green the row."""
    red, green = np.meshgrid(np.linspace(0, 255, width), np.linspace(0, 255, height))
    return Image.fromarray(np.dstack([red, green, np.full_like(red, 64)]).round().astype(np.uint8))


def _process(processor: Any, image: Image.Image) -> Tensor:
    """Return the (3, h, w) input that the processor makes, with NaFlex's patches put together."""
    inputs: Mapping[str, Tensor] = processor(image, return_tensors="pt")
    values = inputs["pixel_values"][0].float()
    if "spatial_shapes" not in inputs:
        return values
    rows, columns = inputs["spatial_shapes"][0].tolist()
    patch = processor.patch_size
    grid = values[: rows * columns].view(rows, columns, patch, patch, 3)
    return grid.permute(4, 0, 2, 1, 3).reshape(3, rows * patch, columns * patch)
