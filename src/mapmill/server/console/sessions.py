"""Who is signed in. A session's tokens are stored under a key that only its cookie holds."""

import hashlib
import secrets
import threading
import time
from base64 import urlsafe_b64encode

import msgspec
from cryptography.fernet import Fernet
from sqlalchemy import delete, insert, select, update

from mapmill.identity import oauth
from mapmill.identity.oauth import Login
from mapmill.server.accounts import Accounts, Caller
from mapmill.server.database import Database
from mapmill.server.errors import ApiError
from mapmill.server.schema import sessions
from mapmill.spec.errors import UsageError

SESSION_S = 12 * 3600
# A refresh token may be good for one use.
_renewing = threading.Lock()


def _name(cookie: str) -> str:
    return hashlib.sha256(f"name {cookie}".encode()).hexdigest()


def _cipher(cookie: str) -> Fernet:
    return Fernet(urlsafe_b64encode(hashlib.sha256(f"key {cookie}".encode()).digest()))


def _sealed(cookie: str, login: Login) -> bytes:
    return _cipher(cookie).encrypt(msgspec.json.encode(login))


class Sessions:
    def __init__(self, database: Database, accounts: Accounts) -> None:
        self._database, self._accounts = database, accounts

    def open(self, login: Login) -> str:
        """Return the cookie."""
        self._accounts.identify(login.access_token)
        cookie, now_s = secrets.token_urlsafe(), time.time()
        row = {"id": _name(cookie), "login": _sealed(cookie, login), "ends_s": now_s + SESSION_S}
        with self._database.write() as connection:
            connection.execute(delete(sessions).where(sessions.c.ends_s < now_s))
            connection.execute(insert(sessions).values(row))
        return cookie

    def _login(self, cookie: str) -> Login | None:
        this = (sessions.c.id == _name(cookie), sessions.c.ends_s > time.time())
        with self._database.read() as connection:
            sealed = connection.scalar(select(sessions.c.login).where(*this))
        return msgspec.json.decode(_cipher(cookie).decrypt(sealed), type=Login) if sealed else None

    def _renewed(self, cookie: str, stale: Login) -> Login | None:
        with _renewing:
            if (login := self._login(cookie)) == stale:
                values = {"login": _sealed(cookie, login := oauth.renew(stale))}
                with self._database.write() as connection:
                    connection.execute(
                        update(sessions).where(sessions.c.id == _name(cookie)), values
                    )
            return login

    def caller(self, cookie: str) -> Caller | None:
        try:
            login = self._login(cookie) if cookie else None
            if login and login.can_renew and (login.expires_s or 0) < time.time() + 5:
                login = self._renewed(cookie, login)
            if login is None:
                return None
            token = login.access_token
            return self._accounts.remembered(token) or self._accounts.identify(token)
        except (ApiError, UsageError) as error:
            if isinstance(error, ApiError) and error.status != 401:
                raise
            return None

    def close(self, cookie: str) -> None:
        with self._database.write() as connection:
            connection.execute(delete(sessions).where(sessions.c.id == _name(cookie)))
