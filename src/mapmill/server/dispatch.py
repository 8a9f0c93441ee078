"""Start the jobs that may run, oldest first, and stop those that are cancelled."""

import logging
import threading
from collections import Counter
from collections.abc import Callable

from sqlalchemy import select, update

from mapmill.executors.endpoint import token_digest
from mapmill.server.books import SqlJobStore
from mapmill.server.running import ServerContext, run_job
from mapmill.server.schema import jobs
from mapmill.spec.api import UNFINISHED
from mapmill.spec.units import plural

_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, context: ServerContext, ended: Callable[[str], None]) -> None:
        self._context, self._ended = context, ended
        self.running: dict[str, SqlJobStore] = {}

    def dispatch(self) -> None:
        context, running = self._context, dict(self.running)
        query = select(*jobs.c["id", "owner", "state"]).where(jobs.c.state.in_(UNFINISHED))
        with context.database.read() as connection:
            unfinished = connection.execute(query.order_by(jobs.c.seq)).all()
        for id in running.keys() - {job.id for job in unfinished}:
            running[id].cancelled.set()
        counts, held_back = Counter(job_store.owner for job_store in running.values()), []
        for job in unfinished:
            if job.id in running:
                continue
            if counts[job.owner] < context.quota.running_jobs:
                counts[job.owner] += 1
                self._start(
                    SqlJobStore(
                        context.database, context.file_store.root, context.quota, job.id, job.owner
                    )
                )
            elif job.state == "initializing":
                held_back.append(job.id)
        if held_back:
            why = (
                f"waiting for its turn: a user may run {plural(context.quota.running_jobs, 'job')}"
            )
            waiting = update(jobs).where(jobs.c.id.in_(held_back), jobs.c.state == "initializing")
            with context.database.write() as connection:
                connection.execute(waiting.values(state="queued", activity=why))

    def _start(self, job_store: SqlJobStore) -> None:
        def run() -> None:
            state = "failed"
            try:
                state = run_job(self._context, job_store)
                _log.info(
                    "job ended",
                    extra={"job": job_store.id, "user": job_store.owner, "state": state},
                )
            finally:
                del self.running[job_store.id]
                self._ended(state)

        self.running[job_store.id] = job_store
        self._context.endpoint.brokers[token_digest(self._context.token_of(job_store.id))] = None
        threading.Thread(target=run, name=f"job {job_store.id}", daemon=True).start()
