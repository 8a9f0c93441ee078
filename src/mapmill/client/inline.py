"""An executor that runs each attempt in the calling process, where a debugger can follow it."""

from mapmill.job.model import Job
from mapmill.runner.loop import Engagement
from mapmill.spec.events import Event
from mapmill.spec.job import WorkerSetup
from mapmill.spec.tasks import Task
from mapmill.spec.units import MB
from mapmill.supervisor import beacon
from mapmill.worker.session import Session


class InlineExecutor:
    remote, workers = False, 1
    notes: tuple[str, ...] = ()

    def __init__(self, job: Job | None, buffer_bytes: int = 64 * MB) -> None:
        self._job, self._buffer_bytes = job, buffer_bytes
        self._events: list[Event] = []
        self.session: Session | None = None

    def prepare(self, engagement: Engagement) -> None:
        setup = WorkerSetup(engagement.spec, self._buffer_bytes, engagement.scratch)
        self.session = Session(setup, beacon.Beacon(bytearray(beacon.SIZE)), self._job)

    def has_room(self) -> bool:
        return not self._events

    def start(self, task: Task) -> str:
        assert self.session
        self.session.run(task, self._events.append)
        return "this process"

    def cancel(self, attempt: str) -> None:
        pass

    def wait(self, waiting_tasks: int) -> list[Event]:
        events, self._events = self._events, []
        return events

    def stop(self) -> None:
        pass
