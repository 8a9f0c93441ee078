"""Add the console to the public app."""

from fastapi import FastAPI, Response
from starlette.staticfiles import StaticFiles

from mapmill.report.page import STATIC
from mapmill.server.console import file_pages, job_pages, sign_in
from mapmill.server.console.request import go_to, render
from mapmill.server.errors import ApiError


def _refusal_page(refused: ApiError) -> Response:
    if refused.status == 401:
        return go_to("/")
    return render("refusal.html", refused.status, me=None, message=str(refused))


def mount(app: FastAPI) -> None:
    for pages in (sign_in, job_pages, file_pages):
        app.include_router(pages.router, include_in_schema=False)
    app.mount("/static", StaticFiles(directory=STATIC))
    app.state.refusal_page = _refusal_page
