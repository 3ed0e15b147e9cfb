"""FedNova (Wang et al., 2020): a site that takes more steps does not move the model further."""

from collections.abc import Sequence

import numpy as np
from flwr.app import ArrayRecord

from fedsight.core.arrays import Arrays
from fedsight.training.bases.fedavg import Averaging, SiteUpdate, weighted_mean


class FedNova(Averaging):
    """x ← x − (Σ pᵢnᵢ) Σ pᵢ(x − yᵢ)/nᵢ, with nᵢ a site's effective number of steps."""

    def refine(
        self, model: ArrayRecord, updates: Sequence[SiteUpdate], learning_rate: float
    ) -> Arrays:
        """Move each parameter by the mean drift, for the mean number of steps."""
        weights = [update.weight for update in updates]
        steps = float(np.average([*map(self.effective_steps, updates)], weights=weights))
        return {
            name: model[name].numpy()
            - steps * weighted_mean((self.drift(model, u, name) for u in updates), weights)
            for name in self.parameter_names
        }
