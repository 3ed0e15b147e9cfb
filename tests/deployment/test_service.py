"""What `serve` and `join` do when they lock a kit, and when they are told to end."""

import signal

import pytest

from fedsight.core.errors import InputError
from fedsight.deployment.health import is_healthy
from fedsight.deployment.kits import CONNECTED
from fedsight.deployment.service import running_from
from fedsight.runtime import flower_version


def test_a_kit_is_made_private_and_is_not_healthy_by_what_a_power_cut_left(tmp_path):
    tmp_path.chmod(0o755)
    (tmp_path / CONNECTED).parent.mkdir()
    (tmp_path / CONNECTED).touch()
    with running_from(tmp_path, "join"):
        assert not is_healthy(tmp_path)
    assert tmp_path.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    ("number", "handler", "output"),
    [
        (signal.SIGTERM, signal.SIG_DFL, "Stopped."),
        (signal.SIGHUP, signal.SIG_DFL, "Stopped."),
        (signal.SIGHUP, signal.SIG_IGN, "Going on."),  # As under nohup.
    ],
)
def test_a_signal_is_a_clean_stop_unless_it_is_ignored(tmp_path, capsys, number, handler, output):
    before = signal.signal(number, handler)
    with running_from(tmp_path, "join"):
        signal.raise_signal(number)
        print("Going on.")
    assert signal.signal(number, before) == handler
    (line,) = capsys.readouterr().out.splitlines()
    assert line.endswith(output)


@pytest.mark.parametrize("release", ["1.41.0", "1.43.0"])
def test_another_flower_is_refused(monkeypatch, release):
    flower_version.require_current_flower("fedsight serve")
    monkeypatch.setattr(flower_version, "version", lambda _: release)
    with pytest.raises(InputError, match=f"needs Flower 1.42, and this is {release}"):
        flower_version.require_current_flower("fedsight serve")
