"""Sites that fail, and the quorum. tests/deployment injects these faults into real Flower."""

import itertools
import time
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import ArrayRecord, Error, RecordDict

from fedsight.client_app import ga as site_ga
from fedsight.client_app.partner import answering
from fedsight.client_app.partner.answering import TimeLimitExceeded, time_limit
from fedsight.config import protocol
from fedsight.config.protocol import ValidationReport
from fedsight.core.errors import InputError, RunError
from fedsight.runs.reading import read_rounds
from fedsight.server_app import transport
from fedsight.server_app.selection import Candidate, Validation, better


def failing(code):
    def fault(reply):
        reply.__dict__.update(_content=None, _error=Error(code))
        return reply

    return fault


def setting(record, key, value):
    def fault(reply):
        is_array = isinstance(value, np.ndarray)
        reply.content[record].update(protocol.to_record({key: value}) if is_array else {key: value})
        return reply

    return fault


def emptied(reply):
    reply.content = protocol.signed(RecordDict(), "oslo")
    return reply


def garbled(reply):
    bias = reply.content["arrays"]["head.bias"]
    bias.data = bytes(len(bias.data))
    return reply


FAULTS = {
    "lost its connection": failing(5),
    "lost its process": failing(8),
    "its records are site": emptied,
    'it is signed "lyon"': setting("site", "name", "lyon"),
    "its tensors are not the model's": setting("arrays", "head.bias", np.zeros(4, np.float32)),
    "tensors are not": garbled,
    "not those of its training images": setting("metrics", "num-examples", 10**6),
    "not those of its validation images": setting("metrics", "validation-correct", 99),
    "its metrics are not the run's": setting("metrics", "extra", 1),
    "has diverged": setting("arrays", "head.bias", np.full(3, 1e20, np.float32)),
    "or model has diverged": setting("metrics", "loss-after", np.nan),
}


def test_each_fault_is_named_and_costs_the_site_only_that_round(partners, ga, capsys):
    partners.faults = {("oslo", n): fault for n, fault in enumerate(FAULTS.values(), start=2)}
    ga |= {"base": "scaffold", "step-damping": False}
    result = partners.submit(ga | {"rounds": len(FAULTS) + 2, "quorum": 2})
    warnings = [text for text in capsys.readouterr().out.splitlines() if 'Site "oslo"' in text]
    assert [cause in text for cause, text in zip(FAULTS, warnings, strict=True)] == [True] * 11
    assert result.missed == {"oslo": [f"round {n}" for n in range(2, 13)]}
    assert [record.left_out for record in read_rounds(ga["out"])] == [None, *[["oslo"]] * 11, None]
    assert set(result.weights["oslo"][:-1]) == {1 / 3}
    assert result.weights["oslo"][-1] != 1 / 3  # It takes a gap, and so GA's memory, to move.


@pytest.mark.parametrize("base", ["scaffold", "discriminant"])
def test_a_site_that_comes_back_on_another_node_has_its_state(partners, ga, base, tmp_path):
    def run(name, comes_back):
        def leave(reply):
            comes_back()
            return failing(5)(reply)

        partners.faults = {("oslo", 2): leave}
        partners.submit(
            ga | {"quorum": 2, "base": base, "average-rounds": 2, "out": tmp_path / name}
        )
        return (tmp_path / name / "model.safetensors").read_bytes()

    assert run("same", lambda: None) == run("other", lambda: partners.connect("oslo"))


def test_only_a_site_whose_sums_are_missing_is_asked_for_them_again(partners, ga):
    with_sums = []

    def noting(reply):
        with_sums.append(protocol.SUMS in reply.content)
        return reply

    partners.faults = {("oslo", 1): failing(5), ("lyon", 2): noting, ("oslo", 2): noting}
    result = partners.submit(ga | {"base": "discriminant", "quorum": 2})
    assert result.missed == {"oslo": ["round 1"]}
    assert sorted(with_sums) == [False, True]
    assert result.weights["oslo"][1] == pytest.approx(1 / 3)
    assert list(result.forecast.by_site) == ["lyon", "oslo", "pune"]


