"""Getting each site's two losses: from its train reply, or else in two evaluate messages."""

from collections.abc import Collection, Hashable, Mapping
from logging import INFO, WARNING

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict

from fedsight.algorithms.ga import Losses
from fedsight.config import protocol
from fedsight.core.errors import RunError, first_line, listed
from fedsight.strategies.log import WarnOnce, log
from fedsight.strategies.probing import copy_of
from fedsight.strategies.replies import (
    Metrics,
    Request,
    Round,
    Update,
    Updates,
    number_named,
    record_name,
    shapes_of,
)
from fedsight.strategies.reweighting import BaseTraits, setting_of

_LARGEST_LOSS = float(np.finfo(np.float32).max)


class LossCollector:
    """Collects the losses of one run. It asks for them as the app's own evaluation would."""

    def __init__(
        self, traits: BaseTraits, warn_once: WarnOnce, loss_key: str | None, timeout: float
    ) -> None:
        self.timeout = timeout
        self.config: Metrics | None = None  # The app's evaluate config, once it is known.
        self._traits, self._warn_once, self._loss_key = traits, warn_once, loss_key
        self._needs_preview = traits.configures_evaluation
        # The latest evaluate message that a custom base wrote for each node. None is any other.
        self._templates: dict[Hashable, Request] = {}

    def collect(
        self, round_: Round, updates: Updates, known: Collection[str], last_round: int | None
    ) -> Losses:
        """Return the losses of the updates' sites. Those that are `known` have trained before."""
        losses, unreported = Losses(), {}
        for site, update in updates.items():
            if update.has_losses:
                self._read(site, update, losses)
            else:
                unreported[site] = update.model
        if not unreported:
            return losses

        # Until the app's settings for evaluation are known, a failure need not happen again.
        is_informed = self.config is not None or round_.number > 1
        if self._needs_preview:
            is_informed &= self._preview(round_, last_round)
        # A new site has no gap yet, so the global model's loss there would serve nothing.
        if returning := {site: round_.sent_model for site in unreported if site in known}:
            self._ask(round_, returning, losses.before, losses.counts)
        if self._traits.is_custom:
            unreported = {s: _laid_over(round_.sent_model, m) for s, m in unreported.items()}
        # This comes last, so that a client which keeps a model in memory is left with its own.
        has_answer = self._ask(round_, unreported, losses.after, {})
        if is_informed and not (has_answer or losses.after or known):
            raise RunError(
                f"GA has no losses: none of {listed(unreported)} answered its evaluate message. "
                "The log above has their errors. Give the client an evaluate function, or have "
                "its train reply report them with fedsight.ga.with_losses."
            )
        return losses

    def note(self, requests: Mapping[Hashable, Request]) -> None:
        """Keep a custom base's evaluate messages, in which an empty record stands for the model."""
        if not (requests and self._traits.configures_evaluation):
            return
        first, *others = requests.values()
        shared = RecordDict(dict(first.content))
        for name, config in first.content.config_records.items():
            # A setting in which the messages differ is meant for one site.
            rest = [other.content.config_records.get(name, ConfigRecord()) for other in others]
            shared[name] = ConfigRecord(
                {k: v for k, v in config.items() if all(other.get(k) == v for other in rest)}
            )
        self._templates |= {**requests, None: first._replace(content=shared)}

    def _preview(self, round_: Round, last_round: int | None) -> bool:
        """Learn from a copy of the base what it adds to an evaluate message, if it has a copy."""
        self._needs_preview = False
        try:
            with copy_of(round_.base) as twin:
                requests = round_.evaluation_by(twin, round_.number, self.config or {})
                if last_round and not requests:
                    # A base that evaluates only now and then is likely to in the last round.
                    requests = round_.evaluation_by(twin, last_round, self.config or {})
        except Exception as error:
            log(INFO, "GA could not preview the base's evaluate messages: %s.", first_line(error))
            return False
        self.note(requests)
        return True

    def _read(self, site: str, update: Update, losses: Losses) -> None:
        """Add the losses that a train reply reports to `losses`."""
        metrics, hint = update.metrics, "Report both losses, or neither."
        losses.before[site] = number_named(protocol.LOSS_BEFORE, metrics, site, hint)
        losses.after[site] = number_named(protocol.LOSS_AFTER, metrics, site, hint)
        losses.counts[site] = update.examples
        if protocol.GAP_ERROR in metrics:
            losses.gap_errors[site] = number_named(protocol.GAP_ERROR, metrics, site, "")
        if losses.before[site] == losses.after[site] == 0:
            self._warn_once(
                f'"{site}" reports losses of exactly 0, and may lose its weight. If it has '
                "no validation images, measure them on its training images."
            )

    def _ask(
        self,
        round_: Round,
        models: Mapping[str, ArrayRecord],
        losses: dict[str, float],
        counts: dict[str, float],
    ) -> bool:
        """Note each site's loss on its model and its count, and tell whether any site answered."""
        requests = {site: self._request(round_, site, model) for site, model in models.items()}
        answers = list(round_.evaluate(requests, self._loss_key, self.timeout))
        for site, loss, count in answers:
            if count:
                losses[site], counts[site] = loss, count
            else:
                self._warn_once(
                    f'"{site}" evaluated on no examples, so it has no gap and keeps its weight. '
                    "Give it validation images, or have it evaluate on its training images."
                )
        for site in sorted(models.keys() - {site for site, *_ in answers}):
            log(WARNING, '"%s" did not answer an evaluate message, so GA lacks its loss.', site)
        return bool(answers)

    def _request(self, round_: Round, site: str, model: ArrayRecord) -> Request:
        """Write the message as the base would, or else like the site's train message."""
        node = round_.updates[site].node
        train, template = (
            round_.requests[node],
            self._templates.get(node, self._templates.get(None)),
        )
        written, message_type = template or Request(RecordDict())
        content = RecordDict({**train.config_records, **written} if template else dict(train))

        places = [name for name, record in written.array_records.items() if not record]
        key = setting_of(round_.base, "arrayrecord_key", protocol.ARRAYS)
        content[record_name(key, places or content.array_records)] = model

        key = setting_of(round_.base, "configrecord_key", protocol.CONFIG)
        key = record_name(key, written.config_records or train.config_records)
        content[key] = ConfigRecord(
            {
                **train.config_records.get(key, {}),
                **(self.config or {}),
                **written.config_records.get(key, {}),
                **round_.own_config,
            }
        )
        return Request(content, message_type)


