"""Start the jobs that may run, oldest first, and stop those that are cancelled."""

import logging
import threading
from collections import Counter
from collections.abc import Callable

from sqlalchemy import select, update

from mapmill.executors.endpoint import token_digest
from mapmill.server.books import Books
from mapmill.server.running import Workshop, run_job
from mapmill.server.schema import jobs
from mapmill.spec.api import UNFINISHED
from mapmill.spec.units import plural

_log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(self, shop: Workshop, ended: Callable[[str], None]) -> None:
        self._shop, self._ended = shop, ended
        self.running: dict[str, Books] = {}

    def dispatch(self) -> None:
        shop, running = self._shop, dict(self.running)
        query = select(*jobs.c["id", "owner", "state"]).where(jobs.c.state.in_(UNFINISHED))
        with shop.database.read() as connection:
            unfinished = connection.execute(query.order_by(jobs.c.seq)).all()
        for id in running.keys() - {job.id for job in unfinished}:
            running[id].cancelled.set()
        counts, held_back = Counter(books.owner for books in running.values()), []
        for job in unfinished:
            if job.id in running:
                continue
            if counts[job.owner] < shop.quota.running_jobs:
                counts[job.owner] += 1
                self._start(Books(shop.database, shop.vault.root, shop.quota, job.id, job.owner))
            elif job.state == "initializing":
                held_back.append(job.id)
        if held_back:
            why = f"waiting for its turn: a user may run {plural(shop.quota.running_jobs, 'job')}"
            waiting = update(jobs).where(jobs.c.id.in_(held_back), jobs.c.state == "initializing")
            with shop.database.write() as connection:
                connection.execute(waiting.values(state="queued", activity=why))

    def _start(self, books: Books) -> None:
        def run() -> None:
            state = "failed"
            try:
                state = run_job(self._shop, books)
                _log.info("job ended", extra={"job": books.id, "user": books.owner, "state": state})
            finally:
                del self.running[books.id]
                self._ended(state)

        self.running[books.id] = books
        self._shop.endpoint.desks[token_digest(self._shop.token_of(books.id))] = None
        threading.Thread(target=run, name=f"job {books.id}", daemon=True).start()
