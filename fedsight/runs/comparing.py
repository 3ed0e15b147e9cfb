"""`fedsight compare`: finding the images that two models have not seen, and scoring both there."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fedsight.config import Device
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError, listed
from fedsight.core.names import identity
from fedsight.core.wording import counted
from fedsight.datasets.catalogue import Catalogue, Entry, ImageSet, Listing, build_catalogue
from fedsight.datasets.checking import require_readable_files
from fedsight.datasets.copies import with_copies_joined
from fedsight.datasets.earlier_split import ListedImage, sha256_of, splits_in
from fedsight.datasets.sources.patients import group_at
from fedsight.evaluation.comparison import Comparison, Outputs, compare_outputs
from fedsight.evaluation.task import Task
from fedsight.runs import reading
from fedsight.runs.data import federation_of
from fedsight.runs.formats import QuotientInfo
from fedsight.runs.new_site_commands import NewSiteJob
from fedsight.runs.resuming import parse_resumed, read_settings
from fedsight.runs.split_list import list_images, listed_images, seen_images
from fedsight.runs.watch import identify_data

Runs = tuple[Path, Path]

_OWN_NUMBERS = " If a new site numbers its own patients, name that site in a file of sources."
_ONE_KIND = (
    "These images are all positive, all negative or all of one class, so a model gains just by "
    "giving that answer more often."
)


class Unseen(NamedTuple):
    """The images on which two models can be compared, by site, and the warnings about them."""

    task: Task
    sites: dict[str, ImageSet]
    warnings: list[str]


@dataclass(frozen=True)
class Compared:
    """Two models on all the images, and at each site if there are several."""

    overall: Comparison
    by_site: dict[str, Comparison]
    warnings: list[str]


@dataclass(frozen=True)
class _History:
    """What this machine knows of a run's images. It `is_known` if it has any that trained it."""

    run: Path
    images: list[ListedImage]
    is_known: bool
    is_adapted: bool
    unlisted_sites: list[str]

    @classmethod
    def of(cls, run: Path) -> Self:
        images, result = listed_images(run) or _split_again(run), reading.read_origin(run)
        sites = {image.site for image in images}
        # Whoever adapts a model without its private folder lists only their own images.
        is_traced = bool(sites & {*result.sites} if result.made_by else sites)
        is_known = is_traced and all(image.sha256 for image in images)
        unlisted = [site for site in result.sites if site not in sites]
        return cls(run, images, is_known, bool(result.made_by), unlisted)

    @property
    def tests(self) -> list[ListedImage]:
        return [image for image in self.images if image.split == "test"]

    def require_known(self, remedy: str) -> None:
        if not self.is_known:
            raise InputError(
                f"Cannot tell which images {self.run} has seen. A federation's server and a copy "
                "of a model have no list of them, and an earlier release's run needs its images in "
                f"their old place. {reading.where_private(self.run)} {remedy}"
            )

    def doubts(self) -> Iterator[str]:
        if not self.is_known:
            yield f"It is assumed, and not checked, that these images are new to {self.run}."
        elif self.unlisted_sites:
            yield (
                f"{self.run} was also trained at {listed(self.unlisted_sites)}, whose images are "
                "not listed here. If they include any of these patients, its figures are too high."
            )


def compare(runs: Runs, test: Unseen, choice: EncoderChoice | None, device: Device) -> Compared:
    """Score both models as `predict` would. Beside a FedQ run, another keeps its own encoder."""
    images, infos = ImageSet.join(test.sites.values()), list(map(reading.read_info, runs))
    for frames in {info.frames for info in infos}:
        require_readable_files(images.paths, frames)

    from fedsight.runs.model import load_stored_model  # It loads torch, so the checks come first.

    def score(run: Path, takes_choice: bool) -> Outputs:
        model = load_stored_model(run, choice if takes_choice else None, device)
        model.warn_of_a_lost_threshold()
        logits = model.head.logits(model.features_of(images.paths))
        return Outputs.of(test.task, model.rule, logits)

    are_fedq = [isinstance(info, QuotientInfo) for info in infos]
    models = [score(run, own or not any(are_fedq)) for run, own in zip(runs, are_fedq, strict=True)]

    def on(rows: slice) -> Comparison:
        outputs = [Outputs(model.answers[rows], model.scores[rows]) for model in models]
        return compare_outputs(test.task, images.labels[rows], images.groups[rows], outputs)

    ends = np.cumsum([0, *map(len, test.sites.values())])
    rows = dict(zip(test.sites, map(slice, ends, ends[1:]), strict=False))
    by_site = {name: on(own) for name, own in rows.items() if len(rows) > 1}
    overall = on(slice(None))
    has_both_kinds = any("AUROC" in name for name in overall.figures)
    return Compared(overall, by_site, test.warnings + [_ONE_KIND] * (not has_both_kinds))


