"""Drive an executor with a scheduler's decisions until the output can be published."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from mapmill.runner.chronicle import RunHistory
from mapmill.runner.journal import Journal
from mapmill.runner.site import JournalStore
from mapmill.runner.workfiles import first_damaged, free
from mapmill.scheduling.effects import Abort, Effect, Free, Publish, Save, Stop, Write
from mapmill.scheduling.scheduler import Scheduler
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.events import Event, Finished
from mapmill.spec.failure import Failure
from mapmill.spec.job import InputFile, RunSpec
from mapmill.spec.journal import Accepted, Publishing
from mapmill.spec.summary import Progress
from mapmill.spec.tasks import TaskSpec
from mapmill.storage.anywhere import RoutingStore

_TICK_S = 0.25


@dataclass(frozen=True)
class RunContext:
    """What an executor is told about the run that it works for."""

    spec: RunSpec
    sources: Mapping[str, Path]
    files: Sequence[InputFile]
    work_folder: str
    scratch: str
    store: RoutingStore
    journal: Journal


class ProgressListener(Protocol):
    def update(self, progress: Progress) -> None: ...

    def close(self) -> None:
        """No more progress will come, and results may be about to be printed."""


class Executor(Protocol):
    remote: bool
    # What the user should know about it.
    notes: tuple[str, ...]

    @property
    def workers(self) -> int:
        """How many attempts it runs at once."""

    def prepare(self, run_context: RunContext) -> None: ...

    def has_room(self) -> bool: ...

    def start(self, task: TaskSpec) -> str:
        """Return the name of the worker."""

    def cancel(self, attempt: str) -> None: ...

    def wait(self, waiting_tasks: int) -> list[Event]:
        """Return when something has happened, or after a moment."""

    def stop(self) -> None:
        """When this returns, no attempt can write any more. It may be called more than once."""


@dataclass
class EventLoop:
    scheduler: Scheduler
    executor: Executor
    journal_store: JournalStore
    store: RoutingStore
    journal: Journal
    history: RunHistory
    watch: ProgressListener | None

    def drive(self) -> Publish:
        scheduler, executor = self.scheduler, self.executor
        order, ticked_s = self._perform(scheduler.start()), time.monotonic()
        while order is None:
            while executor.has_room() and (task := scheduler.claim(time.monotonic())):
                attempt = scheduler.attempt(task.attempt)
                self.history.begin(attempt, scheduler.stage, executor.start(task))
            self._show()
            events, now_s = executor.wait(scheduler.waiting), time.monotonic()
            effects = [effect for event in events for effect in self._handle(event, now_s)]
            if now_s - ticked_s >= _TICK_S:
                self.history.see(overdue := scheduler.tick(now_s))
                effects, ticked_s = effects + overdue, now_s
            order = self._perform(effects)
        self._show()
        return order

    def _handle(self, event: Event, now_s: float) -> list[Effect]:
        self.history.hear(event)
        self.history.see(effects := self.scheduler.handle(self._sized(event), now_s))
        return effects

    def _show(self) -> None:
        if not self.history.steps and (job := self.scheduler.job):
            self.history.describe(job)
        for progress in self.scheduler.progress():
            self.history.advance(progress)
            if self.watch:
                self.watch.update(progress)

    def _sized(self, event: Event) -> Event:
        """The plan depends on the workers, so their number is journalled with the job's shape."""
        if isinstance(event, Finished) and event.result.job:
            return Finished(event.attempt, replace(event.result, workers=self.executor.workers))
        return event

    def _perform(self, effects: Sequence[Effect]) -> Publish | None:
        for effect in effects:
            if isinstance(effect, Save):
                self.journal.add(effect.entry)
        self.journal.flush(sync=any(isinstance(each, Free) and each.after_sync for each in effects))
        for effect in effects:
            match effect:
                case Write(location, data):
                    upload = self.store.create(location)
                    upload.write(data)
                    upload.commit()
                case Stop(attempt):
                    self.executor.cancel(attempt)
                case Free(locations):
                    self.journal_store.freeing(locations)
                    free(self.store, locations)
                case Abort(failure):
                    raise UsageError(failure.message) if failure.usage else JobFailed(failure)
                case Publish():
                    return self._if_whole(effect)
        return None

    def _if_whole(self, order: Publish) -> Publish | None:
        # What an earlier runner left has had time to rot.
        resumed = self.journal.last(Accepted) is not None
        if self.journal.last(Publishing) or not (
            blob := first_damaged(
                self.store, self.journal_store.work_folder, order.files(), resumed
            )
        ):
            return order
        failure = Failure(f"{blob.location} is missing or corrupt", damaged=blob.location)
        return self._perform(self.scheduler.remake(failure))
