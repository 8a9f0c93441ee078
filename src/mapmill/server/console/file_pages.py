"""The list of files, and uploads. A browser's parts pass through us, so S3 needs no CORS rules."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from mapmill.server.api.middleware import answer
from mapmill.server.api.routes import Cursor, Id
from mapmill.server.console.request import Visiting, go_to
from mapmill.spec.api import NewFile

router = APIRouter(prefix="/files")
_PAGE = 50


@router.get("")
def list_files(visit: Visiting, cursor: Cursor = None) -> Response:
    found = visit.service.files.all(visit.caller, cursor, _PAGE)
    return visit.page("files.html", found=found, account=visit.service.accounts.own(visit.caller))


@router.post("/begin")
def begin(visit: Visiting, file: NewFile) -> Response:
    is_code = file.name.lower().endswith((".py", ".zip", ".whl"))
    return answer(
        visit.service.files.begin(visit.caller, [replace(file, kind="code" if is_code else "raw")])[
            0
        ]
    )


@router.put("/{id}/parts/{offset}")
async def put_part(visit: Visiting, request: Request, id: Id, offset: int) -> Response:
    caller = visit.caller
    await run_in_threadpool(visit.service.files.put_part, caller, id, offset, await request.body())
    return answer({})


@router.post("/{id}/complete")
def complete(visit: Visiting, id: Id) -> Response:
    return answer(visit.service.files.complete(visit.caller, [id])[0])


@router.get("/{id}/download")
def download(visit: Visiting, id: Id) -> Response:
    return go_to(visit.service.files.download(visit.caller, id).url)


@router.post("/{id}/delete")
def delete(visit: Visiting, id: Id) -> Response:
    visit.service.files.delete(visit.caller, id)
    return go_to("/files")
