"""What `fedsight adapt` needs of a FedQ run: its classes under one encoder, and a way to store."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedsight.arrays import Matrix
from fedsight.artifacts import reading
from fedsight.artifacts.writing import RunWriter
from fedsight.errors import InputError
from fedsight.evaluation.rule import Calibration
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder
from fedsight.models.feature_cache import FeatureCache
from fedsight.quotient.anchors import CentredSpace
from fedsight.quotient.moments import Gaussians
from fedsight.quotient.readout import has_sums, own_head_tensors, pooled_in
from fedsight.site_file import OWN_MODEL


@dataclass(frozen=True)
class QuotientAdapter:
    """A FedQ run as an encoder sees it, which need not have taken part."""

    run: Path
    fingerprint: str
    space: CentredSpace
    federation: Gaussians

    @classmethod
    def of(cls, run: Path, encoder: Encoder) -> Self:
        """Carry the run's classes into the encoder's space."""
        model = reading.read_model(run)[1]
        if not has_sums(model):
            raise InputError(
                f"{run} cannot be adapted, since its model has noise or comes from an earlier "
                "fedsight. A new run without --epsilon can be. `fedsight evaluate` works as it is."
            )
        paths = reading.anchor_files(run, reading.read_quotient_card(run))
        pooled = pooled_in(model, embed(encoder, paths, FeatureCache.default(), "anchors"))
        return cls(run, encoder.fingerprint, pooled.space, pooled.classes())

    def points(self, features: Matrix) -> Matrix:
        """Return the encoder's (n, d) features in the space of `federation`."""
        return self.space.place(features)

    def store(
        self,
        classes: Gaussians,
        encoder: str,
        calibration: Calibration | None,
        threshold: float | None,
        writer: RunWriter,
    ) -> None:
        """Write the run's model with a head for these classes, which fits only this encoder."""
        card, model = reading.read_quotient_card(self.run), reading.read_model(self.run)[1]
        writer.record_anchors(reading.anchor_files(self.run, card))
        card.encoders = card.encoders if encoder == OWN_MODEL else [encoder]
        card.calibrations = {self.fingerprint: calibration} if calibration else {}
        card.thresholds = {} if threshold is None else {self.fingerprint: threshold}
        writer.record_model(card, model | own_head_tensors(self.space, classes))
