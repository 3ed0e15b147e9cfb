"""The declaration of each setting: its type, its range, its fixed default and its help text."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    model_validator,
)

from fedsight.algorithms.fedq.options import DEFAULT_DELTA, DEFAULT_RANK, DEFAULT_READOUT, Readout
from fedsight.config import defaults
from fedsight.config.registry import BASES, METHODS
from fedsight.core.errors import did_you_mean
from fedsight.core.files import absolute
from fedsight.core.names import composed, identity

MODEL_FILE_SUFFIX = ".toml"

Augmentation = Literal[
    "crop", "flip", "jitter", "greyscale", "rotate", "zoom", "rescale", "stain", "recolour", "tint",
    "blur",
]  # fmt: skip
HeadKind = Literal["scaled", "linear"]
Tuning = Literal["auto", "head", "lora", "full"]
Device = Literal["auto", "cpu", "cuda", "mps"]
Layout = Literal["auto", "classes", "sites"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
if TYPE_CHECKING:  # A type checker cannot read a Literal that is computed.
    MethodName = str
else:
    MethodName = Literal[tuple(METHODS)]

NO_COLUMN = "none"

# Flower keeps a message for no longer.
TWELVE_HOURS = 43_200


def key_of(field_name: str) -> str:
    """Return a setting's run-config key, which is also its flag without the dashes."""
    return field_name.replace("_", "-")


def _split_commas(value: Any) -> Any:
    """Read "a, b" or "none" as a list, since Flower's run config cannot hold one."""
    if not isinstance(value, str):
        return value
    return () if value == "none" else tuple(filter(None, map(str.strip, value.split(","))))


def absolute_if_folder(model_name: str) -> str:
    """Pin a model that is given as a path, which Flower would look for in another folder."""
    is_path = model_name.startswith((".", "~")) or model_name.endswith(MODEL_FILE_SUFFIX)
    return str(absolute(Path(model_name)).resolve()) if is_path else model_name


AbsolutePath = Annotated[Path, AfterValidator(absolute)]
ModelName = Annotated[str, AfterValidator(absolute_if_folder)]
CommaSeparated = BeforeValidator(_split_commas)


class Group(BaseModel):
    """Settings that belong together. A field's docstring is its help text."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        alias_generator=key_of,
        populate_by_name=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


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


def _attainable(share: float) -> float:
    if not 0 < share < 1:
        raise ValueError("give a share above 0 and below 1, such as 0.9 for 90%")
    return share


def _in_order(names: tuple[str, ...]) -> tuple[str, ...]:
    """Sort as the classes of a folder are sorted, so that a label means the same either way."""
    if len(set(map(identity, names))) < max(len(names), 2):
        raise ValueError("name two classes or more, each once")
    return tuple(sorted(names, key=identity))


def _each_once(titles: tuple[str, ...]) -> tuple[str, ...]:
    if len(set(map(identity, titles))) < len(titles):
        raise ValueError("name each column once")
    return titles


def _known_base(name: str) -> str:
    if name not in BASES:
        raise ValueError(f"choose among {', '.join(BASES)}.{did_you_mean(name, BASES)}".rstrip("."))
    return name


_Target = Annotated[float, AfterValidator(_attainable)]
_SiteName = Annotated[str, AfterValidator(composed)]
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
    label_columns: Annotated[tuple[str, ...], CommaSeparated, Field(min_length=1)] | None = None
    """For several findings in an image: their columns of 1 and 0, separated by commas."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """For several findings in one cell of the column of classes: what stands between them."""
    uncertain_as: Literal["unknown", "present", "absent"] | None = None
    """What -1 means in a finding's column. Unset: unknown, as an empty cell is."""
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

    @model_validator(mode="after")
    def _require_one_way_to_read_labels(self) -> Self:
        columns = self.option("label_columns")
        for name in ("label_column", "label_separator"):
            if self.label_columns and getattr(self, name):
                raise ValueError(
                    f"{columns} names a column for each finding, and {self.option(name)} is for "
                    "labels in a single column. Leave one of them out"
                )
        if self.uncertain_as and not self.label_columns:
            raise ValueError(f"{self.option('uncertain_as')} needs {columns}. Set both, or neither")
        return self


class DataSettings(Group):
    """Which images there are."""

    data: Annotated[Path, AfterValidator(_pin)]
    """A folder of images, a manifest, a TOML file of several, torchvision:NAME or hf:NAME."""
    layout: Layout = "auto"
    """Whether the top folders are classes or sites. auto tells from their names and contents."""
    skip_unreadable: bool = False
    """Leave out the images that cannot be read, and count them, instead of stopping."""


class RunSettings(Group):
    """The method, and where the run is written."""

    method: MethodName = "ga"
    """ga wraps the base in Generalization Adjustment, plain runs it alone, and fedq is FedQ."""
    seed: int = Field(0, ge=0, lt=2**63)
    """Seed of the splits and of training."""
    out: AbsolutePath | None = None
    """The run folder. Unset: a new folder under runs/."""
    overwrite: bool = False
    """Replace the run that the run folder already holds."""
    resume: bool = False
    """Go on from the last round that the run in --out finished, with its settings, or begin."""


