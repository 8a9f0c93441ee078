"""The hidden, locked folder that holds a run's work files.

It lies beside the output, so that publishing is a rename, and its name comes from the output's,
so that two runs on one output meet at its lock and a killed run's files are found again.
"""

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from mapmill.spec.errors import UsageError

# Where the old output waits while the new one is moved in, if the two cannot be swapped.
SET_ASIDE = "previous"
_LONGEST_NAME = 200


def remove(path: str) -> None:
    try:
        os.unlink(path)
    except OSError:
        shutil.rmtree(path, ignore_errors=True)


def _lock(folder: str, target: str) -> int:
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


def _clear(folder: str, target: str) -> None:
    previous = os.path.join(folder, SET_ASIDE)
    if os.path.lexists(previous) and not os.path.lexists(target):
        os.rename(previous, target)
    for name in os.listdir(folder):
        remove(os.path.join(folder, name))


@contextmanager
def workspace(target: str | None) -> Iterator[str]:
    if target is None:
        with tempfile.TemporaryDirectory(prefix="mapmill-", ignore_cleanup_errors=True) as folder:
            yield folder
        return
    parent, name = os.path.split(target)
    if len(os.fsencode(name)) > _LONGEST_NAME:
        name = hashlib.sha256(os.fsencode(name)).hexdigest()
    folder = os.path.join(parent, f".{name}.mapmill")
    try:
        os.makedirs(parent, exist_ok=True)
        lock = _lock(folder, target)
    except OSError as error:
        raise UsageError(f"cannot write in {parent}: {error.strerror}") from None
    try:
        _clear(folder, target)
        yield folder
    finally:
        with suppress(OSError):
            _clear(folder, target)
            os.rmdir(folder)
        os.close(lock)
