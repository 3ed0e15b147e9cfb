"""Which files a run may replace: those that an earlier run wrote, and never the user's own."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import datetime
from itertools import chain, count
from pathlib import Path
from secrets import token_hex

from fedsight.config import Settings
from fedsight.config.site_file import EncoderChoice, is_model_file, read_site_file
from fedsight.core.errors import InputError
from fedsight.core.files import RUNS
from fedsight.datasets.catalogue import Catalogue
from fedsight.runs import layout, migrations
from fedsight.runs.reading import stored_settings_in
from fedsight.runs.resuming import has_checkpoint

# The names in a run folder that a run, or a reader of one, takes for its own.
RESERVED = (*layout.RUN_FILES, *migrations.FORMER_FILES)

logger = logging.getLogger(__name__)


def refuse_occupied(folder: Path, overwrite: bool, resume: bool) -> None:
    """Refuse a folder that holds other files, or a run that is neither resumed nor replaced."""
    if has_checkpoint(folder):
        if resume or overwrite:  # That run had the folder, and may have moved some files up.
            return
        raise InputError(
            f"{folder} holds an unfinished run. Go on with --resume, replace it "
            "with --overwrite, or choose another --out."
        )
    for place in (folder, layout.private_folder(folder)):
        if _holds_files(place) and stored_settings_in(place) is None:
            raise InputError(
                f"{place} holds files that are not a run. Choose a new or empty --out."
            )
    is_half_moved = resume and not (folder / layout.RESULT).exists()
    if _holds_files(folder) and not overwrite and not is_half_moved:
        raise InputError(
            f"{folder} already holds a run. Choose another --out, or replace it with --overwrite."
        )


def refuse_mixing_private_and_shared(folder: Path) -> None:
    """Refuse a run folder that is a private one, or whose private one would be in a shared one."""
    real = Path(os.path.realpath(folder))
    if real.name.endswith(layout.PRIVATE_SUFFIX):
        raise InputError(
            f"{folder} ends in {layout.PRIVATE_SUFFIX}, as the private folder of another run "
            "would. Choose another --out."
        )
    for outer in real.parents:
        if os.path.exists(outer / layout.RESULT) and stored_settings_in(outer):  # noqa: PTH110
            raise InputError(
                f"{folder} lies inside the run folder {outer}, so its private folder would be "
                "sent along with that run. Choose an --out elsewhere."
            )


def set_aside_stray_private(folder: Path, resume: bool) -> None:
    """Rename a private folder whose run was moved or deleted, since that run may still need it."""
    if not _has_stray_private(folder) or (resume and has_checkpoint(folder)):
        return
    private = layout.private_folder(folder)
    names = (private.with_suffix(f".{number}{layout.PRIVATE_SUFFIX}") for number in count(1))
    free = next(name for name in names if not os.path.lexists(name))
    private.rename(free)
    logger.warning(
        "Warning: %s was left by a run that has been moved or deleted. It is now %s.", private, free
    )


def _has_stray_private(folder: Path) -> bool:
    ids = _run_ids(layout.private_folder(folder))
    return bool(ids) and ids.isdisjoint(_run_ids(folder))


def _run_ids(folder: Path) -> set[str | None]:
    found = map(stored_settings_in, (folder / layout.DRAFT, folder))  # In the order that it moves.
    return {stored.run_id for stored in found if stored}


def _holds_files(folder: Path) -> bool:
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    return any(name != layout.DRAFT and not name.startswith(".") for name in names)


def refuse_foreign_files(folder: Path, paths: Iterable[Path]) -> None:
    """Refuse to write to any of these paths if something is there that no run wrote."""
    own = set(files_of_run(folder))
    for path in paths:
        if path not in own and (os.path.lexists(path) or not _lies_in(folder, path)):
            raise InputError(
                f"{path} is in the way of this run's files, and no run wrote it. Move it away, "
                "or choose another --out."
            )


def choose_run_folder(settings: Settings) -> Path:
    """Return the folder that the settings name, or a new one under runs/. It may hold no input."""
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{settings.method}-{token_hex(2)}"
    folder = settings.out or (RUNS / name).absolute()
    refuse_folder_among_images(folder, settings.data, settings.anchors)
    paths = (value for name, value in settings if isinstance(value, Path) and name != "out")
    refuse_inputs_in(folder, map(_without_library, paths))
    for name in filter(os.path.isabs, (settings.model, *settings.encoders)):
        refuse_inputs_in(folder, [Path(name), *_files_of_model(name)])
    return folder


def _files_of_model(name: str) -> list[Path]:
    with suppress(InputError):  # Loading the model will report it.
        choice = read_site_file(Path(name)) if is_model_file(name) else EncoderChoice(encoder=name)
        return list(files_of_encoder(choice))
    return []


def files_of_encoder(choice: EncoderChoice) -> Iterator[Path]:
    """Yield the files that an encoder is loaded from."""
    if choice.weights:
        yield choice.weights
    if choice.encoder and Path(choice.encoder).is_absolute():
        yield from Path(choice.encoder).glob("*")


def _without_library(source: Path) -> Path:
    return Path(str(source).removeprefix("hf:"))


def refuse_inputs_in(folder: Path, inputs: Iterable[Path]) -> None:
    """Refuse a run folder in which an input would be replaced, or mixed with the run's files."""
    private = layout.private_folder(folder)
    if not any(map(os.path.exists, (folder, private))):
        return
    places = [folder / name for name in (*RESERVED, layout.DRAFT)]
    places += [private if _has_stray_private(folder) else private / layout.DRAFT]
    prefixes = tuple(os.path.realpath(place) + os.sep for place in places + files_of_run(private))
    for path in inputs:
        if (os.path.realpath(path) + os.sep).startswith(prefixes):
            raise InputError(
                f"{path} is an input, and lies where a run in {folder} keeps its own files. "
                "Move it, or choose another --out."
            )


