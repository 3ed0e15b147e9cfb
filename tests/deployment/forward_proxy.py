"""A hospital's outbound proxy, which lets CONNECT through to one port of its own machine.

python forward_proxy.py HOST PORT ALLOWED_PORT
"""

import asyncio
import sys
from contextlib import closing, suppress


async def copy(reader, writer):
    with closing(writer), suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()


async def serve(host, port, allowed_port):
    async def tunnel(reader, writer):
        with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
            request = await reader.readuntil(b"\r\n\r\n")
            if not request.startswith(f"CONNECT {host}:{allowed_port} ".encode()):
                writer.write(b"HTTP/1.1 403 Forbidden\r\n\r\n")
                return
            far_reader, far_writer = await asyncio.open_connection(host, allowed_port)
            writer.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    await (await asyncio.start_server(tunnel, host, port)).serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[1:]))
