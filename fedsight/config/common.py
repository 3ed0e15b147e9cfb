"""The settings that every method has: the data, the sites, the machine and the run folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)

from fedsight.config.fields import AbsolutePath, CommaSeparated, Group, key_of
from fedsight.config.registry import METHODS
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.core.locations import absolute
from fedsight.core.names import identity
from fedsight.evaluation.figures import Target

if TYPE_CHECKING:
    from fedsight.evaluation.task import Task

Device = Literal["auto", "cpu", "cuda", "mps"]
Layout = Literal["auto", "classes", "sites"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
if TYPE_CHECKING:  # A type checker cannot read a Literal that is computed.
    MethodName = str
else:
    MethodName = Literal[tuple(METHODS)]

DEFAULT_SITES = 10
NO_COLUMN = "none"

# Flower keeps a message for no longer.
_TWELVE_HOURS = 43_200


def named_source(data: Path) -> tuple[str, str] | None:
    """Return the library and the name in a `--data` such as torchvision:mnist, if it is one."""
    library, colon, name = str(data).partition(":")
    return (library, name) if colon and library in ("torchvision", "hf") else None


def _pin(data: Path) -> Path:
    """Make a path absolute, also after hf:, since Flower would look for it in another folder."""
    source = named_source(data)
    if source is None:
        return absolute(data)
    library, name = source
    is_path = name.startswith((".", "~")) or name.endswith(".parquet") or Path(name).exists()
    return Path(f"hf:{absolute(Path(name))}") if library == "hf" and name and is_path else data


def _known_encoding(name: str) -> str:
    try:
        "text".encode(name)
    except (LookupError, ValueError):
        raise ValueError("name an encoding such as utf-8, cp1250, cp1251 or gbk") from None
    return name


def _as_pairs(value: Any) -> list[tuple[str, str]]:
    """Read "old=new,old=new", a list of such changes, or a TOML table."""
    if isinstance(value, dict):
        pairs = list(value.items())
    else:
        changes = value if isinstance(value, list) else str(value).split(",")
        pairs = [str(text).rpartition("=")[::2] for text in changes if str(text).strip()]
    if not all(isinstance(name, str) and name.strip() for pair in pairs for name in pair):
        raise ValueError(
            "give each class a new name, as in benign=harmless,normal=harmless. A name with a "
            "comma can be renamed in a file of sources"
        )
    return [(old.strip(), new.strip()) for old, new in pairs]


_Renames = Annotated[
    tuple[tuple[str, str], ...],
    BeforeValidator(_as_pairs),
    PlainSerializer(lambda pairs: [f"{old}={new}" for old, new in pairs]),
]


class ClassSettings(BaseModel):
    """Changes to the data's classes. These are settings of a run, and keys of a site's file."""

    model_config = ConfigDict(frozen=True, alias_generator=key_of, use_attribute_docstrings=True)

    rename_classes: _Renames | None = None
    """New names for classes, as OLD=NEW,OLD=NEW. Classes that get the same name are merged."""
    drop_classes: Annotated[tuple[str, ...], CommaSeparated] | None = None
    """Classes to leave out with their images, separated by commas."""

    @model_validator(mode="after")
    def _refuse_two_changes_of_one_class(self) -> Self:
        names = [old for old, _ in self.rename_classes or ()] + list(self.drop_classes or ())
        for position, name in enumerate(names):
            if identity(name) in map(identity, names[:position]):
                raise ValueError(f'The class "{name}" is renamed or dropped twice. Name it once')
        return self

    @property
    def changed_classes(self) -> dict[str, str]:
        """The classes that are renamed or dropped, each with the setting that names it."""
        renamed = {old: "rename_classes" for old, _ in self.rename_classes or ()}
        return renamed | dict.fromkeys(self.drop_classes or (), "drop_classes")

    def option(self, name: str) -> str:
        """Return what a message calls one of these settings."""
        return f"--{key_of(name)}"


class ManifestSettings(ClassSettings):
    """How a manifest is read. These too are settings of a run, and keys of a site's file."""

    path_column: str | None = None
    """The manifest's column of image files. Unset: the one with a recognised title."""
    label_column: str | None = None
    """The manifest's column of classes. Unset: the one with a recognised title."""
    site_column: str | None = None
    """The manifest's column of sites, or none. Unset: the one with a recognised title."""
    group_column: str | None = None
    """The manifest's column of patients or other groups, or none. Unset: a column or the paths."""
    split_column: str | None = None
    """The manifest's column of train, val and test, or none. Unset: a recognised one."""
    image_root: AbsolutePath | None = None
    """The folder at which the manifest's paths start. Unset: the manifest's, or one near it."""
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
    """The encoding of a text manifest, such as cp1250 or gbk. Unset: detected."""


class _SourceSettings(Group):
    data: Annotated[Path, AfterValidator(_pin)]
    """A folder of images, a manifest, a TOML file of several, torchvision:NAME or hf:NAME."""
    layout: Layout = "auto"
    """Whether the top folders are classes or sites. auto tells from their names and contents."""


# The settings that say how `data` is read fit only that data, but the changes to its classes hold
# at every site.
CLASS_SETTINGS = tuple(ClassSettings.model_fields)
MANIFEST_SETTINGS = tuple(n for n in ManifestSettings.model_fields if n not in CLASS_SETTINGS)
READING_SETTINGS = ("layout", *MANIFEST_SETTINGS)


def _attainable(share: float) -> float:
    if not 0 < share < 1:
        raise ValueError("give a share above 0 and below 1, such as 0.9 for 90%")
    return share


