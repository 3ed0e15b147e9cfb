"""site.toml: what a site decides for itself. A model file holds only its keys for the encoder.

These are the only places where a factory can be named. No setting, message or run folder can name
one, and a site opens only its own file, so the server never chooses what a site imports.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    FiniteFloat,
    PlainSerializer,
    StrictInt,
    ValidationError,
    WrapValidator,
    model_validator,
)

from fedsight.algorithms.fedq.options import DEFAULT_DELTA, DEFAULT_MIN_CLASS_IMAGES, Readout
from fedsight.config import Device, MethodName, key_of
from fedsight.config.groups import MODEL_FILE_SUFFIX, ManifestSettings
from fedsight.core.errors import InputError
from fedsight.core.names import composed
from fedsight.core.text_files import beside, read_toml

FILE_NAME = "site.toml"
FORMAT_VERSION = 1
OWN_MODEL = "the site's own model"
# Models of well-known publishers. Anyone can put a crafted file on the Hub under another name.
KNOWN_MODELS = (
    *("google/siglip-base-patch16-224", "google/siglip2-base-patch16-224"),
    *("facebook/dinov2-small", "facebook/dinov2-base", "google/vit-base-patch16-224"),
    *("timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k", "microsoft/resnet-50"),
)

Pooling = Literal["class", "mean", "class+mean", "class+centre"]

_HINTS = {
    "factory": 'write it as "package.module:function"',
    "format-version": f"this fedsight reads version {FORMAT_VERSION}",
}


def _shaped_as(shape: str) -> WrapValidator:
    """Describe the whole value, whichever of its parts is wrong."""

    def validate(value: Any, usual: Callable[[Any], Any]) -> Any:
        try:
            return usual(value)
        except ValidationError:
            raise ValueError(f"it must be {shape}") from None

    return WrapValidator(validate)


_Text = Annotated[str, Field(min_length=1)]
_Positive = Annotated[FiniteFloat, Field(gt=0)]
_Mean = Annotated[
    tuple[FiniteFloat, FiniteFloat, FiniteFloat],
    _shaped_as("three numbers, for pixels between 0 and 1, such as [0.485, 0.456, 0.406]"),
]
_Deviation = Annotated[
    tuple[_Positive, _Positive, _Positive],
    _shaped_as("three numbers above 0, for pixels between 0 and 1, such as [0.229, 0.224, 0.225]"),
]
_LeastSites = Annotated[
    Annotated[StrictInt, Field(ge=2)] | Literal[False],
    _shaped_as("the least number of sites, such as 3, or false to allow runs without masks"),
]
# A table, kept as sorted pairs so that a choice can be a cache's key.
_Arguments = Annotated[
    tuple[tuple[str, bool | int | float | str | tuple[int | float, ...]], ...],
    BeforeValidator(lambda table: sorted(table.items()) if isinstance(table, dict) else table),
    _shaped_as("a table of numbers, texts or lists of numbers, such as { init_values = 1e-5 }"),
    PlainSerializer(dict),
]


class EncoderOptions(BaseModel):
    """How a model is built and used, where its own files do not say. docs/training.md has more."""

    model_config = ConfigDict(frozen=True, extra="forbid", alias_generator=key_of)

    arguments: _Arguments | None = None
    mean: _Mean | None = None
    std: _Deviation | None = None
    pooling: Pooling | None = None

    @property
    def options(self) -> dict[str, Any]:
        """Those of these four that are set."""
        return {key: value for key in EncoderOptions.model_fields if (value := getattr(self, key))}


class _EncoderKeys(EncoderOptions):
    encoder: _Text | None = None
    factory: str | None = Field(None, pattern=r"^[\w.]+:\w+$")
    weights: Path | None = None
    image_size: int | None = Field(None, ge=16, le=4096)


class EncoderChoice(_EncoderKeys):
    """A pretrained `encoder` by name or a `factory` as module:function, and perhaps `weights`."""

    @model_validator(mode="after")
    def _require_one_source(self) -> Self:
        if (self.encoder is None) == (self.factory is None):
            raise ValueError("set exactly one of encoder and factory")
        return self

    @classmethod
    def of(cls, model: str, weights: Path | None) -> "EncoderChoice":
        """Return the model that a run of `ga` or `plain` starts from. Not for a partner site."""
        if not is_model_file(model):
            return cls(encoder=model, weights=weights)
        choice = read_site_file(Path(model), refuse_limits=True)
        return choice.model_copy(update={"weights": weights or choice.weights})

    @property
    def label(self) -> str:
        """What the server is told: a name that any site could load, or that there is none."""
        if self.encoder is None or Path(self.encoder).is_absolute():
            return OWN_MODEL
        return OWN_MODEL if self.weights or self.image_size or self.options else self.encoder


class SiteFile(ManifestSettings, _EncoderKeys):
    """Every key of the file. docs/deployment.md describes them."""

    format_version: Literal[1] = 1
    name: _Text | None = None
    data: Path | None = None
    image_root: Path | None = None  # Unlike the flag, it starts at the file's folder.
    evaluation_only: bool = False
    device: Device = "auto"
    methods: tuple[MethodName, ...] = get_args(MethodName)
    readouts: tuple[Readout, ...] = get_args(Readout)
    models: tuple[str, ...] = KNOWN_MODELS  # Those that a run may have the site download.
    subgroup_columns: tuple[str, ...] | None = None  # Those that --subgroups may name. Unset: any.
    approve_runs: bool = False  # Each run waits for the administrator's approval.
    # Send only under masks, among at least this many sites. Unset: 2, but FedQ is allowed.
    secure_aggregation: _LeastSites | None = None
    min_class_images: int = Field(DEFAULT_MIN_CLASS_IMAGES, ge=1)
    epsilon: float | None = Field(None, gt=0, le=500)
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1)
    epsilon_budget: float | None = Field(None, gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        sources = (self.encoder is not None) + (self.factory is not None)
        if sources > 1 or (not sources and (self.weights or self.image_size or self.options)):
            raise ValueError("set exactly one of encoder and factory")
        if self.epsilon is None:
            if self.epsilon_budget or self.delta != DEFAULT_DELTA:
                raise ValueError("delta and epsilon-budget need epsilon. Set it, or remove them")
        elif self.evaluation_only:
            raise ValueError("set only one of epsilon and evaluation-only: scores are exact")
        elif self.min_class_images > 1 and "min_class_images" in self.model_fields_set:
            raise ValueError("set only one of epsilon and min-class-images, which would break it")
        elif self.budget < self.epsilon:
            raise ValueError("epsilon-budget is the total over all runs. Raise it to epsilon")
        return self

    def option(self, name: str) -> str:
        """Return what a message calls one of the keys."""
        return f"{key_of(name)} in {FILE_NAME}"

    @property
    def budget(self) -> float:
        """The most ε that the site spends over all runs."""
        return self.epsilon_budget or self.epsilon or float("inf")

    @property
    def choice(self) -> EncoderChoice | None:
        """The site's own encoder, if it names one."""
        if self.encoder is None and self.factory is None:
            return None
        keys = self.model_dump(by_alias=True, include=set(_EncoderKeys.model_fields))
        return EncoderChoice(**keys)


