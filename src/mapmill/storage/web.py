"""Read files from any HTTP server, which may not honour ranges or say when a file changes.

fsspec's HTTP client is not used: it shows no response's ETag, so it cannot notice a change.
"""

import gzip
import re
import shutil
import ssl
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from urllib.parse import unquote_to_bytes, urljoin

import urllib3
from urllib3 import BaseHTTPResponse

from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged, StorageError
from mapmill.spec.units import KB, MB
from mapmill.spec.urls import Url
from mapmill.storage.http import Busy, Transient, retry_request, send
from mapmill.storage.local import os_errors
from mapmill.storage.retry import backoff, retry

_MAX_REDIRECTS, _MAX_DOWNLOADS = 10, 5
# A host that has never answered is more likely mistyped than restarting.
_FIRST_PATIENCE_S = 5
_LONGEST_PAUSE_S = 60
_ENCODINGS = ("gzip", "x-gzip", "deflate", "br", "zstd", "compress")


class _CutShort(Transient):
    """A response whose body has, or may have, ended early."""


def _send(url: Url, wanted: str | None) -> BaseHTTPResponse:
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={wanted}"} if wanted else {})
    if url.user:
        login = unquote_to_bytes(url.user[:-1] + ":" * (":" not in url.user)).decode("latin-1")
        headers |= urllib3.make_headers(basic_auth=login)
    try:
        bare = urllib3.util.parse_url(replace(url, user="").text)
        if not bare.host:
            raise ValueError
    except ValueError:
        raise StorageError(f"{url.name} is not a valid URL") from None
    try:
        trusted = ssl.get_default_verify_paths().cafile
        return send("GET", bare.url, None, headers, trusted, stream=True)
    except Busy as error:
        time.sleep(min(error.retry_after_s, _LONGEST_PAUSE_S))
        raise


def _redirected(url: Url, location: str) -> Url:
    """The password goes only to the server that it was given for."""
    target = Url.parse(urljoin(replace(url, user="").text, location))
    if not target.is_http:
        raise StorageError(f"{url.name} redirects to a URL that is not HTTP")
    same = (target.scheme, target.path.partition("/")[0]) == (
        url.scheme,
        url.path.partition("/")[0],
    )
    return replace(target, user=url.user) if same else target


@contextmanager
def _get(url: Url, wanted: str | None = None) -> Iterator[tuple[BaseHTTPResponse, Url]]:
    """One try: the response, whose body is yet to be read, and the URL that gave it."""
    target = url
    for _ in range(_MAX_REDIRECTS):
        response = _send(target, wanted)
        try:
            if not (location := response.get_redirect_location()):
                yield response, target
                return
        except (urllib3.exceptions.HTTPError, EOFError):
            raise _CutShort("the server's answer was cut short") from None
        finally:
            # A connection whose body was read to its end has already gone back to the pool.
            response.close()
            response.release_conn()
        target = _redirected(target, location)
    raise StorageError(f"{url.name} redirects more than {_MAX_REDIRECTS} times")


def _refusal(url: Url, response: BaseHTTPResponse) -> StorageError:
    advice = "; check its password or token, which may have expired"
    return StorageError(
        f"cannot read {url.name}: the server answers {response.status} {response.reason}"
        + (advice if response.status in (401, 403) else "")
    )


def _encoding(response: BaseHTTPResponse) -> str:
    """Other values, such as `utf-8` and `aws-chunked`, are labels that change no byte."""
    named = re.findall(r"[\w-]+", response.headers.get("Content-Encoding", "").lower())
    return ", ".join(each for each in named if each in _ENCODINGS)


def _version(response: BaseHTTPResponse) -> str:
    """The ETag, if it promises the same bytes. A date does not: it counts whole seconds."""
    tag = response.headers.get("ETag", "")
    return "" if tag.startswith("W/") or _encoding(response) else tag.strip('"')


def _range_of(response: BaseHTTPResponse) -> tuple[int, int, int] | None:
    """The start and end of a partial response, and the size of the file."""
    found = re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", response.headers.get("Content-Range", ""))
    if response.status != 206 or not found:
        return None
    return int(found[1]), int(found[2]) + 1, int(found[3])


def _refuse_page(url: Url, response: BaseHTTPResponse, head: bytes) -> None:
    """A login form, an error page or a folder's index often comes with the status 200."""
    labelled = response.headers.get("Content-Type", "").lower().startswith("text/html")
    start = rb"<" if labelled else rb"<(?:!doctype html|html)\b"
    is_page = re.match(rb"(?:\xef\xbb\xbf)?\s*" + start, head, re.I)
    if is_page and not re.search(r"/.*\.x?html?$", url.path, re.I):
        raise StorageError(
            f"{url.name} is a web page, not a data file: give the URL that downloads the file "
            "itself (a folder cannot be listed over HTTP), or save the page and read that"
        )


