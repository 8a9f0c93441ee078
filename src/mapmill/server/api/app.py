"""The signed URLs of a server that keeps files in its own folder.

The public ASGI app, with the routes that need no token.
"""

import os
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException

from mapmill.cluster.http import blob_response, pour
from mapmill.server.api import routes
from mapmill.server.api.middleware import RequestMiddleware, Throttle, answer, refusal, service_of
from mapmill.server.db.database import AWAY
from mapmill.server.errors import ApiError, conflict, not_found
from mapmill.server.files.store import SIGNED_PATH, LocalFileStore, UrlClaims, download_headers
from mapmill.server.settings import ServerSettings
from mapmill.server.telemetry import ServerMetrics
from mapmill.spec.api import ABOUT_PATH, About, Provider
from mapmill.spec.blob import Blob
from mapmill.spec.protocol import PYTHON
from mapmill.spec.version import VERSION

router = APIRouter(prefix=SIGNED_PATH, include_in_schema=False)


def _permitted(request: Request, signed: str) -> tuple[LocalFileStore, UrlClaims]:
    if not isinstance(file_store := service_of(request.scope).file_store, LocalFileStore):
        raise not_found("path")
    permit = file_store.permit(signed)
    if bool(permit.part) != (request.method == "PUT"):
        raise ApiError(403, "forbidden", "this URL is not for that")
    return file_store, permit


@router.get("/{signed}")
async def read(request: Request, signed: str) -> Response:
    file_store, permit = _permitted(request, signed)
    blob = Blob(f"{file_store.root}/{permit.location}", permit.size)
    return blob_response(request, file_store.store(), blob, download_headers(permit.name))


@router.put("/{signed}")
async def write(request: Request, signed: str) -> Response:
    file_store, permit = _permitted(request, signed)
    if request.headers.get("Content-Length", "0") != str(permit.size):
        raise ApiError(413, "too_large", f"this part has {permit.size:,} bytes")
    marks, room = file_store.marks(permit.location), permit.size

    def put(piece: bytes) -> None:
        nonlocal room
        if (room := room - len(piece)) < 0 or not marks.exists():
            raise conflict("this upload is over")
        file.write(piece)

    with file_store.writing(permit.location, permit.part, permit.offset) as file:
        await pour(request, put)
        file.flush()
        await run_in_threadpool(os.fsync, file.fileno())
    return Response()


async def _refuse(request: Request, error: Exception) -> Response:
    return refusal(error, request.scope)


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """The gate checks tokens before a body is read, so no route declares that it needs one."""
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
        exception_handlers={HTTPException: _refuse, RequestValidationError: _refuse},
    )
    app.state.public_url = settings.public_url
    app.state.throttle = Throttle(settings.quota.requests_per_s)
    app.add_middleware(RequestMiddleware, app.state.throttle, metrics)
    app.include_router(routes.router)
    app.include_router(router)
    oidc = settings.oidc
    provider = Provider(oidc.issuer, oidc.client_id, oidc.scope) if oidc else None
    about = About(VERSION, PYTHON, provider)

    @app.get(ABOUT_PATH, include_in_schema=False)
    async def describe() -> Response:
        return answer(about)

    @app.get("/healthz", include_in_schema=False)
    async def health() -> Response:
        return answer({"status": "alive"})

    @app.get("/readyz", include_in_schema=False)
    def readiness(request: Request) -> Response:
        service = service_of(request.scope)
        with service.database.read() as connection:
            service.database.require_lead(connection)
        service.file_store.check()
        return answer({"status": "ready"})

    @app.get("/metrics", include_in_schema=False)
    def measurements(request: Request) -> Response:
        with suppress(ApiError, *AWAY):
            service = service_of(request.scope)
            serving = [job is not None for job in service.slots().values()]
            metrics.slots.labels("serving").set(sum(serving))
            metrics.slots.labels("free").set(len(serving) - sum(serving))
            for state, count in service.unfinished().items():
                metrics.jobs.labels(state).set(count)
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app
