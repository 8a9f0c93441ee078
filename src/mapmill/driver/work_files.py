"""Free and check a run's work files, on a disk or on S3.

A local folder of work files, with the journal in it.
"""

import fcntl
import hashlib
import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_64

from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import UsageError
from mapmill.storage.local import os_errors, remove, sync
from mapmill.storage.routing import RoutingStore

_LONGEST_NAME = 200
JOURNAL_NAME = "journal"


def sync_all(files: Sequence[Blob]) -> None:
    """Until publishing begins, a part that a power cut has damaged is found and made again."""
    for file in files:
        if not is_s3(file.location):
            with os_errors("write", file.location):
                sync(file.location)


def first_damaged(
    store: RoutingStore, folder: str, files: Mapping[Blob, int | None], read: bool
) -> Blob | None:
    """Files come with their checksums. S3 checks what it stores, so nothing is read there."""
    if is_s3(folder):
        sizes = {blob.location: blob.size for blob, _ in store.list(f"{folder}/")}
        return next((blob for blob in files if sizes.get(blob.location) != blob.size), None)
    for blob, checksum in files.items():
        if not (found := store.stat(blob.location)) or found.size != blob.size:
            return blob
        if read and checksum is not None:
            with os_errors("read", blob.location), open(blob.location, "rb") as file:
                if int(hashlib.file_digest(file, xxh3_64).hexdigest(), 16) != checksum:
                    return blob
    return None


def work_folder_of(target: str) -> str:
    """Hidden beside the output, so that publishing is a rename, and named after it, so that two
    runs on one output meet at its lock and a killed run's files are found again."""
    parent, name = posixpath.split(target)
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return posixpath.join(parent, f".{name}.mapmill")


def lock(folder: str, target: str) -> int:
    """Make the folder if need be. Closing the descriptor, or dying, releases it."""
    while True:
        with suppress(FileExistsError):
            os.mkdir(folder, 0o700)
        with suppress(FileNotFoundError):  # The last holder has just removed it.
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                # Work files are unpickled, so they must lie where only this user can write.
                if os.geteuid() not in (os.fstat(descriptor).st_uid, 0):
                    raise UsageError(f"{folder} belongs to another user: choose another output")
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.path.samestat(os.fstat(descriptor), os.stat(folder)):
                    return os.dup(descriptor)
            except BlockingIOError:
                raise UsageError(f"another run is writing {target}") from None
            finally:
                os.close(descriptor)


class WorkFolder:
    joins_parts = True

    def __init__(self, folder: str) -> None:
        self.work_folder, self.scratch = folder, f"{folder}/scratch"
        self._journal = Path(folder, JOURNAL_NAME)

    def reset_scratch(self) -> None:
        remove(self.scratch)
        with os_errors("write", self.scratch):
            os.mkdir(self.scratch)

    def read_journal(self) -> bytes:
        with os_errors("read", str(self._journal)):
            return self._journal.read_bytes() if self._journal.exists() else b""

    def append_journal(self, data: bytes, sync: bool) -> None:
        with os_errors("write", str(self._journal)), self._journal.open("ab") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())

    def clear(self) -> None:
        for name in sorted(os.listdir(self.work_folder), key=JOURNAL_NAME.__eq__):
            if (path := os.path.join(self.work_folder, name)) != self.scratch:
                remove(path)

    def freeing(self, locations: Sequence[str]) -> None:
        """The lock lasts as long as the process."""
