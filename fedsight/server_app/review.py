"""After the test of a `ga` or `plain` run: the forecast, and a head for each member."""

from collections.abc import Mapping
from dataclasses import dataclass

from flwr.app import ArrayRecord, RecordDict

from fedsight import protocol
from fedsight.config import Settings
from fedsight.discriminant import Head, SiteSums, pool, to_arrays
from fedsight.evaluation.review import Review, SiteReview
from fedsight.quotient.summary import Arrays
from fedsight.server_app.roster import THE_TEST, Roster
from fedsight.server_app.vetting import Expectations

_THE_SUMS, _THE_REVIEW = "the sums", "the comparison with staying alone"
# Each costs the server a pass over all the sums, and more would tell little more.
_MOST_FORECAST_SITES = 20


@dataclass(frozen=True)
class Reviewed:
    """The figures, the federation's class statistics, and the own heads of simulated sites."""

    figures: Review
    statistics: Arrays
    own_heads: dict[str, Head]


def gather_sums(
    roster: Roster, expected: Expectations, model: ArrayRecord | None = None
) -> dict[str, SiteSums]:
    """Ask the sites that may send them for their sums: in a model, or on the frozen encoder."""
    unasked = [name for name, site in roster.sites.items() if not (site.trains and site.sends_sums)]
    request = RecordDict({protocol.ARRAYS: model} if model else {})
    replies = roster.ask_everyone(
        request, protocol.ASK_SUMS, _THE_SUMS, expected.check_sums, [*unasked, *_lost(roster)]
    )
    return {
        name: SiteSums(**protocol.from_record(reply.content.array_records[protocol.SUMS]))
        for name, reply in replies.items()
    }


def review(
    roster: Roster,
    expected: Expectations,
    model: ArrayRecord,
    frozen: Mapping[str, SiteSums],
    has_holdout: bool,
) -> Reviewed | None:
    """Send each site the federation's classes, and those of the federation without it.

    `frozen` are the sums on the pretrained encoder. Without any, there is nothing to send.
    """
    settings = expected.settings
    final = frozen if settings.freeze_encoder else gather_sums(roster, expected, model)
    if not final:
        return None
    statistics = _pooled(final, settings)
    common = {protocol.ARRAYS: model, protocol.STATISTICS: protocol.to_record(statistics)}
    by_size = sorted(
        roster.training_sites, key=lambda name: -(roster.sites[name].train_images or 0)
    )

    def request(site: str) -> RecordDict:
        content = RecordDict(dict(common))
        others = {name: sums for name, sums in frozen.items() if name != site}
        if others and site in by_size[:_MOST_FORECAST_SITES]:
            content[protocol.FORECAST] = protocol.to_record(_pooled(others, settings))
        return content

    unasked = [name for name, site in roster.sites.items() if not (site.trains or has_holdout)]
    replies = roster.ask_everyone(
        request, protocol.ASK_REVIEW, _THE_REVIEW, expected.check_review, [*unasked, *_lost(roster)]
    )

    def records(name: str) -> dict[str, Arrays]:
        found = ((site, reply.content.array_records.get(name)) for site, reply in replies.items())
        return {site: protocol.from_record(record) for site, record in found if record is not None}

    parts = {site: SiteReview.from_arrays(own) for site, own in records(protocol.REVIEW).items()}
    figures = Review.of(parts, stand_in=not settings.closed_form)
    return Reviewed(figures, statistics, records(protocol.OWN_HEAD))


def _pooled(sums: Mapping[str, SiteSums], settings: Settings) -> Arrays:
    """Weight the sites as the method's first round does."""
    weights = [1 if settings.method == "ga" else site.counts.sum() for site in sums.values()]
    return to_arrays(pool(list(sums.values()), weights))


def _lost(roster: Roster) -> list[str]:
    """Return the sites that have just failed, and would only keep the run waiting again."""
    return [name for name, missed in roster.missed.items() if {THE_TEST, _THE_SUMS} & set(missed)]
