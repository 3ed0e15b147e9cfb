"""The stages that work from the sums of the sites' features, and need no training."""

import logging
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, RecordDict
from numpy.typing import NDArray

from fedsight.algorithms import discriminant
from fedsight.algorithms.adaptation import Typical
from fedsight.algorithms.colours import COLOURS, coarse
from fedsight.config import protocol
from fedsight.core.arrays import Arrays, Vector
from fedsight.server_app.aggregation import ArrivedSums
from fedsight.server_app.recipe import Recipe, all_send_sums
from fedsight.server_app.reply_validation import check_sums
from fedsight.server_app.rounds import RoundState, run_rounds
from fedsight.server_app.site_grid import THE_TEST, THE_THRESHOLD, SiteGrid
from fedsight.server_app.sums import LostSumError, Mean, Parts, Sums, pool_features
from fedsight.training.bases.fedavg import SiteState

_THE_SUMS = "the sums"
# The length of a typical row of the first head, times that of the mean features.
_FIRST_HEAD_SLOPE = 12

logger = logging.getLogger(__name__)


def fit_first_head(
    site_grid: SiteGrid, sums: Sums, recipe: Recipe, start: RoundState
) -> RoundState:
    """Return `start` with a head that is fitted on the frozen encoder, by the head's `recipe`."""
    logger.info("First the head is fitted alone, on the frozen encoder.")
    head = ArrayRecord({name: start.model[name] for name in discriminant.HEAD})
    state = RoundState(model=head, parameter_names=discriminant.HEAD)
    state = run_rounds(site_grid, sums, recipe, state)
    fitted = protocol.from_record(state.model)
    if recipe.base.closed_form and (pooled := pool_frozen(site_grid, sums, recipe, state)):
        fitted = _scaled_down(fitted, discriminant.mean_features(pooled.arrays))
    model = ArrayRecord({**start.model, **protocol.to_record(fitted)})
    return replace(start, model=model, pooled=state.pooled)


def pool_frozen(site_grid: SiteGrid, sums: Sums, recipe: Recipe, state: RoundState) -> Mean | None:
    """Return the pooled sums on the pretrained encoder, asking only if the rounds brought none."""
    if state.pooled:
        return state.pooled
    shape = state.model["head.weight"].shape
    if recipe.base.closed_form:
        held = {site: own.arrays for site, own in state.sites.items()}
    else:
        held = _ask_for_sums(site_grid, sums, shape)
    parts = _weighted(site_grid, recipe, held)
    return pool_features(sums, parts, shape, _THE_SUMS) if parts else None


def pool_refitted(
    site_grid: SiteGrid,
    sums: Sums,
    recipe: Recipe,
    model: ArrayRecord,
    same_as: Collection[str] | None = None,
) -> Mean | None:
    """Return the pooled sums in a tuned model, with altered views as further sites.

    GA's weights shaped the encoder, but these sums have those of a first round. They repeat the
    sites' counts, which two sums under different weights would give away.
    """
    shape = model["head.weight"].shape
    parts = _weighted(site_grid, recipe, _ask_for_sums(site_grid, sums, shape, model, True))
    return pool_features(sums, parts, shape, _THE_SUMS, same_as) if parts else None


def refit_head(
    site_grid: SiteGrid, sums: Sums, recipe: Recipe, state: RoundState, frozen: Mean | None
) -> RoundState:
    """Replace the head that was trained along by the closed form on the tuned encoder."""
    logger.info("The head is fitted again, on the tuned encoder.")
    pooled = None
    if frozen and all_send_sums(site_grid):
        with suppress(LostSumError):
            pooled = pool_refitted(site_grid, sums, recipe, state.model, frozen.shares)
    if not pooled:
        logger.warning("Warning: a site's sums are missing, so the trained head is kept instead.")
        return state
    head = discriminant.as_head(discriminant.classes_of(pooled.arrays, recipe.has_findings))
    return replace(state, model=ArrayRecord({**state.model, **protocol.to_record(head)}))