class SplitSettings(Group):
    """How the images are divided among sites and splits."""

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
    """No flag sets this. It is order only in a resumed run that was stored with that split."""


class ThresholdSettings(Group):
    """The threshold for one class."""

    positive: str | None = None
    """The class to detect. The model then answers it wherever its confidence passes a threshold."""
    specificity: _Target | None = None
    """Set that threshold, or each finding's, on validation images to a specificity such as 0.9."""
    sensitivity: _Target | None = None
    """Set it to this sensitivity instead."""


class SubgroupSettings(Group):
    """The parts of the test that get figures of their own."""

    subgroups: Annotated[tuple[str, ...], CommaSeparated, AfterValidator(_each_once)] | None = None
    """Columns of the manifest, such as sex,age. The test is also scored for each value or band."""


class ImageSettings(Group):
    """What an encoder is given."""

    image_size: int | None = Field(None, ge=16, le=4096)
    """The model's input side in pixels. Unset: each model's own, but 112 to refit DINOv2-small."""
    whole_image: bool = True
    """Squeeze each whole image into the model's input. Without this, its centre is cut out."""
    scale_by: Literal["source", "image"] = "source"
    """Bring 16-bit images to 8 bits on one scale for each source, or on one for each image."""
    frames: int = Field(defaults.FRAMES, ge=0, le=64)
    """The most frames that stand for a clip or a volume. 0 reads only still images."""


class MachineSettings(Group):
    """Where and how the sites compute."""

    device: Device = "auto"
    """Where sites compute. auto is CUDA or Apple's MPS where there is one, and else the CPU."""
    precision: Precision = "auto"
    """The encoder's arithmetic. auto is bf16 or fp16 at a site whose device has it, else fp32."""


class ModelSettings(Group):
    """What ga and plain train, and which round they keep."""

    model: ModelName = Field(
        defaults.MODELS["head"],
        description="The pretrained model: timm/NAME, torchvision/NAME, a Hugging Face id, "
        "./FOLDER or FILE.toml. Unset: {head} for a head alone and {lora} to tune, but {full} "
        "to tune in full under another base than refit.".format_map(defaults.MODELS),
    )
    weights: AbsolutePath | None = None
    """A file of weights for that model, to start from in place of its published ones."""
    tune: Tuning = Field(
        "head",
        description="What the sites train: the head alone, LoRA adapters too, or the full model. "
        "auto chooses between head and full by a short trial. Unset: auto, but head in a "
        "benchmark, or if the run names a model, weights, a base, its rounds or which to keep.",
    )
    head: HeadKind = "scaled"
    """The linear head sees features that are scaled to one length, or as they are."""
    base: Annotated[str, AfterValidator(_known_base)] = Field(
        "fedavg",
        description=f"The method that GA wraps, or that runs alone: {', '.join(BASES)}. "
        "Unset: discriminant for a head alone. To tune it is refit, or fedavg if the run "
        "sets epochs, a learning rate, momentum, class weights or which round to keep.",
    )
    proximal_mu: float = Field(0.01, ge=0)
    """How strongly fedprox pulls a site's model towards the global one."""
    rounds: int = Field(defaults.ROUNDS, ge=1)
    """Rounds of training. Unset: 20, or 10 for refit. For discriminant 1, or 5 under open ga."""
    select_by: Literal["accuracy", "balanced-accuracy"] = "accuracy"
    """The validation score that chooses the round to keep."""
    average_rounds: int = Field(1, ge=1)
    """Above 1, keep the mean of this many last rounds' models instead of the best round's."""
    tensorboard: bool = False
    """Also write each round's metrics for TensorBoard, in the run folder."""


class GaSettings(Group):
    """How Generalization Adjustment moves the sites' weights."""

    step_size: float = Field(0.05, ge=0, lt=1)
    """GA's step size d. At 0 the sites keep equal weights."""
    step_decay: bool = True
    """Let GA's step fall linearly over the run."""
    step_damping: bool = True
    """Shorten GA's step as far as the differences between the gaps may be noise."""
    min_weight: float = Field(0, ge=0, lt=1)
    """The least weight that GA leaves a site."""
    max_weight: float = Field(1, gt=0, le=1)
    """The most weight that GA gives a site."""
    gap_images: Literal["validation", "training"] = "validation"
    """Where a site measures its gap. Training images cost two more passes in each round."""


