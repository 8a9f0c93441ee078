"""A run's work folder, which holds its journal and its tasks' files until they are published."""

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
    """Fsync local files before publishing begins, after which they cannot be made again."""
    for file in files:
        if not is_s3(file.location):
            with os_errors("write", file.location):
                sync(file.location)


def first_damaged(
    store: RoutingStore, folder: str, files: Mapping[Blob, int | None], read: bool
) -> Blob | None:
    """The first file with a wrong size or, with `read`, checksum. S3 checks its own content."""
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
    """A hidden folder beside the output, so that publishing is a rename.

    It is named after the output, so two runs share one lock and a killed run's files are found.
    """
    parent, name = posixpath.split(target)
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    return posixpath.join(parent, f".{name}.mapmill")


def lock(folder: str, target: str) -> int:
    """Create and lock a folder. Closing the returned descriptor, or exiting, unlocks it."""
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
    """A work folder on a local disk, with the journal in it as one file."""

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
        """Nothing to check: the folder's lock lasts as long as the process."""
