"""Where users' files and jobs lie in storage.

The headers of a download.

Where users' files lie: a folder or a bucket. Clients reach either through signed URLs.
"""

import os
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol
from urllib.parse import quote

import jwt
import msgspec

from mapmill.driver.work_files import remove
from mapmill.server.errors import ApiError, conflict
from mapmill.spec.errors import StorageError
from mapmill.storage.http import persist
from mapmill.storage.local import os_errors, sync
from mapmill.storage.routing import RoutingStore
from mapmill.storage.signed import URL_LIFE_S, put_to

SIGNED_PATH = "/storage"


def file_location(owner: str, kind: str, id: str) -> str:
    """No name that a user chose is ever part of a location."""
    return f"users/{owner}/{kind}/{id}"


def job_folder(owner: str, id: str) -> str:
    return f"users/{owner}/jobs/{id}"


def disposition(name: str) -> str:
    return f"attachment; filename*=UTF-8''{quote(name.rpartition('/')[2][-200:], safe='')}"


def download_headers(name: str) -> dict[str, str]:
    """A browser saves it, and never shows it."""
    return {
        "Content-Type": "application/octet-stream",
        "Content-Disposition": disposition(name),
        "Content-Security-Policy": "sandbox; default-src 'none'",
    }


class FileStore(Protocol):
    """Locations are relative to the root. A URL may be relative to the server's."""

    root: str

    def store(self) -> RoutingStore:
        """For one run, which waits out an outage."""

    def check(self) -> None: ...

    def begin(self, location: str) -> str: ...

    def received(self, location: str, upload: str) -> dict[int, str] | None:
        """The parts' tags by their numbers. None if the upload is over."""

    def part_url(self, location: str, upload: str, number: int, span: range) -> str: ...

    def put_part(
        self, location: str, upload: str, number: int, offset: int, data: bytes
    ) -> None: ...

    def finish(self, location: str, upload: str, tags: Sequence[str]) -> None: ...

    def size(self, location: str) -> int | None: ...

    def download_url(self, location: str, name: str, size: int) -> str: ...

    def sweep(self, prefix: str, kept: Collection[str]) -> None: ...


@dataclass(frozen=True)
class UrlClaims:
    """What a URL of the server's own allows: to write this part, or with part 0 to read."""

    location: str
    size: int
    part: int = 0
    offset: int = 0
    name: str = ""


class LocalFileStore:
    """An upload is the file itself, and a folder beside it with a mark for each part."""

    def __init__(self, folder: Path, secret: str) -> None:
        self.root, self._secret = str(folder), secret
        with os_errors("write", self.root):
            folder.mkdir(0o700, exist_ok=True)

    def store(self) -> RoutingStore:
        return RoutingStore()

    def check(self) -> None:
        if not os.access(self.root, os.W_OK):
            raise StorageError(f"cannot write in {self.root}")

    def marks(self, location: str) -> Path:
        return Path(self.root, f"{location}.parts")

    def begin(self, location: str) -> str:
        with os_errors("write", location):
            self.marks(location).mkdir(parents=True, exist_ok=True)
            Path(self.root, location).touch()
        return "begun"

    def received(self, location: str, upload: str) -> dict[int, str] | None:
        try:
            return {int(name): "" for name in os.listdir(self.marks(location))}
        except FileNotFoundError:
            return None

    def _url(self, permit: UrlClaims) -> str:
        claims = {**msgspec.to_builtins(permit), "exp": int(time.time()) + URL_LIFE_S}
        return f"{SIGNED_PATH}/{jwt.encode(claims, self._secret, 'HS256')}"

    def permit(self, signed: str) -> UrlClaims:
        try:
            return msgspec.convert(jwt.decode(signed, self._secret, ["HS256"]), UrlClaims)
        except (jwt.InvalidTokenError, ValueError):
            raise ApiError(403, "forbidden", "this URL has expired, or is not ours") from None

    def part_url(self, location: str, upload: str, number: int, span: range) -> str:
        return self._url(UrlClaims(location, len(span), number, span.start))

    @contextmanager
    def writing(self, location: str, number: int, offset: int) -> Iterator[BinaryIO]:
        if not self.marks(location).exists():
            raise conflict("this upload is over")
        with os_errors("write", location), open(f"{self.root}/{location}", "r+b") as file:
            file.seek(offset)
            yield file
            (self.marks(location) / str(number)).touch()

    def put_part(self, location: str, upload: str, number: int, offset: int, data: bytes) -> None:
        with self.writing(location, number, offset) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def finish(self, location: str, upload: str, tags: Sequence[str]) -> None:
        with os_errors("write", location):
            sync(str(self.marks(location).parent))
        remove(str(self.marks(location)))

    def size(self, location: str) -> int | None:
        blob = RoutingStore().find(f"{self.root}/{location}")
        return blob.size if blob else None

    def download_url(self, location: str, name: str, size: int) -> str:
        return self._url(UrlClaims(location, size, name=name[-200:]))

    def sweep(self, prefix: str, kept: Collection[str]) -> None:
        top = f"{self.root}/{prefix}"
        remove(str(self.marks(prefix)))
        if not kept:
            remove(top)
        for folder, _, names in os.walk(top, topdown=False):
            for path in (os.path.join(folder, name) for name in names):
                if os.path.relpath(path, self.root) not in kept:
                    remove(path)
            with suppress(OSError):
                os.rmdir(folder)


class S3FileStore:
    def __init__(self, url: str, public_endpoint: str | None) -> None:
        self.root, self._store = url.rstrip("/"), RoutingStore()
        # Also settles the client, which every fork then shares.
        self._store.s3.stat(f"{self.root}/users")
        # A client that is told at once can wait for itself, and holds none of our threads.
        self._s3 = self._store.s3.fork(patience_s=0)
        self._signing = (
            self._s3.signing_for(self.root, public_endpoint) if public_endpoint else self._s3
        )

    def store(self) -> RoutingStore:
        store = RoutingStore()
        store.s3 = self._store.s3.fork(self._store.s3.patience_s)
        return store

    def check(self) -> None:
        self._s3.get(f"{self.root}/users")

    def begin(self, location: str) -> str:
        return self._s3.begin_upload(f"{self.root}/{location}")

    def received(self, location: str, upload: str) -> dict[int, str] | None:
        return self._s3.part_tags(f"{self.root}/{location}", upload)

    def part_url(self, location: str, upload: str, number: int, span: range) -> str:
        return self._signing.part_url(f"{self.root}/{location}", upload, number, len(span))

    def put_part(self, location: str, upload: str, number: int, offset: int, data: bytes) -> None:
        url = self._s3.part_url(f"{self.root}/{location}", upload, number, len(data))
        persist(f"write {location}", lambda: put_to(url, [data], location), patience_s=0)

    def finish(self, location: str, upload: str, tags: Sequence[str]) -> None:
        self._s3.finish_upload(f"{self.root}/{location}", upload, tags)

    def size(self, location: str) -> int | None:
        blob = self._s3.stat(f"{self.root}/{location}")
        return blob.size if blob else None

    def download_url(self, location: str, name: str, size: int) -> str:
        return self._signing.download_url(f"{self.root}/{location}", disposition(name))

    def sweep(self, prefix: str, kept: Collection[str]) -> None:
        self._s3.abort_uploads(top := f"{self.root}/{prefix}")
        found = (blob.location for blob in self._s3.under(top))
        self._s3.delete(each for each in found if each.removeprefix(f"{self.root}/") not in kept)
