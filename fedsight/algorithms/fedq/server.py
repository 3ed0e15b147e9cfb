"""FedQ at the server: from the sites' summaries to a geometry of the classes and a classifier.

`fuse` is the paper's five steps. `federate` is the whole job around it: it screens the summaries,
fuses them, and fits the read-out.
"""

from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from fedsight.algorithms.fedq.anchors import POOR_COVERAGE
from fedsight.algorithms.fedq.gate import Gate, fit_gate, leave_each_site_out
from fedsight.algorithms.fedq.geometry import (
    form_anchor_geometry,
    form_consensus,
    mean_scale,
    project,
    standardise_gram,
)
from fedsight.algorithms.fedq.options import Readout
from fedsight.algorithms.fedq.outliers import Suspicion, find_suspects
from fedsight.algorithms.fedq.privacy import NOISED_MIXES, NOISED_PROFILES, noise_weight
from fedsight.algorithms.fedq.readout import fit_readout
from fedsight.algorithms.fedq.screening import find_unusable
from fedsight.algorithms.fedq.summary import Contribution, Summary
from fedsight.algorithms.fedq.transport import fused_geometry
from fedsight.algorithms.linalg import cosines
from fedsight.core.arrays import Arrays, Matrix, Vector
from fedsight.core.errors import RunError, listed

GEOMETRY = "geometry"


@dataclass(frozen=True)
class Fusion:
    """The geometry of the classes, and what it was made from.

    Attributes
    ----------
    geometry : (C, C)
        The similarity of the classes, positive semidefinite.
    direct : (C, C)
        The consensus D of the sites' Gram matrices.
    reliabilities : (K,)
        Each site's correlation with the others, or NaN where it cannot be measured.
    anchor, gate
        The (C, C) anchor geometry A, and what blends it with D. None without anchors.
    """

    geometry: Matrix
    direct: Matrix
    reliabilities: Vector
    anchor: Matrix | None = None
    gate: Gate | None = None


def fuse(summaries: Sequence[Summary]) -> Fusion:
    """Return one geometry of the classes. The order of the summaries matters only to rounding."""
    # 1. Standardise each site's Gram matrix, since encoders agree on order more than on scale.
    grams = [standardise_gram(summary) for summary in summaries]

    # 2. Form the consensus D: each pair's weighted mean over the S sites that hold both classes.
    direct, support, reliabilities = form_consensus(grams)
    if summaries[0].profiles is None:  # Without anchors, go straight to step 5.
        return Fusion(project(direct.astype(np.float64), mean_scale(grams)), direct, reliabilities)

    # 3. Form the anchor geometry A: the standardised cosines of the classes' mean profiles.
    anchor, anchor_scale = form_anchor_geometry(summaries)

    # 4. Gate the two: α·D + (1 − α)·A, where α = σ(a + b·S/K).
    gate = fit_gate(leave_each_site_out(summaries, grams, reliabilities))
    blend = gate.blend(direct, anchor, support, num_sites=len(summaries))

    # 5. Restore the scale, and project onto the positive semidefinite matrices.
    geometry = project(blend, mean_scale(grams, default=anchor_scale))
    return Fusion(geometry, direct, reliabilities, anchor, gate)


@dataclass(frozen=True)
class Findings:
    """What the server learnt about the sites, by name.

    Attributes
    ----------
    refused
        Why a summary could not be used.
    outliers
        Sites that were left out, because their labels or their encoder are evidently broken.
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
    suspects
        What is odd about each outlier, and about each site that is kept in spite of a doubt.
    """

    refused: dict[str, str] = field(default_factory=dict)
    outliers: list[str] = field(default_factory=list)
    reliability: dict[str, float] = field(default_factory=dict)
    coverage: dict[str, float] = field(default_factory=dict)
    noise_scale: dict[str, float] = field(default_factory=dict)
    unheld_classes: list[int] = field(default_factory=list)
    gate: Gate | None = None
    suspects: dict[str, Suspicion] = field(default_factory=dict)

    def warnings(self, classes: Sequence[str] = ()) -> list[str]:
        """Return what the user should hear about, a sentence or two each."""
        warnings = [
            f'The summary of "{site}" is refused: {why}.' for site, why in self.refused.items()
        ]
        return warnings + self.data_warnings(classes)

    def data_warnings(self, classes: Sequence[str] = ()) -> list[str]:
        """Return the warnings about the summaries that were not refused."""
        warnings = [self._about(site, suspicion) for site, suspicion in self.suspects.items()]
        unlike = [
            s for s, value in self.reliability.items() if value < 0 and s not in self.suspects
        ]
        if unlike:
            warnings.append(
                f"The reliability of {listed(unlike)} is below 0, so it hardly counts in the "
                "geometry of the classes. With few classes that is often chance, and the "
                "classifier uses all its images."
            )
        if poor := {site: share for site, share in self.coverage.items() if share < POOR_COVERAGE}:
            warnings.append(
                f"The anchors are unlike the images of {listed(poor)} (coverage down to "
                f"{min(poor.values()):.2f}), so little crosses between encoders. "
                "Choose anchors that resemble them."
            )
        if self.unheld_classes:
            names = (classes[i] if classes else f"number {i}" for i in self.unheld_classes)
            warnings.append(
                f"No site in the model holds these classes: {listed(names)}. They are never "
                "predicted, and their place in the geometry means nothing."
            )
        return warnings

    def _about(self, site: str, suspicion: Suspicion) -> str:
        if site in self.outliers:
            return (
                f'"{site}" is left out: {suspicion.reason}. Check its labels and its encoder. '
                "If they are right, name it in the setting keep-sites."
            )
        if suspicion.is_sure:
            return f'"{site}" is kept only because keep-sites names it: {suspicion.reason}.'
        return (
            f'"{site}" is kept, though {suspicion.reason}. That can be chance, or images that look '
            "different. Check its labels and its encoder."
        )


