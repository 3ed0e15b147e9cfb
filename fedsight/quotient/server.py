"""The server's whole step: from what the sites sent to the model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedsight.arrays import Arrays, Vector
from fedsight.config import Readout
from fedsight.errors import RunError, listed
from fedsight.quotient.anchors import POOR_COVERAGE
from fedsight.quotient.contribution import Contribution
from fedsight.quotient.gate import Gate
from fedsight.quotient.geometry import fuse
from fedsight.quotient.linalg import cosines
from fedsight.quotient.privacy import NOISED_SUMS, noise_weight
from fedsight.quotient.readout import fit_readout
from fedsight.quotient.screening import (
    agreements,
    far_below_the_rest,
    find_faults,
    measurable_reliabilities,
)
from fedsight.quotient.summary import Summary

GEOMETRY = "geometry"


@dataclass(frozen=True)
class Findings:
    """What the server learnt about the sites, by name.

    Attributes
    ----------
    refused
        Why a summary could not be used.
    outliers
        Sites that were left out because their classes agree with no other site's.
    reliability
        The correlation of a site's geometry with the others', where they overlap enough to tell.
    coverage
        How well the anchors cover a site's images, from 0 to 1.
    noise_scale
        The σ of each site that sent noised sums. Nothing else can be known of those sites.
    unheld_classes
        The positions of the classes that no site in the model holds.
    gate
        The fitted gate, if the geometry had two sources to blend.
    """

    refused: dict[str, str] = field(default_factory=dict)
    outliers: list[str] = field(default_factory=list)
    reliability: dict[str, float] = field(default_factory=dict)
    coverage: dict[str, float] = field(default_factory=dict)
    noise_scale: dict[str, float] = field(default_factory=dict)
    unheld_classes: list[int] = field(default_factory=list)
    gate: Gate | None = None

    def warnings(self, classes: Sequence[str] = ()) -> list[str]:
        """Return what the user should hear about, a sentence or two each."""
        lines = [
            f'The summary of "{site}" is refused: {why}.' for site, why in self.refused.items()
        ]
        lines += [
            f'"{site}" is left out: its classes agree with no other site\'s. '
            "Check its labels and its encoder."
            for site in self.outliers
        ]
        return lines + self.doubts(classes)

    def doubts(self, classes: Sequence[str] = ()) -> list[str]:
        """Return the warnings that are about the data, and not about a site that is left out."""
        lines = []
        if poor := {site: share for site, share in self.coverage.items() if share < POOR_COVERAGE}:
            lines.append(
                f"The anchors are unlike the images of {listed(poor)} (coverage down to "
                f"{min(poor.values()):.2f}), so little crosses between encoders. "
                "Choose anchors that resemble them."
            )
        if self.unheld_classes:
            names = (classes[i] if classes else f"number {i}" for i in self.unheld_classes)
            lines.append(
                f"No site in the model holds these classes: {listed(names)}. They are never "
                "predicted, and their place in the geometry means nothing."
            )
        return lines


def federate(
    contributions: Mapping[str, Contribution], readout: Readout
) -> tuple[Arrays, Findings]:
    """Return the model's arrays, and the findings. The order of the sites changes no bit."""
    findings = Findings(refused=find_faults(contributions, readout))
    usable = {
        site: sent for site, sent in sorted(contributions.items()) if site not in findings.refused
    }
    if not usable:
        raise RunError(" ".join(["No site sent a usable summary.", *findings.warnings()[:2]]))
    summaries = {
        site: Summary(**sent.arrays) for site, sent in usable.items() if not sent.is_noised
    }
    coverage = {
        site: float(summary.coverage)
        for site, summary in summaries.items()
        if summary.coverage is not None
    }
    outliers = _find_outliers(summaries, readout)
    kept = {site: summary for site, summary in summaries.items() if site not in outliers}
    findings = replace(findings, outliers=outliers, coverage=coverage)

    if noised := {site: sent for site, sent in usable.items() if sent.is_noised}:
        model = _model_with_noise(noised.values(), kept.values())
        findings = replace(findings, noise_scale={s: c.noise_scale for s, c in noised.items()})
    else:
        model, findings = _exact_model(kept, readout, findings)
    return {name: array.astype(np.float32, order="C") for name, array in model.items()}, findings


def _exact_model(
    summaries: Mapping[str, Summary], readout: Readout, findings: Findings
) -> tuple[Arrays, Findings]:
    in_order = list(summaries.values())
    fusion = fuse(in_order)
    if readout == "none" and not fusion.direct.any():
        raise RunError(
            "No site holds three classes that differ, so without anchors there is no geometry to "
            "find. Use another read-out."
        )
    return {GEOMETRY: fusion.geometry} | fit_readout(in_order, readout), replace(
        findings,
        reliability=_measured(summaries, fusion.reliabilities),
        unheld_classes=np.flatnonzero(sum(site.counts for site in in_order) == 0).tolist(),
        gate=fusion.gate,
    )


def _model_with_noise(noised: Iterable[Contribution], plain: Collection[Summary]) -> Arrays:
    """Add up the class sums. Without counts there is no consensus, so they give the geometry."""
    images_per_class = float(np.mean([summary.counts.mean() for summary in plain] or 1))
    parts = [summary.profile_sums() for summary in plain]
    for sent in noised:
        sums = sent.arrays[NOISED_SUMS]
        parts.append(sums * noise_weight(sent.noise_scale, sums.shape[1], images_per_class))
    pooled = np.array(parts, dtype=np.float64).sum(axis=0)
    return {GEOMETRY: cosines(pooled), "profiles": pooled}


def _find_outliers(summaries: Mapping[str, Summary], readout: Readout) -> list[str]:
    if not summaries:
        return []
    if readout == "none":
        scores = measurable_reliabilities(list(summaries.values()))
    else:
        scores = agreements(list(summaries.values()))
    return [list(summaries)[position] for position in far_below_the_rest(scores)]


def _measured(sites: Iterable[str], values: Vector) -> dict[str, float]:
    return {site: float(x) for site, x in zip(sites, values, strict=True) if np.isfinite(x)}
