"""From listed inputs and an open journal to a published output, for a run and a server alike."""

import os
import time

from mapmill.report.findings import findings
from mapmill.runner.chronicle import RunHistory
from mapmill.runner.loop import EventLoop, Executor, ProgressListener, RunContext
from mapmill.runner.options import Options
from mapmill.runner.parts import Output, name_parts
from mapmill.runner.site import JournalStore
from mapmill.scheduling.plan import Planner, PlanSettings
from mapmill.scheduling.scheduler import Policy, Scheduler
from mapmill.scheduling.splits import Splitting
from mapmill.spec.journal import Published
from mapmill.spec.summary import Summary


def make_scheduler(
    journal_store: JournalStore, options: Options, run_context: RunContext, remote: bool
) -> Scheduler:
    settings = PlanSettings(
        journal_store.work_folder,
        Splitting(options.split_bytes, options.encoding, file_by_file=options.incremental),
        options.reducers,
        options.input_format,
        options.format,
        options.single,
        journal_store.joins_parts,
        expects_csv=bool(options.csv),
    )
    return Scheduler(
        lambda: Planner(run_context.files, settings).plan(),
        journal_store.work_folder,
        Policy(options.max_attempts, options.skip_bad_records, options.task_timeout_s, remote),
        os.urandom(4).hex(),
        run_context.journal.entries,
    )


class Driver:
    def __init__(
        self,
        journal_store: JournalStore,
        options: Options,
        executor: Executor,
        run_context: RunContext,
    ) -> None:
        self._journal_store, self._files, self._options = journal_store, run_context.files, options
        self._executor, self._run_context = executor, run_context
        self.scheduler = make_scheduler(journal_store, options, run_context, executor.remote)

    def complete(
        self, history: RunHistory, watch: ProgressListener | None, started_s: float
    ) -> tuple[Summary, Output]:
        """`started_s` is by the wall clock."""
        journal_store, options, executor = self._journal_store, self._options, self._executor
        scheduler, store, journal = (
            self.scheduler,
            self._run_context.store,
            self._run_context.journal,
        )
        resumed_tasks = scheduler.accepted_tasks
        try:
            executor.prepare(self._run_context)
            order = EventLoop(
                scheduler, executor, journal_store, store, journal, history, watch
            ).drive()
        finally:
            executor.stop()
            history.close()
            if watch:
                watch.close()
        output = name_parts(order, options)
        if not journal.last(Published):
            journal_store.publish(output, journal)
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
            rejected_file=journal_store.rejected_path() if manifest.rejected else None,
            counters=manifest.counters,
            notes=[*executor.notes, *order.outcome.notes],
            findings=findings(stage.progress for stage in history.labelled_stages()),
            null_keys=manifest.null_keys,
        )
        return summary, output
