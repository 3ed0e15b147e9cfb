"""Where files lie, and writing one or a folder so that it appears whole or not at all."""

import glob
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

from fedsight.core.errors import InputError

RUNS = Path("runs")
# Flower's processes run with a private HOME, and find the user's own in this variable.
USER_HOME_VARIABLE = "FEDSIGHT_USER_HOME"

_DRAFT_SUFFIX = ".draft"

# A file's bytes, at once or in parts.
Content = bytes | Iterable[bytes | memoryview]


def absolute(path: Path) -> Path:
    """Return a path that means the same from any folder, with ~ as the user's home."""
    if path.parts[:1] == ("~",) and USER_HOME_VARIABLE in os.environ:
        return Path(os.environ[USER_HOME_VARIABLE], *path.parts[1:])
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (leaves an unknown ~name alone)


def cache_folder() -> Path:
    """Return the folder for files that can be deleted at any time."""
    chosen = os.environ.get("FEDSIGHT_CACHE")
    return absolute(Path(chosen)) if chosen else platformdirs.user_cache_path("fedsight")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a path at which to build a file or a folder, and then rename it to `target`.

    Each writer has a scratch folder of its own, which no other user can enter. Of two that write
    a file at once, the later wins. A folder never replaces one that holds anything: that is an
    `OSError`.
    """
    with TemporaryDirectory(
        _DRAFT_SUFFIX, _draft_prefix(target), target.parent, ignore_cleanup_errors=True
    ) as scratch:
        draft = Path(scratch, target.name)
        yield draft
        draft.replace(target)


def write_whole(target: Path, content: Content, *, private: bool = False) -> None:
    """Replace a file by one that is all on the disk. Only this user can read a private one."""
    with replacing(target) as draft:
        _write_to_disk(draft, content, private)


def write_whole_folder(target: Path, files: Mapping[str, bytes], *, private: bool = False) -> None:
    """Make a folder of files, which are given by their relative paths, as `write_whole` would."""
    with replacing(target) as draft:
        draft.mkdir(0o700 if private else 0o777)
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            _write_to_disk(draft / name, content, private)


def remove_drafts(target: Path) -> None:
    """Delete what killed writers of `target` left. The caller must hold a lock against others."""
    for scratch in target.parent.glob(f"{glob.escape(_draft_prefix(target))}*{_DRAFT_SUFFIX}"):
        shutil.rmtree(scratch, ignore_errors=True)


def choose_output(out: Path | None, default: Path) -> Path:
    """Return where a command should write. The run's own file may be replaced, but no other."""
    if out is None:
        return default
    with explaining_write_errors(out):
        is_default = out.name == default.name and out.parent.resolve() == default.parent.resolve()
        if is_default or (not out.exists() and not out.is_symlink() and out.parent.is_dir()):
            return out
    raise InputError(f"Cannot create {out}. Name a new file, in a folder that exists.")


@contextmanager
def explaining_write_errors(out: Path) -> Iterator[None]:
    """Turn a failure to write the file that --out names into a message for the user."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}. Choose another --out.") from None


def _draft_prefix(target: Path) -> str:
    # The end of the name is enough, and leaves room within the 255 bytes that a name may have.
    return f".{target.name[-56:]}."


def _write_to_disk(path: Path, content: Content, private: bool) -> None:
    path.touch(0o600 if private else 0o666)
    with path.open("wb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())
