"""One server at a time leads. The others wait at a lock, which ends with its holder."""

import fcntl
import logging
import re
import time
from contextlib import suppress

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError

from mapmill.server.database import AWAY, Database, reason_of
from mapmill.spec.errors import StorageError

_LOCK = int.from_bytes(b"mapmill", "big")
# The holder speaks each second. A frozen or vanished one loses the lock after this long.
_SILENCE_S = 20
# The driver gives no code for what goes wrong while it connects.
_WRONGLY_SET_UP = "authentication failed|no password supplied|does not exist|pg_hba"
_log = logging.getLogger(__name__)


class Leadership:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._holder: Connection | None = None

    def _try_file(self) -> bool:
        self._file = open(f"{self._database.engine.url.database}.lock", "w")  # noqa: SIM115
        with suppress(BlockingIOError):
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        self._file.close()
        return False

    def _try_advisory(self) -> bool:
        connection = self._database.read()
        if not connection.exec_driver_sql(f"select pg_try_advisory_lock({_LOCK})").scalar():
            connection.close()
            return False
        self._holder = connection
        connection.exec_driver_sql(f"set idle_session_timeout = '{_SILENCE_S}s'")
        return True

    def acquire(self) -> None:
        said = ""
        while True:
            try:
                if (
                    self._holder
                    or (self._try_file if self._database.is_sqlite else self._try_advisory)()
                ):
                    self._database.take_over()
                    return
                why = "another server leads"
            except AWAY as error:
                self._let_go()
                why = f"the database does not answer: {reason_of(error)}"
                if self._database.is_sqlite or re.search(_WRONGLY_SET_UP, why):
                    raise StorageError(f"cannot use the database: {reason_of(error)}") from None
            except DBAPIError as error:
                raise StorageError(f"cannot use the database: {reason_of(error)}") from None
            if why != said:
                _log.warning("waiting", extra={"reason": (said := why)})
            time.sleep(0.5)

    def _let_go(self) -> None:
        if self._holder:
            self._holder.invalidate()
            self._holder.close()
            self._holder = None

    def confirm(self) -> None:
        """Take the lock again if an outage has ended it. Raises Deposed if another has."""
        if self._database.is_sqlite:
            return
        try:
            if self._holder is None and not self._try_advisory():
                # Whoever holds it may be our own broken session. A successor shows in the epoch.
                with self._database.read() as connection:
                    self._database.require_lead(connection)
            elif self._holder:
                self._database.require_lead(self._holder)
        except AWAY:
            self._let_go()