def test_a_run_outlasts_a_damaged_list_of_members(partners, ga, monkeypatch):
    def damage(reply):
        nodes = partners.get_nodes()
        monkeypatch.setattr(partners, "get_nodes", lambda: nodes)
        (partners.kit / "federation.toml").write_text("host = ")
        return reply

    partners.faults["lyon", 1] = damage
    assert partners.submit(ga).missed == {}
    assert partners.trained["lyon"] == 3


def test_a_late_site_and_one_out_of_memory_are_named(partners, ga, monkeypatch, capsys):
    on_train = site_ga.on_train

    def greedy(site, request):
        if (site.data.name, request["config"]["server-round"]) == ("lyon", 1):
            np.empty(2**60, np.uint8)
        return on_train(site, request)

    monkeypatch.setattr(site_ga, "on_train", greedy)
    clock = SimpleNamespace(monotonic=itertools.count(step=100).__next__, sleep=time.sleep)
    monkeypatch.setattr(transport, "time", clock)
    partners.faults["pune", 2] = lambda _: None
    result = partners.submit(ga | {"quorum": 2, "round-timeout": 600})
    assert result.missed == {"lyon": ["round 1"], "pune": ["round 2"]}
    output = capsys.readouterr().out
    assert '"lyon" failed: Memory ran out. Lower --image-size' in output
    assert '"pune" did not answer within 600 seconds' in output


@pytest.mark.parametrize(("base", "quorum"), [("scaffold", ""), ("discriminant", 3)])
def test_below_the_quorum_the_run_fails_and_resumes_as_if_unbroken(
    partners, ga, quorum, base, tmp_path
):
    ga |= {"quorum": quorum, "base": base}
    partners.faults["oslo", 3] = failing(5)
    with pytest.raises(RunError, match=r'round 3.*"oslo" lost its connection.*--resume goes on'):
        partners.submit(ga)
    assert not (ga["out"] / "result.json").exists()
    partners.connect("oslo")
    partners.submit(ga | {"resume": True})
    assert partners.trained["oslo"] == 1
    partners.submit(ga | {"out": tmp_path / "unbroken"})
    for name in ("model.safetensors", "rounds.jsonl", "result.json"):
        assert (ga["out"] / name).read_bytes() == (tmp_path / "unbroken" / name).read_bytes()


def test_a_run_resumes_without_a_site_and_takes_it_back_later(partners, ga):
    partners.faults["oslo", 2] = failing(5)
    with pytest.raises(RunError):
        partners.submit(ga)
    del partners.nodes["oslo"]
    partners.faults["lyon", 1] = lambda reply: partners.connect("oslo") or reply
    assert partners.submit(ga | {"resume": True, "quorum": 2}).missed == {"oslo": ["round 2"]}


def test_resuming_with_other_images_or_settings_is_refused(partners, ga):
    partners.faults["oslo", 2] = failing(5)
    with pytest.raises(RunError):
        partners.submit(ga)
    with pytest.raises(InputError, match="unfinished run with --rounds 3"):
        partners.submit(ga | {"resume": True, "rounds": 4})
    (partners.data / "pune/ring/000.png").unlink()
    with pytest.raises(InputError, match='"pune": it has other images'):
        partners.submit(ga | {"resume": True, "quorum": 2})


def test_a_run_in_which_no_round_succeeded_fails(partners, ga):
    partners.faults = {(site, 1): failing(8) for site in partners.names}
    with pytest.raises(RunError, match="only 0 of 3 training sites"):
        partners.submit(ga | {"quorum": 1})
    assert not (ga["out"] / "result.json").exists()


def test_a_run_without_its_test_fails_and_can_be_resumed(partners, ga):
    partners.faults["rome", "evaluate"] = setting("last", "test-correct", 99)
    with pytest.raises(RunError, match="No site that has test images scored"):
        partners.submit(ga | {"quorum": 2})
    assert partners.submit(ga | {"resume": True}).missed == {}


def test_only_a_quorum_lets_a_run_begin_without_a_site(partners, ga):
    del partners.nodes["oslo"]
    with pytest.raises(RunError, match=r'"oslo" is not connected.*fedsight join'):
        partners.submit(ga)
    result = partners.submit(ga | {"quorum": 2})
    assert (result.sites, result.missed) == (["lyon", "pune"], {"oslo": ["the whole run"]})


