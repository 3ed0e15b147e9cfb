"""The records of what has left a site: sent.jsonl, and the noised summaries."""

import hashlib
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord

from fedsight import protocol
from fedsight.artifacts.summaries import SUFFIX, SiteSummary, read_summary
from fedsight.errors import RefusalError
from fedsight.outputs import write_whole
from fedsight.quotient.summary import Contribution

FOLDER = "private-summaries"
_ROUNDING = 1e-9

FILE_NAME = "sent.jsonl"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class LedgerEntry:
    """The place of one run's summary. Its file is named EPSILON_QUESTION."""

    path: Path
    epsilon: float

    @classmethod
    def of(cls, home: Path, epsilon: float, *question: object) -> Self:
        """Return the entry for all that decides a summary but its noise."""
        digest = hashlib.sha256(repr(question).encode()).hexdigest()[:32]
        return cls(home / FOLDER / f"{epsilon!r}_{digest}{SUFFIX}", epsilon)

    def require_within(self, budget: float) -> None:
        """Refuse a new summary that would overspend. One that was sent before costs nothing."""
        earlier = self.path.parent.glob(f"[0-9]*_*{SUFFIX}")
        spent = sum(float(path.name.partition("_")[0]) for path in earlier)
        if not self.path.exists() and spent + self.epsilon > budget + _ROUNDING:
            mend = (
                f"Set --epsilon to {budget - spent:g} or less, or ask"
                if spent < budget - _ROUNDING
                else "Ask"
            )
            raise RefusalError(
                f"it has spent ε = {spent:g} of its budget of {budget:g}, and this run needs "
                f"{self.epsilon:g}. {mend} the site to raise its epsilon-budget."
            )

    def once(self, summarise: Callable[[], Contribution]) -> Contribution:
        """Return the summary that was sent before, since new noise on the same sums would leak."""
        if not self.path.exists():
            self.path.parent.mkdir(mode=0o700, exist_ok=True)
            write_whole(self.path, SiteSummary("", "", summarise()).to_bytes())
        return read_summary(self.path).contribution


def log_reply(home: Path, request: Message, reply: Message) -> int:
    """Note a reply before it is sent, and return its size in bytes."""
    entry: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": str(request.metadata.run_id),  # As a number, it is too long for many JSON readers.
        "kind": request.metadata.message_type,
    }
    if reply.has_error():
        size = len((reply.error.reason or "").encode())
        entry |= {"bytes": size, "error": reply.error.reason}
    else:
        size = protocol.count_bytes(reply.content)
        entry |= {"bytes": size, "records": {k: _describe(r) for k, r in reply.content.items()}}
    with open(home / FILE_NAME, "a+b", opener=_for_the_owner) as log:
        # A full disk may have cut the last line short.
        log.seek(max(log.tell() - 1, 0))
        start = b"" if log.read(1) in (b"", b"\n") else b"\n"
        log.write(start + json.dumps(entry, ensure_ascii=False).encode() + b"\n")
    return size


def _describe(record: ArrayRecord | MetricRecord | ConfigRecord) -> dict[str, object]:
    """Give each array's shape and size, and every other value as it is."""
    if isinstance(record, ArrayRecord):
        return {
            name: {"shape": list(array.shape), "dtype": array.dtype, "bytes": len(array.data)}
            for name, array in record.items()
        }
    # JSON has no NaN, which a diverged loss is.
    described: dict[str, object] = json.loads(json.dumps(dict(record)), parse_constant=str)
    return described


def _for_the_owner(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
