"""The studies of `fedsight benchmark --method ga`, and their tables.

A study names its arms, which are changes to a run's settings. Each arm is run with each site held
out in turn, and over seeds. To add a study, add an entry to `Plan.studies`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import SupportsFloat

import numpy as np
from pydantic import BaseModel, Field

from fedsight.config import RunConfig
from fedsight.config.registry import Method
from fedsight.core.seeds import derive_seed
from fedsight.evaluation.figures import Forecast, Member
from fedsight.experiments import authors_rule
from fedsight.experiments.report import Estimate, Table
from fedsight.runs.formats import RoundRecord, Versioned

_PROTOCOL: RunConfig = {
    "tune": "full",
    "rounds": 40,
    "local-epochs": 5,
    "batch-size": 16,
    "learning-rate": 0.001,
    "learning-rate-drop": 0.8,
    "momentum": 0.9,
    "weight-decay": 5e-4,
    "step-size": 0.05,
    "step-decay": True,
    "step-damping": False,
    "gap-images": "training",
    "image-size": 224,
    "whole-image": True,
    "augment": "crop,flip,jitter,greyscale",
    "head": "linear",
    "head-rounds": 0,
    "freeze-batchnorm": False,
    "precision": "fp32",
    "validation-fraction": 0.1,
    "select-by": "accuracy",
    "average-rounds": 1,
}
_MODELS = {
    "pacs": "resnet18",
    "office-home": "resnet18",
    "terra-incognita": "resnet50",
    "domainnet": "alexnet",
}
# GA's paper's protocol, by its data sets.
PRESETS = {
    name: _PROTOCOL | {"model": f"torchvision/{model}.IMAGENET1K_V1"}
    for name, model in _MODELS.items()
}

_ALL_BASES = "all bases"


class Surface(BaseModel):
    """The held-out loss in a plane of weights, whose origin is the global model."""

    x: list[float]
    y: list[float]
    loss: list[list[float | None]]
    local_models: dict[str, tuple[float, float]]


class RunFigures(Versioned):
    """What a sweep stores of one run. If it diverged, it has no accuracy and no rounds."""

    base: str
    weighting: str
    holdout: str
    seed: int
    learning_rate: float | None = None
    accuracy: float | None = None
    validation_accuracy: float | None = None
    adapted_accuracy: float | None = None
    forecast: Forecast | None = None
    members: dict[str, Member] = Field(default_factory=dict)
    rounds: list[RoundRecord] = Field(default_factory=list)
    surface: Surface | None = None

    def of_last_gaps(self, statistic: Callable[[list[float]], SupportsFloat]) -> float | None:
        """Return a statistic of the sites' gaps in the last round. Only GA measures them."""
        gaps = self.rounds[-1].gaps
        return float(statistic(list(gaps.values()))) if gaps else None


@dataclass(frozen=True)
class Arm:
    """One way to train. Stored runs are found by its name, so other changes need another name.

    If it `joins`, the held-out site trains on a few of its images. It may have a `method` that no
    flag can name.
    """

    name: str
    changes: Mapping[str, object] = field(compare=False)
    joins: bool = False
    method: Method | None = field(default=None, compare=False)


PLAIN, EQUAL = Arm("plain", {"method": "plain"}), Arm("equal", {"step_size": 0})
AUTHORS = Arm("authors", {"step_damping": False}, method=authors_rule.METHOD)


def ga_arm(step_size: float, decay: bool) -> Arm:
    """Return GA with this step."""
    name = f"GA {step_size:g}" + ("" if decay else " without decay")
    return Arm(name, {"step_size": step_size, "step_decay": decay})


@dataclass(frozen=True)
class Run:
    """One run of a sweep."""

    base: str
    arm: Arm
    holdout: str
    seed: int

    @property
    def name(self) -> str:
        """The name of its file in the sweep's folder."""
        site = f"{derive_seed(0, self.holdout):016x}"  # A site's name need not suit a file.
        joins = "_joins" if self.arm.joins else ""
        return f"{self.base}_{self.arm.name}_{site}_{self.seed}{joins}".replace(" ", "-")


# The runs behind one row of a table: for each seed, those at every held-out site.
BySeed = list[list[RunFigures]]


@dataclass(frozen=True)
class Study:
    """Arms, which are each compared with those in `against`, and the tables to show of them all.

    A study uses the sweep's first base unless it asks for `every_base`. One that `draws_surface`
    has a single seed. The differences are of the figures in `compared`.
    """

    title: str
    arms: Sequence[Arm]
    against: Sequence[Arm] = ()
    tables: Sequence[str] = ("accuracy and gaps",)
    compared: Sequence[str] = ("mean", "worst site", "gap spread")
    every_base: bool = False
    draws_surface: bool = False


