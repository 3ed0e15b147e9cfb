"""A FedQ model's linear head for each encoder: made once from the anchors, and then stored.

With its head an encoder needs neither the anchors nor the sites' sums, so those stay private.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch

from fedsight.algorithms.adaptation import TYPICAL, Typical
from fedsight.algorithms.fedq.readout import (
    LinearReadout,
    has_classifier,
    has_own_head,
    has_sums,
    pooled_in,
)
from fedsight.core.arrays import Arrays, Matrix
from fedsight.core.errors import FedsightError, InputError
from fedsight.datasets.images.scales import Scales
from fedsight.models.embedding import embed
from fedsight.models.encoder import Encoder
from fedsight.models.spec import EncoderSpec
from fedsight.models.warm import frozen_encoder
from fedsight.runs.fedq_folder import Heads, anchor_files, read_sums
from fedsight.runs.formats import QuotientCard

logger = logging.getLogger(__name__)


class Head(NamedTuple):
    """All that one encoder needs. A model with noise, or one site's, has nothing `typical`."""

    readout: LinearReadout
    typical: Typical | None = None

    @classmethod
    def of(cls, model: Arrays, anchor_embeddings: Matrix) -> Self:
        """Fit a model, as the sites receive it, to the encoder that embedded the anchors."""
        readout = LinearReadout.of(model, anchor_embeddings).folded(anchor_embeddings)
        if not has_sums(model) or has_own_head(model):
            return cls(readout)
        pooled = pooled_in(model, anchor_embeddings)
        means = pooled.means()
        centre = means[np.isfinite(readout.biases)].mean(axis=0)
        # The centring, if there is any, is undone.
        features = readout.origin + pooled.space.radius * centre
        return cls(readout, Typical.of(means @ readout.weights + readout.biases, features))

    def tensors(self, fingerprint: str) -> Arrays:
        """Return the tensors that a model stores for the encoder with this fingerprint."""
        typical = self.typical.tensors(f"{fingerprint}.{TYPICAL}") if self.typical else {}
        return self.readout.tensors(f"{fingerprint}.") | typical

    @classmethod
    def stored(cls, tensors: Arrays, fingerprint: str) -> Self | None:
        """Undo `tensors`, if the model has a head for this encoder."""
        readout = LinearReadout.stored(tensors, f"{fingerprint}.")
        typical = Typical.take_from(dict(tensors), f"{fingerprint}.{TYPICAL}")
        return cls(readout, typical) if readout else None


def make_heads(
    model: Arrays,
    anchors: Sequence[Path],
    specs: Iterable[EncoderSpec],
    scales: Scales | None,
) -> Heads:
    """Return each encoder's head, for a model as the sites receive it."""
    heads = Heads({}, {}, scales)
    for spec in dict.fromkeys(specs) if anchors else ():
        choice = spec.choice
        try:
            # In fp32, as in the sites' test.
            encoder = frozen_encoder(replace(spec, precision="fp32"), torch.device("cpu"))
            embedded = embed(encoder, anchors, "anchors")
        except FedsightError as error:  # The sites' work must not be lost for this.
            logger.warning(
                'Warning: the model has no head for "%s", which therefore works only with the '
                "run's private folder. %s",
                *(choice.encoder or choice.factory, error),
            )
        else:
            heads.tensors[choice] = Head.of(model, embedded).tensors(encoder.fingerprint)
            if choice.encoder and encoder.revision:
                heads.revisions[choice.encoder] = encoder.revision
    return heads


def head_for(
    folder: Path, card: QuotientCard, tensors: Arrays, encoder: Encoder, folded: bool = False
) -> Head:
    """Return an encoder's stored head, or else make one from the anchors and the sums.

    Unless it is to be `folded`, a model of format 1 keeps the form in which it was calibrated.
    """
    stored = Head.stored(tensors, encoder.fingerprint)
    if stored and not has_own_head(tensors):
        return stored
    if not card.anchors:
        raise InputError(
            f"{folder} was adapted to one site, and works only with that site's encoder. "
            "Name it with --encoder, or give the site's site.toml with --site-file."
        )
    need = "A site's own head" if has_own_head(tensors) else "An encoder with no head in the model"
    anchors = embed(encoder, anchor_files(folder, card, need), "anchors")
    if not has_classifier(tensors):
        return Head.of(read_sums(folder) | tensors, anchors)
    return Head.of(tensors, anchors) if folded else Head(LinearReadout.of(tensors, anchors))
