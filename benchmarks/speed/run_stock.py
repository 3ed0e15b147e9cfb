"""The stock side as one command: a run on a SuperLink that ends with it.

python -m benchmarks.speed.run_stock RUN_CONFIG_AS_JSON FEDERATION_CONFIG_AS_JSON
"""

import json
import sys
from pathlib import Path
from typing import Any

from fedsight.runtime.simulation import private_superlink


def run(run_config: dict[str, Any], federation_config: dict[str, Any]) -> str | None:
    """Pass Flower's log on until the app's last line, and return what went wrong."""
    with private_superlink() as client:
        run_id = client.start_run(Path(__file__).with_name("stock"), run_config, federation_config)
        for line in client.stream_log(run_id):
            print(line, end="", flush=True)
            if "Test accuracy" in line:
                return None
            # FedAvg would go on without the site, and so seem quick.
            if "Received error in reply" in line:
                return "A site failed."
    return "The app did not finish."


if __name__ == "__main__":
    sys.exit(run(*map(json.loads, sys.argv[1:])))
