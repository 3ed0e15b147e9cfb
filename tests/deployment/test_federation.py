"""The quick core: one real federation over TLS, with each party in its own network namespace."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
from flwr.proto.control_pb2 import ListNodesRequest, RegisterNodeRequest
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.routers.fleet.router import router

from fedsight.cli import main
from fedsight.config import protocol
from fedsight.deployment import credentials
from fedsight.deployment.proxy import OPEN_ROUTES
from fedsight.runtime.environment import GUARDS, LOOPBACK, LocalPort
from fedsight.runtime.flower_internals.workers import LOG_READY
from tests.deployment.consortium import SITES, Consortium, assert_ends, edit, stop
from tests.deployment.network import SERVER_ADDRESS
from tests.support.processes import result_in

pytestmark = pytest.mark.flower

CLOSED = [
    "/v1/control/start-run",
    "/v1/control/register-node",
    "/v1/runtime/acquire-task",
    "/v1/fleet/register-node",
    "/v1/fleet/unregister-node",
    "/v1/fleet/register%2Dnode",
    "/v1/fleet//register-node",
    "/v1/fleet/register-node?/v1/fleet/get-run",
    "/v1/fleet/../control/start-run",
    "/v1/fleet/get-run/../../control/start-run",
    "/v1/fleet/%2e%2e/control/start-run",
    "/v1/fleet/..%2Fcontrol%2Fstart-run",
    "/v1/fleet/%252e%252e/control/start-run",
    "/v1/fleet/get-run%3F/../../control/start-run",
    "//v1/control/start-run",
    "/docs",
]


@pytest.fixture(scope="module")
def consortium(tmp_path_factory, shapes, tiny_model):
    with Consortium(tmp_path_factory.mktemp("consortium"), shapes, tiny_model) as consortium:
        consortium.start_all()
        yield consortium


@pytest.fixture
def post(consortium, tmp_path):
    """Post a request from Lyon or to a `local` machine's kit, and return each answer."""

    def call(request, *paths, port=8443, local=None):
        machine, authority = consortium.network.site("lyon"), consortium.kit("lyon") / "ca.crt"
        if local:
            machine, authority = local[0], local[1] / ".flower/ca.crt"
        (tmp_path / "body").write_bytes(request.SerializeToString())
        visitor = consortium.start(
            machine,
            *(sys.executable, Path(__file__).with_name("visitor.py")),
            *(LOOPBACK if local else SERVER_ADDRESS, port, authority, tmp_path / "body", *paths),
        )
        assert_ends(visitor, 0)
        return json.loads(visitor.output)

    return call


def port_of(kit):
    return LocalPort(kit / ".flower").number


def test_the_proxy_knows_every_route_of_flowers_fleet_api():
    routes = {route.path.removeprefix("/v1/fleet/") for route in router.routes}
    assert routes == {*OPEN_ROUTES, "register-node", "unregister-node"}


def test_a_site_can_neither_submit_a_run_nor_register_a_node(consortium, post):
    request = RegisterNodeRequest(
        public_key=public_key_to_bytes(credentials.new_key().public_key())
    )
    assert post(request, *CLOSED) == {path: [403, "nginx"] for path in CLOSED}
    own_port = port_of(consortium.server_kit)
    assert post(request, CLOSED[0], port=own_port) == {CLOSED[0]: [None, "nobody"]}


def test_other_users_of_a_machine_can_neither_submit_a_run_nor_take_a_task(consortium, post):
    acquire = "/v1/runtime/acquire-task"
    task = AcquireTaskRequest(supported_task_types=["flwr-clientapp", "flwr-serverapp"])
    port = port_of(consortium.server_kit)
    at_server = {"port": port, "local": (consortium.network.server, consortium.server_kit)}
    paths = ["/v1/control/list-nodes", "/v1/control/start-run", "/v1/control/stop-run"]
    assert post(ListNodesRequest(), *paths, **at_server) == {p: [401, "Flower"] for p in paths}
    assert post(task, acquire, **at_server) == {acquire: [401, "Flower"]}

    port = port_of(consortium.kit("lyon"))
    at_site = {"port": port, "local": (consortium.network.site("lyon"), consortium.kit("lyon"))}
    assert post(task, acquire, **at_site) == {acquire: [401, "Flower"]}
    for kit in (consortium.server_kit, consortium.kit("lyon")):
        assert (kit / ".flower/secret").stat().st_mode & 0o077 == 0


