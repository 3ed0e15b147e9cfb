"""Measure fedsight beside stock Flower, other frameworks and bare PyTorch, and print a table.

To install the peers, run:

    python3.10 -m venv PEERS/fl4health && python3.11 -m venv PEERS/nvflare
    PEERS/fl4health/bin/pip install -r benchmarks/speed/peers/fl4health.txt
    PEERS/nvflare/bin/pip install -r benchmarks/speed/peers/nvflare.txt
"""

import argparse
import platform
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from fedsight.core.errors import FedsightError
from fedsight.models.device import arithmetic, choose_device
from fedsight.models.hub import model_folder
from fedsight.runtime.resources import Machine, usable_cores

from . import measurements
from .sides import MODEL, Bench

PARTS = {
    "frozen": measurements.frozen,
    "fine-tuning": measurements.fine_tuning,
    "encoding": measurements.encoding,
}


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text).absolute()


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("data", type=Path, help="PACS, or any folder of site/class/image.")
    parser.add_argument("--scale", type=float, default=1, help="Share of the images. Default: 1.")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument(
        "--peers",
        type=_folder,
        help="Holds the environments fl4health and nvflare. Stock in bf16 is then a side too.",
    )
    arguments = parser.parse_args()
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    if len({path.parents[1] for path in arguments.data.glob("*/*/*")}) < 3:
        parser.error(f"{arguments.data} must hold site/class/image, with three sites or more")
    return arguments


def main() -> None:
    """Print the hardware, and then each row as it is measured."""
    arguments, device = parse_arguments(), choose_device("auto")
    for model in (MODEL, measurements.SIGLIP):
        model_folder(model)  # No side is timed while it downloads.
    machine = Machine(usable_cores(), torch.cuda.device_count())
    hardware = f"{machine.gpus} × {torch.cuda.get_device_name()}" if machine.gpus else device.type
    print(
        f"Scale {arguments.scale:g}; {machine.cores} cores ({platform.machine()}); {hardware}; "
        f"{arithmetic('auto', device)}; PyTorch {version('torch')}; Flower {version('flwr')}\n"
    )
    print("| Work | Measured | Other load, cores |\n|---|---|---:|", flush=True)
    for part in arguments.only:
        with tempfile.TemporaryDirectory(prefix="fedsight-speed-") as scratch:
            bench = Bench(arguments.data, arguments.scale, machine, Path(scratch), arguments.peers)
            rows = list(PARTS[part](bench))
        load = max(seen.other_cores for seen in bench.watches)
        for row in rows:
            print(f"| {' | '.join(row)} | {load:.2f} |", flush=True)


if __name__ == "__main__":
    try:
        main()
    except FedsightError as error:
        raise SystemExit(str(error)) from None
