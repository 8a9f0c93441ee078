"""The signed URLs of a server that keeps files in its own folder."""

import os

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from mapmill.executors.bodies import blob_response, pour
from mapmill.server.api.gate import service_of
from mapmill.server.downloads import download_headers
from mapmill.server.errors import ApiError, conflict, not_found
from mapmill.server.vault import SIGNED_PATH, LocalFileStore, UrlClaims
from mapmill.spec.blob import Blob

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
