"""The messages and records that cross the wire between the server and the sites.

A run at partner sites exchanges these in order. A simulation sends no `PREPARE_RUN` or
`DELIVER_MODEL`, and its sites answer the first query with an `Introduction`.

=============  ===============================  =========================================
Message        The server sends                 The site replies with
=============  ===============================  =========================================
query          nothing                          `Profile`
PREPARE_RUN    `SiteAssignment` and files       `Readiness`
train          `TrainRequest` and the model     `TrainReport` and its model or sums
               or FedQ's `SummaryRequest`       or its summary
ASK_SUMS       the model                        the sums of its features
ADD_MASKED     `SumRequest`, in four stages     its keys, its shares or its masked vector
evaluate       the models that may be kept      the counts that calibrate each
evaluate       the model and its `RULE`         its scores, twice if a class is positive
evaluate       the same, and the `SUBGROUPS`    its counts by subgroup
ASK_REVIEW     the model and the pooled sums    its figures for the report
DELIVER_MODEL  the site's copy of the run       nothing
=============  ===============================  =========================================

Under secure aggregation, a site's replies hold no model, no sums and no counts by class, and
`ADD_MASKED` follows them. Under `--tune auto`, a trial comes first and ends with `ASK_FORECAST`.
"""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from io import BytesIO
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, FiniteFloat, PlainSerializer

from fedsight.algorithms.fedq.options import Readout
from fedsight.algorithms.fedq.summary import Contribution
from fedsight.config import key_of
from fedsight.config.defaults import Candidate
from fedsight.core.array_file import bytes_of
from fedsight.evaluation.subgroups import Division

# Names of the records in a message. The first three are those of Flower's own strategies.
ARRAYS = "arrays"
CONFIG = "config"
METRICS = "metrics"
SITE = "site"
SUMMARY_INFO = "terms"
CORRECTION = "correction"
SUMS = "sums"
STATISTICS = "statistics"
TYPICAL = "typical"
FORECAST = "forecast"
REVIEW = "review"
RULE = "rule"
SUBGROUPS = "subgroups"
RECIPE = "recipe"
HEADER = "summons"  # Every release finds the other side's version under this name.
ASSIGNMENT = "assignment"
FILES = "files"
# The models in the evaluation that ends the rounds. FedQ's is in `ARRAYS`.
LAST, OTHER = "last", "other"
# A record with this prefix is the site's own. A partner takes it out of its reply and keeps it, and
# a simulation stores it in private/.
_OWN = "own-"
OWN_HEAD, OWN_SCORES = f"{_OWN}head", f"{_OWN}scores"

# Keys inside them.
SITE_NAME = "name"
SERVER_ROUND = "server-round"
NUM_EXAMPLES = "num-examples"
LOCAL_STEPS = "local-steps"
CLASS_COUNTS = "class-counts"
LOSS_BEFORE = "loss-before"
LOSS_AFTER = "loss-after"
GAP_ERROR = "gap-error"

# Message types beyond Flower's plain query, train and evaluate. Each is CATEGORY.ACTION.
PREPARE, DELIVER, MASKED = "prepare", "deliver", "masked"
PREPARE_RUN = f"{MessageType.QUERY}.{PREPARE}"
ASK_SUMS = f"{MessageType.QUERY}.{SUMS}"
ADD_MASKED = f"{MessageType.TRAIN}.{MASKED}"
ASK_FORECAST = f"{MessageType.EVALUATE}.{FORECAST}"
ASK_REVIEW = f"{MessageType.EVALUATE}.{REVIEW}"
DELIVER_MODEL = f"{MessageType.QUERY}.{DELIVER}"

# Codes of error replies, clear of Flower's own. An error's reason is fit to show to the user.
BAD_INPUT = 1002
SITE_FAILED = 1001
# The site's administrator has yet to decide. The server sends the message again, and waits.
AWAITS_APPROVAL = 1003
NOT_APPROVED_IN_TIME = "its administrator did not approve the run within --round-timeout."


def site_name(reply: Message) -> str:
    """Return the name that a reply gives for its site, or else one made from its node id."""
    if reply.has_content() and SITE_NAME in reply.content.config_records.get(SITE, {}):
        return str(reply.content.config_records[SITE][SITE_NAME])
    return f"node {reply.metadata.src_node_id}"


