"""The list of jobs, a job's page, and what can be done there."""

import secrets
from itertools import chain
from typing import Annotated, Any, Literal, get_args
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Response
from pydantic import TypeAdapter, ValidationError
from starlette.responses import StreamingResponse

from mapmill.report.page import SHOWN_LOGS, JobReport
from mapmill.server.api.routes import Cursor, Id, Text
from mapmill.server.console.request import ConsoleRequest, Visiting, go_to
from mapmill.server.console.sign_in import sign_in_page
from mapmill.server.errors import ApiError, conflict, invalid
from mapmill.server.files.store import download_headers
from mapmill.spec import api
from mapmill.spec.errors import UsageError
from mapmill.spec.formats import INPUT_FORMATS, LINE_FORMATS, OUTPUT_EXTENSIONS, extension_of
from mapmill.spec.units import MB
from mapmill.storage.base import read_chunks

router = APIRouter()
_PAGE, _SHOWN_ATTEMPTS, _LINKED_PARTS = 25, 50_000, 100
_NEW_JOB = TypeAdapter(api.NewJob)


@router.get("/")
def list_jobs(
    visit: Visiting,
    cursor: Cursor = None,
    state: api.JobState | Literal[""] = "",
    name: Text = None,
    everyone: bool = False,
) -> Response:
    if visit.signed_in is None:
        return sign_in_page(visit)
    found = visit.service.jobs.all(visit.caller, cursor, _PAGE, state or None, name, everyone)
    query: dict[str, Any] = {"state": state, "name": name or "", "everyone": everyone}
    states = get_args(api.JobState)
    return visit.page(
        "jobs.html", found=found, cursor=cursor, query=urlencode(query), states=states, **query
    )


def _submit_page(visit: ConsoleRequest, problem: str = "") -> Response:
    service, caller = visit.service, visit.caller
    pages = [service.files.all(caller, None, api.MAX_PAGE, kind) for kind in ("code", "raw")]
    files = [file for page in pages for file in page.items if file.ready]
    return visit.page(
        "submit.html",
        422 if problem else 200,
        problem=problem,
        form=visit.form,
        key=secrets.token_hex(16),
        files=files,
        jobs=service.jobs.all(caller, None, _PAGE, "succeeded").items,
        formats=(INPUT_FORMATS, list(OUTPUT_EXTENSIONS)),
    )


@router.get("/submit")
def submit_form(visit: Visiting) -> Response:
    return _submit_page(visit)


def _wanted_job(visit: ConsoleRequest) -> api.NewJob:
    form, files = visit.form, visit.service.files
    lines = [line for line in form.get("params", "").splitlines() if line.strip()]
    if any(line.find("=") < 1 for line in lines):
        raise invalid("write each parameter as NAME=VALUE")
    options = {
        name: form[name] for name in ("reducers", "input_format", "output_format") if name in form
    }
    sides = [
        (files.get(visit.caller, id[:12]).name, id) for id in form.getlist("side") if id.isalnum()
    ]
    try:
        return _NEW_JOB.validate_python(
            {
                "code": form.get("code"),
                "inputs": [dict([given.partition(":")[::2]]) for given in form.getlist("input")],
                "files": [{"name": name.rpartition("/")[2], "file": id} for name, id in sides],
                "options": {**options, "params": dict(line.split("=", 1) for line in lines)},
                "name": form.get("name"),
            }
        )
    except ValidationError as error:
        flaw = error.errors()[0]
        raise invalid(f"{flaw['loc'][-1]}: {flaw['msg']}") from None


@router.post("/submit")
def submit(visit: Visiting) -> Response:
    caller, key = visit.caller, visit.form.get("key", "")[:100]
    try:
        job = visit.service.jobs.submit(caller, _wanted_job(visit), key if key.isalnum() else None)
    except (ApiError, UsageError) as error:
        return _submit_page(visit, str(error))
    return go_to(f"/jobs/{job.id}")


def _is_joinable(job: api.Job) -> bool:
    return bool(job.summary and (job.single or job.summary.output_format in LINE_FORMATS))


@router.get("/jobs/{id}")
def show_job(visit: Visiting, id: Id) -> Response:
    jobs, caller = visit.service.jobs, visit.caller
    job = jobs.get(caller, id)
    attempts = jobs.attempts(caller, id, None, _SHOWN_ATTEMPTS, newest_first=True).items[::-1]
    logs = jobs.logs(caller, id, None, SHOWN_LOGS + 1).items
    for name in [each.name for each in attempts if each.state in ("failed", "lost")][-3:]:
        logs += [log for log in jobs.logs(caller, id, None, 1, name).items if log not in logs]
    own = job.summary and job.owner == caller.id
    results = jobs.results(caller, id, None, _LINKED_PARTS) if own else None
    job_report = JobReport(job, attempts, logs).context()
    return visit.page("job_page.html", results=results, joinable=_is_joinable(job), **job_report)


@router.get("/jobs/{id}/logs")
def show_logs(visit: Visiting, id: Id, cursor: Cursor = None) -> Response:
    return visit.page(
        "logs.html", id=id, found=visit.service.jobs.logs(visit.caller, id, cursor, SHOWN_LOGS)
    )


@router.get("/jobs/{id}/download")
def download_whole(visit: Visiting, id: Id) -> Response:
    service = visit.service
    how, blobs = service.jobs.parts(visit.caller, id)
    if not _is_joinable(service.jobs.get(visit.caller, id)):
        raise conflict("these parts cannot be laid end to end: download them one by one")
    headers = download_headers(id + extension_of(how.output_format, how.compression))
    headers["Content-Length"] = str(sum(blob.size for blob in blobs))
    store = service.file_store.store()
    chunks = chain.from_iterable(read_chunks(store, blob, 0, blob.size, MB) for blob in blobs)
    return StreamingResponse(chunks, headers=headers)


@router.post("/jobs/{id}/cancel")
def cancel(visit: Visiting, id: Id) -> Response:
    visit.service.jobs.cancel(visit.caller, id)
    return go_to(f"/jobs/{id}")


@router.post("/jobs/{id}/delete")
def delete(visit: Visiting, id: Id) -> Response:
    visit.service.jobs.delete(visit.caller, id)
    return go_to("/")


@router.get("/admin")
def administer(visit: Visiting, cursor: Annotated[int, Query(ge=0, lt=2**31)] = 0) -> Response:
    users = visit.service.accounts.all(visit.caller, cursor, 100)
    return visit.page("admin.html", users=users, slots=sorted(visit.service.slots().items()))
