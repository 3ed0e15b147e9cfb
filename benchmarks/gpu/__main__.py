"""Run every way of training on a GPU, time it against bare PyTorch, and write one JSON file.

The weights are random and the images are made up. CONTRIBUTING.md says how to take this to a
machine that has no network.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .worker import Job, Outcome, run_in_turn

PRECISIONS = ("fp32", "bf16", "fp16")
RUNS = ("doctor", "frozen", "tuning", "lora", "masks", "fedq", "resuming")
SPEEDS = ("encoding_speed", "training_speed")

# Of the whole time: for any one case, and for all that come before the speeds.
_SHARE_OF_A_CASE, _SHARE_OF_THE_RUNS = 0.3, 0.7


def main() -> int:
    """Return 0 only if every case passed on the device that was asked for."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("build/gpu-check.json"), help="The file to write.")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu is only a rehearsal.")
    add("--small", action="store_true", help="Use tiny models, as a CPU needs.")
    add("--pack", type=Path, help="Take missing libraries from this folder of wheels.")
    add("--seconds", type=float, default=450, help="What is not done by then has failed.")
    add("--only", nargs="+", choices=(*RUNS, "tests", "feed", *SPEEDS), help="Run these cases.")
    asked = parser.parse_args()
    if asked.pack and not any(asked.pack.glob("*.whl")):
        parser.error(f"{asked.pack} has no wheels. Run `make gpu-pack` where there is a network.")
    asked.out.parent.mkdir(parents=True, exist_ok=True)
    asked.out.write_text("")  # Fail now if it cannot be written, and leave no earlier verdict.

    start = time.monotonic()
    with TemporaryDirectory(prefix="fedsight-gpu-") as scratch:
        os.environ |= {"HF_HUB_OFFLINE": "1", "FEDSIGHT_CACHE": f"{scratch}/cache"}
        if asked.pack:
            _unpack(asked.pack, Path(scratch, "libraries"))
        outcomes = _run_all(asked, Path(scratch), start)
    report = summarise(outcomes, asked.device, is_whole=not (asked.small or asked.only))
    report["seconds"] = round(time.monotonic() - start)
    asked.out.write_text(json.dumps(report, indent=2) + "\n")
    print(f"{report['verdict']} See {asked.out}.")
    return 1 if report["failed"] else 0


def summarise(outcomes: dict[str, Outcome], device: str, is_whole: bool) -> dict[str, Any]:
    """Return the file's content. Only the whole check, on CUDA, can say that CUDA passed."""
    failed = [name for name, outcome in outcomes.items() if not outcome["passed"]]
    cuda_passed = device == "cuda" and is_whole and not failed
    if failed:
        verdict = f"Failed on {device}: {', '.join(failed)}."
    else:
        verdict = "CUDA passed." if cuda_passed else f"A rehearsal on {device} passed."
    head = {"format_version": 1, "verdict": verdict, "cuda_passed": cuda_passed}
    return head | {"device": device, "failed": failed, "cases": outcomes}


def _unpack(pack: Path, folder: Path) -> None:
    """Put the wheels ahead of the machine's libraries, and behind this checkout."""
    flags = "--quiet --no-index --no-deps --no-compile --no-cache-dir --disable-pip-version-check"
    install = [sys.executable, "-m", "pip", "install", *flags.split(), "--target", str(folder)]
    subprocess.run([*install, *sorted(pack.glob("*.whl"))], check=True)
    sys.path.insert(1, str(folder))  # The workers inherit it.


def _run_all(asked: argparse.Namespace, scratch: Path, start: float) -> dict[str, Outcome]:
    def run(cases: list[tuple[str, str]], share: float = 1, sharers: int = 1) -> dict[str, Outcome]:
        jobs = [
            Job(name, precision, asked.device, asked.small, scratch, sharers)
            for name, precision in cases
            if name in (asked.only or [name]) or name == "prepare"
        ]
        return run_in_turn(jobs, _SHARE_OF_A_CASE * asked.seconds, start + share * asked.seconds)

    outcomes = run([("prepare", "")])
    if not outcomes["prepare"]["passed"]:
        return outcomes
    queues = [[(name, precision) for name in RUNS] for precision in PRECISIONS] + [[("tests", "")]]
    with ThreadPoolExecutor(len(queues)) as threads:
        for some in threads.map(lambda cases: run(cases, _SHARE_OF_THE_RUNS, len(queues)), queues):
            outcomes |= some
    # These have the machine to themselves.
    return outcomes | run([("feed", ""), *((name, p) for p in PRECISIONS for name in SPEEDS)])


if __name__ == "__main__":
    sys.exit(main())
