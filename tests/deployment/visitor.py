"""Posts to the test's own server from one of its machines, with each path exactly as written.

python visitor.py HOST PORT CA_FILE BODY_FILE PATH...
"""

import http.client
import json
import ssl
import sys
from pathlib import Path


def post(host, port, authority, body, path):
    context = ssl.create_default_context(cafile=authority)
    connection = http.client.HTTPSConnection(host, int(port), context=context, timeout=60)
    try:
        connection.request("POST", path, body, {"content-type": "application/protobuf"})
    except ConnectionRefusedError:
        return [None, "nobody"]
    response = connection.getresponse()
    return [response.status, "nginx" if b"nginx" in response.read() else "Flower"]


if __name__ == "__main__":
    host, port, authority, body_file, *paths = sys.argv[1:]
    body = Path(body_file).read_bytes()
    print(json.dumps({path: post(host, port, authority, body, path) for path in paths}))
