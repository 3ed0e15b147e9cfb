"""The figures by subgroup of images that are on this machine: a simulation's, or one site's."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedsight.core.arrays import Arrays, Integers, Matrix
from fedsight.core.names import identity
from fedsight.core.seeds import derive_seed
from fedsight.datasets.catalogue import ImageSet
from fedsight.datasets.images.decoding import identify_images
from fedsight.datasets.partition import SiteSplits
from fedsight.evaluation import subgroup_counts
from fedsight.evaluation.figures import Subgroups
from fedsight.evaluation.rule import Rule
from fedsight.evaluation.subgroup_counts import Answers
from fedsight.evaluation.subgroups import Division, number_in, without_small
from fedsight.evaluation.task import Task

# Some test images, one classifier's logits for them, and its rule.
Scored = tuple[Sequence[Path], Matrix, Rule]


@dataclass(frozen=True)
class SubgroupColumns:
    """The titles that `--subgroups` names, and each image's `cells` in those columns.

    A subgroup whose test images are of fewer than `least` groups is withheld.
    """

    titles: Sequence[str]
    cells: Mapping[Path, Sequence[str]]
    least: int

    def proposals(self, sites: Iterable[SiteSplits]) -> dict[str, Division]:
        """Divide each column by all the images, so that no other split would change that."""
        images = ImageSet.join(part for s in sites for part in (s.train, s.validation, s.test))
        return {
            title: Division.proposed(self._column(title, images), images.groups, self.least)
            for title in self.titles
        }

    def count(
        self,
        task: Task,
        divisions: Mapping[str, Division],
        test: ImageSet,
        scored: Iterable[Scored],
        sites: Integers | None = None,
    ) -> Arrays:
        """Return the counts that may leave. `sites` are as `without_small` takes them."""
        row_of = {path: row for row, path in enumerate(test.paths)}
        answers = [Answers(np.array([row_of[p] for p in own[0]]), *own[1:]) for own in scored]
        # Not from the run's seed, or two runs on one test would withhold other images.
        seed = derive_seed(0, "subgroups", identify_images(test.paths))
        places = [own.place(self._column(title, test)) for title, own in divisions.items()]
        places = without_small(places, test.groups, self.least, seed, sites)
        columns = zip(places, (len(own.names) for own in divisions.values()), strict=True)
        return subgroup_counts.count(task, test.labels, test.groups, answers, [*columns], seed)

    def figures(
        self,
        task: Task,
        sites: Sequence[SiteSplits],
        scored: Sequence[Scored],
        earlier: Subgroups | None = None,
    ) -> Subgroups | None:
        """Return the figures of all the sites' test. A column keeps its `earlier` bands, if any."""
        if not (self.titles and scored):
            return None
        test = ImageSet.join(site.test for site in sites)
        site_of = np.repeat(np.arange(len(sites)), [len(site.test) for site in sites])
        was_scored = np.isin([*map(str, test.paths)], [str(p) for own in scored for p in own[0]])
        test, divisions = test.where(was_scored), {}
        known = {identity(title): own.values() for title, own in (earlier or {}).items()}
        for title, proposal in self.proposals(sites).items():
            ends = {end for own in known.get(identity(title), ()) for end in own.band or ()}
            edges = sorted(end for end in ends if end is not None)
            keeps_bands = edges and any(map(number_in, self._column(title, test)))
            divisions[title] = Division(edges=edges) if keeps_bands else Division.agreed([proposal])
        totals = self.count(task, divisions, test, scored, site_of[was_scored])
        return subgroup_counts.figures_of(task, divisions, totals)

    def _column(self, title: str, images: ImageSet) -> list[str]:
        position = self.titles.index(title)
        return [self.cells[path][position] for path in images.paths]