def test_a_chunk_reaches_flower_which_wants_a_signature_but_no_larger_body_does(post):
    # The second is a control route as it is written, and the first once nginx has tidied it.
    paths = ["/v1/fleet/push-object", "/v1/control/start-run/../../fleet/push-object"]
    chunk = FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
    answers = post(PushObjectRequest(object_content=bytes(chunk + 100_000)), *paths)
    assert answers == {path: [401, "Flower"] for path in paths}
    answers = post(PushObjectRequest(object_content=bytes(2 * chunk)), paths[0])
    assert answers == {paths[0]: [413, "nginx"]}


def test_a_wrong_authority_and_an_unregistered_key_are_refused(consortium, tmp_path):
    def join_with(name, content):
        kit = shutil.copytree(consortium.kits / "sites/lyon", tmp_path / name)
        shutil.copy(consortium.kit("lyon") / "site.toml", kit)
        (kit / name).write_bytes(content)
        return consortium.start_site("lyon", kit)

    key = credentials.new_key()
    distrustful = join_with("ca.crt", credentials.new_authority().certificate_pem())
    stranger = join_with("site.key", credentials.private_bytes(key))
    assert_ends(distrustful, 2, f"is not signed by {tmp_path / 'ca.crt/ca.crt'}", "operator")
    fingerprint = credentials.fingerprint(credentials.public_line(key.public_key()))
    assert_ends(stranger, 2, "revoked, or never registered", fingerprint)


def test_the_doctor_tells_how_far_a_site_gets_and_names_no_host(consortium, tmp_path):
    def examine(kit, *expected):
        # The steps on a device are tested elsewhere, and would take most of the time.
        script = "from fedsight.deployment import diagnosis as d; d._check_device = lambda *_: 0\n"
        script += "from fedsight.cli import main; main()"
        site = consortium.network.site("lyon")
        doctor = consortium.start(site, sys.executable, "-c", script, "doctor", kit)
        assert_ends(doctor, 0)
        steps = re.findall(r"(?m)^(?:Connection|Certificate|Clock|Key) +(\w+)", doctor.output)
        assert tuple(steps) == expected, doctor.output
        assert SERVER_ADDRESS not in doctor.output
        assert str(kit) not in doctor.output

    examine(consortium.kit("lyon"), "ok", "ok", "ok", "ok")
    kit = shutil.copytree(consortium.kits / "sites/lyon", tmp_path / "kit")
    (kit / "site.key").write_bytes(credentials.private_bytes(credentials.new_key()))
    examine(kit, "ok", "ok", "ok", "FAILED")
    (kit / "ca.crt").write_bytes(credentials.new_authority().certificate_pem())
    examine(kit, "ok", "FAILED", "skipped", "skipped")
    assert consortium.is_healthy("lyon")


def test_the_servers_code_runs_under_flowers_worker_but_never_at_a_site(consortium, tmp_path):
    consortium.provision("--sites", "stock")
    consortium.server.wait_for_text("stock may join")
    kit, programs = consortium.kits / "sites/stock", Path(sys.executable).parent
    stock = consortium.start(
        consortium.network.site("stock"),
        *(programs / "flower-supernode", "--superlink", f"{SERVER_ADDRESS}:8443"),
        *("--root-certificates", kit / "ca.crt", "--auth-supernode-private-key", kit / "site.key"),
        **GUARDS,
        FLWR_HOME=str(tmp_path / "stock"),
        PATH=os.pathsep.join((str(programs), os.environ["PATH"])),
    )
    consortium.server.wait_for_text("4 of 4 sites are connected")
    (markers := tmp_path / "markers").mkdir()
    script = Path(__file__).with_name("foreign_app.py")
    operator = consortium.start(
        consortium.network.server, sys.executable, script, consortium.server_kit, markers
    )
    assert_ends(operator, 0)
    stop(stock)
    consortium.provision("--revoke", "stock")
    consortium.server.wait_for_text("stock is revoked")

    assert [path.name for path in markers.iterdir()] == ["stock"]
    assert operator.output.count("Reply: the server's code ran") == 1
    assert operator.output.count("Reply: it answers only a server that") == len(SITES)
    assert list((tmp_path / "stock").rglob("marking.py"))
    assert not [path for name in SITES for path in consortium.kit(name).rglob("marking.py")]


