"""What `fedsight adapt` needs of a FedQ run: its head for one encoder, and a way to store."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedsight.algorithms.adaptation import Correction
from fedsight.algorithms.fedq.server import GEOMETRY
from fedsight.config.site_file import OWN_MODEL
from fedsight.datasets.images.scales import Scales
from fedsight.evaluation.rule import Calibration
from fedsight.models.encoder import Encoder
from fedsight.runs import reading
from fedsight.runs.inference.fedq_heads import Head, head_for
from fedsight.runs.writing import RunWriter


@dataclass(frozen=True)
class QuotientAdapter:
    """A FedQ run as an encoder sees it, which need not have taken part."""

    run: Path
    fingerprint: str
    head: Head

    @classmethod
    def of(cls, run: Path, encoder: Encoder) -> Self:
        """Find or make the encoder's head."""
        card, tensors = reading.read_quotient_card(run), reading.read_model(run)[1]
        return cls(run, encoder.fingerprint, head_for(run, card, tensors, encoder, folded=True))

    def store(
        self,
        correction: Correction,
        encoder: str,
        calibration: Calibration | None,
        threshold: float | None,
        scales: Scales | None,
        writer: RunWriter,
    ) -> None:
        """Write a model with only the corrected head, which fits only this encoder."""
        card, geometry = reading.read_quotient_card(self.run), reading.read_geometry(self.run)[1]
        card.encoders, card.anchors = card.encoders if encoder == OWN_MODEL else [encoder], []
        card.calibrations = {self.fingerprint: calibration} if calibration else {}
        card.thresholds = {} if threshold is None else {self.fingerprint: threshold}
        card.scales = scales
        head = Head(self.head.readout.corrected(correction))
        writer.record_model(card, {GEOMETRY: geometry} | head.tensors(self.fingerprint))
