"""What every request to the console has: its cookies, its caller, its form, and a way to answer."""

import hmac
import secrets
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.responses import HTMLResponse, RedirectResponse, Response

from mapmill.report.page import templates
from mapmill.server.accounts import Caller
from mapmill.server.api.gate import service_of
from mapmill.server.api.routes import base_url_of
from mapmill.server.console.sessions import SESSION_S, Sessions
from mapmill.server.errors import ApiError, invalid, unauthorized
from mapmill.server.service import Service

_POLICY = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
}


def render(name: str, status: int = 200, /, **context: Any) -> Response:
    page = templates(Path(__file__).with_name("templates")).get_template(name).render(context)
    return HTMLResponse(page, status, _POLICY)


def go_to(path: str) -> Response:
    return RedirectResponse(path, 303)


@dataclass
class ConsoleRequest:
    request: Request
    service: Service
    form: ImmutableMultiDict[str, str]
    signed_in: Caller | None = None

    @property
    def caller(self) -> Caller:
        if self.signed_in is None:
            raise unauthorized("sign in first")
        return self.signed_in

    @property
    def sessions(self) -> Sessions:
        return Sessions(self.service.database, self.service.accounts)

    @property
    def _secure(self) -> bool:
        return base_url_of(self.request).startswith("https:")

    def _cookie_name(self, name: str) -> str:
        return f"{'__Host-' * self._secure}mapmill-{name}"

    def cookie(self, name: str) -> str:
        return self.request.cookies.get(self._cookie_name(name), "")

    def set_cookie(self, response: Response, name: str, value: str) -> Response:
        """An empty value removes it."""
        life_s = SESSION_S if value else 0
        response.set_cookie(
            self._cookie_name(name), value, life_s, secure=self._secure, httponly=True
        )
        return response

    def csrf_token(self, visitor: str) -> str:
        message = f"csrf {self.cookie('session') if self.signed_in else visitor}".encode()
        return hmac.digest(self.service.database.secret.encode(), message, "sha256").hex()

    def page(self, name: str, status: int = 200, /, **context: Any) -> Response:
        visitor = self.cookie("visitor") or secrets.token_urlsafe()
        common = {
            "me": self.signed_in,
            "csrf": self.csrf_token(visitor),
            "path": self.request.url.path,
        }
        response = render(name, status, **common, **context)
        return response if self.signed_in else self.set_cookie(response, "visitor", visitor)


async def _form_of(request: Request) -> ImmutableMultiDict[str, str]:
    if not request.headers.get("Content-Type", "").startswith("application/x-www-form-urlencoded"):
        return ImmutableMultiDict()
    try:
        return ImmutableMultiDict(parse_qsl((await request.body()).decode(), max_num_fields=60_000))
    except ValueError:
        raise invalid("the form cannot be read") from None


async def _visit(request: Request) -> ConsoleRequest:
    visit = ConsoleRequest(request, service_of(request.scope), await _form_of(request))
    visit.signed_in = caller = await run_in_threadpool(
        visit.sessions.caller, visit.cookie("session")
    )
    request.state.caller = caller
    request.app.state.throttle.charge(
        caller.id if caller else f"from {request.client and request.client.host}"
    )
    if request.method != "GET":
        given = request.headers.get("X-CSRF-Token") or visit.form.get("csrf") or ""
        fits = hmac.compare_digest(
            given.encode(), visit.csrf_token(visit.cookie("visitor")).encode()
        )
        if not fits or request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise ApiError(403, "forbidden", "this form is out of date: load the page again")
    return visit


Visiting = Annotated[ConsoleRequest, Depends(_visit)]
