"""One run of `ga` or `plain` in this process, by the stages of `run_ga`, and its loss surface."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from numpy.typing import NDArray
from torch.nn.utils import parameters_to_vector

from fedsight.client_app.handlers import handle
from fedsight.client_app.site import Site
from fedsight.config import Settings, protocol
from fedsight.config.registry import METHODS, Method
from fedsight.core.errors import DivergenceError, FedsightError, RunError, first_line
from fedsight.core.names import identity
from fedsight.core.progress import FLOWER_LOGGER
from fedsight.core.seeds import derive_generator
from fedsight.datasets.federation import Federation
from fedsight.datasets.partition import sample_in_proportion
from fedsight.evaluation.review import Review
from fedsight.experiments.ga_studies import Run, RunFigures, Surface
from fedsight.models.classifier import trained_parameters
from fedsight.runs.data import federation_of, scales_of
from fedsight.server_app.closed_form import find_typical, fit_first_head, pool_frozen, refit_head
from fedsight.server_app.first_model import initial_state
from fedsight.server_app.in_process import InProcessGrid
from fedsight.server_app.recipe import Recipe
from fedsight.server_app.review import review
from fedsight.server_app.rounds import run_rounds
from fedsight.server_app.selection import Selected, select_model
from fedsight.server_app.simulated import discover_sites
from fedsight.server_app.sums import OpenSums
from fedsight.training.scoring import evaluate

_FEW_IMAGES = 5
_SURFACE_POINTS_A_SIDE, _SURFACE_IMAGES, _SURFACE_MARGIN = 11, 256, 0.35

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    """A finished run, with the models that the sites trained in its last round and their mean.

    `review` returns the forecast, the members' comparisons and the adapted accuracy.
    """

    selected: Selected
    review: Callable[[], Review]
    last_model: ArrayRecord
    local_models: dict[str, ArrayRecord]
    sites: dict[str, Site]


def measure(settings: Settings, run: Run, draws_surface: bool) -> RunFigures:
    """Make one run of a sweep that has these settings."""
    logging.getLogger(FLOWER_LOGGER).setLevel(logging.WARNING)
    settings = settings.changed(base=run.base, holdout=run.holdout, seed=run.seed)
    federation = federation_of(settings)
    if run.arm.joins:
        federation = with_small_member(federation, run.holdout, run.seed)
    figures = RunFigures(base=run.base, weighting=run.arm.name, holdout=run.holdout, seed=run.seed)
    figures.learning_rate = settings.learning_rate_in(1)
    role = "joins" if run.arm.joins else "held out"
    name = f"{run.base}, {run.arm.name}, {run.holdout} {role}, seed {run.seed}"
    try:
        # A copy keeps the defaults as they are, so that all the arms have the same rounds.
        trial = run_trial(settings.model_copy(update=run.arm.changes), federation, run.arm.method)
    except DivergenceError:
        logger.info("%s: diverged", name)
        return figures
    except FedsightError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:  # As a site would report them.
        raise RunError(
            f"The run of {run.base} without {run.holdout} failed: {first_line(error)}. "
            "Change --batch-size or --image-size, or leave that base out."
        ) from error
    figures.accuracy, figures.rounds = trial.selected.accuracy, list(trial.selected.records)
    figures.validation_accuracy = trial.selected.kept.validation.accuracy
    reviewed = trial.review()
    figures.forecast, figures.members = reviewed.forecast, reviewed.members
    figures.adapted_accuracy = reviewed.adapted.value if reviewed.adapted else None
    figures.surface = measure_surface(trial, run.holdout) if draws_surface else None
    logger.info("%s: %.3f", name, figures.accuracy or 0)
    return figures


def run_trial(settings: Settings, federation: Federation, method: Method | None = None) -> Trial:
    """Do what `fedsight run` does, but store nothing.

    A `method` that no flag can name may take the place of the settings' own.
    """
    method = method or METHODS[settings.method]
    scales = scales_of(federation.sources, settings)
    sites = {
        data.name: replace(
            Site.of(settings, federation.classes, data, scales=scales), method=method
        )
        for data in federation.sites
    }
    last_replies: dict[str, RecordDict] = {}

    def answer(site: Site, message: Message) -> Message:
        last_replies[site.data.name] = handle(site, message.metadata.message_type, message.content)
        return Message(last_replies[site.data.name], reply_to=message)

    grid = InProcessGrid([partial(answer, site) for site in sites.values()])
    site_grid = discover_sites(grid, list(sites))
    task, sums = settings.task_for(federation.classes), OpenSums()
    recipe = replace(Recipe.of(settings, site_grid), method=method, measure_gap=method.uses_ga)
    state = initial_state(settings, task)
    if recipe.head:
        state = fit_first_head(site_grid, sums, recipe.head, state)
    state = run_rounds(site_grid, sums, recipe, state)
    counted = (s for s in site_grid.training_sites if s not in (state.latest.left_out or ()))
    local_models = {site: last_replies[site].array_records[protocol.ARRAYS] for site in counted}
    last_model, frozen = state.model, pool_frozen(site_grid, sums, recipe, state)
    if recipe.base.refits_head:
        state = refit_head(site_grid, sums, recipe, state, frozen)
    selected = select_model(site_grid, task, recipe, state)

    def review_the_model() -> Review:
        model = selected.kept.arrays
        typical = find_typical(site_grid, sums, recipe, model, frozen)
        return review(site_grid, recipe, model, typical, frozen, has_holdout=True).figures

    return Trial(selected, review_the_model, last_model, local_models, sites)


def with_small_member(federation: Federation, name: str, seed: int) -> Federation:
    """Let the held-out site train on a few images of each class, and keep the rest as its test."""
    (site,) = (site for site in federation.sites if identity(site.name) == identity(name))
    images = site.test
    order = derive_generator(seed, "joining", name).permutation(len(images))
    few = [order[images.labels[order] == label][:_FEW_IMAGES] for label in np.unique(images.labels)]
    trains = np.isin(np.arange(len(images)), np.concatenate(few))
    # The other images of those groups would be too easy a test.
    apart = ~np.isin(images.groups, images.groups[trains])
    member = replace(site, train=images.where(trains), test=images.where(apart))
    return replace(federation, sites=tuple(member if s is site else s for s in federation.sites))


@torch.no_grad()
def measure_surface(trial: Trial, holdout: str) -> Surface:
    """Move the parameters over a grid. BatchNorm's statistics stay those of the global model."""
    site = trial.sites[holdout]
    test = site.data.test
    generator = derive_generator(site.seed, "surface")
    sample = sample_in_proportion(test.labels, min(_SURFACE_IMAGES / len(test), 1), generator)
    examples = site.examples(test.take(sample), "test images")

    network = site.network(trial.last_model)
    names, parameters = zip(*trained_parameters(network).items(), strict=True)
    origin = parameters_to_vector(p.contiguous() for p in parameters).cpu().numpy()
    offsets = np.array(
        [
            np.concatenate([model[name].numpy().ravel() for name in names]) - origin
            for model in trial.local_models.values()
        ]
    )
    plane = principal_plane(offsets)
    places = offsets @ plane.T

    def loss_at(x: float, y: float) -> float | None:
        point = torch.from_numpy(origin + x * plane[0] + y * plane[1])
        parts = point.split([p.numel() for p in parameters])
        for parameter, values in zip(parameters, parts, strict=True):
            parameter.copy_(values.view(parameter.shape))
        loss = evaluate(network, examples, site.task, site.recipe.batch_size).loss
        return loss if math.isfinite(loss) else None

    reach = float(np.ptp(places, axis=0).max()) * (0.5 + _SURFACE_MARGIN) or 1.0
    middle = (places.min(axis=0) + places.max(axis=0)) / 2
    xs, ys = (np.linspace(m - reach, m + reach, _SURFACE_POINTS_A_SIDE).tolist() for m in middle)
    return Surface(
        x=xs,
        y=ys,
        loss=[[loss_at(x, y) for x in xs] for y in ys],
        local_models=dict(zip(trial.local_models, places.tolist(), strict=True)),
    )


def principal_plane(offsets: NDArray[np.floating]) -> NDArray[np.floating]:
    """Return two orthonormal rows that span (n, p) offsets best.

    The global model is a weighted mean of the local ones, so around it three sites' offsets lie in
    the plane exactly. Two lie on a line, and the second row is then zero.
    """
    values, vectors = np.linalg.eigh((offsets @ offsets.T).astype(np.float64))
    values, vectors = values[:-3:-1], vectors[:, :-3:-1]
    lengths = np.sqrt(np.where(values > 1e-5 * values[0], values, np.inf))
    plane: NDArray[np.floating] = (vectors / lengths).T.astype(offsets.dtype) @ offsets
    return plane
