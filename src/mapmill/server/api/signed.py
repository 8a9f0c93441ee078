"""The signed URLs of a server that keeps files in its own folder."""

import os

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from mapmill.executors.bodies import blob_response, pour
from mapmill.server.api.gate import service_of
from mapmill.server.downloads import download_headers
from mapmill.server.errors import Refused, conflict, not_found
from mapmill.server.vault import SIGNED_PATH, FolderVault, Permit
from mapmill.spec.blob import Blob

router = APIRouter(prefix=SIGNED_PATH, include_in_schema=False)


def _permitted(request: Request, signed: str) -> tuple[FolderVault, Permit]:
    if not isinstance(vault := service_of(request.scope).vault, FolderVault):
        raise not_found("path")
    permit = vault.permit(signed)
    if bool(permit.part) != (request.method == "PUT"):
        raise Refused(403, "forbidden", "this URL is not for that")
    return vault, permit


@router.get("/{signed}")
async def read(request: Request, signed: str) -> Response:
    vault, permit = _permitted(request, signed)
    blob = Blob(f"{vault.root}/{permit.location}", permit.size)
    return blob_response(request, vault.store(), blob, download_headers(permit.name))


@router.put("/{signed}")
async def write(request: Request, signed: str) -> Response:
    vault, permit = _permitted(request, signed)
    if request.headers.get("Content-Length", "0") != str(permit.size):
        raise Refused(413, "too_large", f"this part has {permit.size:,} bytes")
    marks, room = vault.marks(permit.location), permit.size

    def put(piece: bytes) -> None:
        nonlocal room
        if (room := room - len(piece)) < 0 or not marks.exists():
            raise conflict("this upload is over")
        file.write(piece)

    with vault.writing(permit.location, permit.part, permit.offset) as file:
        await pour(request, put)
        file.flush()
        await run_in_threadpool(os.fsync, file.fileno())
    return Response()
