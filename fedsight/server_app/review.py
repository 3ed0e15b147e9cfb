"""The sites' reviews of a finished model, which also give the forecast for a new site.

In a review, a site fits a head of its own and compares it with the shared one and with training
alone.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedsight.algorithms import discriminant
from fedsight.algorithms.adaptation import Typical
from fedsight.config import protocol
from fedsight.config.protocol import ForecastRequest
from fedsight.core.arrays import Arrays
from fedsight.evaluation.review import Review, SiteReview
from fedsight.server_app.closed_form import just_failed
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.reply_validation import check_review
from fedsight.server_app.scoring import records_named
from fedsight.server_app.site_grid import SiteGrid
from fedsight.server_app.sums import Mean

_THE_REVIEW = "the comparison with staying alone"
# Each is sent a d × d matrix, and more would tell little more.
_MOST_FORECAST_SITES = 20


class Reviewed(NamedTuple):
    """The figures of the reviews, and the own heads of simulated sites."""

    figures: Review
    own_heads: dict[str, Arrays]


def review(
    site_grid: SiteGrid,
    recipe: Recipe,
    model: ArrayRecord,
    typical: Typical | None,
    frozen: Mean | None,
    has_holdout: bool,
) -> Reviewed:
    """Collect the reviews. For the forecast, a site takes its own sums out of `frozen`."""
    common: dict[str, ArrayRecord] = {protocol.ARRAYS: model}
    if typical:
        common[protocol.TYPICAL] = protocol.to_record(typical.tensors())
    totals, shares = frozen or ({}, {})
    for_the_forecast = {protocol.FORECAST: protocol.to_record(totals)}
    by_size = largest_first(site_grid)

    def request(site: str) -> RecordDict:
        if site not in by_size[:_MOST_FORECAST_SITES] or not shares.keys() - {site}:
            return RecordDict({**common})
        return RecordDict({**common, **for_the_forecast, protocol.CONFIG: _share_of(site, shares)})

    unasked = [name for name, site in site_grid.sites.items() if not (site.trains or has_holdout)]
    replies = site_grid.ask_everyone(
        request, protocol.ASK_REVIEW, _THE_REVIEW, check_review, [*unasked, *just_failed(site_grid)]
    )
    contents = {site: reply.content for site, reply in replies.items()}
    return read_reviews(contents, stand_in=not recipe.base.closed_form)


def forecast(
    site_grid: SiteGrid, pooled: Mean, tuned: ArrayRecord | None = None
) -> dict[str, float]:
    """Return the balanced score at each training site of the head that the others' sums give."""
    common = {protocol.FORECAST: protocol.to_record(pooled.arrays)}
    common |= {protocol.ARRAYS: tuned} if tuned else {}
    unasked = site_grid.sites.keys() - set(largest_first(site_grid)[:_MOST_FORECAST_SITES])
    replies = site_grid.ask_everyone(
        lambda site: RecordDict({**common, protocol.CONFIG: _share_of(site, pooled.shares)}),
        protocol.ASK_FORECAST,
        "the forecast",
        lambda _, reply: _score_in(reply),
        unasked,
    )
    return {site: _score_in(reply.content) for site, reply in replies.items()}


def _score_in(reply: RecordDict) -> float:
    return protocol.ForecastReport.unpack(reply[protocol.METRICS]).score


def largest_first(site_grid: SiteGrid) -> list[str]:
    """Sort the training sites by their numbers of training images."""
    sites = site_grid.sites
    return sorted(site_grid.training_sites, key=lambda name: -(sites[name].train_images or 0))


def _share_of(site: str, shares: Mapping[str, float]) -> ConfigRecord | MetricRecord:
    concentration = discriminant.concentration_of(np.array(list(shares.values())))
    return ForecastRequest(share=shares.get(site, 0), concentration=concentration).pack()


def read_reviews(replies: Mapping[str, RecordDict], stand_in: bool = False) -> Reviewed:
    """Pool the reviews in some replies. Under FedQ they come with the sites' first scores."""
    parts = records_named(protocol.REVIEW, replies)
    figures = Review.of(
        {site: SiteReview.from_arrays(own) for site, own in parts.items()}, stand_in
    )
    return Reviewed(figures, records_named(protocol.OWN_HEAD, replies))
