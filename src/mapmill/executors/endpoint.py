"""The ASGI app that workers pull from. It parses and authenticates; the desk and grants decide."""

import asyncio
import hashlib
import os
from collections.abc import Collection
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route

from mapmill.executors.bodies import blob_response, pour
from mapmill.executors.desk import Desk
from mapmill.executors.grants import Forbidden, Grant
from mapmill.spec import wire
from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged, StorageError
from mapmill.spec.failure import printable
from mapmill.spec.pull import LONG_POLL_S, PYTHON, Ask, AskToWrite, Join, Report, Welcome
from mapmill.spec.units import MB
from mapmill.spec.version import VERSION
from mapmill.storage.local import naming

_MAX_MESSAGE_BYTES = 64 * MB
_STATUS_OF = {Forbidden: 403, Damaged: 412, StorageError: 507, ClientDisconnect: 400}


def token_digest(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def _bearer(request: Request) -> str:
    return request.headers.get("Authorization", "").removeprefix("Bearer ")


def _unauthorized() -> HTTPException:
    return HTTPException(401, "the token is missing or wrong", {"WWW-Authenticate": "Bearer"})


async def _message(request: Request, kind: Any) -> Any:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_MESSAGE_BYTES:
            raise HTTPException(413, "the message is too large")
    try:
        return wire.decode(bytes(body), kind)
    except ValueError as error:
        raise HTTPException(400, printable(f"the message is not understood: {error}")) from None


def _json(message: object) -> Response:
    return Response(wire.encode(message), media_type="application/json")


def _refusal(request: Request, error: Exception) -> Response:
    status = next(status for kind, status in _STATUS_OF.items() if isinstance(error, kind))
    return PlainTextResponse(printable(str(error)), status)


class Endpoint:
    def __init__(self, desk: Desk, digests: Collection[str], welcome: Welcome, bundle: str) -> None:
        self._desk, self._digests, self._welcome, self._bundle = desk, digests, welcome, bundle
        routes = [
            Route("/v1/join", self._join, methods=["POST"]),
            Route("/v1/job", self._job),
            Route("/v1/report", self._report, methods=["POST"]),
            Route("/v1/urls", self._urls, methods=["POST"]),
            Route("/v1/data/{ticket}/{number:int}", self._data, methods=["GET", "PUT"]),
        ]
        handlers: dict[Any, Any] = dict.fromkeys(_STATUS_OF, _refusal)
        self.app = Starlette(routes=routes, exception_handlers={**handlers, 404: self._unknown})

    def _has_token(self, request: Request) -> bool:
        # Digests are compared, so the time that it takes says nothing about the token.
        return token_digest(_bearer(request)) in self._digests

    def _require_token(self, request: Request) -> None:
        if not self._has_token(request):
            raise _unauthorized()

    async def _unknown(self, request: Request, error: Exception) -> Response:
        known = self._has_token(request)
        return PlainTextResponse(
            "not found" if known else _unauthorized().detail, 404 if known else 401
        )

    def _grant(self, ticket: str) -> Grant:
        if (grant := self._desk.by_ticket.get(ticket)) is None:
            raise _unauthorized()
        return grant

    async def _join(self, request: Request) -> Response:
        self._require_token(request)
        join = await _message(request, Join)
        for what, theirs, ours in (
            ("Mapmill", join.mapmill, VERSION),
            ("Python", join.python, PYTHON),
        ):
            if theirs != ours:
                message = f"this worker has {what} {theirs}, and needs the coordinator's {ours}"
                raise HTTPException(409, printable(message))
        self._desk.slots_by_worker[join.worker] = join.slots
        return _json(self._welcome)

    async def _job(self, request: Request) -> Response:
        self._require_token(request)
        if not os.path.exists(self._bundle):
            raise HTTPException(410, "the run is over")
        return FileResponse(self._bundle)

    async def _report(self, request: Request) -> Response:
        self._require_token(request)
        report = await _message(request, Report)
        answer = self._desk.hear(report)
        if not answer.done():
            hung_up = asyncio.ensure_future(request.receive())
            either: list[asyncio.Future[Any]] = [asyncio.wrap_future(answer), hung_up]
            await asyncio.wait(either, timeout=LONG_POLL_S, return_when=asyncio.FIRST_COMPLETED)
            hung_up.cancel()
            self._desk.withdraw(report.slot, answer)
        return _json(answer.result())

    async def _urls(self, request: Request) -> Response:
        grant = self._grant(_bearer(request))
        ask = await _message(request, Ask)
        if grant.may_wait(ask):
            return _json(await run_in_threadpool(grant.answer, ask))
        return _json(grant.answer(ask))

    async def _data(self, request: Request) -> Response:
        grant, number = self._grant(request.path_params["ticket"]), request.path_params["number"]
        target = grant.targets[number] if number < len(grant.targets) else None
        if request.method == "GET" and isinstance(target, Blob):
            return blob_response(request, grant.store, target)
        if request.method == "PUT" and isinstance(target, AskToWrite):
            return await _write(request, grant, target)
        raise Forbidden("this URL is not for that")


async def _write(request: Request, grant: Grant, ask: AskToWrite) -> Response:
    """Parts are written at their offset, so a repeated request changes nothing."""
    with naming("write", ask.location):
        with grant.lock:
            grant.require_open(ask.location)
            os.makedirs(grant.task.folder, exist_ok=True)
            descriptor = os.open(ask.location, os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb") as file:
            if ask.offset > os.fstat(descriptor).st_size:
                raise Forbidden("parts must come in order")
            file.seek(ask.offset)

            def write(piece: bytes) -> None:
                grant.require_open(ask.location)
                file.write(piece)

            await pour(request, write)
    return Response()
