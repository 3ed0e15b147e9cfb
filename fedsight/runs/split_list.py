"""The list of which image went to which split, with the test predictions. It is also a manifest.

It names files and patients, so only whoever holds the images gets it.
"""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from fedsight.core.arrays import Matrix
from fedsight.core.errors import InputError
from fedsight.core.findings import UNKNOWN
from fedsight.core.names import Split
from fedsight.core.tables import unescaped, write_csv
from fedsight.datasets.catalogue import Entry
from fedsight.datasets.earlier_split import EarlierSplit, ListedImage, sha256_of
from fedsight.datasets.images.decoding import content_digest
from fedsight.datasets.partition import SiteSplits
from fedsight.runs import layout
from fedsight.runs.formats import FORMAT_VERSION, ModelInfo, QuotientInfo
from fedsight.runs.reading import find_private, read_info, where_private

_TITLES = ("path", "label", "site", "split", "group", "sha256")


class TestLogits(NamedTuple):
    """One classifier's (n, C) logits for some test images. In FedQ, each encoder has its own."""

    paths: Sequence[str | Path]
    logits: Matrix
    classifier: str = ""
    encoder: str = ""


def list_images(
    sites: Iterable[SiteSplits], classes: Sequence[str], group_names: Mapping[Path, str]
) -> list[ListedImage]:
    """Return a row for each image that the sites use."""
    return [
        ListedImage(
            str(path),
            text,
            site.name,
            split,
            group_names.get(path, ""),
            content_digest(path).hex(),
            tuple(label) if images.has_findings else (),
        )
        for site in sites
        for split in get_args(Split)
        for images in [getattr(site, split)]
        for path, text, label in zip(
            images.paths, images.label_texts(classes), images.labels.tolist(), strict=True
        )
    ]


def list_unlabelled(entries: Iterable[Entry]) -> list[ListedImage]:
    """Return a row for each image that shaped a model without a label."""
    return [ListedImage(str(e.path), "", "", "train", e.group, sha256_of(e.path)) for e in entries]


def split_list(
    images: Iterable[ListedImage], tests: Iterable[TestLogits], info: ModelInfo
) -> bytes:
    """Return the CSV file. A test image has a row for each classifier that scored it."""
    answers: dict[str, dict[str, dict[str, object]]] = {}
    for test in tests:
        choices = info.task.choices(info.rule_for(test.classifier), test.logits)
        for path, (choice,) in zip(test.paths, choices, strict=True):
            answers.setdefault(str(path), {})[test.classifier] = {
                "prediction": choice.label,
                **choice.confidences,
                "encoder": test.encoder,
            }
    findings, own = _titles_of(info)
    titles = [*_TITLES, *findings, *own]
    rows = (
        {title: getattr(image, title) for title in _TITLES}
        | {n: value for n, value in zip(findings, image.findings, strict=False) if value != UNKNOWN}
        | {**answer, "format_version": FORMAT_VERSION}
        for image in images
        for answer in answers.get(image.path, {"": {}}).values()
    )
    file = io.StringIO()
    write_csv(file, [titles, *([row.get(title, "") for title in titles] for row in rows)])
    return file.getvalue().encode(errors="surrogateescape")


def _titles_of(info: ModelInfo) -> tuple[list[str], list[str]]:
    """Return the titles of a model's findings, and those of its answers."""
    own = ["prediction", *info.task.confidence_titles]
    own += ["encoder"] * isinstance(info, QuotientInfo) + ["format_version"]
    # A finding's column has its name, so that the list reads as the data did.
    findings = [
        f"{n}_label" if n in (*_TITLES, *own) else n for n in info.classes if info.task.has_findings
    ]
    return findings, own


def read_split_list(file: Path, findings: Sequence[str] = ()) -> list[ListedImage]:
    """Return each image of a split.csv once. Without a hash, it is the file as it is now."""
    try:
        with file.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as table:
            images = dict.fromkeys(
                ListedImage._make([*(unescaped(row[title]) for title in _TITLES), labels])
                for cells in csv.DictReader(table, restval="")
                for row in [{"sha256": ""} | {unescaped(t): c for t, c in cells.items() if t}]
                for labels in [tuple(int(row[title] or UNKNOWN) for title in findings)]
            )
        if all(image.split in get_args(Split) for image in images):
            return [i._replace(sha256=i.sha256 or sha256_of(Path(i.path))) for i in images]
    except (OSError, KeyError, ValueError, csv.Error):
        pass
    raise InputError(f"Cannot read the split in {file}. Restore the file as the run wrote it.")


def listed_images(run: Path) -> list[ListedImage]:
    """Return a run's images, or none if this user lacks its private folder."""
    file = find_private(run, layout.SPLIT_LIST)
    return read_split_list(file, _titles_of(read_info(run))[0]) if file else []


def seen_images(run: Path, listed: Iterable[ListedImage] | None = None) -> list[ListedImage]:
    """Return those of a run's images that shaped its model. Some, as anchors, have no label."""
    folder = find_private(run, layout.ANCHORS)
    anchors = (Entry(path, "") for path in (sorted(folder.glob("*")) if folder else ()))
    images = listed_images(run) if listed is None else listed
    return [image for image in images if image.split != "test"] + list_unlabelled(anchors)


def read_split_of(run: Path) -> EarlierSplit:
    """Return the split that `--split-from` names."""
    if file := find_private(run, layout.SPLIT_LIST):
        return EarlierSplit(run, read_split_list(file))
    raise InputError(
        f"--split-from needs a finished run and its private folder. {where_private(run)}"
    )
