"""Put a finished file or folder in its place in one step, and make that last."""

import ctypes
import os
import sys

_AT_FDCWD, _EXCHANGE = -100, 2


def exchange(left: str, right: str) -> bool:
    """Swap two paths atomically. False if this system or file system cannot."""
    libc, paths = ctypes.CDLL(None), (os.fsencode(left), os.fsencode(right))
    if sys.platform == "darwin":
        return bool(libc.renamex_np(*paths, _EXCHANGE) == 0)
    swap = getattr(libc, "renameat2", None)
    return bool(swap and swap(_AT_FDCWD, paths[0], _AT_FDCWD, paths[1], _EXCHANGE) == 0)


def begin_sync(path: str) -> None:
    """Linux starts writing on this advice, so that a later `sync` has little left to wait for."""
    if advise := getattr(os, "posix_fadvise", None):
        with open(path, "rb") as file:
            advise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
