"""A slot of a server's shared worker: it serves one job after another, each in a new process.

`mr worker`: join a coordinator, fetch its job, and keep slots busy until the run is over.
"""

import os
import queue
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from mapmill.spec.errors import JobFailed, StorageError, UsageError
from mapmill.spec.failure import Failure
from mapmill.spec.job import WorkerSetup
from mapmill.spec.protocol import (
    PYTHON,
    Heartbeat,
    Instructions,
    Join,
    JoinedJob,
    JoinedPool,
    State,
)
from mapmill.spec.units import plural
from mapmill.spec.version import VERSION
from mapmill.worker.artifacts import ArtifactCache, JobArtifacts
from mapmill.worker.client import CoordinatorClient, TokenRefused
from mapmill.worker.process import WorkerProcess
from mapmill.worker.resources import MemoryBudget, divide_memory
from mapmill.worker.slot import Slot

# How long a worker that is told to leave waits to hand back its attempts.
_GOODBYE_S = 1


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


class WorkerAgent:
    def __init__(
        self,
        client: CoordinatorClient,
        workers: int | None,
        memory_bytes: int | None,
        say: Callable[[str], None],
    ) -> None:
        self._client, self._workers, self._memory_bytes, self._say = (
            client,
            workers,
            memory_bytes,
            say,
        )
        # In a pod this is the pod's name, by which the server knows whose attempts a death ends.
        name = os.environ.get("MAPMILL_WORKER_NAME") or socket.gethostname()
        self._name = f"{name[:100]}-{os.getpid()}-{os.urandom(3).hex()}"

    def work(self) -> State:
        """Return only once the output is published, or a server has no more use for us."""
        while (orders := self._one_run()).state == "replaced":
            pass
        if orders.state == "failed":
            raise JobFailed(Failure(f"the job failed: {orders.message}"))
        return orders.state

    def _one_run(self) -> Instructions:
        client = self._client
        share = divide_memory(self._workers, self._memory_bytes, networked=True)
        # They load their libraries while we wait for the coordinator.
        processes = [WorkerProcess(captured=True) for _ in range(share.workers)]
        join = Join(VERSION, PYTHON, self._name, share.workers)
        with tempfile.TemporaryDirectory(prefix="mapmill-", ignore_cleanup_errors=True) as scratch:
            slots: Sequence[Slot | SharedSlot]
            try:
                if isinstance(welcome := client.insist(lambda: client.join(join)), JoinedPool):
                    artifact_cache = ArtifactCache(scratch)
                    joins = [replace(join, worker=name, slots=1) for name in self._names(share)]
                    slots = [
                        SharedSlot(
                            client, each, artifact_cache, share.buffer_bytes, processes.pop()
                        )
                        for each in joins
                    ]
                elif not (slots := self._slots(welcome, scratch, processes)):
                    return self._await_end(welcome)
            finally:
                for process in processes:
                    process.kill()
                    process.wait()
            self._say(f"Working for {client.access.url} with {plural(len(slots), 'slot')}.")
            return _run_slots(slots)

    def _names(self, share: MemoryBudget) -> list[str]:
        return [f"{self._name}-{at}" for at in range(share.workers)]

    def _slots(
        self, welcome: JoinedJob, scratch: str, processes: list[WorkerProcess]
    ) -> list[Slot]:
        """None if the run is already over."""
        client, trouble = self._client, None
        try:
            spec = JobArtifacts(scratch).fill(client, welcome)
        except TokenRefused:
            raise
        except UsageError as error:
            spec, trouble = welcome.spec, Failure(str(error), usage=True)
        if spec is None:
            return []
        memory_bytes = self._memory_bytes or welcome.memory_bytes
        share = divide_memory(len(processes), memory_bytes, networked=True)
        setup = WorkerSetup(spec, share.buffer_bytes, scratch, client.access, remote=True)
        return [
            Slot(client, welcome.run, name, setup, processes.pop(), trouble)
            for name in self._names(share)
        ]

    def _await_end(self, welcome: JoinedJob) -> Instructions:
        report = Heartbeat(welcome.run, self._name, [])
        orders = self._client.insist(lambda: self._client.report(report))
        if orders.state != "running":
            return orders
        # The verdict is about to come, or else a restarted coordinator with the job.
        time.sleep(orders.beat_s / 4)
        return Instructions("replaced")


def _run_slots(slots: Sequence[Slot | SharedSlot]) -> Instructions:
    endings: queue.SimpleQueue[Instructions | Exception | None] = queue.SimpleQueue()

    def work(slot: Slot | SharedSlot) -> None:
        try:
            endings.put(slot.work())
        except Exception as error:
            endings.put(error)

    threads = {slot: threading.Thread(target=work, args=(slot,), daemon=True) for slot in slots}
    try:
        for thread in threads.values():
            thread.start()
        for _ in slots:
            if not isinstance(ending := endings.get(), Instructions) or ending.state != "released":
                break
    finally:
        busy = [threads[slot] for slot in slots if slot.busy]
        for slot in slots:
            slot.leave()
        deadline_s = time.monotonic() + _GOODBYE_S
        for thread in busy:
            thread.join(max(deadline_s - time.monotonic(), 0))
    if isinstance(ending, Exception):
        raise ending
    assert ending
    return ending
