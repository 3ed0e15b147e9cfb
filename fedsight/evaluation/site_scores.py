"""The message with a site's scores for a model, and the calibration and figures from all sites'."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsight.arrays import Arrays, Matrix
from fedsight.evaluation.calibration import fit_temperature
from fedsight.evaluation.figures import Figures
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.tally import SiteTest, Tally, accuracy_of, pool_figures


def record_name(model: str = "model") -> str:
    """Return the name of the record that holds a site's scores for a model."""
    return f"{model}-scores"


@dataclass(frozen=True)
class SiteScores:
    """A site's test, and its measurements on images that are not test images.

    In FedQ each encoder has a classifier of its own, so `classifier` is the encoder's fingerprint.
    """

    test: Tally | None = None
    loss_curve: Matrix | None = None
    validation: Counts | None = None
    classifier: str = ""

    def arrays(self) -> Arrays:
        """Return the arrays that are sent."""
        text = np.frombuffer(self.classifier.encode(), np.uint8)
        return dict(flatten(asdict(self) | {"classifier": text}))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Undo `arrays`."""
        values = nest(arrays)
        values["classifier"] = arrays["classifier"].tobytes().decode()
        if "test" in values:
            values["test"] = Tally(**with_counts(values["test"]))
        return cls(**with_counts(values))


@dataclass(frozen=True)
class Assessment:
    """The test's figures, if there was one, and the temperatures that were found, by classifier."""

    figures: Figures | None
    temperatures: dict[str, float]


def assess(scores: Mapping[str, SiteScores], outliers: Container[str] = ()) -> Assessment:
    """Calibrate each classifier without the outlier sites, and then pool the tests."""
    curves: dict[str, list[Matrix]] = {}
    for name, site in scores.items():
        if site.loss_curve is not None and name not in outliers:
            curves.setdefault(site.classifier, []).append(site.loss_curve)
    temperatures = {key: found for key, own in curves.items() if (found := fit_temperature(own))}
    tests = {
        name: SiteTest(site.test, site.classifier, temperatures.get(site.classifier, 1.0))
        for name, site in scores.items()
        if site.test
    }
    validation = {name: accuracy_of(s.validation) for name, s in scores.items() if s.validation}
    figures = pool_figures(tests).model_copy(update={"validation": validation}) if tests else None
    return Assessment(figures, temperatures)


# The arrays of a message. `review` uses these too.


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield nested arrays by dotted names, with counts in the smallest type that holds them."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from flatten(value, f"{prefix}{name}.")
        elif value is not None:
            dtype = np.min_scalar_type(value.max()) if value.dtype.kind == "i" else value.dtype
            yield prefix + name, value.astype(dtype)


def nest(arrays: Arrays) -> dict[str, Any]:
    """Undo `flatten`."""
    tree: dict[str, Any] = {}
    for name, array in arrays.items():
        *parents, leaf = name.split(".")
        branch = reduce(lambda node, key: node.setdefault(key, {}), parents, tree)
        branch[leaf] = array.astype(np.int64) if array.dtype.kind == "u" else array
    return tree


def with_counts(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return what `nest` gave, with `Counts` in place of its branches."""
    return {name: Counts(**v) if isinstance(v, dict) else v for name, v in values.items()}
