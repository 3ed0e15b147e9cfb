"""The records that only a deployment needs, where server and sites share no files."""

from collections.abc import Mapping

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord

from fedsight import protocol
from fedsight.protocol import Introduction, Record

# Actions of query messages, after the roll call: to get ready for the run, and to keep its model.
PREPARE = "prepare"
DELIVER = "deliver"

# Names of records.
SUMMONS = "summons"
BRIEF = "brief"
FILES = "files"

# The key of a delivered run's name.
RUN_NAME = "run-name"


class Summons(Record):
    """Goes with every message: whom the server takes the node for, and how long it will wait."""

    record_type = ConfigRecord

    name: str
    version: str
    seconds: float


class Profile(Record):
    """A site's answer to the roll call. Under differential privacy it names no classes."""

    record_type = ConfigRecord

    version: str
    device: str
    evaluation_only: bool
    classes: list[str] | None = None


class Brief(Record):
    """A site's part in a run. It goes with every later message, since a site keeps no state.

    Attributes
    ----------
    keeps_test
        No site is held out, so this one sets a test split aside.
    turn
        Which of the run's encoders the site takes, unless it has its own.
    parcel_id
        The hash of the files that the server sends: FedQ's anchors, or a model's weights.
    fingerprint
        That of the encoder which all sites must have, if they must.
    data_id
        The hash of the site's images when the run began.
    """

    record_type = ConfigRecord

    classes: list[str]
    trains: bool
    keeps_test: bool
    turn: int
    parcel_id: str | None = None
    fingerprint: str | None = None
    data_id: str | None = None


class Readiness(Introduction):
    """A site's word that it has read its images, checked the parcel and loaded its encoder."""

    data_id: str | None = None
    skipped_images: int = 0
    test_copies: int = 0

    @property
    def counts(self) -> tuple[int | None, ...]:
        """The sizes of the splits."""
        return self.train_images, self.validation_images, self.test_images


def pack_files(files: Mapping[str, bytes]) -> ArrayRecord:
    """Return a record of files by their relative paths."""
    return protocol.to_record({name: np.frombuffer(data, np.uint8) for name, data in files.items()})


def unpack_files(record: ArrayRecord) -> dict[str, bytes]:
    """Undo `pack_files`."""
    return {name: array.tobytes() for name, array in protocol.from_record(record).items()}
