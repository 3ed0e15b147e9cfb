"""Answering a message at a partner site: within the time limit, and with every reply logged.

The cause of a failure may name an image, so the server gets only what is safe to tell.
"""

import faulthandler
import json
import logging
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path, PurePosixPath
from typing import Any, NoReturn

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Context,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)

from fedsight.client_app.partner import storage
from fedsight.client_app.partner.approval import (
    ApprovalPendingError,
    ApprovalTimeoutError,
    describe_run,
    require_approval,
    what_is_sent,
)
from fedsight.client_app.partner.limits import settings_within
from fedsight.config import protocol
from fedsight.config.protocol import MessageHeader
from fedsight.config.site_file import FILE_NAME, PartnerFile, read_partner_file
from fedsight.core.errors import InputError, OutOfMemoryError, RefusalError, first_line
from fedsight.core.progress import Outcome
from fedsight.core.terminal import printable
from fedsight.datasets.sources.subgroups import SubgroupError
from fedsight.models.memory import memory_guard

# The key of the node config that holds the path of site.toml.
SITE_FILE_KEY = "site-file"
SENT_LOG = "sent.jsonl"

_SENT_LOG_VERSION = 1
_SECONDS_BEFORE_EXIT = 10
_LONGEST_NAME = 255
_REPLIES = {
    MessageType.QUERY: "its description",
    protocol.PREPARE_RUN: "its confirmation",
    protocol.ADD_MASKED: "public keys or shares of keys",
}
_RECORDS = {
    protocol.MASKED: "masked values",
    protocol.SUMS: "the sums of its features",
    protocol.ARRAYS: "trained weights",
    protocol.SUBGROUPS: "counts by subgroup",
}
_ASK_THE_SITE = "Its administrator sees the cause, which may name a file and so stays there."

logger = logging.getLogger(__name__)


def answer(message: Message, context: Context) -> Message:
    """Return the reply, once the site's log has it."""
    path, run = Path(str(context.node_config[SITE_FILE_KEY])), run_name(context.run_config)
    step = None
    try:
        content, step = _handle(path, run, message, context)
        reply = Message(content, reply_to=message)
    except (Exception, TimeLimitExceeded) as error:
        reply = Message(_error_for_server(error, message.content), reply_to=message)
    try:
        size = _log_reply(path.parent, run, message, reply)
    except OSError as error:
        reason = f"it cannot write {SENT_LOG} ({error.strerror}), so it sends nothing."
        logger.error("This site failed: %s", reason)
        return Message(Error(protocol.SITE_FAILED, reason), reply_to=message)
    if step:
        logger.info("Run %s, %s: sent %s, %s bytes.", run, step, _in_words(reply), f"{size:,}")
    return reply


def run_name(run_config: Mapping[str, Any]) -> str:
    """Return the name of the operator's run folder, by which everyone knows the run."""
    return printable(PurePosixPath(str(run_config.get("out", ""))).name[:_LONGEST_NAME]) or "?"


def _handle(
    path: Path, run: str, message: Message, context: Context
) -> tuple[RecordDict, str | None]:
    """Return the reply's records, and the step of the run if the site has done work for it."""
    kind, request = message.metadata.message_type, message.content
    header = _read_header(request)
    file = read_partner_file(path)
    if file.name != header.name:
        raise RefusalError(
            f'its key is that of "{header.name}", but its {FILE_NAME} claims the name '
            f'"{file.name}". Set name back to "{header.name}", or use the kit of "{file.name}".'
        )
    deadline = message.metadata.created_at + header.seconds
    if kind == protocol.DELIVER_MODEL:
        with time_limit(deadline - time.time()), memory_guard():
            return protocol.signed(_store_model(file, path, run, request), file.name), None

    settings = settings_within(file, context.run_config)
    summary = describe_run(file, settings)
    if file.approve_runs:
        description = (summary, *what_is_sent(file, settings))
        require_approval(path.parent, run, description, context, deadline)
    if recipe := protocol.RecipeInUse.of(request):  # The approval has covered every candidate.
        settings = settings_within(file, context.run_config, recipe)
    if kind == MessageType.QUERY:
        logger.info("Run %s starts. %s", run, summary)
    elif kind == protocol.PREPARE_RUN and settings.resume and not recipe:
        logger.info("Run %s is resumed. %s", run, summary)
    with time_limit(deadline - time.time()), memory_guard():
        from fedsight.client_app.partner.work import work  # Needs torch.

        content = work(file, path.parent, kind, request, settings, context.state)
    return protocol.signed(content, file.name), printable(header.step[:_LONGEST_NAME]) or "?"


def _read_header(request: RecordDict) -> MessageHeader:
    """Compare the versions first, since nothing else need mean the same in another."""
    header = request.config_records.get(protocol.HEADER)
    if header is None:
        raise RefusalError("it answers only a server that `fedsight serve` started.")
    ours, theirs = version("fedsight"), str(header["version"])
    if ours != theirs:
        raise RefusalError(
            f"it has fedsight {ours}, and the server {theirs}. "
            "Install the server's version there, and start the site again."
        )
    return MessageHeader.unpack(header)


