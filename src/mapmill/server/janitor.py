"""Remove from storage what the database no longer lists."""

import time
from collections.abc import Container

from sqlalchemy import delete, select

from mapmill.server.database import Database
from mapmill.server.files import discard
from mapmill.server.schema import files, litter, results
from mapmill.server.vault import Vault

_UPLOAD_LIFE_S = 7 * 24 * 3600


def sweep(database: Database, vault: Vault, running_jobs: Container[str]) -> None:
    with database.read() as connection:
        heaps = connection.execute(select(litter).order_by(litter.c.seq)).all()
    for heap in heaps:
        if heap.job in running_jobs:
            continue
        with database.read() as connection:
            kept = set(
                connection.scalars(select(results.c.location).where(results.c.job == heap.job))
            )
        vault.sweep(heap.prefix, kept)
        with database.write() as connection:
            connection.execute(delete(litter).where(litter.c.seq == heap.seq))


def expire_uploads(database: Database) -> None:
    stale = select(files).where(~files.c.ready, files.c.created_s < time.time() - _UPLOAD_LIFE_S)
    with database.write() as connection:
        for row in connection.execute(stale.with_for_update()).all():
            discard(connection, row)
