"""A FedQ model and the server's findings, as a run folder stores them."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from functools import reduce
from operator import or_
from pathlib import Path
from typing import Any, NamedTuple

from fedsight.algorithms.fedq.server import GEOMETRY, Findings
from fedsight.config import Settings
from fedsight.config.site_file import OWN_MODEL, EncoderChoice
from fedsight.core.arrays import Arrays
from fedsight.core.errors import InputError, did_you_mean, listed
from fedsight.datasets.images.scales import Scales
from fedsight.evaluation.assessment import Assessment
from fedsight.runs import layout
from fedsight.runs.formats import Caution, QuotientCard
from fedsight.runs.reading import damaged, find_private, read_tensors, where_private
from fedsight.runs.summaries import SiteSummary
from fedsight.runs.writing import RunWriter, tensors_to_bytes


class Heads(NamedTuple):
    """Each encoder's head, with the revisions and the scales that the heads were made for."""

    tensors: dict[EncoderChoice, Arrays]
    revisions: dict[str, str]
    scales: Scales | None


def store_model(
    writer: RunWriter,
    settings: Settings,
    classes: Sequence[str],
    anchors: Sequence[Path],
    summaries: Collection[SiteSummary],
    model: Arrays,
    heads: Heads,
    assessment: Assessment | None = None,
) -> None:
    """Write the encoders' heads, and keep all that they were made from in the private folder."""
    names = [f"{index:04}{path.suffix.lower()}" for index, path in enumerate(anchors)]
    for name, path in zip(names, anchors, strict=True):  # Their own names may give classes away.
        writer.record_private(f"{layout.ANCHORS}/{name}", path.read_bytes())
    if anchors:
        writer.record_private(layout.SUMS, tensors_to_bytes(model))

    folders = [name for name in settings.encoders if Path(name).is_absolute()]
    encoders = dict.fromkeys([*(summary.encoder for summary in summaries), *folders])
    have_heads = {choice.encoder for choice in heads.tensors}
    encoders = dict.fromkeys(sorted(encoders, key=lambda name: name not in have_heads))
    card = QuotientCard(
        classes=list(classes),
        image_size=settings.image_size,
        precision=settings.precision,
        encoders=[name for name in encoders if name != OWN_MODEL],
        revisions=heads.revisions,
        scales=heads.scales,
        whole_image=settings.whole_image,
        readout=settings.readout,
        anchors=names,
        calibrations=dict(assessment.calibrations) if assessment else {},
        positive=settings.task_for(classes).positive,
        thresholds=dict(assessment.thresholds) if assessment else {},
    )
    writer.record_model(card, reduce(or_, heads.tensors.values(), {GEOMETRY: model[GEOMETRY]}))
    writer.record_summaries(summaries)


def anchor_files(folder: Path, card: QuotientCard, need: str) -> list[Path]:
    """Return a run's anchors, in their order. `need` says what they are for, if they are absent."""
    home = folder / layout.ANCHORS  # Format 1 has them in the run folder.
    if card.anchors and (card.format_version > 1 or not home.is_dir()):
        home = _in_private(folder, layout.ANCHORS, f"{need} needs the anchors")
    paths = [home / name for name in card.anchors]
    for path in paths:
        if not path.is_file():
            raise damaged(path)
    return paths


def read_sums(folder: Path) -> Arrays:
    """Return the model as the sites received it, which is the sum of their summaries."""
    return read_tensors(_in_private(folder, layout.SUMS, "A new head needs the sites' sums"))


def _in_private(folder: Path, name: str, need: str) -> Path:
    if path := find_private(folder, name):
        return path
    raise InputError(
        f"{need}, which are in the private folder of {folder}. Ask the run's owner for "
        f"{layout.ANCHORS}/, {layout.SUMS} and {layout.SETTINGS} from there. "
        + where_private(folder)
    )


def require_known_sites(names: Iterable[str], sites: Collection[str], verb: str) -> None:
    """Refuse a name that is none of the sites'. `verb` says what was to be done with it."""
    for name in names:
        if name not in sites:
            raise InputError(
                f'There is no site "{name}" to {verb}.{did_you_mean(name, sites)} '
                f"The sites are {listed(sites)}."
            )


def finding_cautions(findings: Findings, classes: Sequence[str]) -> list[Caution]:
    """Return the warnings about the summaries. They name only sites and classes."""
    return [Caution(kind="summaries", text=text) for text in findings.data_warnings(classes)]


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