def signed(content: RecordDict, name: str) -> RecordDict:
    """Return a reply's records, with the name of its site."""
    return RecordDict({**content, SITE: ConfigRecord({SITE_NAME: name})})


def without_own(content: RecordDict) -> RecordDict:
    """Return the records of a reply that may leave a site."""
    return RecordDict({name: r for name, r in content.items() if not name.startswith(_OWN)})


def count_bytes(content: RecordDict) -> int:
    """Return the size of a message's records, keys and array headers included."""
    records = dict(content.items())
    for name, record in content.config_records.items():  # Flower's count fails on an empty value.
        records[name] = ConfigRecord({key: v for key, v in record.items() if v not in ([], "")})
    return sum(len(name) + record.count_bytes() for name, record in records.items())


def own_test_logits(model: str, logits: NDArray[Any]) -> dict[str, ArrayRecord]:
    """Return the record with a model's logits for the site's test images."""
    return {f"{_OWN}{model}": to_record({"logits": logits})}


def read_test_logits(reply: RecordDict, model: str) -> NDArray[Any]:
    """Undo `own_test_logits`."""
    return reply.array_records[f"{_OWN}{model}"]["logits"].numpy()


_ENCODING = Array(np.empty(0)).stype


def to_record(
    arrays: Mapping[str, NDArray[Any]] | Iterable[tuple[str, NDArray[Any]]],
) -> ArrayRecord:
    """Pack named arrays, keeping their dtypes and shapes. Pairs are packed as they come."""
    pairs = arrays.items() if isinstance(arrays, Mapping) else arrays
    return ArrayRecord({name: _packed(np.asarray(a, order="C")) for name, a in pairs})


def _packed(array: NDArray[Any]) -> Array:
    """Return `Array(array)`, which would copy the values twice into a buffer that keeps growing."""
    header = BytesIO()
    np.lib.format.write_array_header_1_0(header, np.lib.format.header_data_from_array_1_0(array))
    data = b"".join((header.getvalue(), bytes_of(array)))
    return Array(str(array.dtype), array.shape, _ENCODING, data)


