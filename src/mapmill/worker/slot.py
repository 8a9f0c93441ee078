"""One of a remote worker's places for an attempt: a process, and the thread that speaks for it.

Heartbeats come from here, so user code that holds the interpreter's lock cannot silence them.
"""

import threading
import time
from contextlib import suppress
from multiprocessing.connection import wait

from mapmill.spec.errors import JobFailed, StorageError
from mapmill.spec.events import BlockWritten, Event, Failed, HandedBack, Lost, Progressed
from mapmill.spec.failure import Failure
from mapmill.spec.job import WorkerSetup
from mapmill.spec.protocol import Heartbeat, Instructions
from mapmill.spec.tasks import Describe, TaskSpec
from mapmill.storage.http import Transient
from mapmill.worker.client import CoordinatorClient
from mapmill.worker.process import FALSE_STARTS, POLL_S, WorkerProcess, without_folder


class Slot:
    def __init__(
        self,
        client: CoordinatorClient,
        run: str,
        name: str,
        setup: WorkerSetup,
        process: WorkerProcess,
        trouble: Failure | None = None,
    ) -> None:
        """With `trouble` the job could not be fetched, and each of its tasks fails with that."""
        self._client, self._run, self._name, self._setup = client, run, name, setup
        self._process, self._trouble = process, trouble
        # It is a server's: it stays when it cannot load a job, and keeps users' logs to itself.
        self.stays = False
        self._leaving = threading.Event()
        self._unfit: Failure | None = None

    def work(self) -> Instructions | None:
        """Run attempts until the run is over, and return how. None if told to leave."""
        events: list[Event] = []
        while True:
            if self._unfit:
                self._insist(events, claim=False)
                raise JobFailed(self._unfit)
            if events and (self._process.dead or self._leaving.is_set()):
                # A new process takes a moment to start, and the task should not wait for that.
                orders, events = self._insist(events, claim=False), []
                if orders.state != "running":
                    return orders
            if not self._have_process():
                return None
            orders, events = self._insist(events, claim=True), []
            if orders.task and self._trouble:
                events = [Failed(orders.task.attempt, self._trouble)]
            elif orders.task and not self._leaving.is_set():
                orders, events = self._supervise(orders)
            if orders.state != "running":
                return orders

    @property
    def busy(self) -> bool:
        return self._process.attempt is not None

    def leave(self) -> None:
        self._leaving.set()
        self._process.kill()

    def close(self) -> None:
        self.leave()
        self._process.wait()

    def _insist(self, events: list[Event], claim: bool) -> Instructions:
        return self._client.insist(
            lambda: self._client.report(Heartbeat(self._run, self._name, events, claim))
        )

    def _poll(self, timeout_s: float = POLL_S) -> list[Event]:
        return self._process.events(bool(wait(self._process.ends, timeout_s)))

    def _have_process(self) -> bool:
        for _ in range(FALSE_STARTS + 1):
            if self._leaving.is_set():
                return False
            if self._process.dead:
                self._process = WorkerProcess(captured=True)
            self._poll(0)
            while not self._process.ready and not self._process.dead:
                self._poll()
            if not self._process.dead:
                return True
        raise StorageError(f"worker processes do not start: the last {self._process.how_it_died}")

    def _supervise(self, orders: Instructions) -> tuple[Instructions, list[Event]]:
        """The latest orders, and the events that are yet to be sent."""
        task = orders.task
        assert task
        self._poll(0)
        if self._process.dead and not self._have_process():
            return orders, []
        process, unsent = self._process, list[Event]()
        process.echoes = not self.stays
        process.start(self._setup, task, orders.ticket)
        beat, due_s = Progressed(task.attempt, 0), time.monotonic() + orders.beat_s
        while True:
            for event in self._poll():
                if isinstance(event, Progressed):
                    beat = event
                else:
                    unsent.append(self._as_reported(event, task))
            if process.dead or not process.attempt:
                return orders, unsent
            if any(isinstance(each, BlockWritten) for each in unsent) or time.monotonic() >= due_s:
                with suppress(Transient):
                    orders = self._client.report(Heartbeat(self._run, self._name, [*unsent, beat]))
                    unsent = []
                due_s = time.monotonic() + orders.beat_s
            if orders.drop or orders.state != "running":
                process.kill()
                process.wait()
                return orders, []

    def _as_reported(self, event: Event, task: TaskSpec) -> Event:
        if isinstance(event, Lost) and self._leaving.is_set():
            return HandedBack(event.attempt)
        if not isinstance(event := without_folder(event, self._setup.scratch), Failed):
            return event
        failure = event.failure
        # Another worker has loaded the job, so it is this machine that lacks something.
        if failure.unloaded and not self.stays and not isinstance(task.work, Describe):
            self._unfit = failure
            return HandedBack(event.attempt)
        return event
