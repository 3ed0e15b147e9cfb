"""Whom a running server lets in, and what those who are kept out are told."""

import os
import shutil
import subprocess
from datetime import timedelta

import pytest

from fedsight.deployment import credentials
from fedsight.deployment.credentials import Identity
from tests.deployment.consortium import (
    CONNECTED,
    assert_ends,
    edit,
    stop,
    wait_for_count,
    wait_while_running,
)
from tests.deployment.network import SERVER_ADDRESS
from tests.support.processes import FEDSIGHT, lose_power
from tests.support.requirements import skip_unless

pytestmark = [pytest.mark.flower, pytest.mark.slow]

NOBODY = 65534


def test_sites_are_added_revoked_and_given_their_own_keys_without_a_restart(consortium, ga):
    skip_unless(shutil.which("ssh-keygen"), "needs ssh-keygen")
    at_work = consortium.plan("oslo", 2, "hang")
    run = consortium.submit(ga | {"quorum": 2})
    wait_while_running(run, at_work.exists)
    consortium.provision("--sites", "rome", "--revoke", "oslo")
    assert_ends(run, 0, 'round 2: Site "oslo"')
    consortium.send_kit("rome", images_of="pune")
    consortium.join("rome").wait_for_text(CONNECTED)
    assert_ends(consortium.sites["oslo"], 2, "it was revoked")
    assert_ends(consortium.join("oslo"), 2, "it was revoked")

    kit = consortium.kit("oslo")
    (kit / "site.key").unlink()
    subprocess.run(credentials.KEYGEN, shell=True, cwd=kit, check=True, capture_output=True)
    consortium.provision("--public-key", f"oslo={kit / 'site.key.pub'}")
    consortium.join("oslo").wait_for_text(CONNECTED)
    consortium.server.wait_for_text("4 of 4 sites are connected")
    assert consortium.sites["lyon"].output.count(CONNECTED) == 1


def test_two_nodes_cannot_claim_one_name(consortium, ga, tmp_path):
    copy = shutil.copytree(consortium.kit("lyon"), tmp_path / "copy")
    twin = consortium.start_site("twin", copy)
    assert_ends(consortium.start_site("lyon", consortium.kit("lyon")), 2, "already. Use that")

    edit(consortium.kit("oslo") / "site.toml", 'name = "oslo"', 'name = "lyon"')
    claim = 'its key is that of "oslo", but its site.toml claims the name "lyon"'
    assert_ends(consortium.submit(ga), 2, claim)
    consortium.sites["oslo"].wait_for_text(claim)

    assert_ends(twin, 2, "Another node is connected with this site's key", "revoke")
    assert "lyon has gone" not in consortium.server.output


def test_a_wrong_clock_is_named(consortium):
    skip_unless(shutil.which("faketime"), "needs faketime")
    stop(consortium.sites["lyon"])
    messages = {"+10m": "seconds ahead of", "-10m": "seconds behind", "-3d": "not valid yet"}
    for offset, message in messages.items():
        site = consortium.start_site("lyon", consortium.kit("lyon"), "faketime", "-f", offset)
        site.wait_for_text(message)
        assert "clock" in site.output
        lose_power(site)  # faketime does not pass a signal on.
    wrong_clock = consortium.network.site("lyon"), "faketime", "-f", "+10m"
    doctor = consortium.start(*wrong_clock, FEDSIGHT, "doctor", consortium.kit("lyon"))
    assert_ends(doctor, 1, "Failed: Clock.", "seconds ahead of")


def test_a_certificate_that_has_expired_or_is_for_another_host_is_named(consortium):
    kit, lyon = consortium.server_kit, consortium.sites["lyon"]
    authority = Identity.read(kit / "ca.crt", kit / "ca.key")
    expired = credentials.new_server(authority, SERVER_ADDRESS, life=timedelta(hours=-1))
    (kit / "server.pem").write_bytes(expired.pem())
    consortium.server.wait_for_text("certificate expired on")
    stop(consortium.sites["oslo"])
    (consortium.kit("oslo") / ".joined").unlink()
    assert_ends(consortium.join("oslo"), 2, "has expired", "--renew")

    lyon.wait_for_text("has expired")  # It has been in, so it waits.
    consortium.provision("--renew")
    wait_for_count(lyon, CONNECTED, 2)

    (kit / "server.pem").write_bytes(credentials.new_server(authority, "elsewhere.invalid").pem())
    lyon.wait_for_text("is for another host name")
    assert_ends(consortium.join("oslo"), 2, "is for another host name", "server.toml")


@pytest.mark.parametrize("program", ["flower_internals.superlink", "nginx: master"])
def test_the_server_ends_with_any_of_its_programs(consortium, program):
    server = consortium.server
    server.find(program).kill()
    assert_ends(server, 1, "has stopped", "flower.log")
    assert not server.survivors()


def test_a_worker_that_dies_is_replaced_and_the_site_stays_connected(consortium, ga):
    server, lyon = consortium.server, consortium.sites["lyon"]
    server.find("server_app.worker").kill()
    lyon.find("partner.worker").kill()
    lyon.wait_for_text("The worker has crashed")
    assert_ends(consortium.submit(ga | {"tune": "head", "base": "fedavg"}), 0, "Round 2/2")
    assert lyon.output.count(CONNECTED) == 1


def test_the_server_needs_no_root(consortium):
    stop(consortium.server)
    for path in (consortium.server_kit, *consortium.server_kit.iterdir()):
        os.chown(path, NOBODY, NOBODY)
    # It may read everywhere, since this Python may be root's, but write and bind as anybody.
    consortium.serve(
        *("setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"),
        *("--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"),
    )
    consortium.server.wait_for_text("3 of 3 sites are connected")
    assert consortium.server.find("nginx: master").uids().effective == NOBODY
