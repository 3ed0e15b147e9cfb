"""A proxy on a site's loopback that loses single answers, after the server has acted on them.

    python lossy_proxy.py PORT SERVER_IDENTITY AUTHORITY FAULT

It is given the test server's own key, as it must see the requests to choose among them.
"""

import ssl
import sys
import threading
import time
from contextlib import closing, suppress
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

struck, lock = set(), threading.Lock()


def strikes(route, request, answer):
    """Choose the first answer of each route, and that of each message and of its last part."""
    if fault == "block":  # As a firewall does that dislikes some content.
        return route == "pull-object"
    if not answer:
        return False
    if fault == "delay":  # Each of these costs the site's 30 seconds of patience.
        mark = route if route in ("pull-messages", "push-object") else None
    elif route == "push-object":
        mark = request if b"Message" in request else route
    else:
        mark = {"pull-messages": answer, "push-messages": request}.get(route, route)
    with lock:
        is_new = mark is not None and mark not in struck
        struck.add(mark)
    return is_new


class Tunnel(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_CONNECT(self):
        self.target = self.path
        self.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
        self.request = inner.wrap_socket(self.request, server_side=True)
        self.setup()
        self.close_connection = False

    def do_POST(self):
        request = self.rfile.read(int(self.headers["content-length"]))
        with closing(HTTPSConnection(self.target, context=outer)) as server:
            server.request("POST", self.path, request, dict(self.headers))
            response = server.getresponse()
            answer = response.read()
        headers = "".join(f"{name}: {value}\r\n" for name, value in response.getheaders())
        whole = f"HTTP/1.1 {response.status} -\r\n{headers}\r\n".encode() + answer
        if strikes(route := self.path.rpartition("/")[2], request, answer):
            print(fault, route, flush=True)
            self.close_connection = True
            time.sleep(40 if fault == "delay" else 0)
            whole = {"delay": whole, "cut": whole[: -1 - len(answer) // 2]}.get(fault, b"")
        self.wfile.write(whole)

    def handle(self):
        with suppress(OSError):
            super().handle()
        self.request.close()


if __name__ == "__main__":
    port, identity, authority, fault = sys.argv[1:]
    inner = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    inner.load_cert_chain(identity)
    outer = ssl.create_default_context(cafile=authority)
    with ThreadingHTTPServer(("127.0.0.1", int(port)), Tunnel) as proxy:
        print("Listening", flush=True)
        proxy.serve_forever()
