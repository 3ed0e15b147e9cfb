"""Reading a text file whose encoding may not be known."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fedsight.errors import InputError

MOST_BYTES = 250_000_000

_PREVIEW_BYTES = 1_000_000
# Unicode, and Windows' Western and East Asian code pages. A manifest has too few words to tell
# the others from the Western one: French would at times be taken for Czech or Russian.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "gb18030", "big5", "cp932", "cp949"),
)
_NON_ASCII_WORD = re.compile(r"\w{0,20}[^\x00-\x7f]\w{0,20}")


class Text(NamedTuple):
    """A file's text, and the encoding that was detected, if none was given."""

    path: Path
    content: str
    detected: str | None

    @property
    def is_unicode(self) -> bool:
        """Whether no code page had to be guessed."""
        return self.detected is None or self.detected.startswith(("ascii", "utf"))

    def notes(self, option: str) -> Iterator[str]:
        """Yield a warning if a code page was guessed, with a word that shows how good it is."""
        if not self.is_unicode and (word := _NON_ASCII_WORD.search(self.content)):
            yield (
                f"{self.path.name} is not Unicode, and is read in the encoding {self.detected}, "
                f'which gives words such as "{word[0]}". They may be garbled. {_advice(option)}'
            )


def read_text(
    path: Path, encoding: str | None = None, preview: bool = False, option: str | None = None
) -> Text:
    """Return the text of a file. A preview is only its start, and may end inside a character.

    `option` is the setting that gives the encoding, if the file has one.
    """
    import chardet

    content = _read_bytes(path, preview)
    detected = None
    if encoding is None:
        detected = chardet.detect(
            content, max_bytes=MOST_BYTES, include_encodings=_ENCODINGS, compat_names=False
        )["encoding"]
    encoding = encoding or detected or "utf-8"
    try:
        text = content.decode(encoding, "replace" if preview else "strict")
    except UnicodeError:
        raise InputError(f"{path} is not text in {encoding}. {_advice(option)}") from None
    return Text(path, text.removeprefix("\N{BYTE ORDER MARK}"), detected)


def _advice(option: str | None) -> str:
    examples = (
        "cp1252 for Western, cp1250 for Central European, cp1251 for Cyrillic, gbk for Chinese"
    )
    return f"Save it as UTF-8, or set {option}: {examples}." if option else "Save it as UTF-8."


def _read_bytes(path: Path, preview: bool) -> bytes:
    try:
        size = path.stat().st_size
        if not path.is_file():  # A pipe would block.
            raise InputError(f"{path} is not an ordinary file. Name one that is.")
        if size > MOST_BYTES and not preview:
            raise InputError(
                f"{path} has {size / 1e6:,.0f} MB, and the limit for a text file is "
                f"{MOST_BYTES / 1e6:,.0f} MB. Save it without the columns that are not needed."
            )
        with path.open("rb") as file:
            return file.read(_PREVIEW_BYTES if preview else -1)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. Check the path and its permissions."
        ) from None
