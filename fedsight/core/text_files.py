"""Reading a text or TOML file that a person wrote, with messages that name the fix."""

import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from pydantic import BaseModel, ValidationError

from fedsight.core.errors import InputError, did_you_mean
from fedsight.core.files import absolute

MOST_BYTES = 250_000_000

# Unicode, and Windows' Western and East Asian code pages. A manifest has too few words to tell
# the others from the Western one: French would at times be taken for Czech or Russian.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "gb18030", "big5", "cp932", "cp949"),
)

_File = TypeVar("_File", bound=BaseModel)


class Text(NamedTuple):
    """A file's text, and the encoding in which it was read."""

    path: Path
    content: str
    encoding: str

    @property
    def is_unicode(self) -> bool:
        """Whether the encoding is no code page."""
        return self.encoding.startswith(("ascii", "utf"))


def read_text(path: Path, encoding: str | None = None) -> Text:
    """Return the text of a file."""
    import chardet

    content = _read_bytes(path)
    encoding = (
        encoding
        or chardet.detect(
            content, max_bytes=MOST_BYTES, include_encodings=_ENCODINGS, compat_names=False
        )["encoding"]
    )
    if encoding is None:
        raise InputError(f"{path} is not text. Save it as UTF-8.")
    try:
        return Text(path, content.decode(encoding).removeprefix("\N{BYTE ORDER MARK}"), encoding)
    except UnicodeError:
        raise InputError(f"{path} is not text in {encoding}. Save it as UTF-8.") from None


def read_toml(
    path: Path, kind: type[_File], keys: type[BaseModel], hints: Mapping[str, str]
) -> _File:
    """Read a file. A wrong key is told those of `keys`, and a wrong value its key's hint."""
    text = read_text(path)
    if not text.is_unicode:  # A guess could change a name or a path, and TOML is UTF-8.
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    try:
        return kind.model_validate(tomllib.loads(re.sub(r"\r\n?", "\n", text.content)))
    except tomllib.TOMLDecodeError as error:
        raise InputError(
            f"{path} is not TOML: {error}. Type that line again in a plain text editor, as "
            'key = "value", with / between the folders of a path.'
        ) from None
    except ValidationError as error:
        known = [field.alias or name for name, field in keys.model_fields.items()]
        raise InputError(f"{path}: {_explain(error, known, hints)}") from None


def beside(file: Path, name: str | Path) -> Path:
    """Return a path that a file names, which starts at the file's folder."""
    return absolute(Path(name) if str(name).startswith("~") else file.parent / name).resolve()


def _read_bytes(path: Path) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():  # A pipe would block.
            raise InputError(f"{path} is not an ordinary file. Name one that is.")
        if size > MOST_BYTES:
            raise InputError(
                f"{path} has {size / 1e6:,.0f} MB, and the limit for a text file is "
                f"{MOST_BYTES / 1e6:,.0f} MB. Save it without the columns that are not needed."
            )
        return path.read_bytes()
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None


def _explain(error: ValidationError, keys: list[str], hints: Mapping[str, str]) -> str:
    # A misspelt key is also a missing one, and the spelling is what to correct.
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    is_of_a_table = not problem["loc"] or isinstance(problem["loc"][-1], int)
    if is_of_a_table and problem["type"] == "value_error":
        return f"{problem['ctx']['error']}."
    key = next(part for part in reversed(problem["loc"]) if isinstance(part, str))
    if problem["type"] == "extra_forbidden":
        return f'there is no key "{key}".{did_you_mean(key, keys)} The keys are {", ".join(keys)}.'
    if problem["type"] == "missing" or problem["input"] is None:
        return f'{key} is not set. Add a line such as {key} = "…".'
    if problem["type"] == "tuple_type":
        return f'{key} must be a list. Write it as {key} = ["…", "…"].'
    reason = hints.get(key, problem["msg"].replace("Input should", "it must"))
    return f"{key} cannot be {problem['input']!r}: {reason.removeprefix('Value error, ')}."
