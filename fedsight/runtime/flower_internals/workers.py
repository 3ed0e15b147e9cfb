"""Workers that take tasks from a SuperLink or a SuperNode, in place of Flower's SuperExec.

SuperExec starts a process for each task, with the task's token on its command line, where every
user can read it. At a site, that process also installs and imports the app that the server sent.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
from flwr.app import Context, Error, Message, RecordDict
from flwr.app.message import remove_content_from_message
from flwr.common.constant import ErrorCode, SubStatus
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import message_pb2, runtime_pb2
from flwr.supercore.constant import TaskType
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable.inflatable_utils import pull_objects
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

from fedsight.core.errors import RunError
from fedsight.core.files import write_whole
from fedsight.runtime.environment import LOOPBACK, LocalPort

LOG_READY = "The worker is ready."
LOG_CRASHED = "The worker has crashed, with status"

_MOST_FAILED_STARTS = 5
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 0.5
_SECONDS_FOR_A_MESSAGE_TO_BE_STORED = 10
# A worker that ends with this status takes its SuperNode along.
_NODE_IS_STUCK = 75


def start_worker() -> LocalPort:
    """Start the worker that the command line names, and start it again whenever it ends.

    This leaves in `sys.argv` the flags for Flower's own command.
    """
    worker, folder, *flags = sys.argv[1:]
    port = LocalPort(Path(folder))
    sys.argv[1:] = [
        *(*flags, "--host", LOOPBACK, "--port", str(port.number), "--isolation", "process"),
        *("--ssl-certfile", str(port.identity_file), "--ssl-keyfile", str(port.identity_file)),
        *("--ssl-ca-certfile", str(port.authority_file)),
        *("--superexec-auth-secret-file", str(port.secret_file)),
    ]

    def keep_running() -> None:
        try:
            command = [sys.executable, "-m", worker, folder]
            while (status := subprocess.call(command)) != _NODE_IS_STUCK:
                if status:
                    print(LOG_CRASHED, status, flush=True)
        finally:
            os._exit(1)

    threading.Thread(target=keep_running, daemon=True).start()
    return port


@dataclass
class WorkerWatch:
    """Reads a log for the crashes of a worker, and gives up on one that never gets ready."""

    log_file: Path
    _failed_starts: int = 0

    def has_crashed(self, line: str) -> bool:
        """Tell whether a line reports a crash."""
        crashed = line.startswith(LOG_CRASHED)
        self._failed_starts = 0 if line == LOG_READY else self._failed_starts + crashed
        if self._failed_starts > _MOST_FAILED_STARTS:
            raise RunError(f"The worker does not start. See {self.log_file} for why.")
        return crashed


def pause_after(idle_seconds: float, longest: float) -> float:
    """Return how long to wait before asking for work. Within a run, more comes soon."""
    return min(max(idle_seconds / 10, _SHORTEST_PAUSE), longest)


def retry_pulls_sooner() -> None:
    """Have Flower wait less than its second for a message's content, which comes just after it."""
    (pull_objects.__kwdefaults__ or {})["initial_backoff"] = 2 * _SHORTEST_PAUSE


def run_one_server_app(port: LocalPort) -> None:
    """Wait for the oldest run that has not begun, conduct it, and end this process."""
    from flwr.superlink.cli.flwr_serverapp import flwr_serverapp

    retry_pulls_sooner()
    print(LOG_READY, flush=True)
    with _dispatcher(port) as client:
        while not (claim := _claim(client, [TaskType.SERVER_APP])):
            time.sleep(_LONGEST_PAUSE)
    # Other users see only the arguments with which a process was started.
    sys.argv[1:] = [
        *("--runtime-api-address", port.address, f"--token={claim.token}"),
        *("--root-certificates", str(port.authority_file)),
    ]
    flwr_serverapp()


