"""The stock side as one command: `flwr run`, on a SuperLink that ends with it.

python -m benchmarks.speed.run_stock RUN_CONFIG FEDERATION_CONFIG
"""

import subprocess
import sys
from pathlib import Path

from fedsight.runtime.simulation import CONNECTION, private_superlink


def run(run_config: str, federation_config: str) -> str | None:
    """Pass Flower's log on until the app's last line, and return what went wrong."""
    with private_superlink() as superlink:
        command = [
            *("flwr", "run", str(Path(__file__).with_name("stock")), CONNECTION, "--stream"),
            *("--run-config", run_config, "--federation-config", federation_config),
        ]
        with subprocess.Popen(
            command, env=superlink.environment, stdout=subprocess.PIPE, encoding="utf-8"
        ) as stream:
            try:
                for line in stream.stdout or ():
                    print(line, end="", flush=True)
                    if "Test accuracy" in line:
                        return None
                    # FedAvg would go on without the site, and so seem quick.
                    if "Received error in reply" in line:
                        return "A site failed."
            finally:
                stream.kill()
    return "The app did not finish."


if __name__ == "__main__":
    sys.exit(run(*sys.argv[1:]))