def from_record(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    """Unpack named arrays."""
    return {name: array.numpy() for name, array in record.items()}


def views_of(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    """Return what `to_record` packed, read-only and without a copy. It trusts the labels."""

    def view(array: Array) -> NDArray[Any]:
        start = len(array.data) - math.prod(array.shape) * np.dtype(array.dtype).itemsize
        return np.frombuffer(array.data, array.dtype, offset=start).reshape(array.shape)

    return {name: view(array) for name, array in record.items()}


def take_arrays(record: ArrayRecord) -> dict[str, NDArray[Any]]:
    """Return `views_of` a record, and empty it, so that the arrays are freed with their views.

    Flower's `array_records` leaves each record in a cycle, which only the garbage collector breaks.
    """
    views = views_of(record)
    record.clear()
    return views


def is_finite(record: ArrayRecord) -> bool:
    """Tell whether no array holds NaN or an infinity."""
    return all(np.isfinite(array.numpy()).all() for array in record.values())


def restore_dtypes(aggregated: ArrayRecord, original: ArrayRecord) -> ArrayRecord:
    """Give averaged arrays their former dtypes.

    Flower's averaging turns integers, such as BatchNorm's batch counter, into float64.
    """
    restored = ArrayRecord(dict(aggregated))
    for name, array in aggregated.items():
        if name in original and array.dtype != original[name].dtype:
            dtype, values = np.dtype(original[name].dtype), array.numpy()
            values = values if dtype.kind in "fc" else values.round()
            restored.update(to_record({name: values.astype(dtype)}))
    return restored


def pack_files(files: Mapping[str, bytes]) -> ArrayRecord:
    """Return a record of files by their relative paths."""
    return to_record({name: np.frombuffer(data, np.uint8) for name, data in files.items()})


def unpack_files(record: ArrayRecord) -> dict[str, bytes]:
    """Undo `pack_files`."""
    return {name: array.tobytes() for name, array in from_record(record).items()}


def pack_contribution(contribution: Contribution) -> RecordDict:
    """Return the records of a FedQ summary."""
    info = ConfigRecord({"classes": contribution.classes_id, "anchors": contribution.anchors_id})
    if contribution.is_noised:
        info["noise-scale"] = contribution.noise_scale
    return RecordDict({ARRAYS: to_record(contribution.arrays), SUMMARY_INFO: info})


def unpack_contribution(content: RecordDict) -> Contribution:
    """Read a FedQ summary. What is missing comes back empty, for the server's check to refuse."""
    info = content.config_records.get(SUMMARY_INFO, ConfigRecord())
    noise_scale = info.get("noise-scale")
    return Contribution(
        classes_id=str(info.get("classes", "")),
        anchors_id=str(info.get("anchors", "")),
        arrays=from_record(content.array_records.get(ARRAYS, ArrayRecord())),
        noise_scale=noise_scale if isinstance(noise_scale, float) else 0.0,
    )


class Record(BaseModel):
    """Typed access to the scalars of one Flower record."""

    model_config = ConfigDict(frozen=True, alias_generator=key_of, populate_by_name=True)
    record_type: ClassVar[type[MetricRecord] | type[ConfigRecord]] = MetricRecord

    def pack(self) -> MetricRecord | ConfigRecord:
        """Return the Flower record."""
        return self.record_type(self.model_dump(by_alias=True, exclude_none=True))

    @classmethod
    def unpack(cls, record: Mapping[str, object]) -> Self:
        """Read a Flower record."""
        return cls.model_validate(dict(record))


class Introduction(Record):
    """What a site says of itself before round 1. Under differential privacy it gives no counts."""

    record_type = ConfigRecord

    device: str
    precision: str
    kernels: str = "plain"
    encoder: str
    trains: bool
    sends_sums: bool = False
    has_findings: Literal[True] | None = None
    train_images: int | None = None
    validation_images: int | None = None
    test_images: int | None = None

    @property
    def images_id(self) -> str:
        """A short hash that changes with the images that the site trains on."""
        known = self.model_dump_json(include={"data_id", "train_images"})
        return hashlib.sha256(known.encode()).hexdigest()[:8]


class SummaryRequest(Record):
    """What FedQ's server asks of each site."""

    record_type = ConfigRecord

    rank: int
    readout: Readout


class OwnHeadRequest(Record):
    """What a FedQ site must know to choose its own head, and to score it.

    Attributes
    ----------
    in_model
        The site's summary is part of the model, as it is unless the site is an outlier.
    has_own_test
        Its test images are its own, and not a held-out site's or a common pool's.
    """

    record_type = ConfigRecord

    in_model: bool
    has_own_test: bool


class RecipeInUse(Record):
    """Which candidate of `--tune auto` a message is about, since the run config cannot say."""

    record_type = ConfigRecord

    candidate: Candidate
    is_trial: bool = False

    @classmethod
    def of(cls, request: RecordDict) -> Self | None:
        """Return the one that came with a message, if any did."""
        return cls.unpack(request[RECIPE]) if RECIPE in request else None


# In a round of `refit` a site validates on no more images, so that the round's time is bounded.
MOST_ROUND_VALIDATION = 64


class TrainRequest(Record):
    """What the server asks of a site in a round of `ga` or `plain`."""

    record_type = ConfigRecord

    server_round: int = 0
    head_only: bool = False
    measure_gap: bool = False
    send_sums: bool = False


class SumsRequest(Record):
    """Asks for the sums of altered views too, with which a tuned model's head is fitted again."""

    record_type = ConfigRecord

    with_views: bool = False


# A site with less than this part of another's weight hardly hides that one's update in a sum.
LEAST_WEIGHT_RATIO = 0.05

Summand = Literal["update", "means", "covariance", "counts"]


class SumRequest(Record):
    """What the sites add up under masks, and each one's name, `images_id` and weight.

    `party` counts them from 1, and those `present` have not dropped out.
    """

    record_type = ConfigRecord

    of: Summand
    party: int = Field(ge=1)
    present: list[int]
    sites: list[str]
    images: list[str]
    weights: list[Annotated[float, Field(ge=0, le=1)]]

    @property
    def own_weight(self) -> float:
        """The weight of the site that gets this request."""
        return self.weights[self.party - 1]


class ForecastRequest(Record):
    """A site's share in the pooled sums, which is 0 if it sent none, and their concentration."""

    record_type = ConfigRecord

    share: float = Field(ge=0, lt=1)
    concentration: float = Field(gt=0, lt=1)


class ForecastReport(Record):
    """A site's `Task.balanced_score` under the head that the other sites' sums give."""

    score: float = Field(ge=0, le=1)


class ValidationReport(Record):
    """A model's scores on a site's validation images; by class only if the run selects by that."""

    validation_loss: float
    validation_images: int
    validation_correct: int | float  # See `Task.count_correct`.
    validation_images_by_class: list[int] | None = None
    validation_correct_by_class: list[int] | None = None


class TrainReport(ValidationReport):
    """A round of training, and the validation of the model that the round began with."""

    num_examples: int
    local_steps: int
    train_loss: float
    loss_before: float | None = None
    loss_after: float | None = None
    gap_error: float | None = None
    class_counts: list[int] | None = None


class CandidateReport(ValidationReport):
    """A site's scores for one of the models that the run may keep."""

    test_images: int
    test_correct: int | float


class MessageHeader(Record):
    """Goes with every message to a partner: its name, the server's version and the time limit.

    `step` names the part of the run for the site's administrator, such as "round 3 of 5".
    """

    record_type = ConfigRecord

    name: str
    version: str
    step: str
    seconds: float


class Profile(Record):
    """A partner's answer to the first query. Under differential privacy it names no classes.

    `changed_classes` are those that it would have named, had the run not renamed or dropped them.
    """

    record_type = ConfigRecord

    version: str
    device: str
    evaluation_only: bool
    classes: list[str] | None = None
    changed_classes: list[str] = []
    has_findings: bool = False


class SiteAssignment(Record):
    """A site's part in a run. It goes with every later message, since a site keeps no state.

    Attributes
    ----------
    keeps_test
        No site is held out, so this one sets a test split aside.
    encoder_index
        Which of the run's encoders the site takes, unless it has its own.
    files_id
        The hash of the files that the server sends: FedQ's anchors, or a model's weights.
    fingerprint
        The fingerprint of the encoder, if all sites must have the same one.
    data_id
        The hash of the site's images when the run began.
    split_from
        The id of an earlier run, or else its model's hash. The site's copy of it has its split.
    scale_ends
        The black, the white and the least spread of each of the run's scales for deep images.
    """

    record_type = ConfigRecord

    classes: list[str]
    trains: bool
    keeps_test: bool
    encoder_index: int
    files_id: str | None = None
    fingerprint: str | None = None
    data_id: str | None = None
    split_from: str | None = None
    scale_ends: list[FiniteFloat] | None = None

    @property
    def scales(self) -> tuple[tuple[float, float, float], ...]:
        """The numbers in threes, which a record cannot hold."""
        ends = self.scale_ends or []
        return tuple(zip(ends[::3], ends[1::3], ends[2::3], strict=False))


# How each column is divided. It travels as JSON, since a record cannot nest.
_Divisions = Annotated[
    dict[str, Division],
    BeforeValidator(lambda sent: json.loads(sent) if isinstance(sent, str) else sent),
    PlainSerializer(lambda columns: json.dumps(columns, default=dict)),
]


class SubgroupRequest(Record):
    """Asks a partner for its counts in the subgroups that the sites have agreed on."""

    record_type = ConfigRecord

    subgroups: _Divisions


class Readiness(Introduction):
    """A partner's confirmation that it has read its images and loaded its encoder.

    If it has test images, it proposes the `subgroups` of the columns that the run names.
    """

    data_id: str | None = None
    skipped_images: int = 0
    test_copies: int = 0
    subgroups: _Divisions | None = None
    # The black, the white and the least spread of its deep images, in round numbers.
    scale: list[FiniteFloat] | None = Field(None, min_length=3, max_length=3)

    @property
    def counts(self) -> tuple[int | None, ...]:
        """The sizes of the splits."""
        return self.train_images, self.validation_images, self.test_images
