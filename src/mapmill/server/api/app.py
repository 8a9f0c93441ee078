"""The public FastAPI app, and its routes that need no token.

Those are the health checks, the metrics, and the signed URLs of a local file store.
"""

import os
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from mapmill.cluster.http import blob_response, receive_body
from mapmill.server.api import routes
from mapmill.server.api.middleware import (
    RateLimiter,
    RequestMiddleware,
    error_response,
    json_response,
)
from mapmill.server.db.database import OUTAGE_ERRORS
from mapmill.server.errors import ApiError, conflict, not_found
from mapmill.server.files.store import SIGNED_PATH, LocalFileStore, UrlClaims, download_headers
from mapmill.server.service import service_of
from mapmill.server.settings import ServerSettings
from mapmill.server.telemetry import ServerMetrics
from mapmill.spec.api import ABOUT_PATH, About, Provider
from mapmill.spec.blob import Blob
from mapmill.spec.protocol import PYTHON
from mapmill.spec.version import VERSION

router = APIRouter(prefix=SIGNED_PATH, include_in_schema=False)


def _verify_url(request: Request, signed: str) -> tuple[LocalFileStore, UrlClaims]:
    if not isinstance(file_store := service_of(request.scope).file_store, LocalFileStore):
        raise not_found("path")
    claims = file_store.permit(signed)
    if bool(claims.part) != (request.method == "PUT"):
        raise ApiError(403, "forbidden", "this URL is not signed for that method")
    return file_store, claims


@router.get("/{signed}")
async def read(request: Request, signed: str) -> Response:
    file_store, claims = _verify_url(request, signed)
    blob = Blob(f"{file_store.root}/{claims.location}", claims.size)
    return blob_response(request, file_store.store(), blob, download_headers(claims.name))


@router.put("/{signed}")
async def write(request: Request, signed: str) -> Response:
    file_store, claims = _verify_url(request, signed)
    if request.headers.get("Content-Length", "0") != str(claims.size):
        raise ApiError(413, "too_large", f"this part has {claims.size:,} bytes")
    marks, remaining = file_store.marks(claims.location), claims.size

    def put(chunk: bytes) -> None:
        nonlocal remaining
        if (remaining := remaining - len(chunk)) < 0 or not marks.exists():
            raise conflict("this upload has ended")
        file.write(chunk)

    with file_store.writing(claims.location, claims.part, claims.offset) as file:
        await receive_body(request, put)
        file.flush()
        await run_in_threadpool(os.fsync, file.fileno())
    return Response()


async def _handle_error(request: Request, error: Exception) -> Response:
    return error_response(error, request.scope)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """Declare the bearer token here, since the middleware checks it and no route does."""
        document = super().openapi()
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        return {**document, "security": [{"token": []}]}


def make_app(settings: ServerSettings, metrics: ServerMetrics) -> FastAPI:
    app = _App(
        title="Mapmill",
        version=VERSION,
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: _handle_error, RequestValidationError: _handle_error},
    )
    app.state.public_url = settings.public_url
    app.state.rate_limiter = RateLimiter(settings.quota.requests_per_s)
    app.add_middleware(RequestMiddleware, app.state.rate_limiter, metrics)
    app.include_router(routes.router)
    app.include_router(router)
    oidc = settings.oidc
    provider = Provider(oidc.issuer, oidc.client_id, oidc.scope) if oidc else None
    about = About(VERSION, PYTHON, provider)

    @app.get(ABOUT_PATH, include_in_schema=False)
    async def describe() -> Response:
        return json_response(about)

    @app.get("/healthz", include_in_schema=False)
    async def health() -> Response:
        return json_response({"status": "alive"})

    @app.get("/readyz", include_in_schema=False)
    def readiness(request: Request) -> Response:
        service = service_of(request.scope)
        with service.database.read() as connection:
            service.database.require_leader(connection)
        service.file_store.check()
        return json_response({"status": "ready"})

    @app.get("/metrics", include_in_schema=False)
    def prometheus_metrics(request: Request) -> Response:
        with suppress(ApiError, *OUTAGE_ERRORS):
            service = service_of(request.scope)
            serving = [job is not None for job in service.slots().values()]
            metrics.slots.labels("serving").set(sum(serving))
            metrics.slots.labels("free").set(len(serving) - sum(serving))
            for state, count in service.unfinished().items():
                metrics.jobs.labels(state).set(count)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
