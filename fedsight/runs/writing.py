"""Writing a run folder and its private folder: reserving them, and moving their drafts into place.

A run keeps its files in draft folders until `RunWriter.finish`, so a run that fails leaves an
earlier one whole, and can be resumed from its checkpoint.
"""

import logging
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import date, datetime
from pathlib import Path
from secrets import token_hex
from typing import Any, TypeVar

import safetensors.numpy
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from fedsight.config import Settings
from fedsight.core.arrays import Arrays
from fedsight.core.errors import InputError, RunError, require_extra
from fedsight.core.locations import RUNS
from fedsight.core.outputs import remove_drafts, write_whole
from fedsight.datasets.earlier_split import ListedImage
from fedsight.evaluation.figures import Figures
from fedsight.report.model_card import model_card
from fedsight.runs import layout
from fedsight.runs.checkpoint import (
    Checkpoint,
    checkpoint_places,
    has_checkpoint,
    read_checkpoint,
)
from fedsight.runs.formats import (
    FORMAT_VERSION,
    Evaluation,
    ModelCard,
    RoundRecord,
    RunResult,
    StoredSettings,
    Versioned,
)
from fedsight.runs.ownership import (
    files_of_run,
    inputs_of,
    refuse_folder_among_images,
    refuse_foreign_files,
    refuse_inputs_in,
    refuse_mixing_private_and_shared,
    refuse_occupied,
    set_aside_stray_private,
)
from fedsight.runs.reading import checksum_of, stored_settings_in
from fedsight.runs.sharing import (
    PrivateFiles,
    recipe_of,
    shared_card,
    shared_result,
    without_paths,
)
from fedsight.runs.split_list import TestLogits, split_list
from fedsight.runs.summaries import SUFFIX, SiteSummary

_EVENTS = "events.out.tfevents.fedsight"

_Document = TypeVar("_Document", bound=Versioned)

logger = logging.getLogger(__name__)


def choose_run_folder(settings: Settings) -> Path:
    """Return the folder that the settings name, or a new name under runs/."""
    name = f"{datetime.now():%Y%m%d-%H%M%S}-{settings.method}-{token_hex(2)}"
    folder = settings.out or (RUNS / name).absolute()
    refuse_folder_among_images(folder, settings)
    refuse_inputs_in(folder, inputs_of(settings))
    return folder


@contextmanager
def claim(
    folder: Path,
    overwrite: bool,
    resume: bool = False,
    check_data: Callable[[], None] | None = None,
) -> Iterator["RunWriter"]:
    """Reserve a run folder, refusing one that is in use or that holds anything worth keeping."""
    refuse_mixing_private_and_shared(folder)
    draft, private = folder / layout.DRAFT, layout.private_folder(folder)
    lock_file = draft / ".lock"
    lock = FileLock(lock_file, blocking=False)
    with _explaining_a_failure_to_make(folder):
        set_aside_stray_private(folder, resume)
        refuse_occupied(folder, overwrite, resume)
        made = [private / layout.DRAFT, private, draft, *([] if folder.exists() else [folder])]
        draft.mkdir(parents=True, exist_ok=True)
        lock.acquire()

    try:
        with _explaining_a_failure_to_make(private):
            private.mkdir(0o700, exist_ok=True)
            (private / layout.DRAFT).mkdir(0o700, exist_ok=True)
        with suppress(OSError):  # A copy may have lost its mode, and some file systems have none.
            private.chmod(0o700)
        # A run may have ended between the look and the lock.
        refuse_occupied(folder, overwrite, resume)
        # A run's folders may be shared with the user, file by file.
        places = (folder / name for name in layout.RUN_FILES)
        refuse_foreign_files(folder, filter(Path.is_file, places))
        refuse_foreign_files(private, filter(Path.is_file, [private / layout.ANCHORS]))
        yield RunWriter(folder, check_data)
    finally:
        lock_file.unlink(missing_ok=True)
        lock.release()
        for path in made:
            with suppress(OSError):  # One that is not empty stays.
                path.rmdir()


@contextmanager
def _explaining_a_failure_to_make(folder: Path) -> Iterator[None]:
    try:
        yield
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Choose another --out.") from None
    except OSError as error:
        kind = "private" if folder.suffix == layout.PRIVATE_SUFFIX else "run"
        raise InputError(
            f"Cannot make the {kind} folder {folder}: {error.strerror}. Choose another --out, "
            "inside a folder that you may write to."
        ) from None


