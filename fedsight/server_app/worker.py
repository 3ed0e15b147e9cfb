"""The process that conducts a run for `fedsight serve`, which then starts another for the next.

There is one at a time, so runs wait their turn.
"""

import importlib
import sys
from contextlib import suppress
from pathlib import Path

from fedsight.deployment.submissions import RunStatus
from fedsight.runtime.environment import LocalPort
from fedsight.runtime.flower_internals.workers import run_one_server_app

if __name__ == "__main__":
    port = LocalPort(Path(sys.argv[1]))
    (port.folder.parent / RunStatus.FILE_NAME).unlink(missing_ok=True)
    with suppress(Exception):  # The run meets the error again, and reports it.
        importlib.import_module("fedsight.server_app.ga")  # PyTorch takes seconds.
    run_one_server_app(port)
