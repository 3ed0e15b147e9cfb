"""sent.jsonl: a line for each message that leaves a site."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord

from fedsight import protocol

FILE_NAME = "sent.jsonl"
FORMAT_VERSION = 1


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
