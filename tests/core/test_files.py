import os
import stat

import pytest

from fedsight.core.files import remove_drafts, replacing, write_whole, write_whole_folder


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    def write_half():
        with replacing(tmp_path / "file") as draft:
            draft.write_bytes(b"half")
            raise KeyboardInterrupt

    write_whole(tmp_path / "file", b"old")
    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_of_two_writers_of_a_file_the_later_wins(tmp_path):
    with replacing(tmp_path / "file") as draft:
        draft.write_bytes(b"slow")
        write_whole(tmp_path / "file", b"quick")
    assert (tmp_path / "file").read_bytes() == b"slow"


def test_of_two_writers_of_a_folder_the_first_wins(tmp_path):
    write_whole_folder(tmp_path / "folder", {"a/b": b"first"})
    with pytest.raises(OSError, match=r"not empty|exists"):
        write_whole_folder(tmp_path / "folder", {"a/b": b"second"})
    assert (tmp_path / "folder/a/b").read_bytes() == b"first"
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize(("private", "modes"), [(True, (0o700, 0o600)), (False, (0o755, 0o644))])
def test_other_users_can_read_only_what_is_not_private(tmp_path, private, modes):
    write_whole_folder(tmp_path / "folder", {"key": b""}, private=private)
    write_whole(tmp_path / "file", b"", private=private)
    assert (mode(tmp_path / "folder"), mode(tmp_path / "folder/key")) == modes
    assert mode(tmp_path / "file") == modes[1]


def test_other_users_cannot_reach_a_draft(tmp_path):
    with replacing(tmp_path / ("x" * 255)) as draft:
        draft.touch()
        assert mode(draft.parent) == 0o700


def test_only_the_drafts_of_one_target_are_removed(tmp_path):
    (tmp_path / ".a[1].killed.draft").mkdir()
    with replacing(tmp_path / "b") as draft:
        draft.touch()
        remove_drafts(tmp_path / "a[1]")
    assert [path.name for path in tmp_path.iterdir()] == ["b"]
