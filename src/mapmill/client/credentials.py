"""Chooses the server to use, and stores logins in a file that only the user can read."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

import msgspec
from msgspec import Struct

from mapmill.identity import oauth
from mapmill.identity.oauth import Login
from mapmill.identity.token_files import config_folder, local_server, write_private
from mapmill.spec.addresses import DEFAULT_SERVER, is_loopback, read_token
from mapmill.spec.errors import UsageError
from mapmill.storage.local import os_errors

# A token is renewed when it has less than this left.
_MARGIN_S = 15


class _Saved(Struct):
    current: str | None = None
    logins: dict[str, Login] = {}


def _read() -> _Saved:
    path = config_folder() / "credentials.json"
    try:
        with os_errors("read", str(path)):
            return (
                msgspec.json.decode(path.read_bytes(), type=_Saved) if path.exists() else _Saved()
            )
    except msgspec.DecodeError:
        raise UsageError(f"{path} is damaged: delete it, and run `mr login`") from None


@contextmanager
def _editing() -> Iterator[_Saved]:
    """Edit the saved logins under a lock, since a refresh token may be valid only once."""
    folder = config_folder()
    with os_errors("write", str(folder)):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield (saved := _read())
        write_private(folder / "credentials.json", msgspec.json.encode(saved).decode())
    finally:
        os.close(descriptor)


def server_url(given: str | None = None) -> str:
    url = given or os.environ.get("MAPMILL_SERVER") or _read().current
    url = (url or (local_server() or [DEFAULT_SERVER])[0]).strip().rstrip("/")
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        if parts.hostname and parts.port != 0 and parts.scheme in ("", "http", "https"):
            return (
                url if parts.scheme else f"http{'' if is_loopback(parts.hostname) else 's'}://{url}"
            )
    except ValueError:
        pass
    raise UsageError(f"{url} is not a server's URL, such as https://mapmill.example")


def remember(url: str, login: Login) -> None:
    with _editing() as saved:
        saved.current, saved.logins[url] = url, login


def forget(url: str) -> Login | None:
    with _editing() as saved:
        saved.current = None if saved.current == url else saved.current
        return saved.logins.pop(url, None)


class Credentials:
    """The access token for one server, which is renewed before it expires."""

    def __init__(self, url: str, token: str | None) -> None:
        token, local = token or read_token(), local_server()
        self._url, self._login = url, Login(token) if token else _read().logins.get(url)
        if self._login is None and local and local[0] == url and local[1]:
            self._login = Login(local[1])

    def token(self) -> str:
        if self._login is None:
            raise UsageError(
                f"you are not logged in to {self._url}: run `mr login {self._url}`, "
                "or start a server of your own with `mr server`"
            )
        if (self._login.expires_s or float("inf")) - time.time() < _MARGIN_S:
            self.renew()
        return self._login.access_token

    def renew(self) -> bool:
        if self._login is None or not self._login.can_renew:
            return False
        with _editing() as saved:
            if (login := saved.logins.get(self._url)) is None:
                raise UsageError(f"you have logged out of {self._url}: run `mr login`")
            # Another process may have renewed it meanwhile.
            fresh = login != self._login and (login.expires_s or 0) - time.time() > _MARGIN_S
            self._login = saved.logins[self._url] = login if fresh else oauth.renew(login)
        return True
