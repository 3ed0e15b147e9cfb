"""A real federation whose sites stay connected, while single answers to them are lost."""

import sys
from pathlib import Path

import pytest

from fedsight.deployment import kits
from tests.deployment.consortium import CONNECTED, SITES, Consortium, assert_ends

pytestmark = [pytest.mark.flower, pytest.mark.slow]


def start_behind(consortium, faults):
    """Start the federation, with a proxy at each site that has a fault. Return the proxies."""
    consortium.serve()
    proxies = {}
    for name, fault in faults.items():
        proxies[name] = consortium.start(
            consortium.network.site(name),
            *(sys.executable, Path(__file__).with_name("lossy_proxy.py"), 3128),
            consortium.server_kit / kits.SERVER_IDENTITY,
            *(consortium.kit(name) / kits.CA_CERTIFICATE, fault),
        )
        proxies[name].wait_for_text("Listening")
    for name in SITES:
        consortium.join(name, **{"HTTPS_PROXY": "http://127.0.0.1:3128"} if name in faults else {})
    for site in consortium.sites.values():
        site.wait_for_text(CONNECTED)
    return proxies


def test_answers_that_are_dropped_cut_or_late_change_nothing_in_a_masked_run(
    tmp_path, shapes, tiny_model, ga, caplog
):
    ga |= {"tune": "head", "base": "fedavg", "secure-aggregation": True, "round-timeout": 120}
    with Consortium(tmp_path, shapes, tiny_model) as consortium:
        proxies = start_behind(consortium, {"lyon": "drop", "oslo": "cut", "pune": "delay"})
        assert_ends(consortium.submit(ga), 0, "Round 2/2")
        consortium.assert_same_as_simulated(ga)
        sums = caplog.text.count("aggregate_fit: received 3 results")  # In the simulation.
        for name, site in consortium.sites.items():
            assert site.output.count(CONNECTED) == 1
            assert site.output.count("sent masked values") == sums >= 2
            assert "push-object" in proxies[name].output
        for name in ("lyon", "oslo"):
            for route in ("pull-messages", "push-messages"):
                # The answer was lost in each of the four stages of each sum.
                assert proxies[name].output.count(route) > 4 * sums
        assert "delay pull-messages" in proxies["pune"].output


def test_a_site_that_cannot_fetch_its_message_is_named(tmp_path, shapes, tiny_model, ga):
    with Consortium(tmp_path, shapes, tiny_model) as consortium:
        start_behind(consortium, {"oslo": "block"})
        run = consortium.submit(ga | {"round-timeout": 600})
        assert_ends(run, 1, '"oslo" lost its connection')
