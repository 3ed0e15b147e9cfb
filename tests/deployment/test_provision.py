"""`fedsight provision`, and what the other commands refuse before they start Flower."""

import errno
import os
import re
import shutil
import socket
import ssl
import subprocess
from contextlib import suppress

import pytest
from cryptography.hazmat.primitives.asymmetric import ed25519
from flwr.supercore.primitives.asymmetric import public_key_to_bytes

from fedsight.cli import main
from fedsight.config import key_of
from fedsight.config.site_file import SiteFile, read_partner_file
from fedsight.deployment import credentials, proxy
from fedsight.deployment.changes import host_name
from fedsight.deployment.kits import ServerAddress, read_members
from tests.deployment.consortium import edit
from tests.support.requirements import skip_unless


@pytest.fixture
def fedsight(capsys, tmp_path, monkeypatch):
    """Run a command line in a new folder, and return its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        status = main(line.split(" "))
        return status, "".join(capsys.readouterr())

    return call


@pytest.fixture
def kits(fedsight, tmp_path):
    assert fedsight("provision kits --host fl.example.org --sites lyon,server,Zürich")[0] == 0
    return tmp_path / "kits"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def key_of_site(kit):
    return credentials.read_private_key(kit / "site.key").public_key()


def shake_hands(kits, host):
    """Have OpenSSL check the server's certificate by a site's authority, without a socket."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(kits / "server/server.pem")
    client = ssl.create_default_context(cafile=kits / "sites/lyon/ca.crt")
    client.verify_flags |= ssl.VERIFY_X509_STRICT  # The default from Python 3.13.
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    site = client.wrap_bio(down, up, server_hostname=host)
    for end in (site, server.wrap_bio(up, down, server_side=True)):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    site.do_handshake()
    return site.getpeercert()


def test_every_secret_is_in_one_kit_and_private(kits):
    files = contents(kits)
    secrets = {path: data for path, data in files.items() if b"PRIVATE KEY" in data}
    expected = ["server/ca.key", "server/server.pem"]
    expected += [f"sites/{name}/site.key" for name in ("Zürich", "lyon", "server")]
    assert sorted(secrets) == [kits / name for name in expected]
    assert len(set(secrets.values())) == len(secrets)
    assert {path.stat().st_mode & 0o777 for path in secrets} == {0o600}
    assert {path.parent.stat().st_mode & 0o777 for path in secrets} == {0o700}
    assert all(b"format-version = 1" in files[path] for path in kits.rglob("*.toml"))


def test_each_name_is_bound_to_its_key_as_flower_writes_it(kits):
    expected = {kit.name: public_key_to_bytes(key_of_site(kit)) for kit in kits.glob("sites/*")}
    assert read_members(kits / "server") == expected


def test_the_site_file_shows_every_key_with_a_valid_value(kits):
    path = kits / "sites/Zürich/site.toml"
    file, text = read_partner_file(path), path.read_text()
    assert (file.name, file.data) == ("Zürich", path.with_name("images"))
    shown = dict(re.findall(r"^(?:# )?([a-z-]+) = (.*)", text, re.M))
    assert shown.keys() == set(map(key_of, SiteFile.model_fields))
    for group in (
        "evaluation-only device encoder methods readouts min-class-images",
        "encoder arguments mean std pooling models approve-runs secure-aggregation",
        "rename-classes drop-classes",
        "factory weights image-size epsilon delta epsilon-budget",
    ):
        path.write_text(text + "".join(f"{key} = {shown[key]}\n" for key in group.split()))
        assert set(map(key_of, read_partner_file(path).model_fields_set)) > set(group.split())


@pytest.mark.parametrize("host", ["10.0.0.5", "fd00::5", "other.example.org"])
def test_the_certificate_follows_the_host_and_sites_keep_their_files(fedsight, kits, host):
    shake_hands(kits, "fl.example.org")
    before = contents(kits / "sites")
    status, output = fedsight(f"provision kits --host {host} --port 443")
    assert (status, f'host = "{host}" and port = 443' in output) == (0, True)
    shake_hands(kits, host)
    assert fedsight("provision kits --renew")[0] == 0
    shake_hands(kits, "fl.example.org")  # For the sites that have yet to move.
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        shake_hands(kits, "never.example.org")
    changed = {path.name for path, data in contents(kits / "sites").items() if data != before[path]}
    assert changed == {"server.toml"}
    assert ServerAddress.read(kits / "sites/lyon") == ServerAddress(host=host, port=443)


