"""`fedsight benchmark --method fedq`."""

import logging
from pathlib import Path
from typing import Any

from fedsight.config import DEFAULT_SITES, Settings

SEEDS = 10
STUDIES = {
    "readouts": "each read-out, between staying alone and pooling",
    "baselines": "the paper's baselines, tuned",
    "validation": "the read-outs on validation images",
    "gate": "the gated geometry and its two sources",
    "rank": "the geometry by rank",
    "gauge": "accuracy after random rotations",
    "anchors": "accuracy by the number of anchors",
    "faults": "one site with shuffled labels or a random encoder",
    "privacy": "accuracy under differential privacy",
}
DEFAULT_STUDIES = "readouts,baselines,gate,rank,gauge"

logger = logging.getLogger(__name__)


def run(out: Path, seeds: int, studies: list[str], alphas: str = "0.5,0.1", **flags: Any) -> str:
    """Return the report on all the cells that the folder holds in the end."""
    from fedsight.datasets.federation import plan_federation

    common = {"method": "fedq", "sites": DEFAULT_SITES, **flags}
    trials = [
        Settings.parse(common | {"alpha": alpha, "seed": seed})
        for alpha in alphas.split(",")
        for seed in range(seeds)
    ]
    federation = plan_federation(trials[0])  # Bad data is refused before torch is loaded.
    for line in (*federation.columns, *federation.notes):
        logger.info("%s", line)

    from fedsight.experiments.fedq.report import write_report
    from fedsight.experiments.fedq.sweep import run_sweep

    return write_report(run_sweep(trials, studies, out), out)
