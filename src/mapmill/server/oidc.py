"""Check tokens against an OpenID provider that is found by discovery."""

import logging
import threading
import time
from typing import Any

import jwt

from mapmill.identity.openid import discover, get_json
from mapmill.server.errors import unauthorized, unavailable
from mapmill.server.settings import OidcSettings
from mapmill.spec.errors import StorageError

# Never one with a shared secret: a public key would pass for that.
ALGORITHMS = ("RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "EdDSA")
# A withdrawn key is good for this long. An unknown one is asked for at once, but not too often.
_KEYS_LIFE_S, _ASK_EVERY_S = 300, 1
_CLOCK_SKEW_S = 10
_log = logging.getLogger(__name__)


class TokenVerifier:
    def __init__(self, settings: OidcSettings) -> None:
        self.settings = settings
        self.endpoints: dict[str, Any] = {}
        self._keys: dict[str | None, dict[str, Any]] = {}
        self._fetched_s = self._asked_s = float("-inf")
        self._lock = threading.Lock()

    def refresh(self) -> None:
        """If the provider is away, the keys that we have stay good."""
        self._asked_s, issuer = time.monotonic(), self.settings.issuer
        try:
            found = discover(issuer)
            keys = get_json(found["jwks_uri"])["keys"]
            self._keys = {key.get("kid"): key for key in keys if key.get("use", "sig") == "sig"}
            self.endpoints, self._fetched_s = found, time.monotonic()
        except (StorageError, AttributeError, KeyError, TypeError) as error:
            _log.warning("cannot read the OIDC provider's keys", extra={"reason": str(error)})

    def _key(self, name: str | None) -> dict[str, Any]:
        known = name in self._keys
        stale = not known or time.monotonic() - self._fetched_s > _KEYS_LIFE_S
        if stale and self._lock.acquire(timeout=0 if known else 2):
            try:
                if time.monotonic() - self._asked_s >= _ASK_EVERY_S:
                    self.refresh()
            finally:
                self._lock.release()
        if not self._keys:
            raise unavailable("the OIDC provider's keys cannot be read: see the server's log")
        if (key := self._keys.get(name)) is None:
            raise unauthorized("the token is signed by an unknown key")
        return key

    def claims(self, token: str) -> dict[str, Any]:
        try:
            header = jwt.get_unverified_header(token)
            if (algorithm := header.get("alg")) not in ALGORITHMS:
                raise unauthorized("the token's algorithm is not allowed")
            key = self._key(header.get("kid"))
            claims = jwt.decode(
                token,
                jwt.PyJWK(key, key.get("alg", algorithm)),
                ALGORITHMS,
                audience=self.settings.audience,
                issuer=self.settings.issuer,
                leeway=_CLOCK_SKEW_S,
                options={"require": ["exp", "iss", "aud", "sub"]},
            )
        except (jwt.PyJWTError, ValueError, TypeError, RecursionError) as error:
            raise unauthorized(f"the token is refused: {error}") from None
        # Keycloak marks its other kinds of token, which may have the same audience.
        if claims.get("typ") in ("ID", "Refresh", "Offline", "Logout") or not claims["sub"]:
            raise unauthorized("the token is not an access token")
        return claims

    def is_admin(self, claims: dict[str, Any]) -> bool:
        """The claim's name is a path with dots, unless a claim has just that name."""
        path = self.settings.roles_claim
        found: Any = claims
        for name in [path] if path in claims else path.split("."):
            found = found.get(name) if isinstance(found, dict) else None
        return self.settings.admin_role in (found if isinstance(found, list) else [found])
