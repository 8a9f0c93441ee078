"""What a leading server offers to its routes."""

from collections.abc import Callable
from dataclasses import dataclass

from sqlalchemy import func, select

from mapmill.server.accounts import Accounts
from mapmill.server.db.database import Database
from mapmill.server.db.schema import jobs
from mapmill.server.files.store import FileStore
from mapmill.server.files.uploads import Files
from mapmill.server.jobs.queries import Jobs
from mapmill.spec.api import UNFINISHED


@dataclass(frozen=True)
class Service:
    database: Database
    file_store: FileStore
    accounts: Accounts
    files: Files
    jobs: Jobs
    # Workers' slots, each with the job that it serves.
    slots: Callable[[], dict[str, str | None]]

    def unfinished(self) -> dict[str, int]:
        query = select(jobs.c.state, func.count()).where(jobs.c.state.in_(UNFINISHED))
        with self.database.read() as connection:
            counts = connection.execute(query.group_by(jobs.c.state)).all()
        return dict.fromkeys(UNFINISHED, 0) | {row[0]: row[1] for row in counts}
