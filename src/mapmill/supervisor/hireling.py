"""A slot of a server's shared worker: it serves one job after another, each in a new process."""

import threading
from contextlib import suppress

from mapmill.spec.errors import StorageError, UsageError
from mapmill.spec.failure import Failure
from mapmill.spec.job import WorkerSetup
from mapmill.spec.pull import Join, Orders, Welcome
from mapmill.supervisor.depot import Depot
from mapmill.supervisor.link import Link, TokenRefused
from mapmill.supervisor.process import WorkerProcess
from mapmill.supervisor.slot import Slot


class Hireling:
    def __init__(
        self, link: Link, join: Join, depot: Depot, buffer_bytes: int, process: WorkerProcess
    ) -> None:
        self._link, self._join, self._depot, self._buffer_bytes = link, join, depot, buffer_bytes
        self._process = process
        self._slot: Slot | None = None
        self._leaving = threading.Event()

    @property
    def busy(self) -> bool:
        return bool(self._slot and self._slot.busy)

    def leave(self) -> None:
        self._leaving.set()
        self._process.kill()
        if slot := self._slot:
            slot.leave()

    def work(self) -> None:
        link = self._link
        while not self._leaving.is_set():
            if token := link.insist(lambda: link.offer(self._join.worker)):
                # The token dies with its job.
                with suppress(TokenRefused):
                    self._serve(link.with_token(token))
            else:
                self._depot.tidy()

    def _serve(self, link: Link) -> None:
        welcome, orders = link.insist(lambda: link.join(self._join)), Orders("failed")
        assert isinstance(welcome, Welcome)
        shelf, trouble = self._depot.take(welcome.run), None
        try:
            try:
                if (spec := shelf.fill(link, welcome)) is None:
                    trouble = Failure("the job's code or a --file is gone from the server")
            except TokenRefused:
                raise
            except (StorageError, UsageError) as error:
                spec, trouble = None, Failure(str(error), usage=isinstance(error, UsageError))
            setup = WorkerSetup(
                spec or welcome.spec, self._buffer_bytes, shelf.folder, link.access, True
            )
            self._slot = Slot(link, welcome.run, self._join.worker, setup, self._process, trouble)
            self._slot.stays = True
            orders = self._slot.work() or orders
        finally:
            if slot := self._slot:
                slot.close()
                self._slot = None
                if not self._leaving.is_set():
                    self._process = WorkerProcess(captured=True)
            self._depot.give_back(welcome.run, over=orders.state != "released")
