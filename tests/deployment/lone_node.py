"""A SuperNode's own port with one task and no server. It prints the reply that the worker gives.

python lone_node.py KIT TASK_TYPE [crash]
"""

import sys
import threading
from contextlib import suppress
from pathlib import Path

import uvicorn
from flwr.app import Context, Error, Message, RecordDict
from flwr.supercore.fab import Fab
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.supercore.run import Run
from flwr.supernode.main import create_app
from flwr.supernode.nodestate import NodeStateFactory
from flwr.supernode.start_client_internal import _insert_message

from fedsight.deployment.service import running_from
from fedsight.runtime.flower_internals.messages import act_as_node
from fedsight.runtime.flower_internals.workers import SiteTasks


def main(kit, task_type, crash=False):
    def app(message, _):
        if crash:
            raise SystemExit
        return Message(Error(0, "The app was called."), reply_to=message)

    act_as_node(1)
    factory = NodeStateFactory(objectstore_factory=ObjectStoreFactory())
    state, run = factory.state(), Run.create_empty(1)
    run.fab_hash = state.store_fab(Fab("", b"not even a zip file", {}))
    state.store_run(run)
    state.set_run_series_context(run.series_id, Context(1, 2, {}, RecordDict(), {}))
    state.create_task(task_type=task_type, run_id=1, fab_hash=run.fab_hash)
    # As in a SuperNode, the message comes after its task.
    message = Message(RecordDict(), 2, "query")
    late = threading.Timer(0.5, _insert_message, [message, state, state.object_store])

    with running_from(Path(kit), "join") as service:
        port = service.new_port()
        host, number = port.address.split(":")
        api = create_app(factory, port.secret_file.read_bytes())
        options = {"host": host, "port": int(number), "ssl_certfile": port.identity_file}
        threading.Thread(target=uvicorn.run, args=[api], kwargs=options, daemon=True).start()
        with suppress(SystemExit):
            (tasks := SiteTasks(port)).wait()
            late.start()
            tasks.answer(app)
        SiteTasks(port).report_crash()
    print(*(reply.error.reason for reply in state.get_messages_legacy(is_reply=True)), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
