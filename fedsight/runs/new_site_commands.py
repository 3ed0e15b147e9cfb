"""`fedsight evaluate` and `fedsight adapt`: which of a site's images they use, and their folder."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from fedsight.algorithms.fedq.options import DEFAULT_MIN_CLASS_IMAGES
from fedsight.config import CLASS_SETTINGS, READING_SETTINGS, Device, Settings, key_of
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError, listed
from fedsight.core.names import identity, split_named, split_within
from fedsight.core.seeds import derive_seed
from fedsight.core.wording import counted
from fedsight.datasets.catalogue import Catalogue, Entry, ImageSet
from fedsight.datasets.checking import require_readable_files
from fedsight.datasets.copies import with_copies_joined
from fedsight.datasets.earlier_split import splits_in
from fedsight.datasets.federation import TEST_SPLIT
from fedsight.datasets.images.files import images_under, list_folder
from fedsight.datasets.images.inspection import find_unreadable
from fedsight.datasets.partition import (
    TEST_LEFT_OUT,
    Draws,
    SiteSplits,
    held_out_images,
    without_test_split,
)
from fedsight.datasets.source import Source
from fedsight.datasets.sources.manifests import titles_of
from fedsight.datasets.sources.masks import find_masks
from fedsight.datasets.sources.reading import list_data, read_data, without_changes_made
from fedsight.evaluation.task import Task
from fedsight.runs import layout
from fedsight.runs.data import scales_of, source_of, subgroups_of
from fedsight.runs.formats import RunResult
from fedsight.runs.ownership import (
    choose_run_folder,
    files_of_encoder,
    refuse_data_in,
    refuse_inputs_in,
)
from fedsight.runs.reading import read_origin, read_stored_settings
from fedsight.runs.resuming import complete
from fedsight.runs.split_list import list_images, list_unlabelled, listed_images, seen_images
from fedsight.runs.writing import RunContents, RunWriter, claim

if TYPE_CHECKING:
    from fedsight.runs.model import StoredModel

NEW_SITE = "new site"

logger = logging.getLogger(__name__)


def evaluate(
    run: Path,
    only_site: str | None,
    site: str | None,
    choice: EncoderChoice | None,
    device: Device,
    flags: Mapping[str, Any],
) -> tuple[RunContents, Path, "StoredModel"]:
    """Score a run's model on labelled images, and return the scores, their folder and the model."""
    job = NewSiteJob.of(run, flags, only_site)
    catalogue = job.read_labelled()
    tests, warnings = job.tests_in(catalogue)
    paths = ImageSet.join(tests.values()).paths
    with job.opened(paths, choice, device, site) as (model, writer):
        from fedsight.runs import new_site  # It loads torch, so the checks come first.

        subgroups = subgroups_of(job.settings, catalogue)
        # This site is a real one, even if the run's were artificial or added noise instead.
        subgroups = replace(subgroups, least=max(subgroups.least, DEFAULT_MIN_CLASS_IMAGES))
        contents = new_site.evaluate(model, job.task, tests, catalogue.group_names, subgroups)
        writer.begin(job.settings)
        return replace(contents, result=writer.finish(contents, warnings)), writer.folder, model


def adapt(
    run: Path,
    only_site: str | None,
    keep_back: float | None,
    choice: EncoderChoice | None,
    device: Device,
    flags: Mapping[str, Any],
) -> tuple[RunResult, Path]:
    """Adapt a run's model to a new site's images, with a few labels or none, as a new run."""
    job = NewSiteJob.of(run, flags, only_site)
    if job.settings.positive and "sensitivity" not in read_stored_settings(run):
        raise InputError(
            f"The model in {run} does not say what its threshold was set for. Copy the run's "
            "settings.json there too."
        )
    catalogue = _images_to_adapt_to(job)
    warnings, test = list(catalogue.notes), ImageSet()
    if keep_back is not None:
        test = _draw_test(catalogue.images, keep_back, job.settings.seed)
        catalogue = without_test_split(replace(catalogue, splits=dict.fromkeys(test.paths, "test")))
    images = catalogue.images
    unlabelled = [entry.path for entry in catalogue.unlabelled]
    if job.settings.skip_unreadable and (
        skipped := find_unreadable(unlabelled, job.settings.frames)
    ):
        warnings.append(f"Left out as unreadable: {len(skipped):,} of the unlabelled images.")
        unlabelled = [path for path in unlabelled if path not in skipped]
    paths = [*images.paths, *unlabelled]
    with job.opened([*paths, *test.paths], choice, device) as (model, writer):
        from fedsight.runs import new_site  # It loads torch, so the checks come first.

        scales = None if model.info.scales is None else scales_of([paths], job.settings)
        if images:
            contents = new_site.adapt_to_labels(model, job.task, images, unlabelled, scales)
        else:
            contents = new_site.adapt_without_labels(model, job.task, unlabelled, scales)
        used, splits = set(unlabelled), SiteSplits(NEW_SITE, train=images, test=test)
        rows = [
            *seen_images(run),
            *list_images([splits], model.classes, catalogue.group_names),
            *list_unlabelled(entry for entry in catalogue.unlabelled if entry.path in used),
        ]
        writer.begin(job.settings)
        result = writer.finish(replace(contents, images=rows), warnings)
    if test:
        split = layout.private_folder(writer.folder) / layout.SPLIT_LIST
        logger.info(
            "Kept back %s. To score them, evaluate on %s", counted(len(test), "image"), split
        )
    return result, writer.folder


