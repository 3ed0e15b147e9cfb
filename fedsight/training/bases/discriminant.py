"""The head in closed form, from sums that each site sends once."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid

from fedsight.algorithms.discriminant import SiteSums, as_head, pool, totals_of
from fedsight.config import TrainingSettings, protocol
from fedsight.config.protocol import TrainRequest
from fedsight.core.array_file import ArrayFile
from fedsight.core.arrays import Arrays
from fedsight.training.bases.fedavg import Averaging, SiteState, SiteUpdate


def local_head(sums: SiteSums) -> Arrays:
    """Return a site's local model, which is the head that it would fit alone.

    It gives GA the site's gap, and plays no part in the global model.
    """
    return as_head(pool([sums], [1]))


@dataclass(frozen=True)
class PooledSums:
    """The `totals_of` some sites' sums, and each site's share in them."""

    totals: Arrays
    shares: dict[str, float]

    @classmethod
    def of(cls, sums: Mapping[str, SiteSums], equally: bool) -> Self:
        """Pool sums that came without masks."""
        shares = shares_of(sums, equally)
        return cls(totals_of(list(sums.values()), list(shares.values())), shares)


def shares_of(sums: Mapping[str, SiteSums], equally: bool) -> dict[str, float]:
    """Return equal shares, or those of the sites' numbers of images."""
    weights = {name: 1 if equally else float(site.counts.sum()) for name, site in sums.items()}
    total = sum(weights.values())
    return {name: weight / total for name, weight in weights.items()}


class ArrivedSums(dict[str, SiteSums]):
    """The sites' sums, which wait in a temporary file because each has a d × d matrix."""

    @cached_property
    def _file(self) -> ArrayFile:
        return ArrayFile()

    def take(self, site: str, reply: RecordDict) -> None:
        """Move the sums out of a reply, if it has any."""
        if (record := reply.array_records.pop(protocol.SUMS, None)) is not None:
            self[site] = SiteSums(self._file.add(protocol.from_record(record)))


class Discriminant(Averaging):
    """The linear discriminant of the sites' sums, in which site i has the weight pᵢ.

    The server keeps the sums, so a later round only weights them anew.
    """

    def __init__(self, recipe: TrainingSettings, parameter_names: Collection[str]) -> None:
        super().__init__(recipe, parameter_names)
        self._arrived = ArrivedSums()

    @property
    def sums(self) -> dict[str, SiteSums]:
        """Those of every site that has sent them."""
        return {name: SiteSums(self.sites[name].arrays) for name in sorted(self.sites)}

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Ask for the sums of each site that has not sent them yet."""
        messages = list(super().configure_train(server_round, arrays, config, grid))
        for message in messages:
            lacks_sums = self.site_of_node[message.metadata.dst_node_id] not in self.sites
            request = TrainRequest.unpack(config).model_copy(update={"send_sums": lacks_sums})
            message.content = RecordDict({**message.content, protocol.CONFIG: request.pack()})
        return messages

    def receive(self, site: str, reply: RecordDict) -> None:
        """Set the site's sums aside. They are used once its update has counted in a round."""
        self._arrived.take(site, reply)

    def refine(self, server_round: int, updates: Sequence[SiteUpdate]) -> Arrays:
        """Solve for the head. An absent site keeps its sums and its weight."""
        for update in updates:
            known = self.sites.get(update.site) or self._arrived[update.site]
            self.sites[update.site] = SiteState(update.weight, known.arrays)
        sums = self.sums
        return as_head(pool(list(sums.values()), [self.sites[name].weight for name in sums]))
