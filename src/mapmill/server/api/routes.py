"""Files, jobs and accounts, for callers with a token."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response

from mapmill.server.accounts import Caller, require_admin
from mapmill.server.api.middleware import answer, service_of
from mapmill.server.service import Service
from mapmill.spec import api
from mapmill.spec.api import ID_PATTERN, MAX_PAGE, PREFIX, Page
from mapmill.spec.summary import AttemptRecord


@dataclass(frozen=True)
class ApiCall:
    service: Service
    caller: Caller
    base_url: str

    def with_whole_url(self, item: Any) -> Any:
        return replace(item, url=self.base_url + item.url) if item.url.startswith("/") else item


def base_url_of(request: Request) -> str:
    return str(request.app.state.public_url or request.base_url).rstrip("/")


async def _call(request: Request) -> ApiCall:
    return ApiCall(service_of(request.scope), request.state.caller, base_url_of(request))


Called = Annotated[ApiCall, Depends(_call)]
Id = Annotated[str, Path(pattern=ID_PATTERN)]
Cursor = Annotated[int | None, Query(ge=0, lt=2**31, description="`next` of the page before")]
Limit = Annotated[int, Query(ge=1, le=MAX_PAGE)]
Text = Annotated[str | None, Query(max_length=200, pattern=r"^[^\x00]*$")]
Key = Annotated[str | None, Header(max_length=200, pattern="^[!-~]+$")]

_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": api.Refusal, "description": "Not done, and why"} for status in ("4XX", 503)
}
router = APIRouter(prefix=PREFIX, responses=_REFUSALS)


@router.get("/me", response_model=api.Account)
def own_account(call: Called) -> Response:
    return answer(call.service.accounts.own(call.caller))


@router.get("/users", response_model=Page[api.Account])
def list_users(call: Called, cursor: Cursor = None, limit: Limit = 100) -> Response:
    """For admins."""
    return answer(call.service.accounts.all(call.caller, cursor, limit))


@router.get("/workers", response_model=dict[str, str | None])
def list_workers(call: Called) -> Response:
    """For admins: each slot, with the job that it serves."""
    require_admin(call.caller)
    return answer(call.service.slots())


@router.post("/uploads", response_model=list[api.Upload])
def begin_uploads(call: Called, body: api.NewFiles) -> Response:
    """Begin or resume uploads. PUT each part to its URL, and ask again until none is missing."""
    uploads = call.service.files.begin(call.caller, body.files)
    return answer([replace(u, parts=list(map(call.with_whole_url, u.parts))) for u in uploads])


@router.post("/uploads/complete", response_model=list[api.File])
def complete_uploads(call: Called, body: api.FileIds) -> Response:
    return answer(call.service.files.complete(call.caller, [file.id for file in body.files]))


@router.get("/files", response_model=Page[api.File])
def list_files(call: Called, cursor: Cursor = None, limit: Limit = 100) -> Response:
    return answer(call.service.files.all(call.caller, cursor, limit))


@router.get("/files/{id}", response_model=api.File)
def get_file(call: Called, id: Id) -> Response:
    return answer(call.service.files.get(call.caller, id))


@router.get("/files/{id}/download", response_model=api.Download)
def download_file(call: Called, id: Id) -> Response:
    """A URL that is good for an hour."""
    return answer(call.with_whole_url(call.service.files.download(call.caller, id)))


@router.delete("/files/{id}", status_code=204)
def delete_file(call: Called, id: Id) -> None:
    call.service.files.delete(call.caller, id)


@router.post("/jobs", response_model=api.Job, status_code=202)
def submit_job(call: Called, body: api.NewJob, idempotency_key: Key = None) -> Response:
    """A repeated request with the same Idempotency-Key gives the same job."""
    return answer(call.service.jobs.submit(call.caller, body, idempotency_key), 202)


@router.get("/jobs", response_model=Page[api.JobBrief])
def list_jobs(
    call: Called,
    cursor: Cursor = None,
    limit: Limit = 50,
    state: api.JobState | None = None,
    name: Text = None,
    everyone: bool = False,
) -> Response:
    """Newest first. `name` is a part of the name; `everyone` is for admins."""
    return answer(call.service.jobs.all(call.caller, cursor, limit, state, name, everyone))


@router.get("/jobs/{id}", response_model=api.Job)
def get_job(call: Called, id: Id) -> Response:
    """With its progress, and at the end its counters or the failing record."""
    return answer(call.service.jobs.get(call.caller, id))


@router.get("/jobs/{id}/tasks", response_model=Page[api.Task])
def list_tasks(call: Called, id: Id, cursor: Cursor = None, limit: Limit = 100) -> Response:
    """Those that have begun."""
    return answer(call.service.jobs.tasks(call.caller, id, cursor, limit))


@router.get("/jobs/{id}/attempts", response_model=Page[AttemptRecord])
def list_attempts(call: Called, id: Id, cursor: Cursor = None, limit: Limit = 100) -> Response:
    return answer(call.service.jobs.attempts(call.caller, id, cursor, limit))


@router.get("/jobs/{id}/logs", response_model=Page[api.Log])
def list_logs(
    call: Called, id: Id, cursor: Cursor = None, limit: Limit = 100, attempt: Text = None
) -> Response:
    """What each attempt has printed."""
    return answer(call.service.jobs.logs(call.caller, id, cursor, limit, attempt))


@router.get("/jobs/{id}/results", response_model=api.Results)
def list_results(call: Called, id: Id, cursor: Cursor = None, limit: Limit = 100) -> Response:
    """In order, each with a URL that is good for an hour."""
    found = call.service.jobs.results(call.caller, id, cursor, limit)
    return answer(replace(found, items=list(map(call.with_whole_url, found.items))))


@router.get("/jobs/{id}/replay", response_model=api.Replay)
def get_replay(call: Called, id: Id) -> Response:
    """The code, and the call at which it failed."""
    found, whole = call.service.jobs.replay(call.caller, id), call.with_whole_url
    return answer(
        replace(found, parcels=list(map(whole, found.parcels)), capsule=whole(found.capsule))
    )


@router.post("/jobs/{id}/cancel", response_model=api.Job)
def cancel_job(call: Called, id: Id) -> Response:
    return answer(call.service.jobs.cancel(call.caller, id))


@router.delete("/jobs/{id}", status_code=204)
def delete_job(call: Called, id: Id) -> None:
    """With its results and logs."""
    call.service.jobs.delete(call.caller, id)