class RunWriter:
    """A run folder that this run alone may write to. Get one from `claim`.

    `check_data` is called before a checkpoint or a result is stored, and may refuse it.
    """

    def __init__(self, folder: Path, check_data: Callable[[], None] | None = None) -> None:
        self.folder = folder
        self._draft = folder / layout.DRAFT
        self._private = layout.private_folder(folder)
        self._private_draft = self._private / layout.DRAFT
        self._check_data = check_data or (lambda: None)
        self._tensorboard = False
        self._stored = StoredSettings(settings={})
        self._card: ModelCard | None = None
        self._pretrained: Arrays = {}

    def begin(self, settings: Settings, data_id: str | None = None) -> None:
        """Store the settings, and clear away what an unfinished run left, unless it is resumed."""
        self._tensorboard = settings.tensorboard
        with self._writing():
            for path in () if settings.resume else checkpoint_places(self.folder):
                _remove(path)
            for name in {*layout.RUN_FILES, layout.FLOWER_LOG} - {layout.SETTINGS}:
                _remove(self._draft / name)
            for name in (*layout.RUN_FILES, layout.CHECKPOINT):
                remove_drafts(self._draft / name)
            for path in self._private_drafts():
                _remove(path)
        resolved = settings.model_copy(update={"out": self.folder}).resolved()
        # A run that begins again keeps its id, so that its two folders are a pair at every moment.
        earlier = stored_settings_in(self._draft)
        run_id = (earlier and earlier.run_id) or token_hex(8)
        self._stored = StoredSettings(settings=resolved, data_id=data_id, run_id=run_id)
        self._write_settings()

    def last_checkpoint(self) -> Checkpoint | None:
        """Return the checkpoint that an unfinished run left, if any."""
        path = next(filter(Path.exists, checkpoint_places(self.folder)), None)
        return read_checkpoint(path) if path else None

    def record_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Replace the last checkpoint, but only by one that is whole and on the disk."""
        self._check_data()
        with self._writing():
            path, former = checkpoint_places(self.folder)
            write_whole(path, checkpoint.to_parts(), private=True)
            _remove(former)

    def record_round(self, record: RoundRecord) -> None:
        """Append one round's metrics."""
        with self._writing(), (self._draft / layout.ROUNDS).open("a", encoding="utf-8") as file:
            file.write(record.model_dump_json(exclude_none=True) + "\n")
            if self._tensorboard:
                _log_to_tensorboard(self._draft / layout.TENSORBOARD, record)

    def record_evaluation(self, figures: Figures) -> None:
        """Store the test's figures."""
        self._write_json(layout.EVALUATION, Evaluation(**dict(figures)), indent=None)

    def record_private(self, name: str, content: bytes) -> None:
        """Keep a file in the private folder. The name may have folders, as in "anchors/0.png"."""
        path = self._private_draft / name
        with self._writing():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_whole(path, content, private=True)

    def record_summaries(self, summaries: Iterable[SiteSummary]) -> None:
        """Keep what the sites sent, where only this user can read it."""
        for number, summary in enumerate(summaries, start=1):
            self.record_private(f"{number:04}{SUFFIX}", summary.to_bytes())

    def record_model(self, card: ModelCard, tensors: Mapping[str, NDArray[Any]]) -> None:
        """Store the model and its description."""
        self._write_tensors(layout.MODEL, {**tensors, **self._pretrained})
        with self._writing():
            checksum = checksum_of(self._draft / layout.MODEL)
        card = card.model_copy(
            update={"settings": recipe_of(self._stored.settings), "checksum": checksum}
        )
        if self._pretrained:
            card = card.model_copy(update={"brings_weights": True})
        self._card = card
        self._write_json(layout.MODEL_CARD, self._keep_private(*shared_card(card)))

    def record_encoder(self, tensors: Mapping[str, NDArray[Any]]) -> None:
        """Have `record_model` add the weights that the run started from, since no hub has them."""
        self._pretrained = {layout.PRETRAINED + name: array for name, array in tensors.items()}

    def record_own_heads(self, heads: Mapping[str, Arrays]) -> None:
        """Keep the members' own heads, where only this user can read them."""
        self.record_private(layout.OWN_HEADS, own_heads_to_bytes(heads))

    def record_split(
        self,
        images: Iterable[ListedImage],
        tests: Iterable[TestLogits],
        card: ModelCard | None = None,
    ) -> None:
        """Keep the private list of the images, with this or the stored model's answers."""
        card = card or self._card
        assert card is not None
        self.record_private(layout.SPLIT_LIST, split_list(images, tests, card))

    def finish(self, result: RunResult, write_report: Callable[[Path], None]) -> None:
        """Store the result, and put this run's files in the place of any earlier run's.

        `write_report` is given the finished folder while the run can still be resumed.
        """
        self._check_data()
        result.date = date.today().isoformat()
        result = self._keep_private(*shared_result(result))
        self._write_json(layout.RESULT, result)
        if self._card:
            with self._writing():
                write_whole(self._draft / layout.CARD_TEXT, model_card(result, self._card).encode())
        shared = _files_under(self._draft, (self._draft / name for name in layout.RUN_FILES))
        private = [*_files_under(self._private_draft, self._private_drafts()), layout.SETTINGS]
        self._write_settings(shared, private)
        with self._writing():
            for folder, names in ((self.folder, shared), (self._private, private)):
                refuse_foreign_files(folder, (folder / name for name in names))
            _remove_earlier_run(self.folder)
            _remove_earlier_run(self._private)
            _move_up(self._private, private)
            _move_up(self.folder, shared)
            for path in (*(self._draft / n for n in layout.RUN_FILES), *self._private_drafts()):
                _remove(path)  # Only empty folders are left.
        logger.info("Private folder, not to be sent: %s", self._private)
        write_report(self.folder)
        with self._writing():  # Last, so that a run which is killed before this can be resumed.
            for path in checkpoint_places(self.folder):
                _remove(path)

    def _keep_private(self, shared: _Document, private: PrivateFiles) -> _Document:
        for name, content in private.items():
            self.record_private(name, content)
        return shared

    def _private_drafts(self) -> list[Path]:
        """Return what the private draft holds besides all that it takes to resume."""
        kept = (layout.SETTINGS, layout.CHECKPOINT)
        return sorted(path for path in self._private_draft.iterdir() if path.name not in kept)

    def _write_settings(
        self, shared: list[str] | None = None, private: list[str] | None = None
    ) -> None:
        """Write each folder's settings.json, with its files. Only the private one has paths."""
        changes = {"settings": without_paths(self._stored.settings), "files": shared}
        self._write_json(layout.SETTINGS, self._stored.model_copy(update=changes))
        whole = self._stored.model_copy(update={"files": private})
        self.record_private(layout.SETTINGS, to_json(whole))

    def _write_json(self, name: str, document: Versioned, indent: int | None = 2) -> None:
        with self._writing():
            write_whole(self._draft / name, to_json(document, indent))

    def _write_tensors(self, name: str, tensors: Mapping[str, NDArray[Any]]) -> None:
        with self._writing():
            (self._draft / name).write_bytes(tensors_to_bytes(tensors))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            can_resume = has_checkpoint(self.folder)
            raise RunError(
                f"Cannot write to {self.folder}: {error.strerror}. Free some space, or choose "
                "another --out." + (" --resume then goes on." if can_resume else "")
            ) from None


