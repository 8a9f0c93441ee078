"""Requests to an OpenID provider, for the command line and the server alike."""

import base64
import hashlib
import json
import secrets
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote_plus, urlencode

from mapmill.spec.errors import StorageError, UsageError
from mapmill.storage.http import persist, send

_PATIENCE_S = 1


class Denied(UsageError):
    def __init__(self, answer: Mapping[str, Any]) -> None:
        self.code = str(answer.get("error"))
        super().__init__(f"the login is refused: {answer.get('error_description') or self.code}")


def _exchange(url: str, body: bytes | None = None, **headers: str) -> tuple[int, dict[str, Any]]:
    method = "POST" if body else "GET"
    response = persist(
        "reach the OIDC provider", lambda: send(method, url, body, headers), _PATIENCE_S
    )
    try:
        return response.status, {**json.loads(response.data or "{}")}
    except (ValueError, TypeError):
        raise StorageError(f"{url} answers {response.status}, and not with JSON") from None


def get_json(url: str) -> dict[str, Any]:
    status, answer = _exchange(url)
    if status != 200:
        raise StorageError(f"{url} answers {status}")
    return answer


def discover(issuer: str) -> dict[str, Any]:
    found = get_json(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
    if found.get("issuer") != issuer:
        raise StorageError(f"the OIDC provider calls itself {found.get('issuer')}, not {issuer}")
    return found


def post_form(url: str, client_id: str, secret: str, form: Mapping[str, str]) -> dict[str, Any]:
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    if secret:
        pair = f"{quote_plus(client_id)}:{quote_plus(secret)}".encode()
        headers["Authorization"] = f"Basic {base64.b64encode(pair).decode()}"
    status, answer = _exchange(url, urlencode({"client_id": client_id, **form}).encode(), **headers)
    if status != 200:
        raise Denied(answer)
    return answer


def pkce() -> tuple[str, dict[str, str]]:
    """A verifier, and the parameters that commit to it."""
    verifier = secrets.token_urlsafe(48)
    digest = base64.urlsafe_b64encode(hashlib.sha256(verifier.encode()).digest())
    return verifier, {
        "code_challenge": digest.decode().rstrip("="),
        "code_challenge_method": "S256",
    }
