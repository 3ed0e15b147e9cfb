"""The cache among several processes, its limit, and `fedsight cache`."""

import sqlite3
import subprocess
import sys
import time
from contextlib import closing

import pytest

from fedsight.cli import main
from fedsight.core.cache import Cache

# It goes round, since a busy machine may lose a batch, and pauses, since SQLite's lock is not fair.
WRITER = """
import itertools, sys, time
from fedsight.core.cache import Cache

cache, first = Cache.default(), int(sys.argv[1])
for start in itertools.cycle(range(first, first + 1000, 50)):
    cache.put({b"%d" % n: b"%8d" % n * 250 for n in range(start, start + 50)})
    time.sleep(0.01)
"""
VECTOR = b"1234" * 1000


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDSIGHT_CACHE", str(tmp_path))
    return Cache.default()


def fill(cache, count):
    cache.put({b"%d" % number: VECTOR for number in range(count)})


def test_writers_that_meet_and_are_killed_leave_only_whole_entries(cache, caplog):
    starts = (0, 1_000_000, 2_000_000)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, str(start)]) for start in starts]
    try:
        while len(cache.get([b"%d" % (start + 200) for start in starts])) < len(starts):
            assert all(writer.poll() is None for writer in writers)
            time.sleep(0.02)
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    count, _ = cache.usage()
    found = cache.get([b"%d" % (start + n) for start in starts for n in range(1000)])
    assert len(found) == count
    assert count % 50 == 0
    assert all(content == key.rjust(8) * 250 for key, content in found.items())
    assert not caplog.text


def test_a_locked_cache_is_waited_for_once_and_named_once(cache, caplog, monkeypatch):
    fill(cache, 2)
    waits, connect = [], sqlite3.connect
    with closing(connect(cache.path)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        monkeypatch.setattr(
            sqlite3, "connect", lambda path, seconds: waits.append(seconds) or connect(path, 0)
        )
        assert [Cache.default().get([b"0"]) for _ in range(3)] == [{}] * 3
    assert (waits, caplog.text.count("database is locked")) == ([5, 0, 0], 1)
    assert list(cache.get([b"0"])) == [b"0"]


def test_a_lowered_limit_holds_from_the_next_entry(cache, monkeypatch):
    fill(cache, 200)
    for gigabytes, fewest, most in (("0.0004", 50, 100), ("0", 0, 0)):
        monkeypatch.setenv("FEDSIGHT_CACHE_GB", gigabytes)
        fill(Cache.default(), 1)
        assert fewest <= cache.usage()[0] <= most


@pytest.mark.parametrize("limit", ["4GB", "-1", "nan", "inf"])
def test_a_wrong_limit_is_refused(cache, monkeypatch, capsys, limit):
    monkeypatch.setenv("FEDSIGHT_CACHE_GB", limit)
    assert main(["cache"]) == 2
    assert f'FEDSIGHT_CACHE_GB cannot be "{limit}"' in capsys.readouterr().err


def test_the_command_shows_and_clears_the_features_and_nothing_else(cache, capsys):
    fill(cache, 250)
    (download := cache.path.with_name("download.zip")).touch()
    assert main(["cache"]) == 0
    assert "250 entries in 1.1 MB\nLimit: 4 GB" in capsys.readouterr().out
    assert main(["cache", "--clear"]) == 0
    assert "\n0 entries in 0.1 MB" in capsys.readouterr().out
    assert download.exists()


def test_clearing_repairs_a_damaged_cache(cache, capsys):
    cache.path.write_text("not a database" * 100)
    assert main(["cache"]) == 2
    assert "fedsight cache --clear" in capsys.readouterr().err
    assert main(["cache", "--clear"]) == 0
    fill(cache, 2)
    assert cache.usage()[0] == 2


def test_vectors_take_little_more_room_than_their_numbers(cache):
    cache.put({b"%32d" % number: bytes(512 * 4) for number in range(1000)})
    assert cache.usage()[1] < 1.2 * 1000 * 512 * 4


@pytest.mark.parametrize(
    "damage",
    [
        "zeroblob(length(vector))",
        "substr(vector, 1, 41)",
        "CAST(vector AS TEXT) || 'x'",
        "x''",
        "(SELECT vector FROM features WHERE rowid = 2)",
    ],
)
def test_a_damaged_entry_is_missing_until_it_is_stored_again(cache, damage):
    fill(cache, 2)
    with closing(sqlite3.connect(cache.path)) as database, database:
        database.execute(f"UPDATE features SET vector = {damage} WHERE rowid = 1")
    assert list(cache.get([b"0", b"1"])) == [b"1"]
    fill(cache, 1)
    assert cache.get([b"0"])[b"0"] == VECTOR
