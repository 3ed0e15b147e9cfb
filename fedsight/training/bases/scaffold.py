"""SCAFFOLD (Karimireddy et al., 2020), with every control variate kept at the server."""

from collections.abc import Iterable, Sequence

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from torch import Tensor

from fedsight.config import protocol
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

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send each site its correction with the model."""
        messages = list(super().configure_train(server_round, arrays, config, grid))
        common = self._common_variate()
        for message in messages if common else ():
            site = self.site_of_node.get(message.metadata.dst_node_id, "")
            correction = protocol.to_record(self._correction(site, common))
            message.content = RecordDict({**message.content, protocol.CORRECTION: correction})
        return messages

    def refine(self, server_round: int, updates: Sequence[SiteUpdate]) -> Arrays:
        """Update the variates. An absent site keeps its variate and its weight."""
        rate, common = self.recipe.learning_rate_in(server_round), self._common_variate()
        for update in updates:
            correction = self._correction(update.site, common)
            variate = {
                name: self.drift(update, name) / rate - correction.get(name, 0)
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