class SgdSettings(Group):
    """Any training by gradient descent."""

    local_epochs: int = Field(1, ge=1)
    """Passes over a site's images in each round."""
    local_steps: int = Field(15, ge=1)
    """A site's steps in each round under refit, however many images it has."""
    batch_size: int = Field(16, ge=1)
    """Images in each step. Unset: 16, or 8 for refit."""
    learning_rate: float | None = Field(
        None,
        gt=0,
        description="The learning rate. Unset: 0.03 for a head alone, 0.001 for LoRA's AdamW, "
        "0.002 of the size of a typical weight to tune in full under refit, and else 0.01.",
    )
    learning_rate_drop: float = Field(0.75, gt=0, le=1)
    """Share of the rounds after which the learning rate falls to a tenth. At 1 it stays."""
    momentum: float = Field(0.9, ge=0, lt=1)
    """SGD's momentum, or AdamW's first beta. It restarts each round."""
    weight_decay: float = Field(5e-4, ge=0)
    """The weight decay of SGD or AdamW. Unset: 0.0005, or 0.01 for refit."""
    class_weighted: bool = False
    """Weight the loss so that each of a site's classes counts alike, however rare."""


class FineTuningSettings(Group):
    """Training the encoder too."""

    augment: Annotated[tuple[Augmentation, ...], CommaSeparated] = Field(
        ("flip",),
        description=f"While fine-tuning: any of {','.join(get_args(Augmentation))}, or none. "
        "Unset: flip, and for refit also rotate,rescale,recolour,blur.",
    )
    head_rounds: int | None = Field(None, ge=0)
    """Before fine-tuning, fit the head by this many rounds of FedAvg. Unset: in closed form."""
    freeze_batchnorm: bool = True
    """Keep the pretrained BatchNorm statistics while fine-tuning."""


class TrainingSettings(FineTuningSettings, SgdSettings, GaSettings, ModelSettings):
    """All that only ga and plain use."""


class QuotientSettings(Group):
    """All that only fedq uses."""

    encoders: Annotated[tuple[ModelName, ...], CommaSeparated] = Field(
        ("timm/resnet50.a1_in1k", "facebook/dinov2-small"), min_length=1
    )
    """Frozen encoders, separated by commas, which the sites take in turn."""
    readout: Readout = DEFAULT_READOUT
    """How an image is classified. Each of none, prototype, moments and transport sends more."""
    rank: int = Field(DEFAULT_RANK, ge=1)
    """Eigenpairs of its class Gram matrix that a site sends."""
    anchors: AbsolutePath | None = None
    """A folder of unlabelled images that all sites share. Unset: set aside from the data."""
    anchor_count: int = Field(256, ge=2)
    """The most anchors to use."""
    keep_sites: Annotated[tuple[_SiteName, ...], CommaSeparated] | None = None
    """Sites, separated by commas, that are never left out as outliers."""
    epsilon: float | None = Field(None, gt=0, le=500)
    """Sites send only noised class sums, with this differential privacy. Needs prototype."""
    delta: float = Field(DEFAULT_DELTA, gt=0, lt=1)
    """The δ that goes with epsilon."""


class SiteSettings(Group):
    """What the sites send, and what happens when one fails."""

    classes: Annotated[tuple[str, ...], CommaSeparated, AfterValidator(_in_order)] | None = None
    """The class list, separated by commas. Unset: the data's, on which partner sites must agree."""
    secure_aggregation: bool = False
    """Mask what the sites send, so the server sees only totals. Unset: at real sites, if it can."""
    min_class_images: int = Field(1, ge=1)
    """A site withholds each class with fewer training images. Unset: 5 at real sites, else 1."""
    quorum: int | None = Field(None, ge=1)
    """Go on without sites that fail, while this many training sites answer. Unset: all must."""
    round_timeout: int = Field(TWELVE_HOURS, ge=1, le=TWELVE_HOURS)
    """Seconds after which a site that has not answered counts as failed."""
    site_wait: int = Field(120, ge=0)
    """Seconds to wait for partner sites to connect: at the start, and when too few are left."""


# The settings that say how `data` is read fit only that data, but the changes to its classes hold
# at every site.
CLASS_SETTINGS = tuple(ClassSettings.model_fields)
MANIFEST_SETTINGS = tuple(n for n in ManifestSettings.model_fields if n not in CLASS_SETTINGS)
READING_SETTINGS = ("layout", *MANIFEST_SETTINGS)
# Every flag of `fedsight run`, under the titles that --help and the manual give them.
GROUPS = {
    "The run": tuple(RunSettings.model_fields),
    "Data": (*DataSettings.model_fields, *CLASS_SETTINGS),
    "Manifests": MANIFEST_SETTINGS,
    "The split": tuple(name for name in SplitSettings.model_fields if name != "split_by"),
    "A threshold": tuple(ThresholdSettings.model_fields),
    "Subgroups": tuple(SubgroupSettings.model_fields),
    "Images": tuple(ImageSettings.model_fields),
    "The machine": tuple(MachineSettings.model_fields),
    "Sites": tuple(SiteSettings.model_fields),
    "The model (ga and plain)": tuple(ModelSettings.model_fields),
    "Generalization Adjustment": tuple(GaSettings.model_fields),
    "Gradient descent": tuple(SgdSettings.model_fields),
    "Fine-tuning": tuple(FineTuningSettings.model_fields),
    "FedQ": tuple(QuotientSettings.model_fields),
}
