"""Objects behind signed URLs. This is the one way in which data moves to and from S3, or a
coordinator; only who signs differs."""

import re
import time
from collections.abc import Sequence
from typing import Protocol

from urllib3 import BaseHTTPResponse

from mapmill.spec.blob import Blob
from mapmill.spec.errors import Damaged, StorageError
from mapmill.spec.units import MB
from mapmill.storage.base import Bytes
from mapmill.storage.http import Transient, persist, send

URL_LIFE_S = 3600
# S3 takes at most 10,000 parts, so they double every 1,000: 8 GB in the first, 8 TB in all.
_PART_BYTES = 8 * MB
_REQUEST_BYTES = 4 * MB
_SIGNED_AT_ONCE = 100


class Signer(Protocol):
    def read_urls(self, locations: Sequence[str]) -> list[str]: ...

    def write_url(self, location: str, part: int, offset: int, only: bool) -> str:
        """`only` says that this part is the whole object."""

    def complete(self, location: str, tags: Sequence[str], durable: bool) -> None: ...


def _refusal(action: str, location: str, response: BaseHTTPResponse) -> Exception:
    text = response.data[:2000].decode(errors="replace")
    reason = " ".join(re.findall(r"<(?:Code|Message)>(.*?)</", text)) or text or response.reason
    if "RequestTimeout" in text or "ExpiredToken" in text:
        return Transient(reason)
    return StorageError(
        reason if response.status == 507 else f"cannot {action} {location}: {reason}"
    )


class SignedUpload:
    def __init__(self, signer: Signer, ca_file: str | None, location: str, durable: bool) -> None:
        self._signer, self._ca_file = signer, ca_file
        self._location, self._durable = location, durable
        self._pieces: list[Bytes] = []
        self._tags: list[str] = []
        self._buffered_bytes = self._sent_bytes = 0

    def write(self, data: Bytes) -> None:
        view = memoryview(data).cast("B") if len(data) else memoryview(b"")
        # Parts of one size, which some servers insist on.
        while len(view) > (room := (_PART_BYTES << len(self._tags) // 1000) - self._buffered_bytes):
            self._pieces.append(view[:room])
            view = view[room:]
            self._send(last=False)
        self._pieces.append(bytes(view))
        self._buffered_bytes += len(view)

    def _send(self, last: bool) -> None:
        body, part = b"".join(self._pieces), len(self._tags) + 1
        self._pieces, self._buffered_bytes = [], 0

        def put() -> str:
            url = self._signer.write_url(self._location, part, self._sent_bytes, last and part == 1)
            response = send("PUT", url, body, ca_file=self._ca_file)
            if response.status != 200:
                raise _refusal("write", self._location, response)
            return response.headers.get("ETag", "")

        self._tags.append(persist(f"write {self._location}", put))
        self._sent_bytes += len(body)

    def commit(self) -> None:
        self._send(last=True)
        self._signer.complete(self._location, self._tags, self._durable)

    def discard(self) -> None:
        """Parts that were sent go when the runner frees the attempt's folder."""
        self._pieces = []


class SignedStore:
    def __init__(self, signer: Signer, ca_file: str | None = None) -> None:
        self._signer, self._ca_file = signer, ca_file
        self._urls: dict[str, tuple[str, float]] = {}
        self._expected: list[str] = []
        self._places: dict[str, int] = {}

    def request_bytes(self, blob: Blob) -> int:
        return _REQUEST_BYTES

    def expect(self, blobs: Sequence[Blob]) -> None:
        self._expected = [blob.location for blob in blobs]
        self._places = {location: at for at, location in enumerate(self._expected)}

    def _url(self, location: str) -> str:
        url, stale_s = self._urls.get(location, ("", 0))
        if time.monotonic() < stale_s:
            return url
        at = self._places.get(location)
        wanted = [location] if at is None else self._expected[at : at + _SIGNED_AT_ONCE]
        # Early, since a URL ends with the temporary credentials that signed it.
        stale_s = time.monotonic() + URL_LIFE_S / 12
        urls = self._signer.read_urls(wanted)
        self._urls = {each: (url, stale_s) for each, url in zip(wanted, urls, strict=True)}
        return urls[0]

    def read(self, blob: Blob, start: int, end: int) -> bytes:
        if end <= start:
            return b""
        return persist(f"read {blob.location}", lambda: self._read(blob, start, end))

    def _read(self, blob: Blob, start: int, end: int) -> bytes:
        headers = {"Range": f"bytes={start}-{end - 1}"} | (
            {"If-Match": blob.version} if blob.version else {}
        )
        response = send("GET", self._url(blob.location), None, headers, self._ca_file)
        if response.status == 404:
            raise Damaged(blob.location, "has disappeared")
        if response.status not in (200, 206, 412, 416):
            self._urls = {}
            raise _refusal("read", blob.location, response)
        size = response.headers.get("Content-Range", f"/{len(response.data)}").rpartition("/")[2]
        version = response.headers.get("ETag", blob.version).strip('"')
        if response.status > 206 or size != str(blob.size) or blob.version not in ("", version):
            raise Damaged(blob.location, "changed while the job was running")
        return response.data[start:end] if response.status == 200 else response.data

    def create(self, location: str, *, durable: bool = False) -> SignedUpload:
        return SignedUpload(self._signer, self._ca_file, location, durable)
