"""The releases' kits and site files. They are stored without their private keys."""

import tomllib

import pytest

from fedsight.config.site_file import read_partner_file
from fedsight.deployment import credentials
from fedsight.deployment.connection_check import ConnectionCheck
from fedsight.deployment.kits import FederationFile, read_members


@pytest.fixture(params=["stored", "second"])
def kits(request):
    """The kits with a fresh authority, and a fresh key in lyon's."""
    root = request.getfixturevalue(request.param) / "kits"
    (root / "gitignore").rename(root / ".gitignore")
    authority = credentials.new_authority()
    for path in root.rglob("ca.crt"):
        path.write_bytes(authority.certificate_pem())
    (root / "server/ca.key").write_bytes(authority.key_pem())
    (root / "server/server.pem").write_bytes(credentials.new_server(authority, "localhost").pem())
    (root / "sites/lyon/site.key").write_bytes(credentials.private_bytes(credentials.new_key()))
    return root


def test_a_federation_keeps_its_members_when_it_is_changed(kits, command):
    before = tomllib.loads((kits / "server/federation.toml").read_text())
    assert list(read_members(kits / "server")) == ["lyon", "oslo"]
    command("provision", kits, "--sites", "rome", "--revoke", "oslo", "--renew")
    after = FederationFile.read(kits / "server")
    assert list(after.sites) == ["lyon", "rome"]
    assert after.sites["lyon"] == before["sites"]["lyon"]
    assert list(after.revoked_keys) == [*before["revoked-keys"], before["sites"]["oslo"]]


def test_a_sites_kit_opens(kits):
    kit = kits / "sites/lyon"
    assert ConnectionCheck(kit).address == "localhost:8443"
    assert read_partner_file(kit / "site.toml").name == "lyon"


def test_a_site_file_keeps_its_limits(stored):
    file = read_partner_file(stored / "partners/lyon/site.toml")
    limits = (file.methods, file.readouts, file.min_class_images)
    assert limits == (("ga", "fedq"), ("prototype",), 2)


def test_no_private_key_is_stored(stored, second):
    files = filter(lambda path: path.is_file(), stored.rglob("*"))
    assert [path for path in files if b"PRIVATE KEY" in path.read_bytes()] == []