def probe(url: Url) -> tuple[Blob, Url] | None:
    """The file and the URL after redirects. With no version, it cannot be read by range.

    It asks with GET, since a signed URL allows no other method.
    """
    give_up_s = time.monotonic() + _FIRST_PATIENCE_S

    def ask() -> tuple[Blob, Url] | None:
        try:
            with _get(url, f"0-{KB - 1}") as (response, target):
                if response.status in (404, 410):
                    return None
                # An empty file has no range to give.
                if response.status not in (200, 206, 416):
                    raise _refusal(url, response)
                if not (given := _range_of(response)) or not (version := _version(response)):
                    return Blob(url.location, 0), target
                _refuse_page(url, response, response.read(KB, decode_content=False))
                return Blob(url.location, given[2], version), target
        except Transient as error:
            if isinstance(error, Busy | _CutShort) or time.monotonic() < give_up_s:
                raise
            raise StorageError(f"cannot read {url.name}: {error}") from None

    return retry_request(f"read {url.name}", ask)


def _read_some(url: Url, blob: Blob, start: int, end: int) -> bytes:
    """Bytes from `start` on, which are fewer than were asked for if the server caps ranges."""
    with _get(url, f"{start}-{end - 1}") as (response, _):
        if response.status in (404, 410):
            raise Damaged(blob.location, "has disappeared")
        if response.status not in (200, 206, 416):
            raise _refusal(Url.parse(blob.location), response)
        # A cache that lacks the file may send all of it.
        whole = 0, blob.size, int(response.headers.get("Content-Length", blob.size))
        at, last, size = _range_of(response) or whole
        if response.status == 416 or (size, _version(response)) != (blob.size, blob.version):
            raise Damaged(blob.location, "changed while the job was running")
        if not at <= start < last or (response.status == 206 and not _range_of(response)):
            raise StorageError(f"cannot read {blob.location}: the server sends the wrong range")
        while at < start and (skipped := response.read(min(start - at, MB), decode_content=False)):
            at += len(skipped)
        data = response.read(min(end, last) - start, decode_content=False)
        if len(data) < min(end, last) - start:
            raise EOFError
        return data


def read(urls: Sequence[Url], blob: Blob, start: int, end: int) -> bytes:
    """Read from the first URL that works: where a redirect led may have expired since."""

    def some() -> bytes:
        for url in urls[:-1]:
            with suppress(StorageError):
                return _read_some(url, blob, start, end)
        return _read_some(urls[-1], blob, start, end)

    pieces = []
    while start < end:
        pieces.append(retry_request(f"read {blob.location}", some))
        start += len(pieces[-1])
    return b"".join(pieces)


def _save(url: Url, response: BaseHTTPResponse, path: str) -> int:
    encoding = _encoding(response)
    # Servers label a .gz file with its own compression, which its reader will unpack.
    if url.compression == encoding.removeprefix("x-"):
        encoding = ""
    if encoding not in ("", "gzip", "x-gzip"):
        raise StorageError(
            f"{url.name} comes with the Content-Encoding {encoding}, which is unsupported: "
            "download it, and read the copy"
        )
    with os_errors(f"copy {url.name} to", path), open(path, "wb") as file:
        body = gzip.GzipFile(fileobj=response, mode="rb") if encoding else response
        try:
            _refuse_page(url, response, head := body.read(KB))
            file.write(head)
            shutil.copyfileobj(body, file, MB)
        except (gzip.BadGzipFile, zlib.error):
            raise StorageError(f"{url.name} is not the gzip that its server says it is") from None
        return file.tell()


def download(url: Url, path: str) -> None:
    """Copy a file. Each try starts over, so the copy is of one version."""
    sizes: set[int] = set()

    def once() -> _CutShort | None:
        try:
            with _get(url) as (response, _):
                if response.status != 200:
                    raise _refusal(url, response)
                size, headers = _save(url, response, path), response.headers
        except _CutShort as error:
            return error
        # Otherwise a broken connection looks like the end, and only a second copy can tell.
        has_end = "Content-Length" in headers or "Transfer-Encoding" in headers
        if has_end or size == max(sizes, default=-1):
            return None
        sizes.add(size)
        return _CutShort("the server gives no length, and sends another amount each time")

    def whole() -> None:
        # Counted apart from other errors, since one try may take longer than all their patience.
        if cut_short := retry_request(f"read {url.name}", once):
            raise cut_short

    try:
        retry(whole, _CutShort, islice(backoff(0.05, 2), _MAX_DOWNLOADS))
    except _CutShort as error:
        raise StorageError(f"cannot read {url.name}: {error}") from None