def test_fedq_goes_on_without_a_summary_or_a_score(partners, fedq):
    partners.faults = {
        ("oslo", 1): failing(8),
        ("pune", "evaluate"): setting("arrays-scores", "margins", np.ones(2)),
    }
    result = partners.submit(fedq | {"quorum": 3})
    assert result.sites == ["lyon", "pune", "rome"]
    assert result.missed == {"oslo": ["the summary"], "pune": ["the test"]}


def test_a_refused_summary_does_not_count_towards_the_quorum(partners, fedq):
    partners.faults["oslo", 1] = setting("terms", "anchors", "others")
    with pytest.raises(RunError, match="only 3 of 4"):
        partners.submit(fedq | {"quorum": 4})


def test_a_round_does_not_win_because_a_hard_site_missed_it():
    def candidate(number, **correct):
        reports = {
            site: ValidationReport(validation_loss=1, validation_images=10, validation_correct=n)
            for site, n in correct.items()
        }
        return Candidate(number, ArrayRecord(), Validation.pool(reports))

    whole = candidate(1, easy=9, hard=3)
    assert better(whole, candidate(2, easy=8)).round == 1
    assert better(candidate(2, easy=8), candidate(3, easy=9, hard=1)).round == 3


def test_a_site_gives_up_at_the_time_limit():
    with pytest.raises(TimeLimitExceeded), time_limit(0.05):
        time.sleep(60)


def test_a_site_that_is_asked_too_late_says_so(partners, ga, monkeypatch):
    monkeypatch.setattr(answering, "time", SimpleNamespace(time=lambda: time.time() + 10**5))
    with pytest.raises(RunError, match='"lyon" failed: it ran past the time limit'):
        partners.submit(ga)


def test_a_site_that_restarts_unnoticed_is_not_waited_for(partners, ga):
    partners.faults["oslo", 2] = lambda _: partners.starts.update(oslo="second")
    assert partners.submit(ga | {"quorum": 2}).missed == {"oslo": ["round 2"]}


def test_without_a_quorum_a_diverged_partner_stops_the_run(partners, ga):
    partners.faults["oslo", 1] = FAULTS["has diverged"]
    with pytest.raises(RunError, match=r'no --quorum is set\. Site "oslo"'):
        partners.submit(ga)


def test_no_quorum_lets_a_run_begin_without_its_held_out_site(partners, ga):
    ga |= {"quorum": 2, "resume": True}
    partners.faults["rome", "query.prepare"] = failing(8)
    with pytest.raises(RunError, match="without its held-out site, rome"):
        partners.submit(ga)
    del partners.nodes["rome"]
    with pytest.raises(RunError, match="without its held-out site, rome"):
        partners.submit(ga)


def test_fedq_without_its_test_fails_too(partners, fedq):
    partners.faults["rome", "evaluate"] = failing(5)
    with pytest.raises(RunError, match="No site that has test images scored"):
        partners.submit(fedq | {"holdout": "rome", "quorum": 2})


def test_a_quorum_does_without_one_sites_final_scores(partners, ga):
    def without_scores(reply):
        reply.content = RecordDict({k: r for k, r in reply.content.items() if "scores" not in k})
        return reply

    partners.faults["oslo", "evaluate"] = without_scores
    assert partners.submit(ga | {"quorum": 2}).missed == {"oslo": ["the test"]}


def test_resuming_names_changed_limits_and_a_revoked_site(partners, ga):
    partners.faults["oslo", 2] = failing(5)
    for path in sorted(partners.data.glob("lyon/ring/*"))[2:]:
        path.unlink()
    with pytest.raises(RunError):
        partners.submit(ga)
    partners.write_file("lyon", min_class_images=3)
    with pytest.raises(InputError, match=r'"lyon" uses other images.*its limits have changed'):
        partners.submit(ga | {"resume": True})
    partners.revoke("lyon")
    with pytest.raises(RunError, match='"lyon" has been revoked'):
        partners.submit(ga | {"resume": True, "site-wait": 10**6})