def test_a_run_is_seen_approved_masked_and_gives_the_simulations_model(consortium, ga):
    kit, lyon = consortium.kit("lyon"), consortium.sites["lyon"]
    edit(kit / "site.toml", "# approve-runs", "approve-runs")
    # Flower makes a dozen requests for each tensor, so the slow tests do the fine-tuning.
    ga |= {"out": ga["out"].with_name("skin-march"), "tune": "head", "base": "fedavg"}
    run = consortium.submit(ga)
    run.wait_for_text('Waiting for the administrator of "lyon"')
    worker = lyon.find("partner.worker")
    assert not [word for word in consortium.server.find("app.worker").cmdline() if "token" in word]

    second = consortium.submit(ga | {"out": ga["out"].with_name("second")})
    second.wait_for_text("Waiting for skin-march to end")
    assert_ends(
        consortium.operate("status"),
        0,
        *("Connected: lyon, oslo, pune.", "Running: skin-march", "It is at the first check."),
        *("the administrator's approval at lyon", "Waiting: second", "for skin-march to end"),
    )
    assert_ends(consortium.operate("cancel", "second"), 0, "second is cancelled")
    assert_ends(second, 1, "The run was cancelled")

    lyon.wait_for_text("the weights of a linear head, trained on its images, in 2 rounds")
    lyon.wait_for_text("the server sees only the totals")
    assert main(["approve", str(kit), re.search(r"(\w+) --decline", lyon.output)[1]]) == 0
    lyon.wait_for_text("Run skin-march, round 2 of 2: sent")
    assert_ends(run, 0, "Round 2/2", f"Run folder: {ga['out']}")
    consortium.assert_same_as_simulated(ga)
    assert result_in(ga["out"])["secure_aggregation"] is True
    for name in SITES:
        (copy,) = consortium.kit(name).glob("models/skin-march-*/model.safetensors")
        assert copy.read_bytes() == (ga["out"] / "model.safetensors").read_bytes()
        site = consortium.sites[name]
        site.wait_for_text(f"Run skin-march has ended. The finished model is in {copy.parent}")
        assert "Run skin-march starts. Method: ga" in site.output
        assert "INFO" not in site.output
        sent = map(json.loads, (consortium.kit(name) / "sent.jsonl").read_text().splitlines())
        records = {record for entry in sent for record in entry.get("records", ())}
        assert records & {protocol.MASKED, protocol.ARRAYS, protocol.SUMS} == {protocol.MASKED}
        assert "Sent successfully" in (consortium.kit(name) / "flower.log").read_text()
    log = (kit / "flower.log").read_text()
    assert LOG_READY not in log[log.index("skin-march") : log.index("skin-march has ended")]
    lyon.wait_until(lambda: not worker.is_running())  # The next run gets a fresh one.
    assert "skin-march has ended without" not in lyon.output


def test_everything_ends_with_its_command_and_the_health_checks_tell(consortium, ga):
    server, lyon = consortium.server, consortium.sites["lyon"]
    assert (consortium.is_healthy(), consortium.is_healthy("lyon")) == (True, True)
    assert stop(lyon) == 0
    assert not lyon.survivors()
    server.wait_for_text("lyon has gone: 2 of 3")

    server.descendants.update(server.process.children(recursive=True))
    assert any(process.name() == "nginx" for process in server.survivors())
    server.process.kill()
    server.wait_until(lambda: not server.survivors())
    consortium.sites["oslo"].wait_for_text("Lost contact")
    assert (consortium.is_healthy(), consortium.is_healthy("oslo")) == (False, False)
    assert_ends(consortium.submit(ga), 1, "No server is running", "fedsight serve")
