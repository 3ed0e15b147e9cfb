"""The cache on disk, by which a site that holds no state reads and encodes each image once."""

import logging
import math
import os
import sqlite3
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from fedsight.core.errors import InputError
from fedsight.core.files import cache_folder

GIGABYTE = 10**9
LIMIT_VARIABLE = "FEDSIGHT_CACHE_GB"

_USUAL_GIGABYTES = 4
_FILE_NAME = "features-v1.sqlite"
_CHECKSUM_BYTES = 4
# Writers hold the lock for milliseconds, and Ctrl-C cannot cut this wait short.
_LOCK_WAIT_SECONDS = 5
_HINT = "Run `fedsight cache --clear`, or set FEDSIGHT_CACHE to a writable folder."
# The usual 4 KB page would hold one vector of 512 numbers, and be half empty.
_PAGES = "PRAGMA page_size = 32768"
_SCHEMA = "CREATE TABLE IF NOT EXISTS features (key BLOB UNIQUE NOT NULL, vector BLOB NOT NULL)"
_LOOK_UP = "SELECT CAST(vector AS BLOB) FROM features WHERE key = ? AND vector NOT NULL"
_BYTES_IN_USE = """
    SELECT (page_count - freelist_count) * page_size
    FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_DROP_OLDEST_TENTH = """
    DELETE FROM features WHERE rowid <= (SELECT min(rowid) + count(*) / 10 FROM features)
"""

logger = logging.getLogger(__name__)
# The caches that have failed in this process. It says so once, and waits for their locks no more.
_failed: set[Path] = set()


@dataclass
class Cache:
    """A store of bytes that processes may share, and that drops its oldest when full.

    A cache that cannot be used costs time and nothing else: it warns once and stays empty.
    """

    path: Path
    max_bytes: int = _USUAL_GIGABYTES * GIGABYTE

    @classmethod
    def default(cls) -> "Cache":
        """Return the cache in the user's cache folder, with the user's limit."""
        return cls(cache_folder() / _FILE_NAME, _chosen_limit())

    def get(self, keys: Sequence[bytes]) -> dict[bytes, bytes]:
        """Return what is stored under any of these keys, but for damaged entries."""
        found = {}
        with self._tolerating_failure(), self._transaction() as database:
            for key in keys:
                if row := database.execute(_LOOK_UP, (key,)).fetchone():
                    content = row[0][:-_CHECKSUM_BYTES]
                    if row[0] == _with_checksum(key, content):
                        found[key] = content
        return found

    def put(self, entries: Mapping[bytes, bytes]) -> None:
        """Store entries under their keys."""
        rows = [(key, _with_checksum(key, content)) for key, content in entries.items()]
        with self._tolerating_failure(), self._transaction() as database:
            database.executemany("INSERT OR REPLACE INTO features VALUES (?, ?)", rows)
            while database.execute(_BYTES_IN_USE).fetchone()[0] > self.max_bytes:
                if not database.execute(_DROP_OLDEST_TENTH).rowcount:
                    break

    def usage(self) -> tuple[int, int]:
        """Return the number of entries, and the bytes of their file."""
        with self._explaining_failure():
            if not self.path.exists():
                return 0, 0
            with self._transaction() as database:
                (count,) = database.execute("SELECT count(*) FROM features").fetchone()
            return count, self.path.stat().st_size

    def clear(self) -> None:
        """Delete every entry. The file stays unless it is damaged, as others may have it open."""
        with self._explaining_failure():
            if not self.path.exists():
                return
            try:
                with self._transaction() as database:
                    database.execute("DELETE FROM features")
                    database.commit()
                    database.execute("VACUUM")
            except sqlite3.DatabaseError as error:
                if error.sqlite_errorcode not in (sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_CORRUPT):
                    raise
                self.path.unlink()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        # Features say much about their images, so other users may not read them.
        os.close(os.open(self.path, os.O_CREAT, 0o600))
        patience = 0 if self.path in _failed else _LOCK_WAIT_SECONDS
        with closing(sqlite3.connect(self.path, patience)) as database, database:
            database.execute(_PAGES)
            database.execute(_SCHEMA)
            yield database

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise InputError(f"Cannot use the cache {self.path} ({error}). {_HINT}") from None

    @contextmanager
    def _tolerating_failure(self) -> Iterator[None]:
        try:
            with self._explaining_failure():
                yield
        except InputError as error:
            if self.path not in _failed:
                logger.warning("%s Until then, images are read every time.", error)
            _failed.add(self.path)


def _with_checksum(key: bytes, content: bytes) -> bytes:
    """Cover the key too, since a damaged index could lead to another image's entry."""
    return content + zlib.crc32(key + content).to_bytes(_CHECKSUM_BYTES)


def _chosen_limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _USUAL_GIGABYTES
    with suppress(ValueError):
        if 0 <= (limit := float(text) * GIGABYTE) < math.inf:
            return round(limit)
    raise InputError(f'{LIMIT_VARIABLE} cannot be "{text}". Give a number of gigabytes, such as 4.')
