"""The server's half of a base as a Flower strategy, which GA or another method can wrap."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from fedsight.algorithms.discriminant import as_head, classes_of
from fedsight.config import protocol
from fedsight.config.protocol import TrainRequest
from fedsight.core.array_file import ArrayFile, StoredArrays
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.sums import Mean, Sums, normalised, pool_features
from fedsight.training.bases.fedavg import Averaging, SiteState, SiteUpdate


class ArrivedSums(dict[str, StoredArrays]):
    """The sites' sums, which wait in a temporary file because each has a d × d matrix."""

    @cached_property
    def _file(self) -> ArrayFile:
        return ArrayFile()

    def take(self, site: str, reply: RecordDict) -> None:
        """Move the sums out of a reply, if it has any."""
        if (record := reply.array_records.pop(protocol.SUMS, None)) is not None:
            self[site] = self._file.add(protocol.from_record(record))


class Aggregation(FedAvg):
    """Takes the weighted mean of the sites' models, and lets the base's `rule` refine it.

    Attributes
    ----------
    shares
        Each site's share in the latest mean.
    pooled
        The total of the sites' sums on the frozen encoder, if it was taken under masks. It is kept
        because the sites add those sums only once.
    """

    def __init__(
        self, rule: Averaging, sums: Sums, recipe: Recipe, site_at: Callable[[int], str]
    ) -> None:
        # The app waits for the sites, so Flower must not.
        super().__init__(min_train_nodes=0, min_available_nodes=0)
        self.rule = rule
        self.arrived = ArrivedSums()
        self.shares: dict[str, float] = {}
        self.pooled: Mean | None = None
        self._sums, self._recipe, self._site_at = sums, recipe, site_at
        self._model = ArrayRecord()

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Send each site the global model, and whatever is for that site alone."""
        self._model = arrays
        messages = list(super().configure_train(server_round, arrays, config, grid))
        sites = [self._site_at(message.metadata.dst_node_id) for message in messages]
        for message, own in zip(messages, self._records_for(sites, config), strict=True):
            message.content = RecordDict({**message.content, **own})
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """Return the next global model."""
        model, self.shares = self._combine(server_round, [*map(self._read, replies)])
        return protocol.restore_dtypes(protocol.to_record(model), self._model), None

    def _records_for(self, sites: Sequence[str], config: ConfigRecord) -> Iterable[RecordDict]:
        for correction in self.rule.corrections(sites):
            record = protocol.to_record(correction)
            yield RecordDict({protocol.CORRECTION: record} if correction else {})

    def _combine(self, number: int, updates: Sequence[SiteUpdate]) -> Mean:
        mean, shares = self._sums.of_models(self._model, updates, self._recipe.stage(number))
        refined = self.rule.refine(self._model, updates, self._recipe.learning_rate_in(number))
        return Mean(mean | refined, shares)

    def _read(self, reply: Message) -> SiteUpdate:
        metrics = reply.content.metric_records[protocol.METRICS]
        weight = float(np.asarray(metrics[self.weighted_by_key]))
        model = reply.content.array_records[protocol.ARRAYS]
        return SiteUpdate(protocol.site_name(reply), weight, model, metrics)


class ClosedForm(Aggregation):
    """The linear discriminant of the sites' sums, in which site i has the weight pᵢ.

    A site sends its sums once, so a later round only weights them anew.
    """

    def _records_for(self, sites: Sequence[str], config: ConfigRecord) -> Iterable[RecordDict]:
        for site in sites:
            lacks_sums = site not in self.rule.sites
            request = TrainRequest.unpack(config).model_copy(update={"send_sums": lacks_sums})
            yield RecordDict({protocol.CONFIG: request.pack()})

    def _combine(self, number: int, updates: Sequence[SiteUpdate]) -> Mean:
        parts = self.rule.sites  # An absent site keeps its sums and its weight.
        for update in updates:
            known = parts.get(update.site)
            arrays = known.arrays if known else self.arrived.get(update.site, {})
            parts[update.site] = SiteState(update.weight, arrays)
        shape, stage = self._model["head.weight"].shape, self._recipe.stage(number)
        pooled = pool_features(self._sums, parts, shape, stage)
        self.pooled = pooled if self._sums.masked else None

        weights = {update.site: update.weight for update in updates}
        has_only_these = pooled.shares and pooled.shares.keys() <= weights.keys()
        shares = pooled.shares if has_only_these else normalised(weights)
        return Mean(as_head(classes_of(pooled.arrays, self._recipe.has_findings)), shares)
