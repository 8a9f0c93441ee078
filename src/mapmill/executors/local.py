"""A pool of long-lived worker processes on this machine."""

from multiprocessing.connection import wait

from mapmill.spec.errors import JobFailed
from mapmill.spec.events import Event
from mapmill.spec.failure import Failure
from mapmill.spec.job import RunSpec, WorkerSetup
from mapmill.spec.tasks import Task
from mapmill.supervisor.process import WorkerProcess
from mapmill.supervisor.resources import share_out

# These start at once and load their libraries while inputs are listed; more start when tasks wait.
_EAGER_WORKERS = 8
_POLL_S = 0.1
_FALSE_STARTS_PER_WORKER = 3


class LocalExecutor:
    def __init__(self, workers: int | None, memory_bytes: int | None) -> None:
        self._share = share_out(workers, memory_bytes)
        self.workers, self.notes = self._share.workers, self._share.notes
        self._processes: list[WorkerProcess] = []
        self._false_starts = 0
        self._grow(_EAGER_WORKERS)

    def _grow(self, wanted: int) -> None:
        try:
            for _ in range(min(wanted, self.workers - len(self._processes))):
                self._processes.append(WorkerProcess())
        except OSError as error:
            self.stop()
            raise JobFailed(
                Failure(f"cannot start a worker: {error.strerror}; try fewer --workers")
            ) from None

    def prepare(self, run: RunSpec, work_folder: str) -> None:
        self._setup = WorkerSetup(run, self._share.buffer_bytes, work_folder)

    def _idle(self) -> WorkerProcess | None:
        return next((each for each in self._processes if each.ready and not each.attempt), None)

    def has_room(self) -> bool:
        return self._idle() is not None

    def start(self, task: Task) -> None:
        process = self._idle()
        assert process
        process.start(self._setup, task)

    def wait(self, waiting_tasks: int) -> list[Event]:
        self._grow(waiting_tasks - sum(not process.attempt for process in self._processes))
        readable = wait([process.connection for process in self._processes], _POLL_S)
        events = []
        for process in list(self._processes):
            events += process.events(process.connection in readable)
            if process.dead:
                self._bury(process)
        return events

    def _bury(self, process: WorkerProcess) -> None:
        self._processes.remove(process)
        self._false_starts = 0 if process.ready else self._false_starts + 1
        if self._false_starts >= _FALSE_STARTS_PER_WORKER * min(self.workers, _EAGER_WORKERS):
            raise JobFailed(Failure(f"workers do not start: the last {process.how_it_died}"))

    def stop(self) -> None:
        for process in self._processes:
            process.kill()
        while self._processes:
            self._processes.pop().wait()
