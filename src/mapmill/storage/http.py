"""Sends HTTP requests, and retries those that fail for a passing reason."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3

from mapmill.spec.errors import StorageError
from mapmill.storage.base import Bytes
from mapmill.storage.retry import backoff, retry

T = TypeVar("T")
# Long enough for a server to restart or a route to heal.
PATIENCE_S = 120
CONNECT_TIMEOUT_S, READ_TIMEOUT_S = 5, 30
TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)


class Transient(Exception):
    """An error after which the same request may work in a moment."""


class Busy(Transient):
    """An answer that asks for the request to be made again later."""

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def retry_request(what: str, request: Callable[[], T], patience_s: float = PATIENCE_S) -> T:
    """Retry a request after `Transient` errors, and in the end raise "cannot {what}: ..."."""
    try:
        return retry(request, Transient, backoff(0.05, 2, patience_s))
    except Transient as error:
        raise StorageError(f"cannot {what}: {error}") from None


@cache
def _pool(scheme: str, host: str, ca_file: str | None) -> urllib3.PoolManager:
    trusted = ca_file or os.environ.get("AWS_CA_BUNDLE")
    proxy = getproxies().get(scheme)
    if proxy and host not in ("localhost", "127.0.0.1", "::1") and not proxy_bypass(host):
        return urllib3.ProxyManager(proxy, ca_certs=trusted, maxsize=64)
    return urllib3.PoolManager(ca_certs=trusted, maxsize=64)


def send(
    method: str,
    url: str,
    body: Bytes | Sequence[Bytes] | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: str | None = None,
    stream: bool = False,
) -> urllib3.BaseHTTPResponse:
    """One try. Errors name the host and never the URL, which may be a credential."""
    parts = urlsplit(url)
    try:
        response = _pool(parts.scheme, parts.hostname or "", ca_file).request(
            method,
            url,
            body=body,  # type: ignore[arg-type]
            headers=headers,
            retries=False,
            timeout=urllib3.Timeout(connect=CONNECT_TIMEOUT_S, read=READ_TIMEOUT_S),
            # An object stored with a Content-Encoding must arrive as it is stored.
            decode_content=False,
            preload_content=not stream,
        )
    except urllib3.exceptions.HTTPError as error:
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            raise StorageError(
                f"the certificate of {parts.netloc} is not trusted: {error}"
            ) from None
        cause, reason = error.__cause__, type(error).__name__
        if isinstance(cause, OSError) and cause.strerror:
            reason = cause.strerror
        if isinstance(error, urllib3.exceptions.ProtocolError | urllib3.exceptions.SSLError):
            reason = f"it hung up; is {parts.scheme}:// right?"
        raise Transient(f"{parts.netloc} does not answer ({reason})") from None
    if response.status in TRANSIENT_STATUSES:
        api_error = re.match(rb'{"error":{"code":"\w+","message":"([ -~]*)"}}', response.data)
        why = api_error[1].decode() if api_error else response.reason
        after = response.headers.get("Retry-After", "")
        message = f"{parts.netloc} answers {response.status}: {why}"
        raise Busy(message, int(after) if after.isdecimal() else 0)
    return response
