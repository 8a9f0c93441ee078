"""Drive an executor with a scheduler's decisions until the output can be published."""

from pathlib import Path
from typing import Protocol

from mapmill.runner.workspace import remove
from mapmill.scheduling.scheduler import Abort, Free, Progress, Publish, Scheduler, Write
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.events import Event
from mapmill.spec.job import RunSpec
from mapmill.spec.tasks import Task
from mapmill.storage.local import naming


class Watcher(Protocol):
    def update(self, progress: Progress) -> None: ...

    def close(self) -> None:
        """No more progress will come, and results may be about to be printed."""


class Executor(Protocol):
    # How many attempts it runs at once, and what the user should know about that.
    workers: int
    notes: tuple[str, ...]

    def prepare(self, run: RunSpec, work_folder: str) -> None: ...

    def has_room(self) -> bool: ...

    def start(self, task: Task) -> None: ...

    def wait(self, waiting_tasks: int) -> list[Event]:
        """Return when something has happened, or after a moment."""

    def stop(self) -> None:
        """When this returns, no attempt is running. It may be called more than once."""


def drive(scheduler: Scheduler, executor: Executor, watch: Watcher | None) -> Publish:
    while True:
        while executor.has_room() and (task := scheduler.claim()):
            executor.start(task)
        if watch:
            watch.update(scheduler.progress())
        for event in executor.wait(scheduler.waiting):
            for effect in scheduler.handle(event):
                match effect:
                    case Write(location, data):
                        with naming("write", location):
                            Path(location).parent.mkdir(exist_ok=True)
                            Path(location).write_bytes(data)
                    case Free(locations):
                        for location in locations:
                            remove(location)
                    case Abort(failure):
                        raise UsageError(failure.message) if failure.usage else JobFailed(failure)
                    case Publish():
                        if watch:
                            watch.update(scheduler.progress())
                        return effect
