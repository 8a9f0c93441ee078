"""A slot of a server's shared worker: it serves one job after another, each in a new process."""

import threading
from contextlib import suppress

from mapmill.spec.errors import StorageError, UsageError
from mapmill.spec.failure import Failure
from mapmill.spec.job import WorkerSetup
from mapmill.spec.pull import Instructions, Join, JoinedJob
from mapmill.supervisor.depot import ArtifactCache
from mapmill.supervisor.link import CoordinatorClient, TokenRefused
from mapmill.supervisor.process import WorkerProcess
from mapmill.supervisor.slot import Slot


class SharedSlot:
    def __init__(
        self,
        client: CoordinatorClient,
        join: Join,
        artifact_cache: ArtifactCache,
        buffer_bytes: int,
        process: WorkerProcess,
    ) -> None:
        self._client, self._join, self._artifact_cache, self._buffer_bytes = (
            client,
            join,
            artifact_cache,
            buffer_bytes,
        )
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
        client = self._client
        while not self._leaving.is_set():
            if token := client.insist(lambda: client.offer(self._join.worker)):
                # The token dies with its job.
                with suppress(TokenRefused):
                    self._serve(client.with_token(token))
            else:
                self._artifact_cache.tidy()

    def _serve(self, client: CoordinatorClient) -> None:
        welcome, orders = client.insist(lambda: client.join(self._join)), Instructions("failed")
        assert isinstance(welcome, JoinedJob)
        artifacts, trouble = self._artifact_cache.take(welcome.run), None
        try:
            try:
                if (spec := artifacts.fill(client, welcome)) is None:
                    trouble = Failure("the job's code or a --file is gone from the server")
            except TokenRefused:
                raise
            except (StorageError, UsageError) as error:
                spec, trouble = None, Failure(str(error), usage=isinstance(error, UsageError))
            setup = WorkerSetup(
                spec or welcome.spec, self._buffer_bytes, artifacts.folder, client.access, True
            )
            self._slot = Slot(client, welcome.run, self._join.worker, setup, self._process, trouble)
            self._slot.stays = True
            orders = self._slot.work() or orders
        finally:
            if slot := self._slot:
                slot.close()
                self._slot = None
                if not self._leaving.is_set():
                    self._process = WorkerProcess(captured=True)
            self._artifact_cache.give_back(welcome.run, over=orders.state != "released")
