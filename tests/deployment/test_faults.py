"""Faults in a real federation, injected from outside. Flower takes a minute to see a death."""

import signal

import pytest

from fedsight.config.registry import BASES
from fedsight.runs.reading import read_result, read_rounds
from tests.deployment.consortium import (
    CONNECTED,
    assert_ends,
    wait_for_count,
    wait_while_running,
)
from tests.support.images import write_classes
from tests.support.processes import lose_power

pytestmark = [pytest.mark.flower, pytest.mark.slow]


def assert_ga_remembers_every_site(result):
    """A site keeps its weight while away, and its gap on return takes its loss from before."""
    for site in result.missed:
        gaps, weights = result.gaps[site], result.weights[site]
        away = [index for index, gap in enumerate(gaps) if gap is None]
        assert [weights[index] for index in away] == pytest.approx([1 / 3] * len(away))
        assert gaps[away[-1] + 1] != 0


def test_sites_that_run_out_of_memory_talk_nonsense_or_hang_lose_only_that_round(consortium, ga):
    consortium.allow_open_runs()  # Masks need two sites in each round.
    consortium.plan("oslo", 2, "run_out_of_memory")
    consortium.plan("pune", 2, "talk_nonsense")
    consortium.plan("oslo", 3, "be_killed")
    consortium.plan("lyon", 3, "hang")
    run = consortium.submit(ga | {"rounds": 4, "quorum": 1, "round-timeout": 100})
    assert_ends(
        run,
        0,
        'round 2: Site "oslo" failed: Memory ran out',
        'round 2: Site "pune" sent a reply that makes no sense',
        'round 3: Site "oslo" lost its process',
        'round 3: Site "lyon"',
        "--round-timeout",
    )
    result = read_result(ga["out"])
    missed = {"lyon": ["round 3"], "oslo": ["round 2", "round 3"], "pune": ["round 2"]}
    assert result.missed == missed
    assert_ga_remembers_every_site(result)
    assert "This site failed: Memory ran out" in consortium.sites["oslo"].output


def test_a_site_returns_by_itself_after_a_power_cut_and_after_a_partition(consortium, ga):
    consortium.allow_open_runs()
    at_work = [consortium.plan(name, 2, "hang") for name in ("oslo", "pune")]
    next_round = consortium.plan("lyon", 3, "hang")
    run = consortium.submit(ga | {"rounds": 4, "quorum": 1, "base": "scaffold"})
    wait_while_running(run, lambda: all(file.exists() for file in at_work))
    lose_power(consortium.sites["oslo"])
    oslo = consortium.join("oslo")
    consortium.network.cut("pune")
    at_work[1].unlink()

    wait_while_running(run, next_round.exists)
    wait_for_count(consortium.sites["pune"], "The connection has ended", 1)  # Flower gave up.
    consortium.network.reconnect("pune")
    oslo.wait_for_text("has a node with this site's key already")
    wait_for_count(consortium.server, "oslo has joined", 2)
    wait_for_count(consortium.server, "pune has joined", 2)
    next_round.unlink()

    lost = [f'round 2: Site "{name}" lost its connection' for name in ("oslo", "pune")]
    assert_ends(run, 0, *lost)
    first, second, _, last = read_rounds(ga["out"])
    assert (first.left_out, second.left_out, last.left_out) == (None, ["oslo", "pune"], None)
    assert_ga_remembers_every_site(read_result(ga["out"]))