_Target = Annotated[float, AfterValidator(_attainable)]


class CommonSettings(ManifestSettings, _SourceSettings):
    """Every method."""

    method: MethodName = "ga"
    """ga wraps the base in Generalization Adjustment, plain runs it alone, and fedq is FedQ."""
    holdout: str | None = None
    """A site that takes no part, and whose images are the test set."""
    sites: int | None = Field(None, ge=2, le=10_000)
    """Partition the images among this many sites. Unset: the data's own, or 10 if it has none."""
    alpha: float = Field(0.5, gt=0)
    """Dirichlet concentration of that partition. Lower gives each site fewer classes."""
    test_fraction: float = Field(0.2, gt=0, lt=1)
    """Share of the images kept for the test when no site is held out and the data brings none."""
    validation_fraction: float = Field(0.15, gt=0, lt=1)
    """Share of each site's images that is kept for validation. Under fedq, only with --positive."""
    split_from: AbsolutePath | None = None
    """An earlier run whose split is kept, so that the two models can be compared."""
    split_by: Literal["content", "order"] = "content"
    """What the split follows from. order is for resuming runs that were stored before 0.3."""
    positive: str | None = None
    """The class to detect. The model then answers it wherever its confidence passes a threshold."""
    specificity: _Target | None = None
    """Set that threshold on validation images to this specificity, such as 0.9. Unset: at 0.5."""
    sensitivity: _Target | None = None
    """Set it to this sensitivity instead."""
    skip_unreadable: bool = False
    """Leave out the images that cannot be read, and count them, instead of stopping."""
    image_size: int | None = Field(None, ge=16, le=4096)
    """Side of the model's input in pixels. Unset: the size that each model was trained at."""
    whole_image: bool = True
    """Squeeze each whole image into the model's input. Without this, its centre is cut out."""
    scale_by: Literal["source", "image"] = "source"
    """Bring 16-bit images to 8 bits on one scale for each source, or on one for each image."""
    device: Device = "auto"
    """Where sites compute. auto is CUDA or Apple's MPS where there is one, and else the CPU."""
    precision: Precision = "auto"
    """The encoder's arithmetic. auto is bf16 or fp16 at a site whose device has it, else fp32."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seed of the splits and of training."""
    out: AbsolutePath | None = None
    """The run folder. Unset: a new folder under runs/."""
    overwrite: bool = False
    """Replace the run that the run folder already holds."""
    resume: bool = False
    """Go on from the last round that the run in --out finished, with its settings, or begin."""

    @model_validator(mode="after")
    def _require_one_target_and_its_class(self) -> Self:
        if self.specificity and self.sensitivity:
            raise ValueError(
                "One threshold cannot be set to both --specificity and --sensitivity. "
                "Give the one that matters more, and the report will show the other."
            )
        if (self.specificity or self.sensitivity) and self.positive is None:
            rate = "specificity" if self.specificity else "sensitivity"
            raise ValueError(f"--{rate} needs the class to detect. Name it with --positive.")
        return self

    def task_for(self, classes: Sequence[str]) -> "Task":
        """Return what the model is to tell about images of these classes."""
        from fedsight.evaluation.task import Task  # It loads SciPy, which --help does not need.

        return Task.of(classes, self.positive, self.specificity, self.sensitivity)

    def target_among(self, classes: Sequence[str]) -> Target | None:
        """Return what the threshold is to achieve, if the run has a positive class."""
        if self.positive is None:
            return None
        for label, name in enumerate(classes):
            if identity(name) == identity(self.positive):
                return Target(name, label, len(classes), self.specificity, self.sensitivity)
        raise InputError(
            f'There is no class "{self.positive}".{did_you_mean(self.positive, classes)} '
            f"Set --positive to one of: {listed(classes)}."
        )

    @property
    def one_shot(self) -> bool:
        """Whether each site keeps its own frozen encoder and sends one summary, as under FedQ."""
        return METHODS[self.method].one_shot

    @property
    def uses_ga(self) -> bool:
        """Whether GA weights the sites."""
        return METHODS[self.method].uses_ga


def _in_order(names: tuple[str, ...]) -> tuple[str, ...]:
    """Sort as the classes of a folder are sorted, so that a label means the same either way."""
    if len(set(map(identity, names))) < max(len(names), 2):
        raise ValueError("name two classes or more, each once")
    return tuple(sorted(names, key=identity))


class SiteSettings(Group):
    """Sites and their faults."""

    classes: Annotated[tuple[str, ...], CommaSeparated, AfterValidator(_in_order)] | None = None
    """The class list, separated by commas. Unset: the data's, on which partner sites must agree."""
    secure_aggregation: bool = False
    """Mask what the sites send, so the server sees only totals. Unset: at real sites, if it can."""
    min_class_images: int = Field(1, ge=1)
    """A site withholds each class with fewer training images. Unset: 5 at real sites, else 1."""
    quorum: int | None = Field(None, ge=1)
    """Go on without sites that fail, while this many training sites answer. Unset: all must."""
    round_timeout: int = Field(_TWELVE_HOURS, ge=1, le=_TWELVE_HOURS)
    """Seconds after which a site that has not answered counts as failed."""
    site_wait: int = Field(120, ge=0)
    """Seconds to wait for partner sites to connect: at the start, and when too few are left."""

    @property
    def expects_faults(self) -> bool:
        """Whether the run must outlive a site that crashes, or give up on one that hangs."""
        return self.quorum is not None or self.round_timeout < _TWELVE_HOURS
