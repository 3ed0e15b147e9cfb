"""Running the cells of a plan that its folder lacks."""

import logging
import math
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.utils import parameters_to_vector

from fedsight.core.errors import DivergenceError, FedsightError, InputError, RunError, first_line
from fedsight.core.progress import FLOWER_LOGGER, report_progress
from fedsight.core.seeds import derive_generator, derive_seed
from fedsight.datasets.federation import Federation
from fedsight.datasets.partition import sample_in_proportion
from fedsight.experiments.ga.plan import STUDIES, Cell, Key, Plan, Surface
from fedsight.experiments.ga.trial import ReplyCache, Trial, run_trial, with_small_member
from fedsight.experiments.sweep_folder import load, open_sweep, store
from fedsight.models.classifier import trained_parameters
from fedsight.runs.data import federation_of
from fedsight.runs.ownership import refuse_folder_among_images
from fedsight.runs.resuming import DATA, ResumeKey
from fedsight.runs.watch import DataWatch
from fedsight.server_app.ga import resolved_inputs
from fedsight.training.scoring import evaluate

_POINTS_A_SIDE = 11
_MOST_IMAGES = 256
_MARGIN = 0.35

_VARYING = {"method", "base", "step-size", "step-decay", "holdout", "seed", "rounds"}

logger = logging.getLogger(__name__)


def run_sweep(plan: Plan, folder: Path) -> tuple[Plan, dict[Key, Cell]]:
    """Return the plan, with any other study that the folder has whole, and its runs' cells."""
    logging.getLogger(FLOWER_LOGGER).setLevel(logging.WARNING)
    refuse_folder_among_images(folder, plan.settings.data, plan.settings.anchors)
    watch = DataWatch(plan.settings)
    resume_key = ResumeKey.of(plan.settings, resolved_inputs(plan.settings), _VARYING)
    with open_sweep(folder, resume_key) as place:
        plan = _with_stored_studies(plan, place)
        paths = {key: place / _file_name(key) for key in plan.runs()}
        cells = {key: load(path, Cell) for key, path in paths.items() if path.exists()}
        for key in plan.surfaces:
            if key in cells and cells[key].rounds and cells[key].surface is None:
                del cells[key]
        for key, cell in cells.items():
            # Left unset, the rounds follow from the base, so the resume key does not hold them.
            if len(cell.rounds) not in (0, plan.settings_of(key).rounds):
                raise InputError(
                    f"{folder} holds a sweep with --rounds {len(cell.rounds)}. "
                    "Choose another --out."
                )
        if cells:
            logger.info("%d of %d runs are in %s already.", len(cells), len(paths), folder)

        missing = [key for key in paths if key not in cells]
        report_progress("Runs", len(cells), len(paths))
        for _, fold in groupby(missing, lambda key: (key.base, key.holdout, key.seed, key.joins)):
            keys, reply_cache = list(fold), ReplyCache()
            federation = federation_of(plan.settings_of(keys[0]))
            if keys[0].joins:
                federation = with_small_member(federation, keys[0].holdout, keys[0].seed)
            for key in keys:
                cells[key] = _run(plan, key, federation, reply_cache)
                watch.check(resume_key.found[DATA])
                store(paths[key], cells[key])
                logger.info("%d/%d  %s", len(cells), len(paths), _describe(key, cells[key]))
                report_progress("Runs", len(cells), len(paths))
    return plan, {key: cells[key] for key in paths}


def _with_stored_studies(plan: Plan, place: Path) -> Plan:
    """Keep a later study's report from losing an earlier one's tables and pictures."""

    def is_stored(study: str) -> bool:
        alone = replace(plan, studies=[study])
        paths = {key: place / _file_name(key) for key in alone.runs()}
        return all(path.exists() for path in paths.values()) and all(
            load(paths[key], Cell).surface for key in alone.surfaces
        )

    return replace(plan, studies=[s for s in STUDIES if s in plan.studies or is_stored(s)])


def _run(plan: Plan, key: Key, federation: Federation, reply_cache: ReplyCache) -> Cell:
    cell = Cell(base=key.base, weighting=key.weighting.name, holdout=key.holdout, seed=key.seed)
    try:
        trial = run_trial(plan.settings_of(key), federation, reply_cache)
    except DivergenceError:
        return cell
    except FedsightError:
        raise
    except (RuntimeError, ValueError, MemoryError) as error:  # As a site would report them.
        raise RunError(
            f"The run of {key.base} without {key.holdout} failed: {first_line(error)}. "
            "Change --batch-size or --image-size, or leave that base out."
        ) from error
    cell.accuracy = trial.selected.accuracy
    cell.validation_accuracy = trial.selected.kept.validation.accuracy
    cell.rounds = trial.records
    review = trial.review()
    cell.forecast, cell.members = review.forecast, review.members
    cell.adapted_accuracy = review.adapted.value if review.adapted else None
    if key in plan.surfaces:
        cell.surface = measure_surface(trial, key.holdout)
    return cell


def _file_name(key: Key) -> str:
    site = f"{derive_seed(0, key.holdout):016x}"  # A site's name need not suit a file.
    joins = "_joins" if key.joins else ""
    return f"{key.base}_{key.weighting.name}_{site}_{key.seed}{joins}.json".replace(" ", "-")


def _describe(key: Key, cell: Cell) -> str:
    outcome = "diverged" if cell.accuracy is None else f"{cell.accuracy:.3f}"
    role = "joins" if key.joins else "held out"
    return f"{cell.base}, {cell.weighting}, {cell.holdout} {role}, seed {cell.seed}: {outcome}"


@torch.no_grad()
def measure_surface(trial: Trial, holdout: str) -> Surface:
    """Move the parameters over a grid. BatchNorm's statistics stay those of the global model."""
    site = trial.sites[holdout]
    test = site.data.test
    generator = derive_generator(site.settings.seed, "surface")
    sample = sample_in_proportion(test.labels, min(_MOST_IMAGES / len(test), 1), generator)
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
        loss = evaluate(network, examples, site.task, site.settings.batch_size).loss
        return loss if math.isfinite(loss) else None

    reach = float(np.ptp(places, axis=0).max()) * (0.5 + _MARGIN) or 1.0
    middle = (places.min(axis=0) + places.max(axis=0)) / 2
    xs, ys = (np.linspace(m - reach, m + reach, _POINTS_A_SIDE).tolist() for m in middle)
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
