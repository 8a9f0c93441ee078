"""Map output from earlier runs, on a disk or on S3, by a key that covers all that it depends on.

An entry is a folder of files and a checksummed record, which is written last. So what a crash or
damage leaves is never taken for an entry.
"""

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from msgspec import Struct
from xxhash import xxh3_64, xxh3_64_hexdigest

from mapmill.runner.workfiles import free, remove
from mapmill.spec import wire
from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import Damaged, StorageError
from mapmill.spec.tasks import TaskResult, WrittenFile
from mapmill.spec.units import GB, MB
from mapmill.storage.anywhere import RoutingStore
from mapmill.storage.base import read_chunks
from mapmill.storage.local import cache_folder, os_errors

DEFAULT_LIMIT_BYTES = 10 * GB
# Only what lies in this is ever removed, whatever folder the user names.
_OWN = "mapmill-cache-1"
_RECORD = "record"


def default_cache(output: str | None) -> str:
    if output and is_s3(output):
        return f"{posixpath.dirname(output.rstrip('/'))}/.mapmill"
    return str(cache_folder("incremental"))


class _Record(Struct, frozen=True):
    key: str
    result: TaskResult


@dataclass(frozen=True)
class CacheEntry:
    key: str
    size: int
    used_s: float


class MapOutputCache:
    def __init__(self, place: str, store: RoutingStore) -> None:
        self.folder = f"{place.rstrip('/') if is_s3(place) else os.path.abspath(place)}/{_OWN}"
        self._store = store

    def open(self) -> None:
        if not is_s3(self.folder):
            # It holds pickles, so it is this user's alone.
            with os_errors("write", self.folder):
                os.makedirs(self.folder, 0o700, exist_ok=True)
                if os.geteuid() not in (os.stat(self.folder).st_uid, 0):
                    raise StorageError(f"the cache {self.folder} belongs to another user")

    def _carry(self, file: WrittenFile, source: str, target: str) -> None:
        """A shuffle file never changes, and is checked when it is read. Others are checked here."""
        blob, location, store = file.blob(source), file.blob(target).location, self._store
        if is_s3(source) and is_s3(target) and file.checksum is None:
            store.s3.copy(blob, location)
            return
        if not is_s3(target):
            remove(location)
        if not (is_s3(source) or is_s3(target)) and file.checksum is None:
            with suppress(OSError):
                os.makedirs(target, exist_ok=True)
                os.link(blob.location, location)
                return
        upload, checksum = store.create(location), xxh3_64()
        try:
            for chunk in read_chunks(store, blob, 0, blob.size, MB):
                upload.write(chunk)
                checksum.update(chunk)
            if file.checksum not in (None, checksum.intdigest()):
                raise Damaged(blob.location, "is corrupt")
            upload.commit()
        finally:
            upload.discard()

    def _write_record(self, key: str, result: TaskResult) -> None:
        data, upload = (
            wire.encode(_Record(key, result)),
            self._store.create(f"{self.folder}/{key}/{_RECORD}"),
        )
        upload.write(xxh3_64_hexdigest(data).encode() + data)
        upload.commit()

    def look_up(self, key: str) -> TaskResult | None:
        with suppress(StorageError, ValueError):
            if blob := self._store.find(f"{self.folder}/{key}/{_RECORD}"):
                data = self._store.read(blob, 0, blob.size)
                record = wire.decode(data[16:], _Record)
                if data[:16] == xxh3_64_hexdigest(data[16:]).encode() and record.key == key:
                    return record.result  # type: ignore[no-any-return]
        return None

    def take(self, key: str, result: TaskResult, folder: str) -> bool:
        """Put an entry's files in an attempt's folder. False if they are not whole."""
        try:
            for file in result.written():
                self._carry(file, f"{self.folder}/{key}", folder)
                found = self._store.find(file.blob(folder).location)
                if not found or found.size != file.size:
                    raise Damaged(key, "is cut short")
            self._write_record(key, result)
        except StorageError:
            # The attempt is about to write these, and must not write through a link.
            free(self._store, [f"{folder}/"])
            return False
        return True

    def put(self, key: str, result: TaskResult, folder: str) -> None:
        free(self._store, [f"{self.folder}/{key}/{_RECORD}"])
        for file in result.written():
            self._carry(file, folder, f"{self.folder}/{key}")
        self._write_record(key, result)

    def _contents(self) -> Iterator[tuple[Blob, float]]:
        if is_s3(self.folder):
            yield from self._store.s3.dated_under(f"{self.folder}/")
            return
        for folder, _, names in os.walk(self.folder):
            for name in names:
                with suppress(OSError):
                    status = os.stat(path := f"{folder}/{name}")
                    yield Blob(path, status.st_size), status.st_mtime

    def entries(self) -> list[CacheEntry]:
        """The latest used first, with what crashes have left."""
        sizes, used_s = Counter[str](), dict[str, float]()
        for blob, written_s in self._contents():
            key = blob.location.removeprefix(f"{self.folder}/").partition("/")[0]
            if re.fullmatch("[0-9a-f]{32}", key):
                sizes[key] += blob.size
                used_s[key] = max(used_s.get(key, 0), written_s)
        found = (CacheEntry(key, size, used_s[key]) for key, size in sizes.items())
        return sorted(found, key=lambda entry: -entry.used_s)

    def trim(self, limit_bytes: int) -> int:
        """Return the size that is left."""
        kept_bytes, spare = 0, list[str]()
        for entry in self.entries():
            if spare or kept_bytes + entry.size > limit_bytes or not limit_bytes:
                spare.append(f"{self.folder}/{entry.key}/")
            else:
                kept_bytes += entry.size
        free(self._store, spare)
        return kept_bytes
