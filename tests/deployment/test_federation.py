"""The quick core: one real federation over TLS, with each party in its own network namespace."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from flwr.common.constant import FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE
from flwr.proto.control_pb2 import RegisterNodeRequest
from flwr.proto.message_pb2 import PushObjectRequest
from flwr.supercore.primitives.asymmetric import public_key_to_bytes
from flwr.superlink.routers.fleet.router import router

from fedsight.deployment import credentials
from fedsight.deployment.control import ControlFile
from fedsight.deployment.proxy import OPEN_ROUTES
from tests.deployment.consortium import SITES, Consortium, assert_ends, stop
from tests.deployment.network import SERVER_ADDRESS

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
    """Post a request from Lyon, and return each path's status and who answered."""

    def call(request, *paths, port=8443):
        (tmp_path / "body").write_bytes(request.SerializeToString())
        visitor = consortium.start(
            consortium.network.site("lyon"),
            *(sys.executable, Path(__file__).with_name("visitor.py"), SERVER_ADDRESS, port),
            *(consortium.kit("lyon") / "ca.crt", tmp_path / "body", *paths),
        )
        assert_ends(visitor, 0)
        return json.loads(visitor.output)

    return call


def test_the_proxy_knows_every_route_of_flowers_fleet_api():
    routes = {route.path.removeprefix("/v1/fleet/") for route in router.routes}
    assert routes == {*OPEN_ROUTES, "register-node", "unregister-node"}


def test_a_site_can_neither_submit_a_run_nor_register_a_node(consortium, post):
    request = RegisterNodeRequest(
        public_key=public_key_to_bytes(credentials.new_key().public_key())
    )
    assert post(request, *CLOSED) == {path: [403, "nginx"] for path in CLOSED}
    own_port = ControlFile.read(consortium.server_kit).port
    assert post(request, CLOSED[0], port=own_port) == {CLOSED[0]: [None, "nobody"]}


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


def test_a_run_gives_the_simulations_model_to_every_site(consortium, ga):
    assert_ends(consortium.submit(ga), 0, "Round 2/2", f"Run folder: {ga['out']}")
    consortium.assert_same_as_simulated(ga)
    for name in SITES:
        (copy,) = consortium.kit(name).glob("models/*/model.safetensors")
        assert copy.read_bytes() == (ga["out"] / "model.safetensors").read_bytes()
        consortium.sites[name].wait_for_text(f"The finished model is in {copy.parent}")
        assert "INFO" not in consortium.sites[name].output
        assert "Sent successfully" in (consortium.kit(name) / "flower.log").read_text()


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
