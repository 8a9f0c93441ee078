"""SQLite or PostgreSQL: connections, migrations, and writes that only the leader can make."""

import secrets
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.util import CommandError
from sqlalchemy import URL, Connection, create_engine, event, exc, insert, make_url, select, update

from mapmill.server.errors import LeadershipLost
from mapmill.server.schema import server
from mapmill.spec.errors import UsageError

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
        config.set_main_option("script_location", "mapmill.server:migrations")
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
