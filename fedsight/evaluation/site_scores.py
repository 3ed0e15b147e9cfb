"""The messages about a model's scores: what the server asks a site to count, and its answer."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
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

    rule: Rule = Rule()
    test_histograms: list[float] | None = None
    group_histograms: list[float] | None = None
    findings: dict[str, "TallyRequest"] = {}

    @classmethod
    def of_parts(cls, parts: dict[str, "TallyRequest"]) -> "TallyRequest":
        """Join the requests for each of `Task.parts`."""
        return parts.get("") or cls(findings=parts)

    def part(self, key: str) -> "TallyRequest":
        """Undo `of_parts`."""
        return self.findings[key] if key else self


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
    findings
        With several findings, all the scores are in these, and each is a classifier of its own.
    """

    test: Tally | None = None
    margins: Integers | None = None
    validation: Tally | None = None
    by_group: Tally | None = None
    mixed_groups: Integers | None = None
    classifier: str = ""
    findings: dict[str, "SiteScores"] = field(default_factory=dict)

    @classmethod
    def of_parts(cls, parts: dict[str, "SiteScores"]) -> "SiteScores":
        """Join the scores for each of `Task.parts`."""
        return parts.get("") or cls(findings=parts)

    def part(self, key: str) -> "SiteScores":
        """Undo `of_parts`."""
        return replace(self.findings.get(key, SiteScores()), classifier=key) if key else self

    @classmethod
    def to_calibrate(cls, task: Task, validation: Predictions) -> "SiteScores":
        """Return a site's first scores."""
        return cls.of_parts(
            {
                key: cls(margins=part.calibration_counts(own.logits, own.labels))
                for key, part in task.parts.items()
                if (own := validation.part(key))
            }
        )

    @classmethod
    def of(
        cls,
        task: Task,
        validation: Predictions | None,
        test: Predictions | None,
        asked: TallyRequest,
    ) -> "SiteScores":
        """Count a site's predictions."""
        parts = {}
        for key, part in task.parts.items():
            own = (images and images.part(key) for images in (validation, test))
            parts[key] = cls._of_a_part(part, asked.part(key), *own)
        return cls.of_parts(parts)

    @classmethod
    def _of_a_part(
        cls,
        task: Task,
        asked: TallyRequest,
        validation: Predictions | None,
        test: Predictions | None,
    ) -> Self:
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
    def has_test(self) -> bool:
        """Whether the site scored any test images."""
        return any(own.test for own in (self, *self.findings.values()))

    @property
    def group_test(self) -> Tally | None:
        """The test by group. At a site without groups, each image is one."""
        return self.test if self.mixed_groups is None else self.by_group

    def arrays(self) -> Arrays:
        """Return the arrays that are sent."""
        text = np.frombuffer(self.classifier.encode(), np.uint8)
        findings = {key: asdict(own) | {"classifier": None} for key, own in self.findings.items()}
        return dict(flatten(asdict(self) | {"classifier": text, "findings": findings}))

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Undo `arrays`."""

        def with_tallies(tree: dict[str, Any]) -> dict[str, Any]:
            return {
                k: Tally(**with_counts(v)) if isinstance(v, dict) else v for k, v in tree.items()
            }

        tree = nest(arrays)
        tree["classifier"] = arrays["classifier"].tobytes().decode()
        findings = {key: cls(**with_tallies(own)) for key, own in tree.pop("findings", {}).items()}
        return cls(**with_tallies(tree), findings={**findings})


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