def require_tensorboard(settings: Settings) -> None:
    """Refuse --tensorboard if its package is missing."""
    if settings.tensorboard:
        require_extra("tensorboard", "tensorboard", "--tensorboard")


def to_json(document: Versioned, indent: int | None = 2) -> bytes:
    """Return a document's file, in today's format even if it was read from an older one."""
    current = document.model_copy(update={"format_version": FORMAT_VERSION})
    return f"{current.model_dump_json(indent=indent)}\n".encode()


def own_heads_to_bytes(heads: Mapping[str, Arrays]) -> bytes:
    """Return the file of the sites' own heads, in which a tensor is named SITE/TENSOR."""
    return tensors_to_bytes(
        {f"{site}/{name}": head[name] for site, head in heads.items() for name in head}
    )


def _log_to_tensorboard(folder: Path, record: RoundRecord) -> None:
    """Append a round. No file or thread stays open, so a run can end at any moment."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    scalars = {
        "loss/train": record.train_loss,
        "loss/validation": record.validation_loss,
        "accuracy/validation": record.validation_accuracy,
        "accuracy/validation-balanced": record.validation_balanced_accuracy,
        **{f"weight/{site}": weight for site, weight in record.weights.items()},
        **{f"gap/{site}": gap for site, gap in (record.gaps or {}).items()},
    }
    values = [{"tag": tag, "simple_value": x} for tag, x in scalars.items() if x is not None]
    event = Event(wall_time=time.time(), step=record.round, summary={"value": values})
    folder.mkdir(exist_ok=True)
    with (folder / _EVENTS).open("ab") as file:
        RecordWriter(file).write(event.SerializeToString())


def _files_under(draft: Path, tops: Iterable[Path]) -> list[str]:
    paths = (path for top in tops for path in (top, *sorted(top.rglob("*"))))
    return [path.relative_to(draft).as_posix() for path in paths if path.is_file()]


def _remove_earlier_run(folder: Path) -> None:
    """Delete its files but for their list, which the new settings.json replaces."""
    for path in files_of_run(folder):
        if path != folder / layout.SETTINGS:
            path.unlink()
        with suppress(OSError):  # A folder that is not empty stays.
            for parent in path.relative_to(folder).parents[:-1]:
                (folder / parent).rmdir()


def _move_up(folder: Path, names: Sequence[str]) -> None:
    for name in reversed(names):
        source, target = folder / layout.DRAFT / name, folder / name
        target.parent.mkdir(source.parent.stat().st_mode, parents=True, exist_ok=True)
        source.rename(target)


def _remove(path: Path) -> None:
    """Delete a file or a folder of the draft, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def tensors_to_bytes(tensors: Mapping[str, NDArray[Any]]) -> bytes:
    """Return a file of tensors, with the format's version."""
    return safetensors.numpy.save(dict(tensors), {"format_version": str(FORMAT_VERSION)})
