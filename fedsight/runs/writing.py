"""Writing a run folder and its private folder: reserving them, and moving their drafts into place.

A run keeps its files in draft folders until `RunWriter.finish`, so a run that fails leaves an
earlier one whole, and can be resumed from its checkpoint.
"""

import hashlib
import logging
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import date
from pathlib import Path
from secrets import token_hex

from filelock import FileLock, Timeout

from fedsight.config import Settings, key_of
from fedsight.config.groups import READING_SETTINGS
from fedsight.core.arrays import Arrays
from fedsight.core.errors import InputError, RunError, require_extra
from fedsight.core.files import remove_drafts, write_whole
from fedsight.datasets.earlier_split import ListedImage
from fedsight.evaluation.figures import Figures
from fedsight.runs import layout, ownership
from fedsight.runs.cautions import about_the_data, with_cautions
from fedsight.runs.checkpoint import Checkpoint, read_checkpoint
from fedsight.runs.finished import Run
from fedsight.runs.formats import (
    Choice,
    Evaluation,
    RoundRecord,
    RunResult,
    SavedModel,
    StoredSettings,
    tensors_to_bytes,
    to_json,
)
from fedsight.runs.reading import stored_settings_in
from fedsight.runs.resuming import WITHOUT_EFFECT, ResumeKey, checkpoint_places, has_checkpoint
from fedsight.runs.sharing import shared_info, shared_result, without_paths
from fedsight.runs.split_list import TestLogits, split_list

_EVENTS = "events.out.tfevents.fedsight"
# model.json says how the model was trained. Anyone may have it, so it tells of no site or file.
_NOT_IN_MODEL_INFO = {
    *WITHOUT_EFFECT,
    *map(key_of, READING_SETTINGS),
    *("holdout", "keep-sites", "drop-classes"),
}

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunContents:
    """All that a finished run stores, whichever method or command made it.

    The members' `own_heads`, the list of the `images` with the model's answers for the `tests`,
    and the other `private` files, by their relative paths, go to the private folder.
    """

    result: RunResult
    model: SavedModel | None = None
    figures: Figures | None = None
    own_heads: Mapping[str, Arrays] = field(default_factory=dict)
    images: Sequence[ListedImage] = ()
    tests: Sequence[TestLogits] = ()
    private: Mapping[str, bytes] = field(default_factory=dict)


