"""Garbage collection of the file store: deleted files, jobs' work files and stale uploads."""

import time
from collections.abc import Container

from sqlalchemy import delete, select

from mapmill.server.db.database import Database
from mapmill.server.db.schema import files, garbage, results
from mapmill.server.files.store import FileStore
from mapmill.server.files.uploads import discard

_UPLOAD_LIFE_S = 7 * 24 * 3600


def sweep(database: Database, file_store: FileStore, running_jobs: Container[str]) -> None:
    with database.read() as connection:
        entries = connection.execute(select(garbage).order_by(garbage.c.seq)).all()
    for entry in entries:
        if entry.job in running_jobs:
            continue
        locations = select(results.c.location).where(results.c.job == entry.job)
        with database.read() as connection:
            kept = set(connection.scalars(locations))
        file_store.sweep(entry.prefix, kept)
        with database.write() as connection:
            connection.execute(delete(garbage).where(garbage.c.seq == entry.seq))


def expire_uploads(database: Database) -> None:
    stale = select(files).where(~files.c.ready, files.c.created_s < time.time() - _UPLOAD_LIFE_S)
    with database.write() as connection:
        for row in connection.execute(stale.with_for_update()).all():
            discard(connection, row)
