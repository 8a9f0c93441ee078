"""Send files straight to a server's storage, leaving out what is there already."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from xxhash import xxh3_128

from mapmill.client.server import Client
from mapmill.runner.loop import ProgressListener
from mapmill.spec import api
from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import Damaged, StorageError, UsageError
from mapmill.spec.failure import SURROGATE
from mapmill.spec.summary import UPLOADING, Progress
from mapmill.spec.units import MB
from mapmill.storage.anywhere import RoutingStore
from mapmill.storage.base import read_chunks
from mapmill.storage.http import persist
from mapmill.storage.signed import put_to

_AT_ONCE = 4


@dataclass(frozen=True)
class PendingUpload:
    name: str
    blob: Blob
    kind: api.FileKind = "raw"


class Uploader:
    def __init__(self, client: Client, store: RoutingStore, watch: ProgressListener | None) -> None:
        self._client, self._store, self._watch = client, store, watch
        self.sent_bytes = 0

    def upload(self, files: Sequence[PendingUpload]) -> list[api.File]:
        for file in files:
            if SURROGATE.search(file.name) or len(file.name) > api.MAX_NAME_CHARACTERS:
                raise UsageError(
                    f"{file.name} cannot be uploaded: a server takes names in UTF-8, "
                    f"of up to {api.MAX_NAME_CHARACTERS:,} characters"
                )
        done: list[api.File] = []
        self._done_bytes, self._done_files = 0, 0
        self._total = sum(file.blob.size for file in files), len(files)
        pool = ThreadPoolExecutor(_AT_ONCE)
        try:
            for at in range(0, len(files), api.MAX_UPLOADS_AT_ONCE):
                done += self._batch(files[at : at + api.MAX_UPLOADS_AT_ONCE], pool)
                self._done_files = len(done)
                self._advance(0)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return done

    def _advance(self, size: int) -> None:
        self._done_bytes += size
        if self._watch:
            (total_bytes, total), done = self._total, self._done_files
            self._watch.update(
                Progress(UPLOADING, "upload", self._done_bytes, total_bytes, done, total)
            )

    def _described(self, file: PendingUpload) -> api.NewFile:
        blob, digest = file.blob, xxh3_128()
        if is_s3(blob.location) and blob.version:
            digest.update(f"{blob.location} {blob.version}".encode())
        else:
            for chunk in read_chunks(self._store, blob, 0, blob.size, MB):
                digest.update(chunk)
        return api.NewFile(file.name, blob.size, digest.hexdigest(), file.kind)

    def _batch(self, files: Sequence[PendingUpload], pool: ThreadPoolExecutor) -> list[api.File]:
        described = list(pool.map(self._described, files))
        blobs = dict(zip(described, (file.blob for file in files), strict=True))
        uploads = self._client.begin_uploads(described)
        self._advance(sum(each.file.size - each.missing_bytes for each in uploads))
        pending = dict(zip(described, uploads, strict=True))
        while parts := [(blobs[new], part) for new, each in pending.items() for part in each.parts]:
            for size in pool.map(self._send, parts):
                self.sent_bytes += size
                self._advance(size)
            more = [
                new
                for new, each in pending.items()
                if each.missing_bytes > sum(part.size for part in each.parts)
            ]
            pending = dict(zip(more, self._client.begin_uploads(more) if more else (), strict=True))
        stored = [each.file for each in uploads]
        if all(file.ready for file in stored):
            return stored
        return self._client.complete_uploads([file.id for file in stored])

    def _send(self, piece: tuple[Blob, api.Part]) -> int:
        blob, part = piece
        try:
            # It still has the version that was digested, or this fails.
            data = self._store.read(blob, part.offset, part.offset + part.size)
        except Damaged:
            raise StorageError(f"{blob.location} changed while it was being uploaded") from None
        persist(f"upload {blob.location}", lambda: put_to(part.url, [data], blob.location))
        return part.size
