"""A slot of `mr worker`: one task process, and the thread that claims tasks and reports for it.

Heartbeats come from this thread, so user code that holds the GIL cannot silence them.
"""

import time
from contextlib import suppress
from dataclasses import dataclass

from mapmill.spec.errors import JobFailed, StorageError
from mapmill.spec.events import BlockWritten, Event, Failed, HandedBack, Lost, Progressed
from mapmill.spec.failure import Failure
from mapmill.spec.job import WorkerSetup
from mapmill.spec.protocol import Heartbeat, Instructions
from mapmill.spec.tasks import Describe, TaskSpec
from mapmill.storage.http import Transient
from mapmill.worker.client import CoordinatorClient
from mapmill.worker.process import FALSE_STARTS, WorkerProcess, without_folder


@dataclass(frozen=True)
class AssignedJob:
    """The job that a slot serves, and the client that has its token."""

    client: CoordinatorClient
    run: str
    setup: WorkerSetup
    # If the job could not be fetched, each of its tasks fails with this.
    fetch_failure: Failure | None
    # A shared worker goes on when it cannot load a job, and does not print users' logs.
    shared: bool


class Slot:
    """Runs one attempt at a time in a `WorkerProcess`, and replaces that process if it dies."""

    def __init__(self, name: str) -> None:
        self.name, self.stopping = name, False
        self._process = WorkerProcess(captured=True)
        self._load_failure: Failure | None = None

    def serve(self, job: AssignedJob) -> Instructions | None:
        """Run attempts, and return the reply that ends the job for this slot. None after `stop`."""
        self._job = job
        events: list[Event] = []
        while True:
            if self._load_failure:
                self._report(events, claim=False)
                raise JobFailed(self._load_failure)
            if events and (self._process.dead or self.stopping):
                # A new process takes a moment to start, and the task should not wait for that.
                reply, events = self._report(events, claim=False), []
                if reply.state != "running":
                    return reply
            if not self._ensure_process():
                return None
            reply, events = self._report(events, claim=True), []
            if reply.task and job.fetch_failure:
                events = [Failed(reply.task.attempt, job.fetch_failure)]
            elif reply.task and not self.stopping:
                reply, events = self._run_attempt(reply)
            if reply.state != "running":
                return reply

    @property
    def busy(self) -> bool:
        return self._process.attempt is not None

    def stop(self) -> None:
        """Make `serve` hand back its attempt and return. Any thread may call this."""
        self.stopping = True
        self._process.kill()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def replace_process(self) -> None:
        """Called between jobs, since no process may run the code of two."""
        self.close()
        if not self.stopping:
            self._process = WorkerProcess(captured=True)

    def _report(self, events: list[Event], claim: bool) -> Instructions:
        return self._job.client.report(Heartbeat(self._job.run, self.name, events, claim))

    def _ensure_process(self) -> bool:
        for _ in range(FALSE_STARTS + 1):
            if self.stopping:
                return False
            if self._process.dead:
                self._process = WorkerProcess(captured=True)
            self._process.poll(0)
            while not self._process.ready and not self._process.dead:
                self._process.poll()
            if not self._process.dead:
                return True
        raise StorageError(f"worker processes do not start: the last {self._process.how_it_died}")

    def _run_attempt(self, reply: Instructions) -> tuple[Instructions, list[Event]]:
        """Return the coordinator's latest reply, and the events that are yet to be sent."""
        task = reply.task
        assert task
        self._process.poll(0)
        if self._process.dead and not self._ensure_process():
            return reply, []
        process, unsent = self._process, list[Event]()
        process.echoes = not self._job.shared
        process.start(self._job.setup, task, reply.ticket)
        progress, due_s = Progressed(task.attempt, 0), time.monotonic() + reply.beat_s
        while True:
            for event in self._process.poll():
                if isinstance(event, Progressed):
                    progress = event
                else:
                    unsent.append(self._as_reported(event, task))
            if process.dead or not process.attempt:
                return reply, unsent
            if any(isinstance(each, BlockWritten) for each in unsent) or time.monotonic() >= due_s:
                heartbeat = Heartbeat(self._job.run, self.name, [*unsent, progress])
                with suppress(Transient):
                    reply = self._job.client.report_once(heartbeat)
                    unsent = []
                due_s = time.monotonic() + reply.beat_s
            if reply.drop or reply.state != "running":
                process.kill()
                process.wait()
                return reply, []

    def _as_reported(self, event: Event, task: TaskSpec) -> Event:
        if isinstance(event, Lost) and self.stopping:
            return HandedBack(event.attempt)
        if not isinstance(event := without_folder(event, self._job.setup.scratch), Failed):
            return event
        failure = event.failure
        # Another worker has loaded the job, so this machine must lack something.
        if failure.unloaded and not self._job.shared and not isinstance(task.work, Describe):
            self._load_failure = failure
            return HandedBack(event.attempt)
        return event
