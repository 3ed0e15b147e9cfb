"""Which files a run may replace: those that an earlier run wrote, and never the user's own."""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, count
from pathlib import Path

from fedsight.config import Settings
from fedsight.config.registry import method_named
from fedsight.config.site_file import EncoderChoice, is_model_file, read_site_file
from fedsight.core.errors import InputError
from fedsight.datasets.catalogue import Catalogue
from fedsight.runs import layout
from fedsight.runs.checkpoint import has_checkpoint
from fedsight.runs.formats import StoredSettings
from fedsight.runs.reading import stored_settings_in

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


def inputs_of(settings: Settings) -> Iterator[Path]:
    """Yield the paths that the settings name, and those that their models lead to."""
    paths = (value for name, value in settings if isinstance(value, Path) and name != "out")
    yield from map(_without_library, paths)
    for name in filter(os.path.isabs, (settings.model, *settings.encoders)):
        yield Path(name)
        with suppress(InputError):  # Loading the model will report it.
            yield from files_of_encoder(
                read_site_file(Path(name)) if is_model_file(name) else EncoderChoice(encoder=name)
            )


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
    places = [folder / name for name in (*layout.RUN_FILES, layout.DRAFT)]
    places += [private if _has_stray_private(folder) else private / layout.DRAFT]
    prefixes = tuple(os.path.realpath(place) + os.sep for place in places + files_of_run(private))
    for path in inputs:
        if (os.path.realpath(path) + os.sep).startswith(prefixes):
            raise InputError(
                f"{path} is an input, and lies where a run in {folder} keeps its own files. "
                "Move it, or choose another --out."
            )


def refuse_data_in(folder: Path, settings: Settings, catalogue: Catalogue) -> None:
    """Refuse a run folder that would replace a source, a list in one, or any of their images."""
    refuse_folder_among_images(folder, settings, catalogue.parts)
    for source in map(_without_library, (settings.data, *catalogue.parts)):
        refuse_inputs_in(folder, (source, *source.glob("*")))
    unlabelled = (entry.path for entry in catalogue.unlabelled)
    refuse_inputs_in(folder, chain(catalogue.images.paths, catalogue.skipped, unlabelled))


def refuse_folder_among_images(
    folder: Path, settings: Settings, parts: Iterable[Path] = ()
) -> None:
    """Refuse to write into a folder that images are read from."""
    sources = (("--data", source) for source in (settings.data, *parts))
    for flag, images in (*sources, ("--anchors", settings.anchors)):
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
    names = _unlisted_files(folder, stored) if stored.files is None else stored.files
    if not (stored.run_id and folder.name.endswith(layout.PRIVATE_SUFFIX)):
        names = [layout.RESULT, *names, *layout.DERIVED_FILES]
    paths = [folder / name for name in names]
    return [path for path in dict.fromkeys(paths) if path.is_file() and _lies_in(folder, path)]


def _lies_in(folder: Path, path: Path) -> bool:
    """Tell whether a path under a folder really is there, with no link or ".." on the way."""
    if not path.is_relative_to(folder):
        return False
    way = path.parent.relative_to(folder)
    return (folder / way).resolve() == folder.resolve() / way


def _unlisted_files(folder: Path, stored: StoredSettings) -> list[str]:
    """Work out what a run of version 0.1 wrote, which kept no list."""
    names = [layout.EVALUATION]
    if method_named(stored.settings.get("method")).one_shot:
        with suppress(OSError, ValueError, KeyError, TypeError):
            anchors = json.loads((folder / layout.MODEL_CARD).read_bytes())["anchors"]
            names += [f"{layout.ANCHORS}/{name}" for name in anchors]
        summaries = folder.glob(f"{layout.PRIVATE}/{'[0-9]' * 4}.safetensors")
        names += [path.relative_to(folder).as_posix() for path in summaries]
    else:
        names.append(layout.ROUNDS)
    if stored.settings.get("tensorboard"):
        names.append(f"{layout.TENSORBOARD}/events.out.tfevents.fedsight")
    if stored.settings.get("weights"):
        names.append(layout.ENCODER)
    return [*names, layout.MODEL, layout.MODEL_CARD, layout.SETTINGS]