def refuse_data_in(folder: Path, data: Path, catalogue: Catalogue) -> None:
    """Refuse a run folder that would replace a source, a list in one, or any of their images."""
    for source in map(_without_library, (data, *catalogue.parts)):
        refuse_folder_among_images(folder, source)
        refuse_inputs_in(folder, (source, *source.glob("*")))
    unlabelled = (entry.path for entry in catalogue.unlabelled)
    refuse_inputs_in(folder, chain(catalogue.images.paths, catalogue.skipped, unlabelled))


def refuse_folder_among_images(folder: Path, data: Path, anchors: Path | None = None) -> None:
    """Refuse to write into a folder that images are read from."""
    for flag, images in (("--data", data), ("--anchors", anchors)):
        if images and folder.resolve().is_relative_to(images.resolve()):
            raise InputError(
                f"The run folder {folder} lies inside {flag}, where its files would be taken for "
                "images. Choose an --out elsewhere."
            )


def files_of_run(folder: Path) -> list[Path]:
    """Return the files that the run in a folder wrote and that are still there, result first."""
    stored = stored_settings_in(folder)
    if stored is None:
        return []
    names = (
        migrations.unlisted_files(folder, stored.settings) if stored.files is None else stored.files
    )
    if stored.run_id and folder.name.endswith(layout.PRIVATE_SUFFIX):
        names = [*names, layout.MISTAKES]
    else:
        names = [layout.RESULT, *names, *layout.DERIVED_FILES]
    paths = [folder / name for name in names]
    return [path for path in dict.fromkeys(paths) if path.is_file() and _lies_in(folder, path)]


def _lies_in(folder: Path, path: Path) -> bool:
    """Tell whether a path under a folder really is there, with no link or ".." on the way."""
    if not path.is_relative_to(folder):
        return False
    way = path.parent.relative_to(folder)
    return (folder / way).resolve() == folder.resolve() / way
