"""SCAFFOLD (Karimireddy et al., 2020), with every control variate kept at the server."""

from collections.abc import Iterable, Iterator, Sequence

import torch
from flwr.app import ArrayRecord
from torch import Tensor

from fedsight.core.arrays import Arrays
from fedsight.training.bases.fedavg import (
    Averaging,
    LocalRule,
    SiteState,
    SiteUpdate,
    weighted_mean,
)
from fedsight.training.loop import LocalRound


class Corrected(LocalRule):
    """Step along g + (c − cᵢ). The correction is absent in the first round, when it is zero."""

    def __init__(self, local_round: LocalRound) -> None:
        super().__init__(local_round)
        self._correction = {
            name: torch.empty_like(self.network.get_parameter(name)).copy_(values)
            for name, values in local_round.correction.items()
        }

    def backward(self, inputs: Tensor, labels: Tensor) -> Tensor:
        """Correct the gradient, before momentum sees it."""
        loss = super().backward(inputs, labels)
        if self._correction:
            for name, _, gradient in self.gradients():
                gradient.add_(self._correction[name])
        return loss


class Scaffold(Averaging):
    """cᵢ ← cᵢ − c + (x − yᵢ)/(nᵢη), and c = Σ pᵢcᵢ.

    An unweighted c would steer every site towards the unweighted optimum, and so cancel GA.
    """

    def corrections(self, sites: Iterable[str]) -> Iterator[Arrays]:
        """Yield each site's c − cᵢ."""
        common = self._common_variate()
        return (self._correction(site, common) for site in sites)

    def refine(
        self, model: ArrayRecord, updates: Sequence[SiteUpdate], learning_rate: float
    ) -> Arrays:
        """Update the variates. An absent site keeps its variate and its weight."""
        common = self._common_variate()
        for update in updates:
            correction = self._correction(update.site, common)
            variate = {
                name: self.drift(model, update, name) / learning_rate - correction.get(name, 0)
                for name in self.parameter_names
            }
            self.sites[update.site] = SiteState(update.weight, variate)
        return {}

    def _common_variate(self) -> Arrays:
        """Return c, or nothing while it is zero."""
        sites = self.sites.values()
        return {
            name: weighted_mean((site.arrays[name] for site in sites), [s.weight for s in sites])
            for name in (self.parameter_names if sites else ())
        }

    def _correction(self, site: str, common: Arrays) -> Arrays:
        """Return c − cᵢ."""
        own = self.sites[site].arrays if site in self.sites else {}
        return {name: values - own.get(name, 0) for name, values in common.items()}