@dataclass(frozen=True)
class Plan:
    """What the studies of a sweep range over. `ga` is GA as the sweep's settings have it."""

    ga: Arm
    bases: Sequence[str]
    holdouts: Sequence[str]
    seeds: int

    @property
    def rules(self) -> list[Arm]:
        """The rules that move the weights: the paper's at the sweep's step, ours, the authors'."""
        as_published = {**self.ga.changes, "step_damping": False, "gap_images": "training"}
        return [Arm(self.ga.name.replace("GA", "paper"), as_published), self.ga, AUTHORS]

    @property
    def studies(self) -> dict[str, Study]:
        """The studies, by the names that --studies takes."""
        steps = [ga_arm(*step) for step in product((0.01, 0.05, 0.1, 0.2), (True, False))]
        joining = replace(self.ga, joins=True)
        tables = ["accuracy and gaps", "a new site", "members"]
        return {
            "bases": Study("Each base", [self.ga], [PLAIN, EQUAL], tables, every_base=True),
            "rules": Study(
                "Rules for the weights",
                [PLAIN, *self.rules],
                [EQUAL],
                tables=["accuracy and weights"],
                compared=["mean", "worst site"],  # Each rule has its own kind of gap.
            ),
            "ablation": Study("Step size and decay", steps, [PLAIN, EQUAL]),
            "surface": Study("Loss surface", [PLAIN, self.ga], tables=(), draws_surface=True),
            "joining": Study(
                "A site with five images of each class", [joining], tables=["members"]
            ),
        }

    def runs(self, study: Study) -> list[Run]:
        """Return the runs that a study needs."""
        seeds = range(1 if study.draws_surface else self.seeds)
        bases = self.bases if study.every_base else self.bases[:1]
        folds = product(seeds, bases, self.holdouts, [*study.against, *study.arms])
        return [Run(base, arm, holdout, seed) for seed, base, holdout, arm in folds]

    def tables(self, study: Study, stored: Mapping[str, RunFigures]) -> list[Table]:
        """Return a study's tables, which begin with its paired differences."""
        rows = self._rows(study, stored)
        differences = {
            f"{base}, {arm.name} minus {other.name}": _difference(
                runs, rows[base, other], study.compared
            )
            for (base, arm), runs in rows.items()
            for other in (study.against if arm in study.arms else ())
        }
        note = "Differences are paired by fold, and have their 95% interval over seeds."
        tables = [Table(f"{study.title}: differences", differences, note)]
        for title in study.tables:
            columns, note = _TABLES[title]
            figures = {
                f"{base}, {arm.name}": columns(runs, arm) for (base, arm), runs in rows.items()
            }
            tables.append(Table(f"{study.title}: {title}", figures, note))
        return tables

    def verdict(self, stored: Mapping[str, RunFigures]) -> str:
        """Say what GA added to equal weights, over all the bases."""
        rows = self._rows(self.studies["bases"], stored)
        base = _ALL_BASES if len(self.bases) > 1 else self.bases[0]
        effect = _difference(rows[base, self.ga], rows[base, EQUAL], ["mean"])["mean"]
        if math.isnan(effect.mean):
            return "**Some runs diverged**, so there is no overall figure. Lower --learning-rate."
        if effect.interval is None:
            answer = "It takes more seeds to tell GA's effect from noise"
        elif effect.interval[0] <= 0 <= effect.interval[1]:
            answer = "GA's effect is within noise"
        else:
            answer = "GA helped" if effect.mean > 0 else "GA did harm"
        change = effect.shown(digits=4)
        return f"**{answer}.** Against equal weights, it changed the held-out accuracy by {change}."

    def _rows(
        self, study: Study, stored: Mapping[str, RunFigures]
    ) -> dict[tuple[str, Arm], BySeed]:
        """Return the runs of each base and arm and, if there are several bases, of them all."""
        rows: dict[tuple[str, Arm], BySeed] = {}
        named = [(run.base, run) for run in self.runs(study)]
        if study.every_base and len(self.bases) > 1:
            named += [(_ALL_BASES, run) for _, run in named]
        for base, run in named:
            by_seed = rows.setdefault((base, run.arm), [[] for _ in range(self.seeds)])
            by_seed[run.seed].append(stored[run.name])
        return rows


