"""Get, renew and revoke tokens at an OpenID provider."""

import time
from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from mapmill.identity.openid import Denied, discover, pkce, post_form
from mapmill.spec.api import Provider
from mapmill.spec.errors import UsageError

_DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


class Login(Struct, frozen=True, omit_defaults=True):
    access_token: str
    expires_s: float | None = None
    refresh_token: str = ""
    token_endpoint: str = ""
    revocation_endpoint: str = ""
    client_id: str = ""
    # Of a script's own client, which gets no refresh token and asks anew.
    client_secret: str = ""

    @property
    def can_renew(self) -> bool:
        return bool(self.refresh_token or self.client_secret)


def _granted(login: Login, **form: str) -> Login:
    tokens = post_form(login.token_endpoint, login.client_id, login.client_secret, form)
    return replace(
        login,
        access_token=tokens["access_token"],
        expires_s=time.time() + float(tokens["expires_in"]) if "expires_in" in tokens else None,
        refresh_token=tokens.get("refresh_token", login.refresh_token),
    )


def _blank(provider: Provider, client_id: str = "", secret: str = "") -> tuple[Login, str]:
    """Also return where a device's login begins."""
    found = discover(provider.issuer)
    endpoints = found["token_endpoint"], found.get("revocation_endpoint", "")
    login = Login("", None, "", *endpoints, client_id or provider.client_id, secret)
    return login, found.get("device_authorization_endpoint", "")


def by_password(provider: Provider, username: str, password: str) -> Login:
    form = {"username": username, "password": password, "scope": provider.scope}
    return _granted(_blank(provider)[0], grant_type="password", **form)


def by_client_secret(provider: Provider, client_id: str, secret: str) -> Login:
    return renew(_blank(provider, client_id, secret)[0])


def by_code(
    token_endpoint: str, client_id: str, code: str, verifier: str, return_url: str
) -> Login:
    form = {"code": code, "code_verifier": verifier, "redirect_uri": return_url}
    login = Login("", token_endpoint=token_endpoint, client_id=client_id)
    return _granted(login, grant_type="authorization_code", **form)


def by_device(provider: Provider, ask: Callable[[str, str], None]) -> Login:
    """`ask` is given the address to open and the code to confirm there."""
    (login, endpoint), (verifier, challenge) = _blank(provider), pkce()
    if not endpoint:
        raise UsageError(f"{provider.issuer} offers no login for devices: try --password")
    device = post_form(endpoint, login.client_id, "", {"scope": provider.scope, **challenge})
    ask(device.get("verification_uri_complete") or device["verification_uri"], device["user_code"])
    pause_s = float(device.get("interval", 5))
    form = {"device_code": device["device_code"], "code_verifier": verifier}
    while True:
        time.sleep(pause_s)
        try:
            return _granted(login, grant_type=_DEVICE_GRANT, **form)
        except Denied as error:
            if error.code not in ("authorization_pending", "slow_down"):
                raise
            pause_s += 5 * (error.code == "slow_down")


def renew(login: Login) -> Login:
    if login.client_secret:
        return _granted(login, grant_type="client_credentials")
    try:
        return _granted(login, grant_type="refresh_token", refresh_token=login.refresh_token)
    except Denied:
        raise UsageError("your login has expired: run `mr login`") from None


def revoke(login: Login) -> None:
    if login.refresh_token and login.revocation_endpoint:
        form = {"token": login.refresh_token, "token_type_hint": "refresh_token"}
        post_form(login.revocation_endpoint, login.client_id, login.client_secret, form)
