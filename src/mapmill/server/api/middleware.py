"""What every request passes first: identity, rate, size. And how every refusal looks."""

import logging
import time
from contextlib import suppress
from math import ceil

from fastapi.exceptions import RequestValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mapmill.server.accounts import Caller
from mapmill.server.db.database import AWAY
from mapmill.server.errors import ApiError, LeadershipLost, invalid, unavailable
from mapmill.server.files.store import SIGNED_PATH
from mapmill.server.service import Service
from mapmill.server.telemetry import ServerMetrics
from mapmill.spec import wire
from mapmill.spec.api import MAX_BODY_BYTES, PREFIX, Problem, Refusal
from mapmill.spec.errors import Damaged, StorageError, UsageError
from mapmill.spec.failure import printable, shorten
from mapmill.spec.units import format_size

BURST_S = 5
_TRACKED = 100_000
_CODES = {400: "invalid", 404: "not_found", 405: "wrong_method", 416: "invalid"}
_METHODS = ("GET", "POST", "PUT", "DELETE", "HEAD")
_ALWAYS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
_log = logging.getLogger(__name__)


def answer(value: object, status: int = 200) -> Response:
    return Response(wire.encode(value), status, media_type="application/json")


def as_refused(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            flaws = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
            return invalid(next(flaws))
        case UsageError():
            return invalid(str(error))
        case HTTPException(status_code=status) if isinstance(cause := error.__cause__, ApiError):
            return cause
        case HTTPException(status_code=status):
            return ApiError(status, _CODES.get(status, "refused"), error.detail, error.headers)
        case ClientDisconnect():
            return ApiError(400, "invalid", "the request was cut off")
        case Damaged():
            return ApiError(404, "not_found", "this file is gone")
        case StorageError():
            _log.warning("storage failed", extra={"reason": str(error)})
            return unavailable("the storage cannot be used now: see the server's log")
    if isinstance(error, (*AWAY, LeadershipLost)):
        return unavailable("the database cannot be used now")
    _log.error("a request failed", exc_info=error)
    return ApiError(500, "internal", "the server failed: see its log")


def refusal(error: Exception, scope: Scope) -> Response:
    refused = as_refused(error)
    if not scope["path"].startswith(PREFIX) and "text/html" in Headers(scope=scope).get(
        "Accept", ""
    ):
        return scope["app"].state.refusal_page(refused)  # type: ignore[no-any-return]
    problem = Problem(refused.code, printable(shorten(str(refused), 1000)))
    response = answer(Refusal(problem), refused.status)
    response.headers.update(refused.headers or {})
    if refused.status == 413:
        response.headers["Connection"] = "close"
    return response


def service_of(scope: Scope) -> Service:
    if (service := getattr(scope["app"].state, "service", None)) is None:
        raise unavailable("this server is starting, or waits while another leads")
    return service  # type: ignore[no-any-return]


class Throttle:
    """Each key may go at the rate, and ahead of it by a few seconds' worth."""

    def __init__(self, per_s: int) -> None:
        self._per_s, self._paid_until_s = per_s, dict[str, float]()

    def charge(self, key: str) -> None:
        now_s = time.monotonic()
        until_s = max(self._paid_until_s.get(key, now_s), now_s) + 1 / self._per_s
        if (early_s := until_s - now_s - BURST_S) > 0:
            message = f"too many requests: the limit is {self._per_s:,} a second"
            raise ApiError(429, "too_many_requests", message, {"Retry-After": str(ceil(early_s))})
        if len(self._paid_until_s) > _TRACKED:
            self._paid_until_s = {}
        self._paid_until_s[key] = until_s


def _bounded(scope: Scope, receive: Receive) -> Receive:
    too_large = ApiError(413, "too_large", f"a request may have {format_size(MAX_BODY_BYTES)}")
    if int(Headers(scope=scope).get("Content-Length") or 0) > MAX_BODY_BYTES:
        raise too_large
    seen_bytes = 0

    async def counting() -> Message:
        nonlocal seen_bytes
        message = await receive()
        if (seen_bytes := seen_bytes + len(message.get("body", b""))) > MAX_BODY_BYTES:
            raise too_large
        return message

    return counting


class RequestMiddleware:
    def __init__(self, app: ASGIApp, throttle: Throttle, metrics: ServerMetrics) -> None:
        self._app, self._throttle, self._metrics = app, throttle, metrics

    async def _identify(self, scope: Scope) -> Caller:
        accounts = service_of(scope).accounts
        scheme, _, token = Headers(scope=scope).get("Authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        try:
            caller = accounts.remembered(token) or await run_in_threadpool(accounts.identify, token)
        except ApiError:
            self._throttle.charge(f"from {(scope['client'] or [''])[0]}")
            raise
        scope["state"]["caller"] = caller
        self._throttle.charge(caller.id)
        return caller

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_s, status = time.perf_counter(), 0

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status, message["headers"] = message["status"], [*message["headers"], *_ALWAYS]
            await send(message)

        try:
            if scope["path"].startswith(PREFIX):
                await self._identify(scope)
            unbounded = scope["path"].startswith(f"{SIGNED_PATH}/")
            await self._app(scope, receive if unbounded else _bounded(scope, receive), sending)
        except Exception as error:
            if status:
                raise
            with suppress(OSError):
                await refusal(error, scope)(scope, receive, sending)
        finally:
            self._note(scope, status, time.perf_counter() - started_s)

    def _note(self, scope: Scope, status: int, seconds: float) -> None:
        # The route's pattern, since a path may be a credential.
        route = getattr(scope.get("route"), "path", "")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._metrics.requests.labels(method, route, status).observe(seconds)
        if method != "GET" or status >= 400:
            caller = scope["state"].get("caller")
            extra = {
                "method": method,
                "route": route,
                "status": status,
                "user": caller and caller.id,
            }
            _log.info("request", extra={**extra, "seconds": round(seconds, 4)})
