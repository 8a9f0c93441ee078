"""The driver's event loop, which connects the scheduler to an executor and publishes the output.

Both `mr run` and the server use it, starting from listed inputs and an open journal.
"""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from mapmill.driver.commit.base import Output, RunStore, first_damaged, name_parts
from mapmill.driver.history import RunHistory
from mapmill.driver.journal import Journal
from mapmill.driver.options import Options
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
    """Receives the progress of a run's stages, for display."""

    def update(self, progress: Progress) -> None: ...

    def close(self) -> None:
        """No more progress will come, and results may be about to be printed."""


class Executor(Protocol):
    """Runs task attempts: in local processes, on Ray, or on a coordinator's workers."""

    remote: bool
    # Shown to the user in the run's summary.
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
    """Passes the executor's events to the scheduler, and performs the effects that it returns.

    Journal entries are written before any other effect in the same batch.
    """

    scheduler: Scheduler
    executor: Executor
    run_store: RunStore
    store: RoutingStore
    journal: Journal
    history: RunHistory
    listener: ProgressListener | None

    def drive(self) -> Publish:
        scheduler, executor = self.scheduler, self.executor
        publish, ticked_s = self._perform(scheduler.start()), time.monotonic()
        while publish is None:
            while executor.has_room() and (task := scheduler.claim(time.monotonic())):
                attempt = scheduler.attempt(task.attempt)
                self.history.begin(attempt, scheduler.stage, executor.start(task))
            self._report_progress()
            events, now_s = executor.wait(scheduler.waiting), time.monotonic()
            effects = [effect for event in events for effect in self._handle(event, now_s)]
            if now_s - ticked_s >= _TICK_S:
                self.history.on_effects(overdue := scheduler.tick(now_s))
                effects, ticked_s = effects + overdue, now_s
            publish = self._perform(effects)
        self._report_progress()
        return publish

    def _handle(self, event: Event, now_s: float) -> list[Effect]:
        self.history.on_event(event)
        self.history.on_effects(
            effects := self.scheduler.handle(self._with_worker_count(event), now_s)
        )
        return effects

    def _report_progress(self) -> None:
        if not self.history.steps and (job := self.scheduler.job):
            self.history.describe(job)
        for progress in self.scheduler.progress():
            self.history.advance(progress)
            if self.listener:
                self.listener.update(progress)

    def _with_worker_count(self, event: Event) -> Event:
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
                    return self._verify_parts(effect)
        return None

    def _verify_parts(self, publish: Publish) -> Publish | None:
        # Files from before a resume may have been damaged since, so their checksums are read.
        resumed = self.journal.last(Accepted) is not None
        if self.journal.last(Publishing):
            return publish
        blob = first_damaged(self.store, self.run_store.work_folder, publish.files(), resumed)
        if blob is None:
            return publish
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
    """Runs one job's tasks to the end, publishes the output and returns the summary."""

    def __init__(
        self,
        run_store: RunStore,
        options: Options,
        executor: Executor,
        run_context: RunContext,
    ) -> None:
        self._run_store, self._options = run_store, options
        self._executor, self._run_context = executor, run_context
        self.scheduler = make_scheduler(run_store, options, run_context, executor.remote)

    def complete(
        self, history: RunHistory, listener: ProgressListener | None, started_s: float
    ) -> tuple[Summary, Output]:
        """`started_s` is the run's start, as `time.time()` gave it."""
        run_store, options, executor = self._run_store, self._options, self._executor
        scheduler, context = self.scheduler, self._run_context
        store, journal = context.store, context.journal
        resumed_tasks = scheduler.accepted_tasks
        try:
            executor.prepare(context)
            publish = EventLoop(
                scheduler, executor, run_store, store, journal, history, listener
            ).drive()
        finally:
            executor.stop()
            history.close()
            if listener:
                listener.close()
        output = name_parts(publish, options)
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
            input_files=len(context.files),
            input_bytes=sum(file.blob.size for file in context.files),
            input_records=publish.outcome.records,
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
            notes=[*executor.notes, *publish.outcome.notes],
            findings=findings(stage.progress for stage in history.labelled_stages()),
            null_keys=manifest.null_keys,
        )
        return summary, output