def _draw_test(images: ImageSet, share: float, seed: int) -> ImageSet:
    """Return a share of a new site's groups, in a draw that owes nothing to the run's own split."""
    if not 0 < share < 1:
        raise InputError(f"--keep-back cannot be {share:g}. Give a share, such as 0.5 for half.")
    draws = Draws(derive_seed(seed, "keep back"))
    if not (test := images and images.where(draws.sample(images, share, "test", NEW_SITE))):
        raise InputError(
            "--keep-back needs labelled images, with two or more groups of a class. Add some, or "
            "leave it out."
        )
    return test


@dataclass(frozen=True)
class NewSiteJob:
    """A finished run, and its settings with the new site's data and folder in place of its own."""

    run: Path
    settings: Settings
    has_own_changes: bool
    has_findings: bool
    only_site: str | None

    @classmethod
    def of(cls, run: Path, flags: Mapping[str, Any], only_site: str | None) -> Self:
        """Read the run, and refuse wrong flags before anything slow is done."""
        origin = read_origin(run)
        not_inherited = {"skip-unreadable", "holdout", "resume", "subgroups"}
        not_inherited.update(map(key_of, READING_SETTINGS))
        has_own_changes = bool(flags.keys() & map(key_of, CLASS_SETTINGS))
        if has_own_changes:  # They could contradict the run's own.
            not_inherited.update(map(key_of, CLASS_SETTINGS))
        stored = complete(read_stored_settings(run))
        inherited = {key: value for key, value in stored.items() if key not in not_inherited}
        settings = Settings.parse({**inherited, **flags})
        changes: dict[str, Any] = {"classes": tuple(origin.classes)}
        if origin.findings and not (settings.label_columns or settings.label_separator):
            changes |= _usual_way_to_findings(settings, origin.classes, stored["label-separator"])
        settings = settings.model_copy(update=changes)
        return cls(run, settings, has_own_changes, bool(origin.findings), only_site)

    @property
    def source(self) -> Source:
        """How the site's data is read."""
        return replace(source_of(self.settings), only_site=self.only_site)

    @property
    def task(self) -> Task:
        """The run's classes, and what its threshold is for."""
        return self.settings.task_for(self.settings.classes or (), self.has_findings)

    def site_name(self) -> str:
        """Name data that names no site. Its own name may be a patient's, unless the run has it."""
        name = self.settings.data.name
        return name if name in read_origin(self.run).per_site else NEW_SITE

    def has_class_folders(self) -> bool:
        """Tell whether the data is a folder with any of the run's classes in it or its splits."""
        folders = list_folder(self.settings.data)[1] if self.settings.data.is_dir() else []
        if all(split_within(folder.name) for folder in folders):
            folders = [*folders, *(below for split in folders for below in list_folder(split)[1])]
        classes = set(
            map(identity, [*(self.settings.classes or ()), *self.settings.changed_classes])
        )
        return any(identity(folder.name) in classes for folder in folders)

    def read_labelled(self) -> Catalogue:
        """Return the images, labelled by the run's class list, with copies in one group."""
        source = replace(self.source, has_findings=self.has_findings)
        if not self.has_own_changes:
            source = without_changes_made(source)
        if source.layout == "auto" and not source.table_settings and self.has_class_folders():
            source = source.as_one_site()
        catalogue = with_copies_joined(read_data(source))
        if self.settings.out:
            refuse_data_in(self.settings.out, self.settings.data, catalogue)
        for line in catalogue.columns:
            logger.info("%s", line)
        if skipped := len(catalogue.skipped):
            note = f"Left out as unreadable: {skipped:,} of the images."
            return replace(catalogue, notes=(*catalogue.notes, note))
        return catalogue

    def tests_in(self, catalogue: Catalogue) -> tuple[dict[str, ImageSet], list[str]]:
        """Return each site's images, or only the test split if there is one, and the warnings."""
        sites = {name: images for name, images in catalogue.sites.items() if images}
        tests = {
            name: held_out_images(catalogue, images)
            for name, images in (sites or {self.site_name(): catalogue.images}).items()
        }
        if "test" in catalogue.splits.values():  # A site that has only other splits was trained on.
            tests = {
                name: images
                for name, images in tests.items()
                if catalogue.splits.get(images.paths[0], "test") == "test"
            }
        warnings = list(catalogue.notes)
        if sum(map(len, tests.values())) < len(catalogue.images):
            warnings.append("The data brings a test split, so its other images are not scored.")
        return tests, warnings

    def tested_among(self, paths: Sequence[Path]) -> set[Path]:
        """Return the images that the run kept back for its test. A held-out site is a new one."""
        rows = listed_images(self.run)
        members = {TEST_SPLIT, *(row.site for row in rows if row.split != "test")}
        tests = [row for row in rows if row.split == "test" and row.site in members]
        return set(splits_in(tests, paths)) if tests else set()

    @contextmanager
    def opened(
        self,
        images: Sequence[Path],
        choice: EncoderChoice | None,
        device: Device,
        site: str | None = None,
    ) -> Iterator[tuple["StoredModel", RunWriter]]:
        """Reserve the new folder and open every image, and only then load the model."""
        folder = choose_run_folder(self.settings)
        encoder_files = files_of_encoder(choice) if choice else ()
        refuse_inputs_in(folder, [self.run / layout.MODEL, *images, *encoder_files])
        with claim(folder, self.settings.overwrite) as writer:
            require_readable_files(images, self.settings.frames)

            from fedsight.runs.model import load_stored_model

            yield load_stored_model(self.run, choice, device, site), writer