def drop_diverged(updates: dict[str, Update], losses: Losses) -> None:
    """Leave out each site whose loss has diverged, unless the global model is to blame."""
    before, after = (
        {site for site, loss in by_site.items() if not abs(loss) <= _LARGEST_LOSS}
        for by_site in (losses.before, losses.after)
    )
    if len(before) == len(losses.before) > 1:
        # Leaving all of them out would keep that model for good.
        log(WARNING, "The global model's loss is NaN or infinite at every site, so GA has no gaps.")
    else:
        before = after = before | after
        for site in sorted(before):
            reason = f"its loss is NaN, infinite or beyond {_LARGEST_LOSS:.2g}"
            log(WARNING, '"%s" is left out of the round: %s.', site, reason)
            del updates[site]
    losses.before = {site: loss for site, loss in losses.before.items() if site not in before}
    losses.after = {site: loss for site, loss in losses.after.items() if site not in after}


def _laid_over(model: ArrayRecord, reply: ArrayRecord) -> ArrayRecord:
    """Return the model that a site trained, if its reply has fewer or more arrays than that."""
    shared = model.keys() & reply.keys()
    if not shared or model.keys() == reply.keys():
        return reply
    shapes, sent = shapes_of(model), shapes_of(reply)
    if any(shapes[name] != sent[name] for name in shared):
        return reply
    return ArrayRecord({name: reply.get(name, array) for name, array in model.items()})
