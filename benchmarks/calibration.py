"""How well FedQ's confidences match its accuracy on the test, by what calibrates them.

Usage: python benchmarks/calibration.py DATA [--encoder NAME] [--seeds N] [--test-fraction F]
"""

import argparse
from collections.abc import Iterator

import numpy as np

from fedsight.algorithms.fedq.options import Readout
from fedsight.config import Settings
from fedsight.evaluation.calibration import confidence_table, fit_calibration, margin_counts
from fedsight.evaluation.rule import Rule
from fedsight.experiments.fedq.methods import CLASSIFYING_READOUTS, own_heads
from fedsight.experiments.fedq.trial import EmbeddedFederation, Embedder


def errors(trial: EmbeddedFederation, readout: Readout) -> Iterator[float]:
    """Yield the accuracy, and then the expected calibration error under each calibration."""
    sites, first = trial.sites, trial.sites[0]
    heads, _ = own_heads(trial, readout)
    score = heads[0].candidates["shared"]
    seen = (margin_counts(score(s.train), s.labels) for s in sites)
    pairs = zip(heads, sites, strict=True)
    left_out = (margin_counts(h.logits["shared"], s.labels) for h, s in pairs if h.logits)
    logits = score(first.test)
    answers = Rule().answers(logits)
    right = 1.0 * (answers == first.test_labels)
    yield right.mean()
    for calibration in (None, fit_calibration(seen), fit_calibration(left_out)):
        confidences = Rule(calibration=calibration).confidences(logits)
        table = confidence_table(confidences[np.arange(len(answers)), answers], right)
        yield np.abs(table[:, 1] - table[:, 2]).sum() / len(answers)


def main() -> None:
    """Print a Markdown table of means over the seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--encoder", default="facebook/dinov2-small")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--test-fraction", default=0.2, help="Raise it to leave few to train on.")
    flags = parser.parse_args()
    common = {"method": "fedq", "data": flags.data, "sites": 10, "encoders": flags.encoder}
    common["test-fraction"] = flags.test_fraction
    embed = Embedder(Settings.parse(common))
    trials = [
        EmbeddedFederation.plan(Settings.parse(common | {"seed": n}), embed)
        for n in range(flags.seeds)
    ]
    print("| Read-out | Accuracy | Uncalibrated | Training images as seen | Cross-validated |")
    print("|---|---:|---:|---:|---:|")
    for readout in CLASSIFYING_READOUTS:
        means = np.mean([list(errors(trial, readout)) for trial in trials], axis=0)
        print(f"| `{readout}` |", *(f"{mean:.3f} |" for mean in means))


if __name__ == "__main__":
    main()
