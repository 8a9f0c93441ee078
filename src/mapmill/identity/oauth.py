"""An OAuth 2 and OIDC client: discovery, and getting, refreshing and revoking tokens."""

import base64
import hashlib
import json
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import quote_plus, urlencode

from msgspec import Struct
from msgspec.structs import replace

from mapmill.spec.api import Provider
from mapmill.spec.errors import StorageError, UsageError
from mapmill.storage.http import retry_request, send

_RETRY_FOR_S = 1
_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


class OAuthError(UsageError):
    """An error response from the provider, with its OAuth error code."""

    def __init__(self, answer: Mapping[str, Any]) -> None:
        self.code = str(answer.get("error"))
        super().__init__(f"the login is refused: {answer.get('error_description') or self.code}")


def _request_json(
    url: str, body: bytes | None = None, **headers: str
) -> tuple[int, dict[str, Any]]:
    method = "POST" if body else "GET"
    response = retry_request(
        "reach the OIDC provider", lambda: send(method, url, body, headers), _RETRY_FOR_S
    )
    try:
        return response.status, {**json.loads(response.data or "{}")}
    except (ValueError, TypeError):
        raise StorageError(f"{url} answers {response.status}, and not with JSON") from None


def get_json(url: str) -> dict[str, Any]:
    status, answer = _request_json(url)
    if status != 200:
        raise StorageError(f"{url} answers {status}")
    return answer


def discover(issuer: str) -> dict[str, Any]:
    found = get_json(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if found.get("issuer") != issuer:
        raise StorageError(f"the OIDC provider's issuer is {found.get('issuer')}, not {issuer}")
    return found


def post_form(url: str, client_id: str, secret: str, form: Mapping[str, str]) -> dict[str, Any]:
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    if secret:
        pair = f"{quote_plus(client_id)}:{quote_plus(secret)}".encode()
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    status, answer = _request_json(
        url, urlencode({"client_id": client_id, **form}).encode(), **headers
    )
    if status != 200:
        raise OAuthError(answer)
    return answer


def pkce() -> tuple[str, dict[str, str]]:
    """Return a PKCE code verifier, and the request parameters with its challenge."""
    verifier = secrets.token_urlsafe(48)
    digest = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest())
    return verifier, {
        "code_challenge": digest.decode().rstrip("="),
        "code_challenge_method": "S256",
    }


class Login(Struct, frozen=True, omit_defaults=True):
    """An access token, with what is needed to refresh and revoke it."""

    access_token: str
    expires_s: float | None = None
    refresh_token: str = ""
    token_endpoint: str = ""
    revocation_endpoint: str = ""
    client_id: str = ""
    # For the client credentials grant, which has no refresh token and is repeated instead.
    client_secret: str = ""

    @property
    def can_renew(self) -> bool:
        return bool(self.refresh_token or self.client_secret)


def _request_tokens(login: Login, **form: str) -> Login:
    tokens = post_form(login.token_endpoint, login.client_id, login.client_secret, form)
    return replace(
        login,
        access_token=tokens["access_token"],
        expires_s=time.time() + float(tokens["expires_in"]) if "expires_in" in tokens else None,
        refresh_token=tokens.get("refresh_token", login.refresh_token),
    )


def _new_login(provider: Provider, client_id: str = "", secret: str = "") -> tuple[Login, str]:
    """Return a Login with no token yet, and the provider's device authorization endpoint."""
    found = discover(provider.issuer)
    endpoints = found["token_endpoint"], found.get("revocation_endpoint", "")
    login = Login("", None, "", *endpoints, client_id or provider.client_id, secret)
    return login, found.get("device_authorization_endpoint", "")


def by_password(provider: Provider, username: str, password: str) -> Login:
    form = {"username": username, "password": password, "scope": provider.scope}
    return _request_tokens(_new_login(provider)[0], grant_type="password", **form)


def by_client_secret(provider: Provider, client_id: str, secret: str) -> Login:
    return renew(_new_login(provider, client_id, secret)[0])


def by_code(
    token_endpoint: str, client_id: str, code: str, verifier: str, return_url: str
) -> Login:
    form = {"code": code, "code_verifier": verifier, "redirect_uri": return_url}
    login = Login("", token_endpoint=token_endpoint, client_id=client_id)
    return _request_tokens(login, grant_type="authorization_code", **form)


def by_device(provider: Provider, ask: Callable[[str, str], None]) -> Login:
    """Log in by device code. `ask` shows the user the URL to open and the code to confirm."""
    (login, endpoint), (verifier, challenge) = _new_login(provider), pkce()
    if not endpoint:
        raise UsageError(f"{provider.issuer} has no device login: try --password")
    device = post_form(endpoint, login.client_id, "", {"scope": provider.scope, **challenge})
    ask(device.get("verification_uri_complete") or device["verification_uri"], device["user_code"])
    pause_s = float(device.get("interval", 5))
    form = {"device_code": device["device_code"], "code_verifier": verifier}
    while True:
        time.sleep(pause_s)
        try:
            return _request_tokens(login, grant_type=_DEVICE_GRANT, **form)
        except OAuthError as error:
            if error.code not in ("authorization_pending", "slow_down"):
                raise
            pause_s += 5 * (error.code == "slow_down")


def renew(login: Login) -> Login:
    if login.client_secret:
        return _request_tokens(login, grant_type="client_credentials")
    try:
        return _request_tokens(login, grant_type="refresh_token", refresh_token=login.refresh_token)
    except OAuthError:
        raise UsageError("your login has expired: run `mr login`") from None


def revoke(login: Login) -> None:
    if login.refresh_token and login.revocation_endpoint:
        form = {"token": login.refresh_token, "token_type_hint": "refresh_token"}
        post_form(login.revocation_endpoint, login.client_id, login.client_secret, form)
