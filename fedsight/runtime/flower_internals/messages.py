"""What the ServerApp needs of Flower's internals to exchange messages, from Flower 1.26.1 on."""

from contextlib import suppress
from typing import Any, NoReturn

from flwr.app import Error
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid


class SynchronousGrid(Grid):
    """A grid that only needs `get_node_ids` and `send_and_receive`, like Flower's strategies."""

    def _unsupported(self, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError("This grid only sends and receives.")

    set_run = create_message = push_messages = pull_messages = _unsupported
    run = property(_unsupported)


def is_unreachable(error: Error) -> bool:
    """Tell whether Flower lost the node or the message. Only private codes tell the causes."""
    return error.code in (
        ErrorCode.MESSAGE_UNAVAILABLE,
        ErrorCode.REPLY_MESSAGE_UNAVAILABLE,
        ErrorCode.NODE_UNAVAILABLE,
    )


def has_crashed(error: Error) -> bool:
    """Tell whether the ClientApp's process died. In a simulation, only Ray's traceback says so."""
    reason = error.reason or ""
    ray_says_so = "ActorDiedError" in reason or "OutOfMemoryError" in reason
    return ray_says_so or error.code == ErrorCode.CLIENT_APP_CRASHED


def unreachable_error() -> Error:
    """Return Flower's error for a lost node, for a caller that notices the loss before it does."""
    return Error(ErrorCode.NODE_UNAVAILABLE)


def act_as_node(node_id: int) -> None:
    """Let this process build messages, which Flower allows only inside a task that it started."""
    with suppress(ImportError):  # Flower 1.26.1 has no such rule.
        from flwr.supercore.task_identity import TaskIdentity

        TaskIdentity.run_id = TaskIdentity.task_id = TaskIdentity.node_id = node_id
