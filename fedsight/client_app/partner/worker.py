"""The process that answers a site's messages, with the fedsight that is installed there.

It keeps the encoder and the features for one run, and `fedsight join` then starts another. So no
run inherits anything from an earlier one, and an idle site holds no GPU memory.
"""

import importlib
import os
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from flwr.app import Context, Error, Message, RecordDict

from fedsight.client_app.main import app
from fedsight.client_app.partner import answering
from fedsight.config import protocol
from fedsight.config.site_file import FILE_NAME
from fedsight.core import progress
from fedsight.deployment import kits
from fedsight.runtime.environment import LocalPort
from fedsight.runtime.flower_internals.workers import LOG_READY, SiteTasks

_SECONDS_BETWEEN_LOOKS = 0.5


def main(port: LocalPort) -> None:
    """Answer the messages of one run. End early after a failure, which may have left damage."""
    progress.log_to_flower()
    kit, tasks = port.folder.parent, SiteTasks(port)
    tasks.report_crash()
    with suppress(Exception):  # The first message meets the error again, and reports it.
        importlib.import_module("fedsight.client_app.partner.work")
    print(LOG_READY, flush=True)

    state = RecordDict()  # It may hold secrets or a model, so the SuperNode gets no copy.

    def answer(message: Message, context: Context) -> Message:
        name = answering.run_name(context.run_config)
        print(kits.LOG_RUN, context.run_id, name, flush=True)
        context.state = state
        context.node_config = {answering.SITE_FILE_KEY: str(kit / FILE_NAME)}
        try:
            return app(message, context)
        except Exception:  # Flower finds no handler for the message's type.
            traceback.print_exc()
            refusal = Error(protocol.BAD_INPUT, "it does not know this kind of message.")
            return Message(refusal, reply_to=message)

    run_id = tasks.wait()
    threading.Thread(target=_end_with_run, args=[kit, run_id, tasks], daemon=True).start()
    while tasks.wait() == run_id:
        if (error := tasks.answer(answer)) and error.code == protocol.SITE_FAILED:
            return


def _end_with_run(kit: Path, run_id: int, tasks: SiteTasks) -> None:
    """End this process when the run ends, even in the middle of a round."""
    while not kits.end_marker(kit, run_id).exists():
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    with tasks.lock:
        os._exit(0)


if __name__ == "__main__":
    main(LocalPort(Path(sys.argv[1])))
    os._exit(0)  # After a time limit, a thread may still be at work.
