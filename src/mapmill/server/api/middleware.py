"""ASGI middleware for every request, and the mapping from exceptions to error responses."""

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
from mapmill.server.db.database import OUTAGE_ERRORS
from mapmill.server.errors import ApiError, LeadershipLost, invalid, unavailable
from mapmill.server.files.store import SIGNED_PATH
from mapmill.server.service import service_of
from mapmill.server.telemetry import ServerMetrics
from mapmill.spec import wire
from mapmill.spec.api import MAX_BODY_BYTES, PREFIX, Problem, Refusal
from mapmill.spec.errors import Damaged, StorageError, UsageError
from mapmill.spec.failure import printable, shorten
from mapmill.spec.units import format_size

BURST_S = 5
_MAX_RATE_KEYS = 100_000
_CODES = {400: "invalid", 404: "not_found", 405: "wrong_method", 416: "invalid"}
_METHODS = ("GET", "POST", "PUT", "DELETE", "HEAD")
_COMMON_HEADERS = [(b"x-content-type-options", b"nosniff"), (b"cache-control", b"no-store")]
_log = logging.getLogger(__name__)


def json_response(value: object, status: int = 200) -> Response:
    return Response(wire.encode(value), status, media_type="application/json")


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case RequestValidationError():
            first = error.errors()[0]
            return invalid(f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
        case UsageError():
            return invalid(str(error))
        case HTTPException(status_code=status) if isinstance(cause := error.__cause__, ApiError):
            return cause
        case HTTPException(status_code=status):
            return ApiError(status, _CODES.get(status, "refused"), error.detail, error.headers)
        case ClientDisconnect():
            return ApiError(400, "invalid", "the request was interrupted")
        case Damaged():
            return ApiError(404, "not_found", "this file no longer exists")
        case StorageError():
            _log.warning("storage failed", extra={"reason": str(error)})
            return unavailable("the storage cannot be used now: see the server's log")
    if isinstance(error, (*OUTAGE_ERRORS, LeadershipLost)):
        return unavailable("the database cannot be used now")
    _log.error("a request failed", exc_info=error)
    return ApiError(500, "internal", "the server failed: see its log")


def error_response(error: Exception, scope: Scope) -> Response:
    api_error = as_api_error(error)
    wants_html = "text/html" in Headers(scope=scope).get("Accept", "")
    if wants_html and not scope["path"].startswith(PREFIX):
        return scope["app"].state.error_page(api_error)  # type: ignore[no-any-return]
    problem = Problem(api_error.code, printable(shorten(str(api_error), 1000)))
    response = json_response(Refusal(problem), api_error.status)
    response.headers.update(api_error.headers or {})
    if api_error.status == 413:
        response.headers["Connection"] = "close"
    return response


class RateLimiter:
    """A token bucket for each user or address, which allows bursts of `BURST_S` seconds' worth."""

    def __init__(self, per_s: int) -> None:
        self._per_s, self._full_at_s = per_s, dict[str, float]()

    def charge(self, key: str) -> None:
        now_s = time.monotonic()
        until_s = max(self._full_at_s.get(key, now_s), now_s) + 1 / self._per_s
        if (early_s := until_s - now_s - BURST_S) > 0:
            message = f"too many requests: the limit is {self._per_s:,} a second"
            raise ApiError(429, "too_many_requests", message, {"Retry-After": str(ceil(early_s))})
        if len(self._full_at_s) > _MAX_RATE_KEYS:
            self._full_at_s = {}
        self._full_at_s[key] = until_s


def _limit_body(scope: Scope, receive: Receive) -> Receive:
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
    """Authenticates API requests, limits their rate and body size, and records metrics."""

    def __init__(self, app: ASGIApp, rate_limiter: RateLimiter, metrics: ServerMetrics) -> None:
        self._app, self._rate_limiter, self._metrics = app, rate_limiter, metrics

    async def _identify(self, scope: Scope) -> Caller:
        accounts = service_of(scope).accounts
        scheme, _, token = Headers(scope=scope).get("Authorization", "").partition(" ")
        token = token.strip() if scheme.lower() == "bearer" else ""
        try:
            cached = accounts.cached_caller(token)
            caller = cached or await run_in_threadpool(accounts.identify, token)
        except ApiError:
            self._rate_limiter.charge(f"from {(scope['client'] or [''])[0]}")
            raise
        scope["state"]["caller"] = caller
        self._rate_limiter.charge(caller.id)
        return caller

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started_s, status = time.perf_counter(), 0

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                message["headers"] = [*message["headers"], *_COMMON_HEADERS]
            await send(message)

        try:
            if scope["path"].startswith(PREFIX):
                await self._identify(scope)
            unbounded = scope["path"].startswith(f"{SIGNED_PATH}/")
            await self._app(scope, receive if unbounded else _limit_body(scope, receive), sending)
        except Exception as error:
            if status:
                raise
            with suppress(OSError):
                await error_response(error, scope)(scope, receive, sending)
        finally:
            self._record(scope, status, time.perf_counter() - started_s)

    def _record(self, scope: Scope, status: int, seconds: float) -> None:
        # Record the route's pattern, not the path: a signed URL's path is a credential.
        route = getattr(scope.get("route"), "path", "")
        method = scope["method"] if scope["method"] in _METHODS else "other"
        self._metrics.requests.labels(method, route, status).observe(seconds)
        if method != "GET" or status >= 400:
            caller = scope["state"].get("caller")
            extra = {"method": method, "route": route, "status": status}
            extra |= {"user": caller and caller.id, "seconds": round(seconds, 4)}
            _log.info("request", extra=extra)
