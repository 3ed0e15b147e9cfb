"""A FedQ model and the server's findings, as a run folder stores them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fedsight.arrays import Arrays
from fedsight.artifacts.formats import QuotientCard
from fedsight.artifacts.summaries import SiteSummary
from fedsight.artifacts.writing import RunWriter
from fedsight.config import Settings
from fedsight.errors import InputError, did_you_mean, listed
from fedsight.evaluation.site_scores import Assessment
from fedsight.quotient.server import Findings
from fedsight.site_file import OWN_MODEL


def store_model(
    writer: RunWriter,
    settings: Settings,
    classes: Sequence[str],
    anchors: Sequence[Path],
    summaries: Collection[SiteSummary],
    model: Arrays,
    assessment: Assessment | None = None,
) -> None:
    """Write the model, its anchors, and the summaries from which it can be rebuilt."""
    folders = [name for name in settings.encoders if Path(name).is_absolute()]
    encoders = dict.fromkeys([*(summary.encoder for summary in summaries), *folders])
    target = settings.target_among(classes)
    card = QuotientCard(
        classes=list(classes),
        image_size=settings.image_size,
        precision=settings.precision,
        encoders=[name for name in encoders if name != OWN_MODEL],
        readout=settings.readout,
        anchors=writer.record_anchors(anchors),
        calibrations=dict(assessment.calibrations) if assessment else {},
        positive=target.name if target else None,
        thresholds=dict(assessment.thresholds) if assessment else {},
    )
    writer.record_model(card, model)
    writer.record_summaries(summaries)


def require_known_sites(names: Iterable[str], sites: Collection[str], verb: str) -> None:
    """Refuse a name that is none of the sites'. `verb` says what was to be done with it."""
    for name in names:
        if name not in sites:
            raise InputError(
                f'There is no site "{name}" to {verb}.{did_you_mean(name, sites)} '
                f"The sites are {listed(sites)}."
            )


def run_figures(findings: Findings) -> dict[str, Any]:
    """Return the findings as fields of `RunResult`."""
    gate = asdict(findings.gate) if findings.gate else None
    return {"refused": findings.refused, "outliers": findings.outliers, "gate": gate}


def site_figures(findings: Findings, site: str) -> dict[str, float | None]:
    """Return the findings on one site as fields of `SiteResult`."""
    return {
        "reliability": findings.reliability.get(site),
        "coverage": findings.coverage.get(site),
        "noise_scale": findings.noise_scale.get(site),
    }