def _usual_way_to_findings(
    settings: Settings, findings: Sequence[str], separator: str | None
) -> dict[str, Any]:
    """Take a manifest's columns that are named as the run's findings, or else its separator."""
    known = set(map(identity, [*findings, *settings.changed_classes]))
    titles = titles_of(source_of(settings), roles=["path"])
    columns = tuple(title for title in titles if identity(title) in known)
    if columns and not settings.label_column:
        return {"label_columns": columns}
    return {"label_separator": separator} if titles else {}


def _images_to_adapt_to(job: NewSiteJob) -> Catalogue:
    """Return one site's images, labelled or not. None is of a test split."""
    data, source = job.settings.data, job.source
    is_sheet = data.is_file() or bool(source.table_settings)
    has_layout = job.settings.layout != "auto" or job.only_site or job.has_class_folders()
    if data.is_dir() and not (is_sheet or has_layout):
        paths, warnings = _unlabelled_folder(job)
        tested = job.tested_among(paths)
        rest = tuple(Entry(path, "") for path in paths if path not in tested)
        return Catalogue(
            (), ImageSet(), {}, {}, (), (*warnings, *_left_out(tested)), unlabelled=rest
        )
    if is_sheet and not (sheet := list_data(source)).entries:
        catalogue = Catalogue((), ImageSet(), {}, {}, (), sheet.notes, unlabelled=sheet.unlabelled)
    else:
        catalogue = job.read_labelled()
    catalogue = without_test_split(catalogue)
    tested = job.tested_among([*catalogue.images.paths, *(e.path for e in catalogue.unlabelled)])
    notes = [*catalogue.notes, *_left_out(tested)]
    marked = (e._replace(split="test") if e.path in tested else e for e in catalogue.unlabelled)
    catalogue = without_test_split(
        replace(catalogue, splits=dict.fromkeys(tested, "test"), unlabelled=tuple(marked))
    )
    images, rows = catalogue.images, catalogue.unlabelled
    sites = {name for name, own in catalogue.sites.items() if own}
    if not (images or rows):
        raise InputError(
            f"All the images of {data} are in its test split or the run's, on which nothing is "
            "fitted. Add training images, or set --split-column to none."
        )
    if len(sites := sites | {entry.site for entry in rows if entry.site}) > 1:
        raise InputError(
            f"{data} has {len(sites)} sites, and a model is adapted to one. Name it with "
            "--only-site, or take them all as one site with --site-column none."
        )
    return replace(catalogue, notes=tuple(notes))


def _left_out(tested: set[Path]) -> list[str]:
    note = f"Left out, with their groups, as the run was tested on them: {len(tested):,} images."
    return [note] if tested else []


def _unlabelled_folder(job: NewSiteJob) -> tuple[list[Path], list[str]]:
    data = job.settings.data
    found = list(images_under(data, cases=job.settings.frames > 0))
    paths = [p for p in found if "test" not in map(split_named, p.relative_to(data).parent.parts)]
    warnings = [TEST_LEFT_OUT] if len(paths) < len(found) else []
    if masks := find_masks(paths):
        warnings.append(f"Left out as masks of other images: {len(masks):,}.")
    if any(path.parent != data for path in paths):
        warnings.append(
            f"No labels were used, as no folder directly in {data} is named as one of the classes: "
            f"{listed(job.settings.classes or ())}."
        )
    return [path for path in paths if path not in masks], warnings