@contextmanager
def claim(
    folder: Path,
    overwrite: bool,
    resume: bool = False,
    check_data: Callable[[], None] | None = None,
) -> Iterator["RunWriter"]:
    """Reserve a run folder, refusing one that is in use or that holds anything worth keeping.

    The checkpoint goes only as the block ends, so a run that is killed in its report can resume.
    """
    ownership.refuse_mixing_private_and_shared(folder)
    draft, private = folder / layout.DRAFT, layout.private_folder(folder)
    lock_file = draft / ".lock"
    lock = FileLock(lock_file, blocking=False)
    with _explaining_a_failure_to_make(folder):
        ownership.set_aside_stray_private(folder, resume)
        ownership.refuse_occupied(folder, overwrite, resume)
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
        ownership.refuse_occupied(folder, overwrite, resume)
        # A run's folders may be shared with the user, file by file.
        places = (folder / name for name in ownership.RESERVED)
        ownership.refuse_foreign_files(folder, filter(Path.is_file, places))
        ownership.refuse_foreign_files(private, filter(Path.is_file, [private / layout.ANCHORS]))
        writer = RunWriter(folder, resume, check_data or (lambda: None))
        yield writer
        if writer.has_finished:
            writer.remove_checkpoint()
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

    def __init__(self, folder: Path, resume: bool, check_data: Callable[[], None]) -> None:
        self.folder = folder
        self.has_finished = False
        self._draft = folder / layout.DRAFT
        self._private = layout.private_folder(folder)
        self._private_draft = self._private / layout.DRAFT
        self._resume = resume
        self._check_data = check_data
        self._stored = StoredSettings(settings={})

    def checkpoint_for(self, key: ResumeKey | None) -> Checkpoint | None:
        """Return the checkpoint to go on from, if any. A method that has no rounds has no key."""
        path = next(filter(Path.exists, checkpoint_places(self.folder)), None)
        if not (path and self._resume):
            return None
        checkpoint = read_checkpoint(path)
        difference = (
            checkpoint.progress.terms.difference_from(key) if key else "of another --method"
        )
        if difference:
            raise InputError(
                f"{self.folder} holds an unfinished run {difference}. Resume it as it was, or "
                "start anew with --overwrite and no --resume."
            )
        return checkpoint

    def begin(
        self, settings: Settings, data_id: str | None = None, choice: Choice | None = None
    ) -> None:
        """Store the settings, and clear away what an unfinished run left, unless it is resumed."""
        if not self._resume:
            self.remove_checkpoint()
        with self._writing():
            for name in (*ownership.RESERVED, layout.CHECKPOINT):
                remove_drafts(self._draft / name)
            self._clear_drafts()
        resolved = settings.model_copy(update={"out": self.folder}).resolved()
        # A run that begins again keeps its id, so that its two folders are a pair at every moment.
        earlier = stored_settings_in(self._draft)
        run_id = (earlier and earlier.run_id) or token_hex(8)
        choice = choice or (earlier.choice if earlier and self._resume else None)
        self._stored = StoredSettings(
            settings=resolved, data_id=data_id, run_id=run_id, choice=choice
        )
        self._write_settings()

    @property
    def choice(self) -> Choice | None:
        """What `--tune auto` chose, also if that was before the run was interrupted."""
        return self._stored.choice

    def record_round(self, record: RoundRecord) -> None:
        """Append one round's metrics."""
        with self._writing(), (self._draft / layout.ROUNDS).open("a", encoding="utf-8") as file:
            file.write(record.model_dump_json(exclude_none=True) + "\n")
            if self._stored.settings.get("tensorboard"):
                _log_to_tensorboard(self._draft / layout.TENSORBOARD, record)

    def record_checkpoint(self, checkpoint: Checkpoint) -> None:
        """Replace the last checkpoint, but only by one that is whole and on the disk."""
        self._check_data()
        with self._writing():
            path, other = checkpoint_places(self.folder)
            write_whole(path, checkpoint.to_parts(), private=True)
            _remove(other)

    def remove_checkpoint(self) -> None:
        """Make the run one that cannot be resumed."""
        with self._writing():
            for path in checkpoint_places(self.folder):
                _remove(path)

    def finish(self, contents: RunContents, warnings: Iterable[str] = ()) -> RunResult:
        """Store the run in the place of any earlier one, and return its result with all cautions.

        The `warnings` about the data may name images, so only the private folder has them.
        """
        self._check_data()
        run = Run(contents.result, self._stored.settings, contents.figures)
        result = with_cautions(run, [*(run.result.cautions or ()), *about_the_data(warnings)])
        result.date = date.today().isoformat()
        self._write(*_files_of(contents, result, self._stored.settings))
        shared = _files_under(self._draft, (self._draft / name for name in layout.RUN_FILES))
        private = [*_files_under(self._private_draft, self._private_drafts()), layout.SETTINGS]
        self._write_settings(shared, private)
        with self._writing():
            for folder, names in ((self.folder, shared), (self._private, private)):
                ownership.refuse_foreign_files(folder, (folder / name for name in names))
            _remove_earlier_run(self.folder)
            _remove_earlier_run(self._private)
            _move_up(self._private, private)
            _move_up(self.folder, shared)
            self._clear_drafts()  # Only empty folders are left.
        logger.info("Private folder, not to be sent: %s", self._private)
        self.has_finished = True
        return result

    def _private_drafts(self) -> list[Path]:
        """Return what the private draft holds besides all that it takes to resume."""
        kept = (layout.SETTINGS, layout.CHECKPOINT)
        return sorted(path for path in self._private_draft.iterdir() if path.name not in kept)

    def _clear_drafts(self) -> None:
        names = {*ownership.RESERVED, layout.FLOWER_LOG} - {layout.SETTINGS}
        for path in (*(self._draft / name for name in names), *self._private_drafts()):
            _remove(path)

    def _write_settings(
        self, shared: list[str] | None = None, private: list[str] | None = None
    ) -> None:
        """Write each folder's settings.json, with its files. Only the private one has paths."""
        changes = {"settings": without_paths(self._stored.settings), "files": shared}
        self._write(
            {layout.SETTINGS: to_json(self._stored.model_copy(update=changes))},
            {layout.SETTINGS: to_json(self._stored.model_copy(update={"files": private}))},
        )

    def _write(self, shared: Mapping[str, bytes], private: Mapping[str, bytes]) -> None:
        with self._writing():
            for name, content in shared.items():
                write_whole(self._draft / name, content)
            for name, content in private.items():
                (self._private_draft / name).parent.mkdir(0o700, parents=True, exist_ok=True)
                write_whole(self._private_draft / name, content, private=True)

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


def _files_of(
    contents: RunContents, result: RunResult, settings: Mapping[str, object]
) -> tuple[dict[str, bytes], dict[str, bytes]]:
    """Return the files of the run folder, and those of the private folder."""
    result, private = shared_result(result)
    shared, private = {layout.RESULT: to_json(result)}, {**private, **contents.private}
    if contents.figures:
        shared[layout.EVALUATION] = to_json(Evaluation(**dict(contents.figures)), indent=None)
    if contents.own_heads:
        private[layout.OWN_HEADS] = own_heads_to_bytes(contents.own_heads)
    if model := contents.model:
        pretrained = {layout.PRETRAINED + name: array for name, array in model.pretrained.items()}
        shared[layout.MODEL] = tensors_to_bytes(model.tensors | pretrained)
        recipe = {key: value for key, value in settings.items() if key not in _NOT_IN_MODEL_INFO}
        changes = {
            "settings": without_paths(recipe),
            "checksum": hashlib.sha256(shared[layout.MODEL]).hexdigest(),
            **({"brings_weights": True} if pretrained else {}),
        }
        info, places = shared_info(model.info.model_copy(update=changes))
        shared[layout.MODEL_INFO] = to_json(info)
        private |= places
        if contents.images:
            private[layout.SPLIT_LIST] = split_list(contents.images, contents.tests, info)
    return shared, private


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
    for path in ownership.files_of_run(folder):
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
