"""What a run folder stores of FedQ: a linear head for each encoder, and what those were made from.

With its head an encoder needs neither the anchors nor the sites' sums, so those stay private.
"""

import logging
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fedsight.algorithms.adaptation import TYPICAL, Typical
from fedsight.algorithms.fedq.readout import LinearReadout, has_own_head, has_sums, pooled_in
from fedsight.algorithms.fedq.server import GEOMETRY, Findings
from fedsight.config.site_file import OWN_MODEL, EncoderChoice
from fedsight.core.arrays import Arrays, Matrix
from fedsight.core.errors import FedsightError, InputError, did_you_mean, listed
from fedsight.models.spec import EncoderSpec
from fedsight.runs import layout
from fedsight.runs.cautions import ODD_SUMMARIES
from fedsight.runs.formats import Caution, QuotientInfo, SavedModel, tensors_to_bytes
from fedsight.runs.reading import find_private, read_tensors, where_private
from fedsight.runs.summaries import SUFFIX, SiteSummary

logger = logging.getLogger(__name__)


class EncoderHead(NamedTuple):
    """All that one encoder needs. A model with noise, or one site's, has nothing `typical`."""

    fingerprint: str
    readout: LinearReadout
    typical: Typical | None = None

    @classmethod
    def of(cls, sums: Arrays, anchor_embeddings: Matrix, fingerprint: str) -> Self:
        """Fit a model, as the sites receive it, to the encoder that embedded the anchors."""
        readout = LinearReadout.of(sums, anchor_embeddings).folded(anchor_embeddings)
        if not has_sums(sums) or has_own_head(sums):
            return cls(fingerprint, readout)
        pooled = pooled_in(sums, anchor_embeddings)
        means = pooled.means()
        centre = means[np.isfinite(readout.biases)].mean(axis=0)
        # The centring, if there is any, is undone.
        features = readout.origin + pooled.space.radius * centre
        typical = Typical.of(means @ readout.weights + readout.biases, features)
        return cls(fingerprint, readout, typical)

    def tensors(self) -> Arrays:
        """Return the tensors that a model stores for this encoder."""
        typical = self.typical.tensors(f"{self.fingerprint}.{TYPICAL}") if self.typical else {}
        return self.readout.tensors(f"{self.fingerprint}.") | typical

    @classmethod
    def stored(cls, tensors: Arrays, fingerprint: str) -> Self | None:
        """Undo `tensors`, if the model has a head for this encoder."""
        readout = LinearReadout.stored(tensors, f"{fingerprint}.")
        typical = Typical.take_from(dict(tensors), f"{fingerprint}.{TYPICAL}")
        return cls(fingerprint, readout, typical) if readout else None


def saved_model(
    info: QuotientInfo, sums: Arrays, anchors: Sequence[Path], choices: Iterable[EncoderChoice]
) -> SavedModel:
    """Return the model with a head for each of these encoders, which then come first in `info`."""
    # These load torch, which the commands that only read a run's files do without.
    import torch

    from fedsight.models.embedding import embed
    from fedsight.models.warm import frozen_encoder

    tensors, revisions, have_heads = {GEOMETRY: sums[GEOMETRY]}, {}, set()
    for choice in dict.fromkeys(choices) if anchors else ():
        # In fp32, as in the sites' test.
        spec = EncoderSpec(
            choice, info.image_size, info.whole_image, info.scales, frames=info.frames
        )
        try:
            encoder = frozen_encoder(spec, torch.device("cpu"))
            embedded = embed(encoder, anchors, "anchors")
        except FedsightError as error:  # The sites' work must not be lost for this.
            logger.warning(
                'Warning: the model has no head for "%s", which therefore works only with the '
                "run's private folder. %s",
                *(choice.encoder or choice.factory, error),
            )
            continue
        tensors |= EncoderHead.of(sums, embedded, encoder.fingerprint).tensors()
        have_heads.add(choice.encoder)
        if choice.encoder and encoder.revision:
            revisions[choice.encoder] = encoder.revision
    names = (name for name in dict.fromkeys(info.encoders) if name != OWN_MODEL)
    changes = {
        "encoders": sorted(names, key=lambda name: name not in have_heads),
        "revisions": revisions,
        "anchors": _anchor_names(anchors),
    }
    return SavedModel(info.model_copy(update=changes), tensors)


def private_files(
    anchors: Sequence[Path], sums: Arrays, summaries: Iterable[SiteSummary]
) -> dict[str, bytes]:
    """Return all that the heads were made from, as the files of the private folder."""
    files = {f"{n:04}{SUFFIX}": summary.to_bytes() for n, summary in enumerate(summaries, start=1)}
    for name, path in zip(_anchor_names(anchors), anchors, strict=True):
        files[f"{layout.ANCHORS}/{name}"] = path.read_bytes()
    return files | ({layout.SUMS: tensors_to_bytes(sums)} if anchors else {})


def _anchor_names(anchors: Sequence[Path]) -> list[str]:
    """Return numbers for names, since the anchors' own may give their classes away."""
    return [f"{index:04}{path.suffix.lower()}" for index, path in enumerate(anchors)]


def anchor_files(folder: Path, info: QuotientInfo, need: str) -> list[Path]:
    """Return a run's anchors, in their order. `need` says what they are for, if they are absent."""
    if not info.anchors:
        return []
    home = _in_private(folder, layout.ANCHORS, f"{need} needs the anchors")
    paths = [home / name for name in info.anchors]
    for path in paths:
        if not path.is_file():
            raise layout.damaged(path)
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
    return [Caution(kind=ODD_SUMMARIES, text=text) for text in findings.data_warnings(classes)]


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
