"""SQLite or PostgreSQL: connections, migrations, and writes that only the leader can make.

One server at a time leads. The others wait at a lock, which ends with its holder.
"""

import fcntl
import logging
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, create_engine, event, exc, insert, make_url, select, update
from sqlalchemy.exc import DBAPIError

from mapmill.server.db.schema import server
from mapmill.server.errors import LeadershipLost
from mapmill.spec.errors import StorageError, UsageError

# What a database that is down, full or overloaded raises.
AWAY = (exc.OperationalError, exc.InterfaceError, exc.TimeoutError, exc.InternalError)
_POSTGRES = {
    "connect_timeout": 3,
    "tcp_user_timeout": 15_000,
    "keepalives_idle": 10,
    "client_encoding": "utf8",
    # A frozen server must not hold its locks against the one that takes over.
    "options": "-c idle_in_transaction_session_timeout=20000",
}
_LOCK = int.from_bytes(b"mapmill", "big")
# The holder speaks each second. A frozen or vanished one loses the lock after this long.
_SILENCE_S = 20
# The driver gives no code for what goes wrong while it connects.
_WRONGLY_SET_UP = "authentication failed|no password supplied|does not exist|pg_hba"
_log = logging.getLogger(__name__)


def reason_of(error: Exception) -> str:
    """Without the statement, whose parameters are users' data."""
    return " ".join(str(getattr(error, "orig", None) or type(error).__name__).split())


def _url_of(given: str | None, data: Path) -> URL:
    if not given:
        return URL.create("sqlite", database=str(data / "mapmill.db"))
    try:
        url = make_url(given)
        if url.get_backend_name() in ("postgres", "postgresql"):
            return url.set(drivername="postgresql+psycopg")
    except (exc.ArgumentError, ValueError):
        pass
    raise UsageError("the database URL must be like postgresql://USER:PASSWORD@HOST/NAME")


def _prepare_sqlite(connection: Any, _record: object) -> None:
    # The driver's own transactions leave out reads and changes to the schema.
    connection.isolation_level = None
    for pragma in ("journal_mode=WAL", "synchronous=FULL", "foreign_keys=ON"):
        connection.execute(f"PRAGMA {pragma}")


class Database:
    def __init__(self, url: str | None, data: Path) -> None:
        self.is_sqlite = not url
        self.engine = create_engine(
            _url_of(url, data),
            connect_args={"timeout": 30} if self.is_sqlite else _POSTGRES,
            pool_size=10,
            max_overflow=10,
            pool_timeout=5,
            hide_parameters=True,
        )
        self._reading = self.engine
        self._one_writer: AbstractContextManager[Any] = nullcontext()
        if self.is_sqlite:
            self._one_writer = threading.Lock()
            event.listen(self.engine, "connect", _prepare_sqlite)
            event.listen(self.engine, "begin", lambda each: each.exec_driver_sql("BEGIN"))
        else:
            self._reading = self.engine.execution_options(isolation_level="AUTOCOMMIT")
        self.epoch, self.secret = 0, ""

    def take_over(self) -> None:
        """Bring the schema up to date, and end every earlier server's right to write."""
        config = Config()
        config.set_main_option("script_location", "mapmill.server.db:migrations")
        with self.engine.begin() as connection:
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError as error:
                raise UsageError(f"the database is of a later Mapmill: upgrade ({error})") from None
            if not connection.execute(update(server).values(epoch=server.c.epoch + 1)).rowcount:
                connection.execute(insert(server).values(epoch=1, secret=secrets.token_hex(32)))
            self.epoch, self.secret = connection.execute(select(server)).one()

    def read(self) -> Connection:
        return self._reading.connect()

    def require_lead(self, connection: Connection) -> None:
        if connection.scalar(select(server.c.epoch).with_for_update(read=True)) != self.epoch:
            raise LeadershipLost

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._one_writer, self.engine.begin() as connection:
            self.require_lead(connection)
            yield connection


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