def _mean(runs: BySeed, measure: Callable[[RunFigures], float | None]) -> Estimate:
    """Return a figure's mean over each seed's runs, with no seeds if some run lacks it.

    The folds of one seed share their splits, so their mean counts as one observation.
    """
    values = [[measure(run) if run.rounds else math.nan for run in folds] for folds in runs]
    if any(None in folds for folds in values):
        return Estimate({})
    return Estimate(dict(enumerate(np.array(values).mean(axis=1).tolist())))


def _accuracy(runs: BySeed) -> dict[str, Estimate]:
    at_sites = {
        f"at {site}": _mean(
            [[run for run in folds if run.holdout == site] for folds in runs], lambda r: r.accuracy
        )
        for site in dict.fromkeys(run.holdout for run in runs[0])
    }
    worst = np.min([list(estimate.by_seed.values()) for estimate in at_sites.values()], axis=0)
    return at_sites | {
        "mean": _mean(runs, lambda run: run.accuracy),
        "worst site": Estimate(dict(enumerate(worst.tolist()))),
    }


def _accuracy_and_weights(runs: BySeed, *_: Arm) -> dict[str, Estimate]:
    return _accuracy(runs) | {
        "least weight": _mean(runs, lambda run: min(run.rounds[-1].weights.values())),
        "most weight": _mean(runs, lambda run: max(run.rounds[-1].weights.values())),
    }


def _accuracy_and_gaps(runs: BySeed, *_: Arm) -> dict[str, Estimate]:
    return _accuracy(runs) | {
        "gap mean": _mean(runs, lambda run: run.of_last_gaps(np.mean)),
        "gap spread": _mean(runs, lambda run: run.of_last_gaps(np.std)),
    }


def _difference(runs: BySeed, others: BySeed, names: Sequence[str]) -> dict[str, Estimate]:
    first, second = _accuracy_and_gaps(runs), _accuracy_and_gaps(others)
    return {name: first[name] - second[name] for name in names}


def _at_a_new_site(runs: BySeed, *_: Arm) -> dict[str, Estimate]:
    def error(figure: float | None, run: RunFigures) -> float | None:
        return None if figure is None or run.accuracy is None else abs(figure - run.accuracy)

    measures: dict[str, Callable[[RunFigures], float | None]] = {
        "accuracy": lambda run: run.accuracy,
        "adapted without labels": lambda run: run.adapted_accuracy,
        "validation": lambda run: run.validation_accuracy,
        "forecast": lambda run: run.forecast.mean if run.forecast else None,
        "forecast, adapted": lambda run: run.forecast.adapted_mean if run.forecast else None,
        "validation's error": lambda run: error(run.validation_accuracy, run),
        "forecast's error": lambda run: error(run.forecast.mean if run.forecast else None, run),
    }
    return {name: _mean(runs, measure) for name, measure in measures.items()}


def _at_the_members(runs: BySeed, arm: Arm) -> dict[str, Estimate]:
    """Return the mean over the training sites or, if one joins, that small site's figures."""

    def mean_of(figure: str) -> Estimate:
        def measure(run: RunFigures) -> float | None:
            sites = [m for site, m in run.members.items() if not arm.joins or site == run.holdout]
            return float(np.mean([getattr(site, figure) for site in sites])) if sites else None

        return _mean(runs, measure)

    alone, shared, own = map(mean_of, ("alone_accuracy", "shared_accuracy", "own_accuracy"))
    return {"alone": alone, "shared model": shared, "own model": own, "gain": own - alone}


_TABLES: dict[str, tuple[Callable[[BySeed, Arm], dict[str, Estimate]], str]] = {
    "accuracy and gaps": (
        _accuracy_and_gaps,
        "Accuracy is at the held-out site, and gaps are the training sites' in the last round.",
    ),
    "accuracy and weights": (
        _accuracy_and_weights,
        "Accuracy is at the held-out site, and weights are the training sites' in the last round. "
        "The row plain weights them by size, paper follows GA's paper, GA has this sweep's "
        "settings, and authors follows the code that came with the paper.",
    ),
    "a new site": (
        _at_a_new_site,
        "Validation is optimistic, since it is at the sites that trained. An error is the "
        "distance from the accuracy at the held-out site.",
    ),
    "members": (
        _at_the_members,
        "Accuracy on the images that a site kept back. The gain is its own model's over alone, "
        "and may be chance unless its 95% interval over seeds excludes zero.",
    ),
}