class SiteTasks:
    """A SuperNode's tasks, each of which is one message. The server's bundle is never opened.

    The task in hand is noted in the port's folder, so that the next worker can take it over.

    Attributes
    ----------
    lock
        Whoever holds this may end the process, without leaving a transfer half done.
    """

    def __init__(self, port: LocalPort) -> None:
        self.lock = threading.Lock()
        self._port = port
        self._client = _dispatcher(port)
        self._claim_file = port.folder / "claim"
        self._message_file = port.folder / "message"
        self._replying_file = port.folder / "replying"

    def report_crash(self) -> None:
        """Answer a message that the last worker left. Flower would notice only after a minute."""
        if self._replying_file.exists():  # The SuperNode would wait for the rest for ever.
            sys.exit(_NODE_IS_STUCK)
        if self._message_file.exists():
            stored = message_pb2.Message.FromString(self._message_file.read_bytes())
            with self._task() as client:
                crash = Error(ErrorCode.CLIENT_APP_CRASHED, "The worker ended without a reply.")
                self._reply(client, Message(crash, reply_to=message_from_proto(stored)))

    def wait(self) -> int:
        """Wait for a task, and return the id of its run."""
        start = time.monotonic()
        while True:
            with self.lock:
                # Any other task is claimed only to refuse it, as the SuperNode waits for a reply.
                kinds = [TaskType.CLIENT_APP, TaskType.AGENT_APP]
                if not self._claim_file.exists() and (claim := _claim(self._client, kinds)):
                    write_whole(self._claim_file, claim.SerializeToString())
                if self._claim_file.exists():
                    return self._claimed().task.run_id
            time.sleep(pause_after(time.monotonic() - start, _LONGEST_PAUSE))

    def answer(self, app: Callable[[Message, Context], Message]) -> Error | None:
        """Have an app answer the task that `wait` found, and return the error in its reply."""
        task = self._claimed().task
        with self._task() as client:
            with self.lock:
                message, context, _, _ = pull_task_input(client)
                heading = message_to_proto(remove_content_from_message(message))
                write_whole(self._message_file, heading.SerializeToString())
            if task.type == TaskType.CLIENT_APP:
                reply = app(message, context)
            else:
                refusal = Error(ErrorCode.UNKNOWN, "This site runs only its own fedsight.")
                reply = Message(refusal, reply_to=message)
            self._reply(client, reply)
            return reply.error if reply.has_error() else None
        return None

    def _claimed(self) -> runtime_pb2.AcquireTaskResponse:
        claim = runtime_pb2.AcquireTaskResponse()
        claim.ParseFromString(self._claim_file.read_bytes())
        return claim

    @contextmanager
    def _task(self) -> Iterator[RuntimeHttpClient]:
        """Keep the claimed task alive, and then forget it."""
        client = _PatientClient.from_server_address(
            self._port.address,
            insecure=False,
            root_certificates=self._port.authority_file.read_bytes(),
            interceptors=[RuntimeTokenHttpInterceptor(self._claimed().token)],
        )
        heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(client))
        heartbeat.start()
        # The SuperNode refuses a task that it has given up, as when the run was cancelled.
        with client, suppress(httpx.HTTPStatusError):
            try:
                yield client
            finally:
                if heartbeat.is_running:
                    heartbeat.stop()
            push_task_output(client, None, SubStatus.COMPLETED, "")
        self._forget_task()

    def _forget_task(self) -> None:
        for path in (self._message_file, self._claim_file, self._replying_file):
            path.unlink(missing_ok=True)

    def _reply(self, client: RuntimeHttpClient, reply: Message) -> None:
        sender = Context(reply.metadata.run_id, reply.metadata.src_node_id, {}, RecordDict(), {})
        with self.lock:
            self._replying_file.touch()
            push_message(client, reply, sender)
            self._forget_task()


class _PatientClient(RuntimeHttpClient):
    """A SuperNode offers a task before it has the message. Flower's new process is too slow to see.

    For a part that is still on its way, Flower would wait a second or more.
    """

    def PullMessages(  # noqa: N802
        self, request: runtime_pb2.PullAppMessagesRequest
    ) -> runtime_pb2.PullAppMessagesResponse:
        for _ in _for_a_while():
            if (response := super().PullMessages(request)).messages_list:
                break
        return response

    def PullObject(  # noqa: N802
        self, request: message_pb2.PullObjectRequest
    ) -> message_pb2.PullObjectResponse:
        for _ in _for_a_while():
            response = super().PullObject(request)
            if response.object_available or not response.object_found:
                break
        return response


def _for_a_while() -> Iterator[None]:
    start = time.monotonic()
    while (waited := time.monotonic() - start) < _SECONDS_FOR_A_MESSAGE_TO_BE_STORED:
        yield
        time.sleep(pause_after(waited, _LONGEST_PAUSE))


def _dispatcher(port: LocalPort) -> RuntimeHttpClient:
    signer = SuperExecAuthHttpInterceptor(
        master_secret=port.secret_file.read_bytes(),
        protected_methods=["/flwr.proto.Runtime/AcquireTask"],
    )
    return RuntimeHttpClient.from_server_address(
        port.address, False, port.authority_file.read_bytes(), [signer]
    )


def _claim(
    client: RuntimeHttpClient, kinds: Sequence[str]
) -> runtime_pb2.AcquireTaskResponse | None:
    with suppress(httpx.TransportError):  # The port may not be open yet.
        claim = client.AcquireTask(runtime_pb2.AcquireTaskRequest(supported_task_types=kinds))
        return claim if claim.token else None
    return None
