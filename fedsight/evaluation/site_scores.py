"""The messages about a model's scores: what the server asks a site to count, and its answer."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from fedsight.core.arrays import Arrays, Integers
from fedsight.evaluation.resampling import Counts
from fedsight.evaluation.rule import Rule
from fedsight.evaluation.tally import Predictions, Tally
from fedsight.evaluation.task import Task


def record_name(model: str) -> str:
    """Return the name of the record that holds a site's scores for a model."""
    return f"{model}-scores"


class TallyRequest(BaseModel):
    """Asks a site to count its answers under a rule.

    The histograms are the positive class's over the whole test, by image and by group, but flat.
    """

    rule: Rule
    test_histograms: list[float] | None = None
    group_histograms: list[float] | None = None


@dataclass(frozen=True)
class SiteScores:
    """A site's test, and its measurements on images that are not test images.

    Attributes
    ----------
    margins
        See `Task.calibration_counts`. The first scores have these in place of any tally.
    by_group, mixed_groups
        If some test images share a group: the test with one answer for each group, and the number
        of groups that it leaves out because their images have different labels.
    classifier
        In FedQ each encoder has a classifier of its own, so this is the encoder's fingerprint.
    """

    test: Tally | None = None
    margins: Integers | None = None
    validation: Tally | None = None
    by_group: Tally | None = None
    mixed_groups: Integers | None = None
    classifier: str = ""

    @classmethod
    def of(
        cls,
        task: Task,
        validation: Predictions | None,
        test: Predictions | None,
        asked: TallyRequest,
    ) -> Self:
        """Count a site's predictions."""

        def count(images: Predictions | None, histograms: list[float] | None) -> Tally | None:
            return task.tally(images, asked.rule, histograms) if images else None

        groups, mixed = test.by_group() if test and test.has_groups else (None, None)
        return cls(
            test=count(test, asked.test_histograms),
            validation=count(validation, None),
            by_group=count(groups, asked.group_histograms),
            mixed_groups=None if mixed is None else np.array([mixed]),
        )

    @property
    def group_test(self) -> Tally | None:
        """The test by group. At a site without groups, each image is one."""
        return self.test if self.mixed_groups is None else self.by_group

    def arrays(self) -> Arrays:
        """Return the arrays that are sent."""
        text = np.frombuffer(self.classifier.encode(), np.uint8)
        return dict(flatten(asdict(self) | {"classifier": text}))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Undo `arrays`."""
        values: dict[str, Any] = {
            name: Tally(**with_counts(value)) if isinstance(value, dict) else value
            for name, value in nest(arrays).items()
        }
        values["classifier"] = arrays["classifier"].tobytes().decode()
        return cls(**values)


Scores = Mapping[str, SiteScores]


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
