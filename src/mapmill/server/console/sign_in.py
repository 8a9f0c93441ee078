"""Sign in by a provider's authorization code with PKCE, or by the one user's token."""

import hmac
import secrets
from urllib.parse import urlencode

from fastapi import APIRouter, Response

from mapmill.identity import oauth
from mapmill.identity.oauth import Login, pkce
from mapmill.server.accounts import TokenVerifier
from mapmill.server.api.routes import base_url_of
from mapmill.server.console.request import ConsoleRequest, Visiting, go_to
from mapmill.server.errors import ApiError, not_found, unavailable

router = APIRouter()


def sign_in_page(visit: ConsoleRequest, problem: str = "") -> Response:
    by_token = isinstance(visit.service.accounts.authority, str)
    return visit.page("sign_in.html", 401 if problem else 200, by_token=by_token, problem=problem)


def _admit(visit: ConsoleRequest, login: Login) -> Response:
    try:
        return visit.set_cookie(go_to("/"), "session", visit.sessions.open(login))
    except ApiError as error:
        return sign_in_page(visit, str(error))


def _provider(visit: ConsoleRequest) -> TokenVerifier:
    if not isinstance(provider := visit.service.accounts.authority, TokenVerifier):
        raise not_found("page")
    if not provider.endpoints:
        provider.refresh()
    if not provider.endpoints:
        raise unavailable("the OIDC provider cannot be reached")
    return provider


def _return_url(visit: ConsoleRequest) -> str:
    return f"{base_url_of(visit.request)}/sign-in/done"


@router.post("/sign-in")
def by_token(visit: Visiting) -> Response:
    return _admit(visit, Login(visit.form.get("token", "").strip()))


@router.get("/sign-in")
def begin(visit: Visiting) -> Response:
    provider, state, (verifier, challenge) = _provider(visit), secrets.token_urlsafe(), pkce()
    query = {"response_type": "code", "redirect_uri": _return_url(visit), "state": state}
    query |= {"client_id": provider.settings.console_id, "scope": provider.settings.scope}
    url = provider.endpoints["authorization_endpoint"]
    response = go_to(f"{url}{'&' if '?' in url else '?'}{urlencode(query | challenge)}")
    return visit.set_cookie(response, "sign-in", f"{state}.{verifier}")


@router.get("/sign-in/done")
def finish(visit: Visiting, state: str = "", code: str = "") -> Response:
    provider, (expected, _, verifier) = _provider(visit), visit.cookie("sign-in").partition(".")
    if not (code and expected and hmac.compare_digest(state.encode(), expected.encode())):
        return sign_in_page(visit, "that sign-in was not completed, or began in another browser")
    endpoint, client = provider.endpoints["token_endpoint"], provider.settings.console_id
    login = oauth.by_code(endpoint, client, code, verifier, _return_url(visit))
    return visit.set_cookie(_admit(visit, login), "sign-in", "")


@router.post("/sign-out")
def sign_out(visit: Visiting) -> Response:
    visit.sessions.close(visit.cookie("session"))
    return visit.set_cookie(go_to("/"), "session", "")
