"""What the console's requests share: sessions, cookies, forms, CSRF checks and rendering."""

import hashlib
import hmac
import secrets
import threading
import time
from base64 import urlsafe_b64encode
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qsl

import msgspec
from cryptography.fernet import Fernet
from fastapi import Depends, Request
from sqlalchemy import delete, insert, select, update
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import ImmutableMultiDict
from starlette.responses import HTMLResponse, RedirectResponse, Response

from mapmill.identity import oauth
from mapmill.identity.oauth import Login
from mapmill.report.page import templates
from mapmill.server.accounts import Accounts, Caller
from mapmill.server.api.routes import Service, base_url_of, service_of
from mapmill.server.db.database import Database
from mapmill.server.db.schema import sessions
from mapmill.server.errors import ApiError, invalid, unauthorized
from mapmill.spec.errors import UsageError

SESSION_S = 12 * 3600
# Renew one at a time, since a refresh token may be valid only once.
_renewal_lock = threading.Lock()
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
}


def _session_id(cookie: str) -> str:
    return hashlib.sha256(f"name {cookie}".encode()).hexdigest()


def _cipher(cookie: str) -> Fernet:
    return Fernet(urlsafe_b64encode(hashlib.sha256(f"key {cookie}".encode()).digest()))


def _encrypt(cookie: str, login: Login) -> bytes:
    return _cipher(cookie).encrypt(msgspec.json.encode(login))


class Sessions:
    """Browser sessions, whose tokens are stored encrypted with a key that only the cookie has."""

    def __init__(self, database: Database, accounts: Accounts) -> None:
        self._database, self._accounts = database, accounts

    def open(self, login: Login) -> str:
        """Start a session and return its cookie."""
        self._accounts.identify(login.access_token)
        cookie, now_s = secrets.token_urlsafe(), time.time()
        row = {"id": _session_id(cookie), "login": _encrypt(cookie, login)}
        with self._database.write() as connection:
            connection.execute(delete(sessions).where(sessions.c.ends_s < now_s))
            connection.execute(insert(sessions).values(**row, ends_s=now_s + SESSION_S))
        return cookie

    def _login(self, cookie: str) -> Login | None:
        this = (sessions.c.id == _session_id(cookie), sessions.c.ends_s > time.time())
        with self._database.read() as connection:
            data = connection.scalar(select(sessions.c.login).where(*this))
        return msgspec.json.decode(_cipher(cookie).decrypt(data), type=Login) if data else None

    def _renewed(self, cookie: str, stale: Login) -> Login | None:
        this = sessions.c.id == _session_id(cookie)
        with _renewal_lock:
            if (login := self._login(cookie)) == stale:
                values = {"login": _encrypt(cookie, login := oauth.renew(stale))}
                with self._database.write() as connection:
                    connection.execute(update(sessions).where(this), values)
            return login

    def caller(self, cookie: str) -> Caller | None:
        try:
            login = self._login(cookie) if cookie else None
            if login and login.can_renew and (login.expires_s or 0) < time.time() + 5:
                login = self._renewed(cookie, login)
            if login is None:
                return None
            token = login.access_token
            return self._accounts.cached_caller(token) or self._accounts.identify(token)
        except (ApiError, UsageError) as error:
            if isinstance(error, ApiError) and error.status != 401:
                raise
            return None

    def close(self, cookie: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(sessions).where(sessions.c.id == _session_id(cookie)))


def render(name: str, status: int = 200, /, **context: Any) -> Response:
    page = templates(Path(__file__).with_name("templates")).get_template(name).render(context)
    return HTMLResponse(page, status, _SECURITY_HEADERS)


def redirect(path: str) -> Response:
    return RedirectResponse(path, 303)


@dataclass
class ConsoleRequest:
    """One request to the console, with its form and the user who is signed in."""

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
        """Set a cookie, or remove it if the value is empty."""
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
        context |= {"me": self.signed_in, "csrf": self.csrf_token(visitor)}
        response = render(name, status, path=self.request.url.path, **context)
        return response if self.signed_in else self.set_cookie(response, "visitor", visitor)


async def _form_of(request: Request) -> ImmutableMultiDict[str, str]:
    if not request.headers.get("Content-Type", "").startswith("application/x-www-form-urlencoded"):
        return ImmutableMultiDict()
    try:
        return ImmutableMultiDict(parse_qsl((await request.body()).decode(), max_num_fields=60_000))
    except ValueError:
        raise invalid("the form cannot be read") from None


async def _console_request(request: Request) -> ConsoleRequest:
    call = ConsoleRequest(request, service_of(request.scope), await _form_of(request))
    call.signed_in = caller = await run_in_threadpool(call.sessions.caller, call.cookie("session"))
    request.state.caller = caller
    address = request.client and request.client.host
    request.app.state.rate_limiter.charge(caller.id if caller else f"from {address}")
    if request.method != "GET":
        given = request.headers.get("X-CSRF-Token") or call.form.get("csrf") or ""
        expected = call.csrf_token(call.cookie("visitor"))
        matches = hmac.compare_digest(given.encode(), expected.encode())
        if not matches or request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin":
            raise ApiError(403, "forbidden", "this form is out of date: load the page again")
    return call


CurrentRequest = Annotated[ConsoleRequest, Depends(_console_request)]
