"""The stored files name their own folder by a placeholder, so that they hold no machine's path."""

import json
import struct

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
            header += b" " * (-len(header) % 8)
            path.write_bytes(struct.pack("<Q", len(header)) + header + content[end:])
        else:
            content.decode()  # Any other binary file would be spoilt.
            path.write_bytes(content.replace(old, new))
