"""Reading a text file whose encoding may not be known."""

from pathlib import Path
from typing import NamedTuple

from fedsight.core.errors import InputError

MOST_BYTES = 250_000_000

# Unicode, and Windows' Western and East Asian code pages. A manifest has too few words to tell
# the others from the Western one: French would at times be taken for Czech or Russian.
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "gb18030", "big5", "cp932", "cp949"),
)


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