def test_a_run_that_falls_below_its_quorum_or_is_stopped_resumes_as_if_unbroken(consortium, ga):
    ga |= {"rounds": 3, "quorum": 3}
    at_work, oslo = consortium.plan("oslo", 2, "hang"), consortium.sites["oslo"]
    run = consortium.submit(ga)
    wait_while_running(run, at_work.exists)
    oslo.find("flower_internals.supernode").kill()
    assert_ends(run, 1, "only 2 of 3 training sites", '"oslo" lost its connection', "--resume")
    assert not (ga["out"] / "result.json").exists()

    at_work = consortium.plan("lyon", 3, "hang")
    run = consortium.submit(ga | {"resume": True})
    wait_while_running(run, at_work.exists)
    run.process.send_signal(signal.SIGHUP)
    assert_ends(run, 130, f"--resume --out {ga['out']}")
    at_work.unlink()

    assert_ends(run := consortium.submit(ga | {"resume": True}), 0, "Round 3/3")
    assert "Round 2/3" not in run.output
    consortium.assert_same_as_simulated(ga)


# One base of each kind. tests/server_app resumes them all.
@pytest.mark.parametrize("base", ["discriminant", "fedavg", "scaffold"])
def test_a_run_resumes_bit_for_bit_after_the_server_is_killed(consortium, ga, base):
    ga |= {"base": base, "rounds": 3, "tune": "head" if BASES[base].closed_form else "full"}
    if base != "fedavg":  # Masks leave the closed form one round, and rule scaffold out.
        consortium.allow_open_runs()
        ga |= {"secure-aggregation": False}
    at_work = consortium.plan("pune", 3, "hang")
    run = consortium.submit(ga)
    wait_while_running(run, at_work.exists)
    lose_power(consortium.server)
    assert_ends(run, 1, "The server stopped during the run", "--resume")
    at_work.unlink()

    consortium.serve()
    assert_ends(run := consortium.submit(ga | {"resume": True}), 0, "Round 3/3")
    assert "Round 2/3" not in run.output
    assert "has ended without a model" in consortium.sites["lyon"].output
    assert [site.output.count(CONNECTED) for site in consortium.sites.values()] == [2, 2, 2]
    consortium.assert_same_as_simulated(ga)


def test_a_cancelled_run_frees_its_sites_and_resumes_as_if_unbroken(consortium, ga):
    ga |= {"rounds": 3, "tune": "head", "base": "fedavg"}
    at_work, lyon = consortium.plan("lyon", 2, "hang"), consortium.sites["lyon"]
    run = consortium.submit(ga)
    wait_while_running(run, at_work.exists)
    for name in ("oslo", "pune"):
        consortium.sites[name].wait_for_text("round 2 of 3")
    wait_while_running(run, lambda: "for lyon to answer" in consortium.operate("status").output)
    assert_ends(consortium.operate("status"), 0, "It is at round 2 of 3.")
    assert_ends(consortium.operate("cancel", "other"), 2, "No running or waiting run", "/run")
    assert_ends(consortium.operate("cancel"), 0, f"--resume --out {ga['out']}")
    assert_ends(run, 1, "The run was cancelled", "--resume")
    lyon.wait_for_text("Run run has ended without a model")
    assert_ends(consortium.operate("cancel"), 2, "nothing to cancel")

    # Lyon's worker would hang for ever, as nobody deletes its file.
    assert_ends(run := consortium.submit({"out": ga["out"], "resume": True}), 0, "Round 3/3")
    assert "Run run is resumed" in lyon.output
    consortium.assert_same_as_simulated(ga)


def test_both_default_recipes_give_the_simulations_model_and_ga_needs_masks(consortium, ga):
    default = {key: ga[key] for key in ("model", "image-size", "out")}
    open_run = default | {"secure-aggregation": False, "out": ga["out"].with_name("open")}
    assert_ends(consortium.submit(open_run), 2, "sends no update or summary without masks")
    assert_ends(consortium.submit(default), 0, "the server sees only the totals")
    assert "sent masked values" in consortium.sites["lyon"].output
    consortium.assert_same_as_simulated(default)

    anchors = write_classes(ga["out"].with_name("public"), 4)
    fedq = {"method": "fedq", "encoders": ga["model"], "anchors": anchors, "image-size": 32}
    fedq |= {"holdout": "pune", "out": ga["out"].with_name("fedq")}
    assert_ends(consortium.submit(fedq), 0)
    consortium.assert_same_as_simulated(fedq)
