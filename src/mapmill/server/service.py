"""The services that `main` creates and the routes of the API and the console call."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import func, select
from starlette.types import Scope

from mapmill.server.accounts import Accounts
from mapmill.server.db.database import Database
from mapmill.server.db.schema import is_unfinished, jobs
from mapmill.server.errors import unavailable
from mapmill.server.files.store import FileStore
from mapmill.server.files.uploads import Files
from mapmill.server.jobs.queries import Jobs
from mapmill.spec.api import UNFINISHED


@dataclass(frozen=True)
class Service:
    """The database, file store and services of a server that is the leader."""

    database: Database
    file_store: FileStore
    accounts: Accounts
    files: Files
    jobs: Jobs
    # Maps each worker slot to the job that it serves.
    slots: Callable[[], dict[str, str | None]]

    def unfinished(self) -> dict[str, int]:
        """Count the unfinished jobs by state."""
        query = select(jobs.c.state, func.count()).where(is_unfinished)
        with self.database.read() as connection:
            counts = connection.execute(query.group_by(jobs.c.state)).all()
        return dict.fromkeys(UNFINISHED, 0) | {row[0]: row[1] for row in counts}


def service_of(scope: Scope) -> Service:
    if (service := getattr(scope["app"].state, "service", None)) is None:
        raise unavailable("this server is starting, or is on standby for another")
    return service  # type: ignore[no-any-return]
