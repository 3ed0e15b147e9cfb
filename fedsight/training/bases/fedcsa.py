"""Our interpretation of FedCSA (Ma et al., 2021), of which only the abstract was available."""

from collections.abc import Sequence

import numpy as np
from flwr.app import ArrayRecord

from fedsight.config import protocol
from fedsight.core.arrays import Arrays
from fedsight.training.bases.fedavg import Averaging, SiteUpdate


class FedCsa(Averaging):
    """The head's row c is averaged with weights ∝ pᵢ · (class c's share of site i's images)."""

    def refine(
        self, model: ArrayRecord, updates: Sequence[SiteUpdate], learning_rate: float
    ) -> Arrays:
        """Average the head row by row. A class that no site has keeps the plain weights."""
        plain = np.array([[update.weight] for update in updates])
        counts = np.array([update.metrics[protocol.CLASS_COUNTS] for update in updates])
        weights = plain * counts / counts.sum(axis=1, keepdims=True)
        weights = np.where(weights.any(axis=0), weights, plain)
        weights /= weights.sum(axis=0)
        return {
            name: np.einsum("sc,sc...->c...", weights, [u.model[name].numpy() for u in updates])
            for name in ("head.weight", "head.bias")
        }
