"""Drive an executor with a scheduler's decisions until the output can be published.

From listed inputs and an open journal to a published output, for a run and a server alike.
"""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from mapmill.driver.commit.base import Output, RunStore, name_parts
from mapmill.driver.history import RunHistory
from mapmill.driver.journal import Journal
from mapmill.driver.options import Options
from mapmill.driver.work_files import first_damaged
from mapmill.report.findings import findings
from mapmill.scheduler.planner import Planner, PlanSettings
from mapmill.scheduler.scheduler import (
    Abort,
    Effect,
    Free,
    Policy,
    Publish,
    Save,
    Scheduler,
    Stop,
    Write,
)
from mapmill.scheduler.splits import Splitting
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.events import Event, Finished
from mapmill.spec.failure import Failure
from mapmill.spec.job import InputFile, RunSpec
from mapmill.spec.journal import Accepted, Published, Publishing
from mapmill.spec.summary import Progress, Summary
from mapmill.spec.tasks import TaskSpec
from mapmill.storage.routing import RoutingStore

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
    run_store: RunStore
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
                    self.run_store.freeing(locations)
                    self.store.delete(locations)
                case Abort(failure):
                    raise UsageError(failure.message) if failure.usage else JobFailed(failure)
                case Publish():
                    return self._if_whole(effect)
        return None

    def _if_whole(self, order: Publish) -> Publish | None:
        # What an earlier runner left has had time to rot.
        resumed = self.journal.last(Accepted) is not None
        if self.journal.last(Publishing) or not (
            blob := first_damaged(self.store, self.run_store.work_folder, order.files(), resumed)
        ):
            return order
        failure = Failure(f"{blob.location} is missing or corrupt", damaged=blob.location)
        return self._perform(self.scheduler.remake(failure))


def make_scheduler(
    run_store: RunStore, options: Options, run_context: RunContext, remote: bool
) -> Scheduler:
    settings = PlanSettings(
        run_store.work_folder,
        Splitting(options.split_bytes, options.encoding, file_by_file=options.incremental),
        options.reducers,
        options.input_format,
        options.format,
        options.single,
        run_store.joins_parts,
        expects_csv=bool(options.csv),
    )
    return Scheduler(
        lambda: Planner(run_context.files, settings).plan(),
        run_store.work_folder,
        Policy(options.max_attempts, options.skip_bad_records, options.task_timeout_s, remote),
        os.urandom(4).hex(),
        run_context.journal.entries,
    )


class Driver:
    def __init__(
        self,
        run_store: RunStore,
        options: Options,
        executor: Executor,
        run_context: RunContext,
    ) -> None:
        self._run_store, self._files, self._options = run_store, run_context.files, options
        self._executor, self._run_context = executor, run_context
        self.scheduler = make_scheduler(run_store, options, run_context, executor.remote)

    def complete(
        self, history: RunHistory, watch: ProgressListener | None, started_s: float
    ) -> tuple[Summary, Output]:
        """`started_s` is by the wall clock."""
        run_store, options, executor = self._run_store, self._options, self._executor
        scheduler, store, journal = (
            self.scheduler,
            self._run_context.store,
            self._run_context.journal,
        )
        resumed_tasks = scheduler.accepted_tasks
        try:
            executor.prepare(self._run_context)
            order = EventLoop(
                scheduler, executor, run_store, store, journal, history, watch
            ).drive()
        finally:
            executor.stop()
            history.close()
            if watch:
                watch.close()
        output = name_parts(order, options)
        if not journal.last(Published):
            run_store.publish(output, journal)
            journal.add(Published())
            journal.flush()
        manifest = output.manifest
        summary = Summary(
            output=options.output,
            output_format=options.format,
            seconds=round(time.time() - started_s, 3),
            workers=executor.workers,
            input_files=len(self._files),
            input_bytes=sum(file.blob.size for file in self._files),
            input_records=order.outcome.records,
            output_parts=1 if options.single else len(manifest.parts),
            output_bytes=sum(part.size for part in manifest.parts),
            output_pairs=sum(part.pairs for part in manifest.parts),
            tasks=scheduler.tasks,
            resumed_tasks=resumed_tasks,
            reused_tasks=0,
            retries=scheduler.retries,
            rejected=manifest.rejected,
            rejected_file=run_store.rejected_path() if manifest.rejected else None,
            counters=manifest.counters,
            notes=[*executor.notes, *order.outcome.notes],
            findings=findings(stage.progress for stage in history.labelled_stages()),
            null_keys=manifest.null_keys,
        )
        return summary, output