def _store_model(file: PartnerFile, path: Path, run: str, request: RecordDict) -> RecordDict:
    from fedsight.report.documents import write_documents  # Only this message needs these.
    from fedsight.report.gallery import write_gallery

    sent = protocol.unpack_files(request.array_records[protocol.FILES])
    # A run folder can name an encoder, but neither a factory nor changes to one.
    needs_file = file.factory or file.weights or file.image_size or file.options
    folder = storage.store_copy(path.parent, run, sent, None if needs_file else file.encoder)
    hint = f" (use it with --site-file {path})" if needs_file else ""
    write_documents(folder)
    if (own := storage.split_of(path.parent, sent)) and own.encoder:
        with suppress(TimeLimitExceeded):  # The model is stored, and the server should hear so.
            write_gallery(folder, own.images, own.tests, {file.name: own.encoder}, file.device)
    end = {"outcome": Outcome.FINISHED}
    logger.info("Run %s has ended. The finished model is in %s%s", run, folder, hint, extra=end)
    return RecordDict()


def _error_for_server(error: BaseException, request: RecordDict) -> Error:
    """Show the site the whole cause, and the server only what cannot name an image."""
    if isinstance(error, ApprovalPendingError):
        return Error(protocol.AWAITS_APPROVAL, "it waits for its administrator's approval.")
    if isinstance(error, RefusalError):
        is_trial = request.config_records.get(protocol.RECIPE, ConfigRecord()).get("is-trial")
        refused = "the run's trial of tuning" if is_trial else "the run"
        logger.error("This site refused %s, because %s", refused, printable(str(error)))
        return Error(protocol.BAD_INPUT, str(error))
    if isinstance(error, InputError):
        logger.error("%s", error)
        if isinstance(error, SubgroupError):
            return Error(protocol.BAD_INPUT, error.summary)
        cause = f"it cannot use its {FILE_NAME}, its images or its encoder."
        return Error(protocol.BAD_INPUT, f"{cause} {_ASK_THE_SITE}")
    if isinstance(error, TimeLimitExceeded):
        reason = "it ran past the time limit (--round-timeout), and gave up."
    elif isinstance(error, OutOfMemoryError | ApprovalTimeoutError):
        reason = str(error)
    else:
        traceback.print_exception(error)
        logger.error("%s: %s", type(error).__name__, first_line(error))
        reason = f"it met an unexpected {type(error).__name__}. {_ASK_THE_SITE}"
    logger.error("This site failed: %s", reason)
    return Error(protocol.SITE_FAILED, reason)


def _in_words(reply: Message) -> str:
    """Name what a reply holds. The site's log has every record."""
    if protocol.SUMMARY_INFO in reply.content:
        return "a summary of its classes"
    records = [words for name, words in _RECORDS.items() if name in reply.content]
    return " and ".join(records) or _REPLIES.get(reply.metadata.message_type, "counts and losses")


def _log_reply(home: Path, run: str, request: Message, reply: Message) -> int:
    """Log a reply before it is sent, and return its size in bytes."""
    entry: dict[str, object] = {
        "format_version": _SENT_LOG_VERSION,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "run": str(request.metadata.run_id),  # As a number, it is too long for many JSON readers.
        "run_name": run,
        "kind": request.metadata.message_type,
    }
    if reply.has_error():
        size = len((reply.error.reason or "").encode())
        entry |= {"bytes": size, "error": reply.error.reason}
    else:
        size = protocol.count_bytes(reply.content)
        entry |= {"bytes": size, "records": {k: _describe(r) for k, r in reply.content.items()}}
    with open(home / SENT_LOG, "a+b", opener=_open_privately) as log:
        # A full disk may have cut the last line short.
        log.seek(max(log.tell() - 1, 0))
        start = b"" if log.read(1) in (b"", b"\n") else b"\n"
        log.write(start + json.dumps(entry, ensure_ascii=False).encode() + b"\n")
    return size


def _describe(record: ArrayRecord | MetricRecord | ConfigRecord) -> dict[str, object]:
    """Give each array's shape and size, and every other value as it is, but keys by their size."""
    if isinstance(record, ArrayRecord):
        return {
            name: {"shape": list(array.shape), "dtype": array.dtype, "bytes": len(array.data)}
            for name, array in record.items()
        }
    # JSON has no NaN, which a diverged loss is.
    text = json.dumps(dict(record), default=lambda secret: {"bytes": len(secret)})
    described: dict[str, object] = json.loads(text, parse_constant=str)
    return described


def _open_privately(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


class TimeLimitExceeded(BaseException):
    """Not an `Exception`, so that no library takes it for a failure of its own."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeLimitExceeded` when due. Where Python cannot, as in a hung driver, exit."""
    if seconds <= 0:
        raise TimeLimitExceeded
    if threading.current_thread() is not threading.main_thread():  # No signal reaches this one.
        yield
        return

    def give_up(*_: object) -> NoReturn:
        raise TimeLimitExceeded

    before = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    faulthandler.dump_traceback_later(
        seconds + _SECONDS_BEFORE_EXIT, file=sys.__stderr__ or sys.stderr, exit=True
    )
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        faulthandler.cancel_dump_traceback_later()
        signal.signal(signal.SIGALRM, before)
