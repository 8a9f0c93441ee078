"""The files that one attempt writes."""

import io
from typing import Any

from xxhash import xxh3_64

from mapmill.spec.tasks import WrittenFile
from mapmill.storage.base import ObjectWriter, Store


class AttemptFile(io.RawIOBase):
    """An upload, as a file object that libraries can write to. `close` does not commit it."""

    def __init__(self, name: str, upload: ObjectWriter, checksummed: bool) -> None:
        self.name, self.size = name, 0
        self._upload: ObjectWriter | None = upload
        self._hash = xxh3_64() if checksummed else None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.size

    def write(self, data: Any) -> int:
        view = memoryview(data)
        # A library's writer may still flush from its destructor after a failure.
        if self._upload:
            self._upload.write(view)
        if self._hash:
            self._hash.update(view)
        self.size += view.nbytes
        return view.nbytes

    def commit(self, pairs: int = 0, subfolder: str = "") -> WrittenFile:
        assert self._upload
        self._upload.commit()
        self._upload = None
        return WrittenFile(
            self.name, self.size, pairs, subfolder, self._hash.intdigest() if self._hash else None
        )

    def discard(self) -> None:
        if self._upload:
            self._upload.discard()
            self._upload = None


class AttemptFiles:
    """Creates an attempt's files, numbered in its own folder so that attempts cannot collide."""

    def __init__(self, store: Store, folder: str) -> None:
        self._store, self._folder = store, folder
        self._files: list[AttemptFile] = []

    def create(self, kind: str, *, durable: bool = False) -> AttemptFile:
        name = f"{kind}-{len(self._files)}"
        upload = self._store.create(f"{self._folder}/{name}", durable=durable)
        self._files.append(AttemptFile(name, upload, checksummed=kind in ("part", "rejected")))
        return self._files[-1]

    def discard_unfinished(self) -> None:
        for file in self._files:
            file.discard()
