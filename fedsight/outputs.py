"""Single files, which are written whole or not at all."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from secrets import token_hex

from fedsight.errors import InputError


def choose_output(out: Path | None, default: Path) -> Path:
    """Return where to write. The run's own file may be replaced, but no other."""
    if out is None:
        return default
    try:
        is_default = out.name == default.name and out.parent.resolve() == default.parent.resolve()
        if is_default or (not out.exists() and not out.is_symlink() and out.parent.is_dir()):
            return out
    except OSError as error:
        raise _cannot_write(out, error) from None
    raise InputError(f"Cannot create {out}. Name a new file, in a folder that exists.")


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """Yield a draft, which takes the target's place only once it is whole."""
    draft = target.with_name(f".draft-{token_hex(4)}{target.suffix}")
    try:
        draft.touch()
        yield draft
        draft.replace(target)
    except OSError as error:
        raise _cannot_write(target, error) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(target: Path, content: bytes) -> None:
    """Replace a file that no other process writes, but only by one that is all on the disk."""
    draft = target.with_name(f".{target.name}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _cannot_write(target: Path, error: OSError) -> InputError:
    return InputError(f"Cannot write {target}: {error.strerror}. Choose another --out.")
