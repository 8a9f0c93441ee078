"""Work that a server does again and again in the background."""

import logging
import threading
from collections.abc import Callable

from mapmill.server.database import AWAY, reason_of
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
