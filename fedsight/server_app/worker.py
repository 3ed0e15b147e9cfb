"""The process that conducts a run for `fedsight serve`, which then starts another for the next.

There is one at a time, so runs wait their turn.
"""

import importlib
from contextlib import suppress

from fedsight.flower_internals.workers import LocalPort, run_one_server_app

if __name__ == "__main__":
    with suppress(Exception):  # The run meets the error again, and reports it.
        importlib.import_module("fedsight.server_app.supervised")  # PyTorch takes seconds.
    run_one_server_app(LocalPort.of_this_worker())
