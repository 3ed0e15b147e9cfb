"""Which step of a connection failed. Each server and proxy here is a socket of the test's own."""

import os
import socket
import threading
from contextlib import ExitStack, suppress

import pytest

from fedsight.cli import main
from fedsight.core.errors import InputError
from fedsight.deployment.connection_check import Cause, ConnectionCheck
from fedsight.runtime.environment import LOOPBACK


@pytest.fixture(autouse=True)
def no_proxy_yet(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def port():
    """Return a port that gives these answers in turn. With none, it refuses connections."""

    def answer(listener, answers):
        with suppress(OSError), listener.accept()[0] as connection:
            for text in answers:
                connection.recv(2**16)
                connection.sendall(f"HTTP/1.1 {text}\r\n\r\n".encode())

    def bind(*answers):
        listener = stack.enter_context(socket.socket())
        listener.bind((LOOPBACK, 0))
        if answers:
            listener.listen()
            threading.Thread(target=answer, args=[listener, answers], daemon=True).start()
        return listener.getsockname()[1]

    with ExitStack() as stack:
        yield bind


@pytest.fixture
def check(tmp_path):
    def make(port, host=LOOPBACK):
        address = ["--host", host, "--port", str(port)]
        assert main(["provision", str(tmp_path / "kits"), *address, "--sites", "lyon"]) == 0
        return ConnectionCheck(tmp_path / "kits/sites/lyon")

    return make


def test_an_unknown_name_is_named(check, monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    problem = check(8443, "fl.invalid").find_problem()
    assert problem.cause == Cause.NAME
    assert 'the name "fl.invalid" cannot be looked up' in problem.message


@pytest.mark.parametrize(
    ("answers", "cause", "text"),
    [
        ((), Cause.PORT, "takes no connection"),
        (("400 Bad Request",), Cause.HANDSHAKE, "the TLS handshake failed"),
    ],
)
def test_a_closed_port_is_told_from_one_without_tls(check, port, answers, cause, text):
    problem = check(port(*answers)).find_problem()
    assert problem.cause == cause
    assert text in problem.message


@pytest.mark.parametrize(
    ("answers", "cause", "text"),
    [
        ((), Cause.PROXY, "does not answer as a proxy"),
        (("407 Proxy Authentication Required",), Cause.PROXY, "wants a valid user name"),
        (("403 Forbidden",), Cause.PROXY, "to allow CONNECT to"),
        (("502 Bad Gateway",), Cause.PROXY, "cannot reach it"),
        (("200 OK", "400 Bad Request"), Cause.HANDSHAKE, "the TLS handshake failed"),
    ],
)
def test_a_proxys_failure_is_named_without_its_password(
    check, port, monkeypatch, answers, cause, text
):
    monkeypatch.setenv("HTTPS_PROXY", f"http://lyon:hunter2@{LOOPBACK}:{port(*answers)}")
    problem = check(port()).find_problem()
    assert problem.cause == cause
    assert text in problem.message
    assert "hunter2" not in problem.message


def test_a_proxy_that_is_bypassed_gets_no_blame(check, port, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://{LOOPBACK}:{port()}")
    monkeypatch.setenv("NO_PROXY", LOOPBACK)
    assert check(port()).find_problem().cause == Cause.PORT


@pytest.mark.parametrize("proxy", ["ftp://lyon:hunter2@proxy", "http://lyon:hunter2#1@proxy:3128"])
def test_a_proxy_that_cannot_be_used_is_refused(check, port, monkeypatch, proxy):
    monkeypatch.setenv("HTTPS_PROXY", proxy)
    with pytest.raises(InputError, match="Set HTTPS_PROXY to") as raised:
        check(port())
    assert "hunter2" not in str(raised.value)