def federate(
    contributions: Mapping[str, Contribution], readout: Readout, keep: Container[str] = ()
) -> tuple[Arrays, Findings]:
    """Return the model's arrays, and the findings. The order of the sites changes no bit.

    No site in `keep` is left out as an outlier.
    """
    refused = find_unusable(contributions, readout)
    usable = {site: sent for site, sent in sorted(contributions.items()) if site not in refused}
    if not usable:
        reasons = Findings(refused).warnings()[:2]
        raise RunError(" ".join(["No site sent a usable summary.", *reasons]))

    noised = {site: sent for site, sent in usable.items() if sent.is_noised}
    exact = {site: Summary(**sent.arrays) for site, sent in usable.items() if site not in noised}
    suspects = find_suspects(exact)
    findings = Findings(
        refused=refused,
        outliers=[site for site, found in suspects.items() if found.is_sure and site not in keep],
        suspects=suspects,
        coverage={site: float(s.coverage) for site, s in exact.items() if s.coverage is not None},
        noise_scale={site: sent.noise_scale for site, sent in noised.items()},
    )
    kept = {site: summary for site, summary in exact.items() if site not in findings.outliers}

    if noised:
        model = _model_with_noise(noised.values(), kept.values())
    else:
        model, findings = _exact_model(kept, readout, findings)
    return {name: _as_stored(array) for name, array in model.items()}, findings


def _as_stored(array: Matrix) -> Matrix:
    return array if array.dtype == np.float16 else array.astype(np.float32, order="C")


def _exact_model(
    by_site: Mapping[str, Summary], readout: Readout, findings: Findings
) -> tuple[Arrays, Findings]:
    """Return the geometry and the read-out, and the findings with what `fuse` adds to them."""
    summaries = list(by_site.values())
    fusion = fuse(summaries)
    if readout == "none" and not fusion.direct.any():
        raise RunError(
            "No site holds three classes that differ, so without anchors there is no geometry to "
            "find. Use another read-out."
        )
    model = {GEOMETRY: fusion.geometry} | fit_readout(summaries, readout)
    if all(summary.origin is not None for summary in summaries):
        # `transport` knows every class in each encoder's space, which beats the gate's estimate.
        model[GEOMETRY], fusion = fused_geometry(summaries), replace(fusion, gate=None)
    reliabilities = zip(by_site, fusion.reliabilities, strict=True)
    return model, replace(
        findings,
        reliability={site: float(value) for site, value in reliabilities if np.isfinite(value)},
        unheld_classes=np.flatnonzero(sum(site.counts for site in summaries) == 0).tolist(),
        gate=fusion.gate,
    )


def _model_with_noise(noised: Collection[Contribution], exact: Collection[Summary]) -> Arrays:
    """Add up the class sums. Without counts there is no consensus, so they give the geometry."""
    images_per_class = float(np.mean([summary.counts.mean() for summary in exact] or 1))
    parts = [(NOISED_PROFILES, summary.profile_sums()) for summary in exact]
    for sent in noised:
        ((kind, sums),) = sent.arrays.items()
        parts.append((kind, sums * noise_weight(sent.noise_scale, sums.shape[1], images_per_class)))
    model: Arrays = {
        name: np.array(own, np.float64).sum(axis=0)
        for kind, name in ((NOISED_PROFILES, "profiles"), (NOISED_MIXES, "mixes"))
        if (own := [sums for each, sums in parts if each == kind])
    }
    model[GEOMETRY] = cosines(np.sum(list(model.values()), axis=0))
    if exact and all(NOISED_MIXES in sent.arrays for sent in noised):
        model["exact_counts"] = np.sum([summary.counts for summary in exact], axis=0)
    return model