def test_a_renewal_changes_only_the_certificate_and_a_repeat_nothing(fedsight, kits):
    before, serial = contents(kits), shake_hands(kits, "fl.example.org")["serialNumber"]
    status, output = fedsight("provision kits --host fl.example.org --sites lyon,server")
    assert (status, output.count("a member already")) == (0, 2)
    assert contents(kits) == before
    assert "with a certificate until" in fedsight("provision kits --renew")[1]
    assert [path.name for path, data in contents(kits).items() if data != before[path]] == [
        "server.pem"
    ]
    assert shake_hands(kits, "fl.example.org")["serialNumber"] != serial


def test_a_site_can_bring_its_own_key(fedsight, kits, tmp_path):
    skip_unless(shutil.which("ssh-keygen"), "needs ssh-keygen")
    for name in ("rome", "lyon"):
        (home := tmp_path / name).mkdir()
        subprocess.run(credentials.KEYGEN, shell=True, cwd=home, check=True, capture_output=True)
        status, output = fedsight(f"provision kits --public-key {name}={name}/site.key.pub")
        theirs = subprocess.check_output(["ssh-keygen", "-lf", home / "site.key.pub"], text=True)
        assert (status, theirs.split()[1] in output) == (0, True)
        assert read_members(kits / "server")[name] == public_key_to_bytes(key_of_site(home))
        assert not any(b"PRIVATE KEY" in data for data in contents(kits / "sites" / name).values())
        assert "has no site.key" in fedsight(f"join kits/sites/{name}")[1]


def test_a_revoked_key_never_returns_but_its_site_can(fedsight, kits, tmp_path):
    kit = kits / "sites/lyon"
    old = credentials.public_line(key_of_site(kit))
    (tmp_path / "old.pub").write_text(old)
    (kit / "site.toml").write_text("edited")
    assert fedsight("provision kits --revoke lyon")[0] == 0
    assert "lyon" not in read_members(kits / "server")
    assert "was revoked" in fedsight("provision kits --public-key lyon=old.pub")[1]
    assert fedsight("provision kits --sites lyon")[0] == 0
    assert credentials.public_line(key_of_site(kit)) != old
    assert read_members(kits / "server")["lyon"] == public_key_to_bytes(key_of_site(kit))
    assert (kit / "site.toml").read_text() == "edited"


def test_the_servers_kit_can_be_named_in_place_and_alone(fedsight, kits, tmp_path):
    shutil.rmtree(kits / "sites")
    assert fedsight("provision kits/server --sites मुंबई")[0] == 0
    assert (kits / "sites/मुंबई/site.key").exists()

    alone = shutil.copytree(kits / "server", tmp_path / "kit")
    (tmp_path / "new.pub").write_text(
        credentials.public_line((new := credentials.new_key()).public_key())
    )
    status, output = fedsight("provision kit --revoke lyon --renew --public-key server=new.pub")
    assert (status, f"No server is running from {alone}" in output) == (0, True)
    assert read_members(alone).keys() == {"server", "Zürich", "मुंबई"}
    assert read_members(alone)["server"] == public_key_to_bytes(new.public_key())
    for addition in ("--sites rome", "--revoke Zürich --sites Zürich"):
        assert "needs a kit of its own" in fedsight(f"provision kit {addition}")[1]
    assert not [path for path in alone.iterdir() if path.is_dir()]


def test_a_damaged_certificate_does_not_hide_a_revocation(fedsight, kits):
    (kits / "server/server.pem").write_text("")
    status, output = fedsight("provision kits --revoke lyon")
    assert (status, "revoked" in output, "--renew" in output) == (0, True, True)


def test_a_damaged_key_is_listed_and_can_be_replaced(fedsight, kits):
    line = credentials.public_line(key_of_site(kits / "sites/lyon"))
    edit(kits / "server/federation.toml", line, "cut")
    assert "a damaged key" in fedsight("provision kits")[1]
    assert fedsight("provision kits --revoke lyon --sites lyon")[0] == 0
    assert "lyon" in read_members(kits / "server")


