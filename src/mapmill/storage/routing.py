"""A store for local paths and s3:// alike, which loads S3's client only if it is needed."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from mapmill.spec.blob import Blob, is_s3
from mapmill.storage.base import ObjectWriter, Store
from mapmill.storage.local import LocalStore

if TYPE_CHECKING:
    from mapmill.storage.s3 import S3


class RoutingStore:
    def __init__(self, patient: bool = False) -> None:
        """`patient` is for a worker, whose runner has already reached S3."""
        self._local, self._patient = LocalStore(), patient

    @cached_property
    def s3(self) -> "S3":
        from mapmill.storage.http import PATIENCE_S
        from mapmill.storage.s3 import S3

        s3 = S3()
        if self._patient:
            s3.patience_s = PATIENCE_S
        return s3

    @cached_property
    def _signed(self) -> Store:
        from mapmill.storage.signed import SignedStore

        return SignedStore(self.s3)

    def _of(self, location: str) -> Store:
        return self._signed if is_s3(location) else self._local

    def find(self, location: str) -> Blob | None:
        if is_s3(location):
            return self.s3.stat(location)
        return Blob(location, os.path.getsize(location)) if os.path.isfile(location) else None

    def request_bytes(self, blob: Blob) -> int:
        return self._of(blob.location).request_bytes(blob)

    def expect(self, blobs: Sequence[Blob]) -> None:
        if objects := [blob for blob in blobs if is_s3(blob.location)]:
            self._signed.expect(objects)

    def read(self, blob: Blob, start: int, end: int) -> bytes:
        return self._of(blob.location).read(blob, start, end)

    def create(self, location: str, *, durable: bool = False) -> ObjectWriter:
        return self._of(location).create(location, durable=durable)