def shared_test(runs: Runs) -> Unseen:
    """Return the test images that the runs share. If only one has any, those serve."""
    task, histories = _common_task(runs), list(map(_History.of, runs))
    for history in histories:
        history.require_known("Or give images that are new to both as DATA, with --assume-unseen.")
    # What a run kept back from adapting is its test, whatever the other was tested on.
    with_tests = [own for own in histories if own.tests]
    tests = [own.tests for own in [own for own in with_tests if own.is_adapted] or with_tests]
    if not tests:
        raise InputError("Neither run has test images of its own. Give labelled images as DATA.")
    twins = {image.sha256: image for image in tests[-1]}
    shared = [image for image in tests[0] if image.sha256 in twins]
    if not shared:
        raise InputError(f"The two runs share no test image. {_same_split(runs[0])}")
    labels = {_labelled(image) for image in tests[-1]}
    if relabelled := sum(_labelled(image) not in labels for image in shared):
        raise InputError(
            f"The two runs give different labels to {counted(relabelled, 'test image')}. Give the "
            "data with the right labels as DATA. Its training images are then left out."
        )
    entries = (_in_place(image, twins[image.sha256], task) for image in shared)
    listing = Listing(runs[0], list({entry.path: entry for entry in entries}.values()))
    catalogue = with_copies_joined(build_catalogue(listing, task.classes))
    warnings = []
    if len(shared) < max(map(len, tests)):
        warnings.append(
            f"The runs were tested on {len(tests[0]):,} and {len(tests[-1]):,} images, and share "
            f"only {len(shared):,}. {_same_split(runs[0])}"
        )
    return _without_seen(histories, catalogue, Unseen(task, catalogue.sites, warnings))


def unseen_in_data(
    runs: Runs, flags: Mapping[str, Any], only_site: str | None, assume_unseen: bool
) -> Unseen:
    """Return the images that `evaluate` would score, but for those that a model has seen."""
    task, histories = _common_task(runs), list(map(_History.of, runs))
    for history in () if assume_unseen else histories:
        history.require_known("If these patients are new to it, add --assume-unseen.")
    job = NewSiteJob.of(runs[0], flags, only_site)
    catalogue = job.read_labelled()
    sites, warnings = job.tests_in(catalogue)
    return _without_seen(histories, catalogue, Unseen(task, sites, warnings))


def _common_task(runs: Runs) -> Task:
    """Return what both models tell. It has a positive class unless they name different ones."""
    first, second = (reading.read_info(run).task for run in runs)
    if first.has_findings != second.has_findings:
        raise InputError(
            "One of the models tells several findings, and the other gives each image one class. "
            "Name two runs of the same kind."
        )
    if [*map(identity, first.classes)] != [*map(identity, second.classes)]:
        raise InputError(
            f"The models have different classes: {runs[0]} has {listed(first.classes)}, and "
            f"{runs[1]} has {listed(second.classes)}. Run one again with --rename-classes or "
            "--drop-classes, or score each with `fedsight evaluate`."
        )
    positives = {first.classes[t.classes.index(t.positive)] for t in (first, second) if t.positive}
    return replace(first, positive=positives.pop() if len(positives) == 1 else None)


def _split_again(run: Path) -> list[ListedImage]:
    """Return the images of a run that kept no list, if it names its data and that is unchanged."""
    with suppress(InputError):
        data_id, settings = reading.read_settings_file(run).data_id, read_settings(run)
        if data_id and settings.data.exists() and identify_data(settings) == data_id:
            plan = federation_of(parse_resumed({"out": run, "resume": True}))
            return list_images(plan.splits, plan.classes, plan.group_names)
    return []


def _same_split(first: Path) -> str:
    return f"To give both one test, train the second again with --split-from {first}."


def _labelled(image: ListedImage) -> tuple[object, ...]:
    return image.sha256, identity(image.label), image.findings


def _in_place(image: ListedImage, twin: ListedImage, task: Task) -> Entry:
    """Return a test image, at whichever run's path still has it."""
    for path in (Path(image.path), Path(twin.path)):
        if sha256_of(path) == image.sha256:
            findings = tuple(zip(task.classes, image.findings, strict=False))
            return Entry(path, image.label, image.site, None, image.group, findings)
    raise InputError(
        f"The test image {image.path} has moved or changed since the run. Give the data, where it "
        "is now, as DATA. Its training images are then left out."
    )


def _without_seen(histories: Sequence[_History], catalogue: Catalogue, test: Unseen) -> Unseen:
    """Leave out each image that shaped either model, with its copies and its group."""
    seen = [image for own in histories for image in seen_images(own.run, own.images)]
    images, names = catalogue.images, _group_names(seen)
    known = splits_in(seen, images.paths)
    marks = [
        p in known or identity(catalogue.group_names.get(p, "")) in names for p in images.paths
    ]
    groups = images.groups[marks]
    rest = {site: own.where(~np.isin(own.groups, groups)) for site, own in test.sites.items()}
    hint = _OWN_NUMBERS if any(marks) and not known else ""
    if not any(rest.values()):
        raise InputError(
            "One of the models has seen each of these images, or another of its group, so they "
            f"cannot show which is better. Give other images as DATA.{hint} "
            + _same_split(histories[0].run)
        )
    warnings = list(test.warnings)
    if count := sum(map(len, test.sites.values())) - sum(map(len, rest.values())):
        warnings.append(
            f"Left out, as a model has seen them or their groups: {counted(count, 'image')}.{hint}"
        )
    warnings += (doubt for own in histories for doubt in own.doubts())
    return Unseen(test.task, {site: own for site, own in rest.items() if own}, warnings)


def _group_names(images: Iterable[ListedImage]) -> set[str]:
    """Return each group's name with its site's before it and without, as data may have either."""
    own = {(i.site, i.group.removeprefix(f"{i.site}/")) for i in images if i.group}
    return {identity(name) for site, group in own for name in (group, group_at(site, group))}
