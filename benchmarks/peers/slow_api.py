"""Mapmill beside an HTTP server on loopback, which answers each request late with its path.

The first option is the delay in seconds, and the rest are those of `mr run`.
"""

import asyncio
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

from benchmarks.engines import MAPMILL


async def _answer(
    delay_s: float, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while True:
            path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
            await asyncio.sleep(delay_s)
            writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(path), path))
    writer.close()


async def main(job: str, folder: str, output: str, delay_s: str, *options: str) -> int:
    answer = partial(_answer, float(delay_s))
    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1024)
    api = f"api=http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
    command = MAPMILL.command(job, Path(folder), Path(output))
    process = await asyncio.create_subprocess_exec(*command, "--param", api, *options)
    return await process.wait()


if __name__ == "__main__":
    sys.exit(asyncio.run(main(*sys.argv[1:])))