@pytest.mark.parametrize("failing_write", range(1, 18))
def test_a_command_cut_short_by_a_full_disk_can_be_repeated(fedsight, tmp_path, failing_write):
    line, writes = "provision kits --host a --sites lyon,oslo", iter(range(1, 100))

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        status, output = fedsight(line)
    assert (status, "No space left" in output) == (1, True)
    assert fedsight(line)[0] == 0
    sites = list((tmp_path / "kits/sites").iterdir())
    assert [len(list(kit.iterdir())) for kit in sites] == [5, 5]
    expected = {kit.name: public_key_to_bytes(key_of_site(kit)) for kit in sites}
    assert read_members(tmp_path / "kits/server") == expected
    shake_hands(tmp_path / "kits", "a")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("provision new --sites a,b", "Make one with --host and --sites"),
        ("provision new --host h --sites a,A", "differ only by case"),
        ("provision new --host h --sites a,a", "twice"),
        ("provision new --host h --sites a,,b", "cannot be a site's name"),
        ("provision new --host h --sites a --port 0", "from 1 to 65535"),
        ("provision new --host h:8443 --sites a", "its port with --port"),
        ("provision new --host https://h --sites a", "--host cannot be"),
        ("provision new --host 0.0.0.0 --sites a", "--host cannot be"),
        ("provision new --host 10.0.0.256 --sites a", "--host cannot be"),
        ("provision . --host h --sites a", "holds files that are not a federation"),
        ("provision ed.pub/new --host h --sites a", "Cannot write"),
        ("provision kits --sites ../a", "cannot be a site's name"),
        ("provision kits --sites rome,LYON", "differ only by case"),
        ("provision kits --sites rome,taken", "is no kit of this federation"),
        ("provision kits --sites rome --revoke lyons", 'Did you mean "lyon"'),
        ("provision kits --public-key lyon.pub", "Write it as"),
        ("provision kits --public-key rome=none.pub", "Check the path"),
        ("provision kits --public-key rome=lyon.pub", "have the same key"),
        ("provision kits --public-key rome=ed.pub", "not an ECDSA public key"),
        ("provision kits --public-key rome=kits/sites/lyon/site.key", "is a private key"),
        ("serve kits", "has no federation.toml"),
        ("serve kits/server --listen everywhere", "Write it as"),
        ("submit kits/sites/lyon", "has no federation.toml"),
        ("submit kits/server --data photos", "is for simulations"),
        ("join kits/server", "has no server.toml"),
        ("join kits/sites/lyon", "Set data in site.toml"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(fedsight, kits, tmp_path, line, message):
    (kits / "sites/taken").mkdir()
    (tmp_path / "lyon.pub").write_text(credentials.public_line(key_of_site(kits / "sites/lyon")))
    other_kind = ed25519.Ed25519PrivateKey.generate().public_key()
    (tmp_path / "ed.pub").write_text(credentials.public_line(other_kind))
    before = contents(tmp_path)
    status, output = fedsight(line)
    assert status == 2
    assert message in output
    assert contents(tmp_path) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("line", "file", "text", "message"),
    [
        ("serve kits/server", "server/federation.toml", "host = ", "is damaged"),
        ("serve kits/server", "server/federation.toml", "format-version = 2", "a newer fedsight"),
        ("serve kits/server", "server/server.pem", "", "--renew"),
        ("provision kits --renew", "server/ca.key", "", "Restore it"),
        ("join kits/sites/lyon", "sites/lyon/ca.crt", "", "Restore it"),
        ("join kits/sites/lyon", "sites/lyon/site.key", "", "not an ECDSA private key"),
    ],
)
def test_a_damaged_kit_is_named(fedsight, kits, line, file, text, message):
    (kits / file).write_text(text)
    status, output = fedsight(line)
    assert (status, message in output, file in output) == (2, True, True)


def test_another_user_cannot_write_a_list_that_the_server_could_not_read(
    fedsight, kits, monkeypatch
):
    monkeypatch.setattr(os, "geteuid", lambda: kits.stat().st_uid + 1)
    assert "belongs to another user" in fedsight("provision kits --revoke lyon")[1]


def test_the_server_names_a_missing_nginx_and_a_port_in_use(fedsight, kits, monkeypatch):
    monkeypatch.setattr(proxy.shutil, "which", lambda *_, **__: None)
    assert "apt install nginx" in fedsight("serve kits/server")[1]
    monkeypatch.setattr(proxy, "find_nginx", lambda: "nginx")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, output = fedsight(f"serve kits/server --listen 127.0.0.1:{port}")
    assert (status, f"Cannot listen on port {port}" in output) == (2, True)


def test_hosts_are_written_as_a_certificate_has_them():
    hosts = ["FL.Example.org.", "münchen.example", "[FD00:0::5]"]
    assert list(map(host_name, hosts)) == ["fl.example.org", "xn--mnchen-3ya.example", "fd00::5"]
