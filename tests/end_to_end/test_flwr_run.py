"""`flwr run . local-sim --stream`, after the README's set-up."""

import pytest

from fedsight.runtime.checkout import stop_superlink
from tests.end_to_end.environments import ROOT, TRACKED, checkout_in, shell
from tests.support.images import RESNET
from tests.support.processes import result_in

pytestmark = pytest.mark.flower

OTHER_CONNECTION = '[superlink.hospital]  # mine\naddress = "127.0.0.1:1"\n'


@pytest.fixture
def checkout(tmp_path):
    with checkout_in(tmp_path) as folder:
        yield folder


def test_the_demo_runs_and_harms_nothing(checkout, tmp_path):
    users_flower_home = tmp_path / "home/.flwr"
    users_flower_home.mkdir(parents=True)
    (users_flower_home / "config.toml").write_text(OTHER_CONNECTION)
    config = f'model="{RESNET}" tune="full" rounds=2 local-steps=5 out="~/run"'
    command = f"flwr run . local-sim --stream --run-config '{config}'"

    with shell(checkout, command, home=tmp_path / "home") as run:
        assert run.finish() == 0, run.output
        assert "Round 2/2" in run.output
        assert "Installing application dependencies" not in run.output
        assert "deprecated" not in run.output
        assert run.survivors()
        assert stop_superlink(checkout) == "Stopped this checkout's SuperLink."
        assert run.survivors() == []

    assert (checkout / "runs/digits").is_dir()
    assert result_in(tmp_path / "home/run")["accuracy"] > 0.5
    assert sorted(path.name for path in (tmp_path / "home").iterdir()) == [
        ".flwr",
        "run",
        "run.private",
    ]
    assert [path.name for path in users_flower_home.iterdir()] == ["config.toml"]
    assert (users_flower_home / "config.toml").read_text() == OTHER_CONNECTION
    for name in TRACKED:
        assert (checkout / name).read_bytes() == (ROOT / name).read_bytes()
