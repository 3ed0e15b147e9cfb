"""The process that conducts a run for `fedsight serve`, which then starts another for the next.

There is one at a time, so runs wait their turn.
"""

import importlib
import os
from contextlib import suppress
from pathlib import Path

from fedsight.deployment.kits import SERVER_KIT_VARIABLE
from fedsight.deployment.run_status import RunStatus
from fedsight.runtime.flower_internals.workers import LocalPort, run_one_server_app

if __name__ == "__main__":
    Path(os.environ[SERVER_KIT_VARIABLE], RunStatus.FILE_NAME).unlink(missing_ok=True)
    with suppress(Exception):  # The run meets the error again, and reports it.
        importlib.import_module("fedsight.server_app.supervised")  # PyTorch takes seconds.
    run_one_server_app(LocalPort.of_this_worker())
