"""What a site's administrator sees of a run, and their decision on it."""

import json
import math
from types import SimpleNamespace

import pytest

from fedsight.cli import main
from fedsight.client_app.partner import approval
from fedsight.client_app.partner.approval import Approval, decide, describe_run, what_is_sent
from fedsight.client_app.partner.limits import settings_within
from fedsight.config.site_file import PartnerFile
from fedsight.core.errors import InputError, RunError
from fedsight.deployment import kits


@pytest.fixture
def lyon(partners, model):
    partners.write_file("lyon", approve_runs=True)
    return partners.folder / "lyon"


def when_asked(partners, action, kind="query"):
    partners.faults["lyon", kind] = lambda reply: [action(), reply][1]


def sent_by(kit):
    return [json.loads(line) for line in (kit / "sent.jsonl").read_text().splitlines()]


def test_a_runs_name_cannot_forge_a_line_or_steer_a_terminal(partners, ga, capsys):
    partners.submit(ga | {"out": ga["out"].with_name("a\x1b[2J\nforged")})
    assert "Run a\ufffd[2J\ufffdforged starts." in capsys.readouterr().out


def test_a_site_sends_nothing_until_each_run_is_approved(partners, ga, lyon, tmp_path):
    codes = []

    def approve():
        assert "records" not in sent_by(lyon)[-1]
        assert "a linear head, trained on its images, in 3 rounds" in decide(lyon, None, False)
        codes.append(Approval.read(lyon).code)
        for wrong in ("abc", *codes[:-1]):
            with pytest.raises(InputError, match="No running run has the code"):
                decide(lyon, wrong, False)
        assert decide(lyon, codes[-1], False) == "Run run is approved."

    for _ in range(2):
        when_asked(partners, approve)
        assert "lyon" in partners.submit(ga | {"overwrite": True}).sites
    assert len(set(codes)) == 2
    assert decide(lyon, None, False) == "No run waits for approval."


def test_a_declined_run_stops_and_gets_nothing(partners, ga, lyon):
    when_asked(partners, lambda: decide(lyon, Approval.read(lyon).code, decline=True))
    with pytest.raises(InputError, match='"lyon": its administrator has declined'):
        partners.submit(ga)
    assert not [line for line in sent_by(lyon) if "records" in line]


def test_a_run_that_has_ended_no_longer_waits(partners, ga, lyon):
    def cancel():
        raise KeyboardInterrupt

    when_asked(partners, cancel)
    with pytest.raises(KeyboardInterrupt):
        partners.submit(ga)
    assert "waits for your approval" in decide(lyon, None, False)
    (marker := kits.end_marker(lyon, partners.run_id)).parent.mkdir()
    marker.touch()
    assert decide(lyon, None, False) == "No run waits for approval."


def test_an_approval_does_not_cover_other_settings(partners, ga, lyon):
    def approve_and_swap():
        decide(lyon, Approval.read(lyon).code, decline=False)
        partners._config["seed"] = 7
        when_asked(partners, lambda: decide(lyon, Approval.read(lyon).code, decline=True))

    when_asked(partners, approve_and_swap)
    with pytest.raises(InputError, match="has declined"):
        partners.submit(ga)


def test_only_a_quorum_does_without_a_site_that_does_not_decide(partners, ga, lyon, monkeypatch):
    monkeypatch.setattr(approval, "time", SimpleNamespace(time=lambda: math.inf))
    with pytest.raises(RunError, match='"lyon" failed: its administrator did not approve'):
        partners.submit(ga)
    assert partners.submit(ga | {"quorum": 2}).missed == {"lyon": ["the whole run"]}


@pytest.mark.parametrize(
    ("own", "run", "told", "untold"),
    [
        ({"secure-aggregation": False}, {"secure-aggregation": False}, "site's own sums", "totals"),
        ({}, {}, "sees only the totals", "noised"),
        ({}, {}, "the weights of facebook/dinov2-small, trained on its images, in up to two", "ε"),
        ({}, {"tune": "head"}, "sum of features", "trial"),
        ({}, {"method": "fedq"}, "server sees each site's own summary", "totals"),
        ({"readouts": ["moments"]}, {"tune": "lora"}, "adapters", "sum of features"),
        ({"evaluation-only": True}, {}, "counts of right and wrong", "weights"),
        ({"evaluation-only": True}, {}, "by class are not masked", "only the totals"),
        ({}, {"select-by": "balanced-accuracy"}, "by class are not masked", "weights of"),
        ({}, {"method": "fedq", "readout": "transport"}, "covariance of its features", "weights"),
        ({"epsilon": 2}, {"method": "fedq", "readout": "prototype"}, "ε = 2", "numbers of images"),
    ],
)
def test_the_administrator_is_told_what_this_run_sends(own, run, told, untold):
    file = PartnerFile(name="lyon", data="/images", **own)
    text = "\n".join(what_is_sent(file, settings_within(file, run)))
    assert told in text
    assert untold not in text


def test_a_site_that_only_tests_is_told_of_each_model_that_it_may_load():
    file = PartnerFile(name="lyon", data="/images", **{"evaluation-only": True})
    assert "dinov2-small" in describe_run(file, settings_within(file, {}))
    assert "dinov2-small" not in describe_run(file, settings_within(file, {"tune": "head"}))


def test_approving_at_a_site_that_does_not_ask_names_the_key(partners, capsys):
    assert main(["approve", str(partners.folder / "oslo")]) == 2
    assert "add approve-runs = true" in capsys.readouterr().err