def pool_tuned(
    site_grid: SiteGrid, sums: Sums, recipe: Recipe, model: ArrayRecord, frozen: Mean
) -> Mean | None:
    """Return the pooled means in a tuned model. They repeat the counts that are in `frozen`."""
    shape = model["head.weight"].shape
    parts = _weighted(site_grid, recipe, _ask_for_sums(site_grid, sums, shape, model))
    if not (parts or sums.masked):
        return None
    try:
        return sums.of_means(parts, shape, _THE_SUMS, same_as=frozen.shares)
    except LostSumError:
        logger.warning(
            "Warning: the model cannot flag unfamiliar images or adapt without labels. A site left "
            "between two masked sums, whose difference would give its counts away."
        )
        return None


def find_typical(
    site_grid: SiteGrid, sums: Sums, recipe: Recipe, model: ArrayRecord, frozen: Mean | None
) -> Typical | None:
    """Describe the training images as the model's head sees them, if sites give their sums."""
    means = frozen
    if frozen and recipe.tunes_encoder:
        means = pool_tuned(site_grid, sums, recipe, model, frozen)
    if not means:
        return None
    head = {name: model[name].numpy() for name in discriminant.HEAD}
    typical = discriminant.typical_of(head, *discriminant.solve_for_means(means.arrays))
    colours = means.arrays.get(COLOURS)
    return typical if colours is None else replace(typical, colours=coarse(colours))


def just_failed(site_grid: SiteGrid) -> list[str]:
    """Return the sites that have failed since the rounds, and would only keep the run waiting."""
    stages = {THE_TEST, THE_THRESHOLD, _THE_SUMS}
    return [name for name, missed in site_grid.missed.items() if stages & set(missed)]


def _ask_for_sums(
    site_grid: SiteGrid,
    sums: Sums,
    shape: tuple[int, ...],
    model: ArrayRecord | None = None,
    with_views: bool = False,
) -> dict[str, Mapping[str, NDArray[Any]]]:
    """Have the sites make their sums: in a model, or on the frozen encoder."""
    if sums.masked and not all_send_sums(site_grid):
        return {}  # A sum over fewer sites might be too few for the limits of one.
    unasked = [name for name, s in site_grid.sites.items() if not (s.trains and s.sends_sums)]
    arrived = ArrivedSums()
    request = RecordDict({protocol.ARRAYS: model} if model else {})
    if with_views:
        request[protocol.CONFIG] = protocol.SumsRequest(with_views=True).pack()
    replies = site_grid.ask_everyone(
        request,
        protocol.ASK_SUMS,
        _THE_SUMS,
        partial(
            check_sums,
            shape=shape,
            masked=sums.masked,
            with_covariance=model is None or with_views,
            with_views=with_views,
        ),
        [*unasked, *just_failed(site_grid)],
        arrived.take,
    )
    return {site: arrived.get(site, {}) for site in replies}


def _weighted(
    site_grid: SiteGrid, recipe: Recipe, held: Mapping[str, Mapping[str, NDArray[Any]]]
) -> Parts:
    """Give the sites the weights of a first round: equal ones under GA, and else their sizes."""
    sizes = {site: site_grid.sites[site].train_images or 0 for site in held}
    return {s: SiteState(1 if recipe.method.uses_ga else sizes[s], held[s]) for s in held}


def _scaled_down(head: Arrays, mean_features: Vector) -> Arrays:
    """Scale a closed-form head down, since SGD on an encoder under so steep a head diverges."""
    slope = np.linalg.norm(mean_features) * np.linalg.norm(head["head.weight"], axis=1).mean()
    scale = float(_FIRST_HEAD_SLOPE / max(slope, _FIRST_HEAD_SLOPE))
    return {name: scale * tensor for name, tensor in head.items()}
