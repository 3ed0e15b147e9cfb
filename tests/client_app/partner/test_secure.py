"""Secure aggregation at partner sites, and what a site can demand of it."""

import json
import shutil

import pytest

from fedsight.core.errors import InputError, RunError
from tests.client_app.partner.test_faults import failing
from tests.client_app.partner.test_runs import assert_same_as_simulated
from tests.support.images import write_sites


@pytest.fixture
def secure(ga):
    return ga | {"secure-aggregation": True, "rounds": 2}


def test_the_model_is_the_simulations_and_nothing_leaves_unmasked(partners, secure):
    partners.write_file("lyon", secure_aggregation=3)
    assert_same_as_simulated(partners, secure)
    log = (partners.folder / "lyon/sent.jsonl").read_text()
    records = {name for line in map(json.loads, log.splitlines()) for name in line["records"]}
    assert "masked" in records
    assert not records & {"arrays", "sums"}
    assert '[{"bytes": ' in log  # Shares of keys appear only by their size.


def test_a_site_that_demands_it_refuses_an_open_run_and_a_low_quorum(partners, ga, fedq, secure):
    partners.write_file("lyon", secure_aggregation=3)
    for run in (ga, fedq):
        with pytest.raises(InputError, match=r'"lyon": .*no update or summary without masks'):
            partners.submit(run)
    with pytest.raises(InputError, match=r'"lyon": .*Raise --quorum to 3'):
        partners.submit(secure | {"quorum": 2})
    del partners.nodes["pune"]
    partners.revoke("pune")
    with pytest.raises(InputError, match='"lyon": it adds its update only among 3 sites or more'):
        partners.submit(secure)
    assert '"masked": ' not in (partners.folder / "lyon/sent.jsonl").read_text()


def test_a_site_that_only_tests_does_not_demand_it(partners, ga):
    partners.write_file("rome", secure_aggregation=3)
    assert partners.submit(ga).holdout == "rome"


def test_weights_that_would_isolate_a_site_are_refused(partners, secure):
    shutil.rmtree(partners.data / "lyon")
    write_sites(partners.data, {"lyon": 110})
    with pytest.raises(InputError, match='"lyon": the weights would isolate it'):
        partners.submit(secure | {"method": "plain"})


def test_a_site_that_drops_out_of_a_sum_is_survived_only_with_a_quorum(partners, secure, tmp_path):
    partners.faults["oslo", "train.masked"] = failing(5)
    result = partners.submit(secure | {"quorum": 2, "out": tmp_path / "quorum"})
    assert result.missed == {"oslo": ["round 1"]}

    secure["seed"] = 1  # The sites would refuse to add the same updates over other sites.
    partners.faults["oslo", "train.masked"] = failing(5)
    with pytest.raises(RunError, match='"oslo" lost its connection'):
        partners.submit(secure)
    assert not partners.submit(secure | {"resume": True}).missed
