"""Work that a server does again and again in the background.

An `mr worker` on the server's own machine, started again if it dies.
"""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from mapmill.server.db.database import AWAY, reason_of
from mapmill.server.errors import LeadershipLost
from mapmill.spec.errors import StorageError

_log = logging.getLogger(__name__)


class PeriodicTask:
    def __init__(self, name: str, every_s: float) -> None:
        self._name, self._every_s, self._due = name, every_s, threading.Event()

    def soon(self) -> None:
        self._due.set()

    def start(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._repeat, args=(work,), name=self._name, daemon=True).start()

    def _repeat(self, work: Callable[[], None]) -> None:
        said = ""
        while True:
            self._due.clear()
            try:
                work()
                said = ""
            except LeadershipLost:
                return
            except (*AWAY, StorageError) as error:
                reason = str(error) if isinstance(error, StorageError) else reason_of(error)
                if not said:
                    _log.warning("waiting", extra={"chore": self._name, "reason": reason})
                said = reason
            except Exception:
                _log.exception("a chore failed", extra={"chore": self._name})
            self._due.wait(1 if said else self._every_s)


# Jobs have no business with the server's credentials.
_WITHHELD = ("MAPMILL_", "AWS_", "PG", "KUBE")
# It ends by itself this long after the server has been killed.
_PATIENCE_S = 3


class LocalWorkers:
    def __init__(self, url: str, token: str, slots: int | None, memory_bytes: int | None) -> None:
        self._command = [sys.executable, "-P", "-m", "mapmill", "worker", url]
        for option, value in {
            "--wait": _PATIENCE_S,
            "--workers": slots,
            "--memory": memory_bytes,
        }.items():
            self._command += [option, str(value)] if value else []
        kept = {name: value for name, value in os.environ.items() if not name.startswith(_WITHHELD)}
        self._environment = {**kept, "MAPMILL_TOKEN": token}
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped = False

    def run(self) -> None:
        """Until it dies."""
        if self._stopped:
            return
        with subprocess.Popen(
            self._command,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            start_new_session=True,
        ) as self._process:
            _log.info("local workers started", extra={"pid": self._process.pid})
            for line in self._process.stdout or ():
                _log.info("local workers", extra={"text": line.decode(errors="replace").rstrip()})

    def stop(self) -> None:
        self._stopped = True
        if self._process:
            self._process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
