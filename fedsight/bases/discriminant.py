"""The head in closed form, from sums that each site sends once."""

from collections.abc import Iterable, Sequence

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid

from fedsight import protocol
from fedsight.arrays import Arrays
from fedsight.bases.fedavg import Averaging, SiteState, SiteUpdate
from fedsight.discriminant import SiteSums, as_head, pool
from fedsight.protocol import TrainRequest


def local_head(sums: SiteSums) -> Arrays:
    """Return a site's local model, which is the head that it would fit alone.

    It gives GA the site's gap, and plays no part in the global model.
    """
    return as_head(pool([sums], [1]))


class Discriminant(Averaging):
    """The linear discriminant of the sites' sums, in which site i has the weight pᵢ.

    The server keeps the sums, so a later round only weights them anew.
    """

    @property
    def sums(self) -> dict[str, SiteSums]:
        """Those of every site that has sent them."""
        return {name: SiteSums(**self.sites[name].arrays) for name in sorted(self.sites)}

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

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Take the sums out of the replies that have some, and go on as any base does."""
        replies = [reply for reply in replies if reply.has_content()]
        for reply in replies:
            if protocol.SUMS in reply.content:
                sums = protocol.from_record(reply.content.array_records.pop(protocol.SUMS))
                self.sites[protocol.site_name(reply)] = SiteState(0, sums)
        return super().aggregate_train(server_round, replies)

    def refine(self, server_round: int, updates: Sequence[SiteUpdate]) -> Arrays:
        """Solve for the head. An absent site keeps its sums and its weight."""
        for update in updates:
            self.sites[update.site] = SiteState(update.weight, self.sites[update.site].arrays)
        sums = self.sums
        return as_head(pool(list(sums.values()), [self.sites[name].weight for name in sums]))
