"""The stored files name their own folder by a placeholder, so that they hold no machine's path."""

import hashlib
import json
import struct

from safetensors.numpy import load

PLACEHOLDER = "/STORED"


def relocate(folder, old, new):
    """Replace a path in each text file, and in the header of each safetensors file."""
    old, new = (json.dumps(str(path))[1:-1].encode() for path in (old, new))
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        content = path.read_bytes()
        if old not in content:
            continue
        if path.suffix == ".safetensors":
            end = 8 + struct.unpack("<Q", content[:8])[0]
            header = content[8:end].replace(old, new)
            if "sha256" in (stated := json.loads(content[8:end])["__metadata__"]):
                arrays, moved = load(content), json.loads(header)["__metadata__"]
                assert stated["sha256"] == _checksum(stated["progress"], arrays)
                sums = (stated["sha256"], _checksum(moved["progress"], arrays))
                header = header.replace(*map(str.encode, sums))
            header += b" " * (-len(header) % 8)
            path.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
        else:
            content.decode()  # Any other binary file would be spoilt.
            path.write_bytes(content.replace(old, new))


def _checksum(progress, arrays):
    """That of a checkpoint of version 2, which covers the paths among its settings."""
    digest = hashlib.sha256(progress.encode())
    for key, array in sorted(arrays.items()):
        digest.update(f"{key} {array.dtype} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()
