"""A simulation whose sites take turns in the server's own process, without Ray or a SuperLink."""

import copy
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from traceback import format_exc

import torch
from flwr.app import Context, Message, RecordDict

from fedsight.client_app.main import answer_in_simulation
from fedsight.config import Settings
from fedsight.core.errors import FedsightError
from fedsight.core.progress import FLOWER_LOGGER
from fedsight.models.memory import memory_guard
from fedsight.runtime.app_bundle import with_log
from fedsight.runtime.flower_internals.messages import SynchronousGrid, act_as_node
from fedsight.server_app.main import run, unexpected

Node = Callable[[Message], Message]

_SERVER_NODE = 1


class InProcessGrid(SynchronousGrid):
    """Hands each message to a function that plays its node."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        act_as_node(_SERVER_NODE)
        self._nodes = dict(enumerate(nodes, start=_SERVER_NODE + 1))

    def get_node_ids(self) -> list[int]:
        """Return every node."""
        return list(self._nodes)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterator[Message]:
        """Answer the messages one after another. Nothing here can enforce a timeout."""
        # A round's messages share their records. A copy of one shares only its immutable bytes.
        return (self._nodes[sent.metadata.dst_node_id](copy.deepcopy(sent)) for sent in messages)


def simulate_in_process(settings: Settings, num_nodes: int, cores: int, failure_log: Path) -> None:
    """Run the ServerApp's and the ClientApp's own code, and write the run folder.

    If the run fails, this raises its error and saves Flower's log as `failure_log`.
    """
    if "OMP_NUM_THREADS" not in os.environ:  # As Ray does. PyTorch ignores a container's quota.
        torch.set_num_threads(cores)
    config = settings.to_run_config()
    contexts = (
        Context(_SERVER_NODE, index, {"partition-id": index}, RecordDict(), config)
        for index in range(num_nodes)
    )
    grid = InProcessGrid([partial(answer_in_simulation, context=c) for c in contexts])
    with _capturing_flowers_log() as log:
        try:
            with memory_guard():
                run(grid, settings)
        except BrokenPipeError:
            raise  # The reader of the output has gone, which the command expects.
        except (Exception, SystemExit) as error:  # A factory may call `sys.exit`.
            failure = error if isinstance(error, FedsightError) else unexpected(error)
            raise with_log(failure, [log.getvalue(), format_exc()], failure_log) from None


@contextmanager
def _capturing_flowers_log() -> Iterator[io.StringIO]:
    """Keep Flower's lines and the libraries' warnings off the terminal, as its processes do."""
    flower, log = logging.getLogger(FLOWER_LOGGER), io.StringIO()
    usual, flower.handlers = flower.handlers, [logging.StreamHandler(log)]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: flower.warning("%s", message)
            yield log
    finally:
        flower.handlers = usual
