"""The table that `fedsight predict` writes: an answer for each image, or for each group."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedsight.config import Device, Settings
from fedsight.config.site_file import EncoderChoice
from fedsight.core.errors import InputError, listed
from fedsight.core.progress import report_progress
from fedsight.datasets.catalogue import Entry
from fedsight.datasets.images.files import images_under
from fedsight.datasets.source import Source
from fedsight.datasets.sources.manifests import MANIFEST_SUFFIXES, list_unlabelled
from fedsight.evaluation.rule import logits_of_a_group
from fedsight.runs.cautions import unfamiliar_images
from fedsight.runs.reading import read_info

if TYPE_CHECKING:
    from fedsight.runs.model import Answer, StoredModel

ReportError = Callable[[InputError], None]
# The cells that tell of an image or a group, by their titles, and its answer.
Answered = tuple[dict[str, object], "Answer"]

_NAME_IMAGES = "Name image files, folders that hold some, or a manifest."

logger = logging.getLogger(__name__)


def answer_table(
    run: Path,
    inputs: list[Path],
    top_k: int,
    by_group: bool,
    flag_unfamiliar: bool,
    site: str | None,
    choice: EncoderChoice | None,
    device: Device,
    flags: dict[str, Any],
    heat_maps: Path | None = None,
) -> Iterator[Sequence[object]]:
    """Yield the titles, and then each image's rows as they come.

    An input that cannot be read is logged, and raises an error after the last row.
    """
    info = read_info(run)  # A wrong folder is refused before torch is loaded.
    cases = info.frames > 0
    if info.task.has_findings and top_k > 1:
        raise InputError("This model gives the confidence of every finding. Leave --top-k out.")
    if heat_maps:
        _require_room_for_pictures(heat_maps, run)
    failures = 0

    def report_error(error: InputError) -> None:
        nonlocal failures
        failures += 1
        logger.error("%s", error)

    tables = [given for given in inputs if _is_manifest(given)]
    if flags and not tables:
        raise InputError(f"--{min(flags)} is for a manifest. Give one, or leave the flag out.")
    entries = [
        # Each hospital, and each sheet, may number its own patients.
        entry._replace(
            group=entry.group and "/".join(filter(None, (sheet, entry.site, entry.group)))
        )
        for given in inputs
        for sheet in [str(given) if len(tables) > 1 else ""]
        for entry in _images_at(given, flags, cases, report_error)
    ]
    if not entries:
        raise InputError("There is nothing to classify.")
    if by_group and not any(entry.group for entry in entries):
        raise InputError(
            "--by-group needs a manifest with a column of patients or other groups. "
            "Give one as the images, and name the column with --group-column."
        )

    from fedsight.runs.heat_maps import HeatMapFolder
    from fedsight.runs.model import load_stored_model

    model = load_stored_model(run, choice, device, site)
    if flag_unfamiliar:
        model.require_flags("Leave --flag-unfamiliar out.")
    model.warn_of_what_it_lacks()

    titles = ["group" if by_group else "path", "label", *model.info.task.confidence_titles]
    if model.info.positive is not None and not model.rule.threshold:
        titles.pop()
    titles += ["images"] * by_group + ["unfamiliar"] * flag_unfamiliar
    answers = _answers(model, entries, flag_unfamiliar, report_error)
    titles += ["heat_map"] * bool(heat_maps and not by_group)
    maps = heat_maps and HeatMapFolder(heat_maps, model, [entry.path for entry in entries])
    images: Iterator[Answered] = (
        ({"path": e.path, "group": e.group, "heat_map": maps and maps.write(e.path, a.logits)}, a)
        for e, a in answers
    )
    subjects = _groups(images) if by_group else images
    yield titles
    for subject, answer in subjects:
        rows = (subject | row for row in _rows(model, answer, top_k))
        yield from ([row[title] for title in titles] for row in rows)
    if failures:
        lacking = "The groups' answers leave out" if by_group else "No row for"
        raise InputError(f"{lacking} {failures} of the inputs, for the reasons above.")


def _require_room_for_pictures(folder: Path, run: Path) -> None:
    if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(run)):
        raise InputError(
            f"{folder} lies in the run folder, which may be sent to others, and heat maps show the "
            "images. Choose another --heat-maps."
        )
    try:
        if not (os.path.lexists(folder) and any(folder.iterdir())):
            return
        cause = "it holds files, which the heat maps could replace"
    except OSError as error:
        cause = str(error.strerror)
    raise InputError(f"Cannot use {folder}: {cause}. Give --heat-maps a new or empty folder.")


def _is_manifest(path: Path) -> bool:
    return path.suffix.lower() in MANIFEST_SUFFIXES and not path.is_dir()


def _images_at(
    path: Path, flags: dict[str, Any], cases: bool, report_error: ReportError
) -> Iterator[Entry]:
    """Yield the images that an argument names."""
    try:
        is_folder = path.is_dir()
        path.stat()
    except OSError as error:
        cause = "does not exist" if isinstance(error, FileNotFoundError) else "cannot be reached"
        report_error(InputError(f"{path} {cause}. {_NAME_IMAGES}"))
        return

    if _is_manifest(path):
        try:
            listing = list_unlabelled(Source.of(path, Settings.parse({**flags, "data": path})))
        except InputError as error:
            report_error(error)
            return
        for note in listing.notes:
            logger.warning("Warning: %s", note)
        yield from listing.entries
        return

    found = list(images_under(path, report_error, cases)) if is_folder else [path]
    yield from (Entry(image, label="") for image in found)
    if not found:
        report_error(InputError(f"{path} holds no images. {_NAME_IMAGES}"))


def _answers(
    model: "StoredModel", entries: list[Entry], are_flagged: bool, report_error: ReportError
) -> Iterator[tuple[Entry, "Answer"]]:
    """Yield the images that can be read, and at the end warn of the unfamiliar ones."""
    answered, unfamiliar = 0, []
    outcomes = zip(entries, model.classify(entry.path for entry in entries), strict=True)
    for done, (entry, outcome) in enumerate(outcomes, start=1):
        if not sys.stdout.isatty():  # Rows on the screen show the progress themselves.
            report_progress("Classifying images", done, len(entries))
        if isinstance(outcome, InputError):
            report_error(outcome)
            continue
        answered += 1
        if outcome.is_unfamiliar:
            unfamiliar.append(str(entry.path))
        yield entry, outcome
    if unfamiliar:
        hint = "" if are_flagged else " --flag-unfamiliar marks them in the CSV."
        caution = unfamiliar_images(len(unfamiliar), answered)
        logger.warning("Warning: %s See %s.%s", caution.text, listed(unfamiliar, most=3), hint)


def _groups(images: Iterable[Answered]) -> Iterator[Answered]:
    """Yield one answer for each group. An image without a group is one, named by its path."""
    groups: dict[object, list[Answer]] = {}
    for image, answer in images:
        groups.setdefault(image["group"] or image["path"], []).append(answer)
    for name, members in groups.items():
        logits, flags = zip(*members, strict=True)
        answer = members[0]._replace(
            logits=logits_of_a_group(np.array(logits)), is_unfamiliar=any(flags)
        )
        yield {"group": name, "images": len(members)}, answer


def _rows(model: "StoredModel", answer: "Answer", count: int) -> Iterator[dict[str, object]]:
    (choices,) = model.info.task.choices(model.rule, answer.logits[None], count)
    for label, confidences in choices:
        # One that is compared with a threshold needs all its digits.
        numbers = {
            t: format(x, ".4f" if t == "confidence" else ".8g") for t, x in confidences.items()
        }
        yield {"label": label, **numbers, "unfamiliar": str(answer.is_unfamiliar).lower()}
