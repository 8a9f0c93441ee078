"""Move a body between a connection and a file, past ASGI's queues, which copy it four times."""

import asyncio
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import StorageError
from mapmill.spec.units import KB, MB
from mapmill.storage.base import Store, read_chunks

_CONNECTION = "mapmill.connection"
_SMALL_BYTES = 64 * KB


class _Buffer(threading.local):
    def __init__(self) -> None:
        self.view = memoryview(bytearray(512 * KB))


_buffer = _Buffer()


class Connection(HttpToolsProtocol, asyncio.BufferedProtocol):
    # Says whether it has dealt with a piece of the request's body.
    sink: Callable[[bytes], bool] | None = None

    def get_buffer(self, sizehint: int) -> memoryview:
        return _buffer.view

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(_buffer.view[:nbytes])  # type: ignore[arg-type]

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"][_CONNECTION], self.sink = self, None

    def on_body(self, body: bytes) -> None:
        if not (self.sink and self.sink(body)):
            super().on_body(body)


async def pour(request: Request, write: Callable[[bytes], object]) -> None:
    """Give the request's body to `write`, piece by piece, and raise what that raises."""
    connection, errors = request.scope["state"][_CONNECTION], list[Exception]()

    def sink(piece: bytes) -> bool:
        try:
            write(piece)
        except Exception as error:
            errors.append(error)
            connection.sink = None
        return not errors

    try:
        async for piece in request.stream():
            if errors:
                raise errors[0]
            write(piece)
            # The queue is empty at this moment, so nothing can overtake what was in it.
            connection.sink = sink
    finally:
        connection.sink = None


class _FileRange(Response):
    def __init__(
        self, store: Store, blob: Blob, span: range, status: int, headers: Mapping[str, str]
    ) -> None:
        super().__init__(None, status, headers)
        self._store, self._blob, self._span = store, blob, span

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, span = scope["state"][_CONNECTION], self._span
        cycle = connection.cycle
        await send(
            {"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers}
        )
        with suppress(OSError, RuntimeError, StorageError):
            with open(self._blob.location, "rb", buffering=0) as file:
                cycle.expected_content_length -= await connection.loop.sendfile(
                    connection.transport, file, span.start, len(span) - 1
                )
            # Reading the last byte shows that the file has stayed as it was.
            last = self._store.read(self._blob, span.stop - 1, span.stop)
            await send({"type": "http.response.body", "body": last})
            return
        cycle.disconnected = True
        connection.transport.abort()


def blob_response(
    request: Request, store: Store, blob: Blob, headers: Mapping[str, str] = {}
) -> Response:
    """The blob, or the one range of it that the request names. Raises Damaged if it has changed."""
    span, status = range(blob.size), 200
    if asked := request.headers.get("Range"):
        found = re.fullmatch(r"bytes=(\d{1,18})-(\d{1,18})?", asked)
        span = span[int(found[1]) : int(found[2] or blob.size) + 1] if found else range(0)
        if not span:
            raise HTTPException(416, "name one range within the file")
        status = 206
        headers = {**headers, "Content-Range": f"bytes {span.start}-{span.stop - 1}/{blob.size}"}
    headers = {**headers, "Content-Length": str(len(span))}
    if not is_s3(blob.location):
        if len(span) <= _SMALL_BYTES:
            return Response(store.read(blob, span.start, span.stop), status, headers)
        store.read(blob, 0, 0)
        if request.scope["state"][_CONNECTION].scheme == "http":
            return _FileRange(store, blob, span, status, headers)
    return StreamingResponse(read_chunks(store, blob, span.start, span.stop, MB), status, headers)
