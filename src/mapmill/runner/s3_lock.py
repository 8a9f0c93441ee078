"""A lock on S3: an object that its holder keeps rewriting, with conditional writes.

No clocks are compared. A lock is free when it has stood unchanged for a whole lease, and its holder
makes sure that it has written within half of one before each step that could harm a successor.
"""

import json
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

from mapmill.spec.errors import StorageError, UsageError
from mapmill.storage.s3 import S3

_LEASE_S, _BEAT_S = 30, 2


def _process_table() -> str:
    """The same for two processes only if they see the same process ids."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink(
            "/proc/self/ns/pid"
        )
    except OSError:
        return os.urandom(8).hex()


def _is_known_dead(data: bytes) -> bool:
    with suppress(ValueError, KeyError):
        holder = json.loads(data)
        return holder["table"] == _process_table() and not os.path.exists(f"/proc/{holder['pid']}")
    return False


class S3Lock:
    def __init__(self, s3: S3, location: str, target: str) -> None:
        self._s3, self._location, self._target = s3, location, target
        self._owner = os.urandom(16).hex()
        self._beats, self._written_s = 0, 0.0
        self._writing, self._released = threading.Lock(), threading.Event()

    def _write(self, s3: S3, version: str | None) -> bool:
        self._beats, started_s = self._beats + 1, time.monotonic()
        holder = {
            "owner": self._owner,
            "beat": self._beats,
            "table": _process_table(),
            "pid": os.getpid(),
        }
        if written := s3.swap(self._location, json.dumps(holder).encode(), version):
            self._written_s = started_s
        return written

    def acquire(self) -> None:
        first, deadline_s = self._s3.get(self._location), time.monotonic() + _LEASE_S
        found = first
        while (
            found
            and found == first
            and not _is_known_dead(found[0])
            and time.monotonic() < deadline_s
        ):
            time.sleep(_BEAT_S / 4)
            found = self._s3.get(self._location)
        if (found and found != first) or not self._write(self._s3, found[1] if found else None):
            raise UsageError(f"another run is writing {self._target}")
        threading.Thread(target=self._keep, daemon=True).start()

    def _keep(self) -> None:
        # A beat that waited out an outage would hold up whoever wants to let go.
        impatient = self._s3.fork(patience_s=0)
        while not self._released.wait(_BEAT_S):
            with suppress(StorageError):  # `confirm` will tell whoever needs to know.
                self._renew(impatient)

    def _renew(self, s3: S3) -> None:
        with self._writing:
            if self._released.is_set():
                return
            found = s3.get(self._location)
            if not found or self._owner.encode() not in found[0] or not self._write(s3, found[1]):
                raise StorageError(f"another run has taken over {self._target}")

    def confirm(self) -> None:
        if time.monotonic() - self._written_s > _LEASE_S / 2:
            self._renew(self._s3)

    def release(self) -> None:
        try:
            self.confirm()
        finally:
            self._released.set()
        with self._writing:
            self._s3.delete([self._location])