class PartnerFile(SiteFile):
    """The file of a deployed site, which must say who it is and where its images are."""

    name: Annotated[_Text, AfterValidator(composed)]
    # An empty path would mean the file's own folder.
    data: Annotated[Path, BeforeValidator(lambda text: text or None)]


_File = TypeVar("_File", bound=SiteFile)


def is_model_file(name: str) -> bool:
    """Tell whether a run's model is a file that describes it."""
    return name.endswith(MODEL_FILE_SUFFIX) and not Path(name).is_dir()


def read_site_file(path: Path, refuse_limits: bool = False) -> EncoderChoice:
    """Read the encoder of a site file. A simulation keeps no limits, so it may not ignore any."""
    file = _read(path, SiteFile)
    others = file.model_fields_set - {"format_version", *_EncoderKeys.model_fields}
    if refuse_limits and others:
        raise InputError(
            f"{path}: {key_of(min(others))} is for a deployed site, and a simulation reads only "
            "the encoder. Remove the line."
        )
    if file.choice is None:
        raise InputError(f"{path}: set exactly one of encoder and factory.")
    return file.choice


def read_partner_file(path: Path) -> PartnerFile:
    """Read the file of a deployed site."""
    return _read(path, PartnerFile)


def _read(path: Path, kind: type[_File]) -> _File:
    """Read a file. Paths in it start at its folder."""
    file = read_toml(path, kind, SiteFile, _HINTS)
    paths = {"data": file.data, "image_root": file.image_root, "weights": file.weights}
    pinned: dict[str, object] = {key: beside(path, value) for key, value in paths.items() if value}
    if file.encoder and file.encoder.startswith((".", "~")):
        pinned["encoder"] = str(beside(path, file.encoder))
    return file.model_copy(update=pinned)
