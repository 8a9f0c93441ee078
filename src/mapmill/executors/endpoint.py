"""The ASGI app that workers pull from. It parses and authenticates; the desk and grants decide."""

import asyncio
import hashlib
import os
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from mapmill.executors.bodies import blob_response, pour
from mapmill.executors.desk import TaskBroker
from mapmill.executors.grants import AttemptLease, Forbidden
from mapmill.executors.pool import FairSharePool
from mapmill.spec import wire
from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged, StorageError
from mapmill.spec.failure import printable
from mapmill.spec.formats import MAX_WORKERS
from mapmill.spec.pull import (
    LONG_POLL_S,
    PYTHON,
    Heartbeat,
    Join,
    JoinedPool,
    Name,
    UrlRequest,
    WriteRequest,
)
from mapmill.spec.units import MB
from mapmill.spec.version import VERSION
from mapmill.storage.local import os_errors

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


async def _held_open(request: Request, answer: Future[Any]) -> None:
    if not answer.done():
        hung_up = asyncio.ensure_future(request.receive())
        either: list[asyncio.Future[Any]] = [asyncio.wrap_future(answer), hung_up]
        await asyncio.wait(either, timeout=LONG_POLL_S, return_when=asyncio.FIRST_COMPLETED)
        hung_up.cancel()


class WorkerEndpoint:
    def __init__(self) -> None:
        # By the digest of a token, so the time that a look-up takes says nothing about it.
        # None stands for a run that is about to go on.
        self.brokers: dict[str, TaskBroker | None] = {}
        self.pools: dict[str, FairSharePool] = {}
        self.tickets: dict[str, AttemptLease] = {}
        routes = [
            Route("/v1/join", self._join, methods=["POST"]),
            Route("/v1/offer", self._offer, methods=["POST"]),
            Route("/v1/job/{number:int}", self._job),
            Route("/v1/report", self._report, methods=["POST"]),
            Route("/v1/urls", self._urls, methods=["POST"]),
            Route("/v1/data/{ticket}/{number:int}", self._data, methods=["GET", "PUT"]),
        ]
        handlers: dict[Any, Any] = dict.fromkeys(_STATUS_OF, _refusal)
        self.app = Starlette(routes=routes, exception_handlers={**handlers, 404: self._unknown})

    def _broker(self, request: Request) -> TaskBroker:
        if (broker := self.brokers.get(token_digest(_bearer(request)), False)) is None:
            raise HTTPException(503, "the run is not ready")
        if not isinstance(broker, TaskBroker):
            raise _unauthorized()
        return broker

    async def _unknown(self, request: Request, error: Exception) -> Response:
        known = token_digest(_bearer(request)) in self.brokers
        return PlainTextResponse(
            "not found" if known else _unauthorized().detail, 404 if known else 401
        )

    def _lease(self, ticket: str) -> AttemptLease:
        if (lease := self.tickets.get(ticket)) is None:
            raise _unauthorized()
        return lease

    async def _join(self, request: Request) -> Response:
        broker = None if token_digest(_bearer(request)) in self.pools else self._broker(request)
        join = await _message(request, Join)
        for what, theirs, ours in (
            ("Mapmill", join.mapmill, VERSION),
            ("Python", join.python, PYTHON),
        ):
            if theirs != ours:
                message = f"this worker has {what} {theirs}, and needs the coordinator's {ours}"
                raise HTTPException(409, printable(message))
        if broker is None:
            return _json(JoinedPool())
        if len(broker.slots_by_worker) < MAX_WORKERS:
            broker.slots_by_worker[join.worker] = join.slots
        return _json(broker.welcome)

    async def _offer(self, request: Request) -> Response:
        if (pool := self.pools.get(token_digest(_bearer(request)))) is None:
            raise _unauthorized()
        answer = pool.offer(slot := await _message(request, Name))
        await _held_open(request, answer)
        pool.withdraw(slot, answer)
        return _json(answer.result())

    async def _job(self, request: Request) -> Response:
        broker, number = self._broker(request), request.path_params["number"]
        with suppress(Damaged, IndexError):
            return blob_response(request, broker.store, broker.parcels[number])
        raise HTTPException(410, "the run is over")

    async def _report(self, request: Request) -> Response:
        broker = self._broker(request)
        answer = broker.hear(report := await _message(request, Heartbeat))
        await _held_open(request, answer)
        broker.withdraw(report.slot, answer)
        return _json(answer.result())

    async def _urls(self, request: Request) -> Response:
        lease = self._lease(_bearer(request))
        ask = await _message(request, UrlRequest)
        if lease.may_wait(ask):
            return _json(await run_in_threadpool(lease.answer, ask))
        return _json(lease.answer(ask))

    async def _data(self, request: Request) -> Response:
        lease, number = self._lease(request.path_params["ticket"]), request.path_params["number"]
        target = lease.targets[number] if number < len(lease.targets) else None
        if request.method == "GET" and isinstance(target, Blob):
            return blob_response(request, lease.store, target)
        if request.method == "PUT" and isinstance(target, WriteRequest):
            return await _write(request, lease, target)
        raise Forbidden("this URL is not for that")


async def _write(request: Request, lease: AttemptLease, ask: WriteRequest) -> Response:
    """Parts are written at their offset, so a repeated request changes nothing."""
    with os_errors("write", ask.location):
        with lease.lock:
            lease.require_open(ask.location)
            os.makedirs(lease.task.folder, exist_ok=True)
            descriptor = os.open(ask.location, os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb") as file:
            if ask.offset > os.fstat(descriptor).st_size:
                raise Forbidden("parts must come in order")
            file.seek(ask.offset)

            def write(piece: bytes) -> None:
                lease.require_open(ask.location)
                if file.tell() + len(piece) > ask.offset + ask.size:
                    raise Forbidden("this part is longer than was said")
                file.write(piece)

            await pour(request, write)
    return Response()
