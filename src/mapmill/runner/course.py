"""From listed inputs and an open journal to a published output, for a run and a server alike."""

import os
import time

from mapmill.report.findings import findings
from mapmill.runner.chronicle import Chronicle
from mapmill.runner.loop import Engagement, Executor, Loop, Watcher
from mapmill.runner.options import Options
from mapmill.runner.parts import Output, name_parts
from mapmill.runner.site import Ground
from mapmill.scheduling.plan import Planner, Settings
from mapmill.scheduling.scheduler import Policy, Scheduler
from mapmill.scheduling.splits import Splitting
from mapmill.spec.journal import Published
from mapmill.spec.summary import Summary


def make_scheduler(
    ground: Ground, options: Options, engagement: Engagement, remote: bool
) -> Scheduler:
    settings = Settings(
        ground.work_folder,
        Splitting(options.split_bytes, options.encoding, file_by_file=options.incremental),
        options.reducers,
        options.input_format,
        options.format,
        options.single,
        ground.joins_parts,
        expects_csv=bool(options.csv),
    )
    return Scheduler(
        lambda: Planner(engagement.files, settings).plan(),
        ground.work_folder,
        Policy(options.max_attempts, options.skip_bad_records, options.task_timeout_s, remote),
        os.urandom(4).hex(),
        engagement.journal.entries,
    )


class Course:
    def __init__(
        self, ground: Ground, options: Options, executor: Executor, engagement: Engagement
    ) -> None:
        self._ground, self._files, self._options = ground, engagement.files, options
        self._executor, self._engagement = executor, engagement
        self.scheduler = make_scheduler(ground, options, engagement, executor.remote)

    def complete(
        self, chronicle: Chronicle, watch: Watcher | None, started_s: float
    ) -> tuple[Summary, Output]:
        """`started_s` is by the wall clock."""
        ground, options, executor = self._ground, self._options, self._executor
        scheduler, store, journal = self.scheduler, self._engagement.store, self._engagement.journal
        resumed_tasks = scheduler.accepted_tasks
        try:
            executor.prepare(self._engagement)
            order = Loop(scheduler, executor, ground, store, journal, chronicle, watch).drive()
        finally:
            executor.stop()
            chronicle.close()
            if watch:
                watch.close()
        output = name_parts(order, options)
        if not journal.last(Published):
            ground.publish(output, journal)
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
            rejected_file=ground.rejected_path() if manifest.rejected else None,
            counters=manifest.counters,
            notes=[*executor.notes, *order.outcome.notes],
            findings=findings(stage.progress for stage in chronicle.labelled_stages()),
            null_keys=manifest.null_keys,
        )
        return summary, output
