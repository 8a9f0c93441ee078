"""One run from beginning to end: list inputs, check the output, drive, publish, clean up."""

import os
import time
from collections.abc import Sequence

from msgspec import Struct

from mapmill.runner.inputs import Listing
from mapmill.runner.loop import Executor, Watcher, drive
from mapmill.runner.options import Options
from mapmill.runner.overwriting import check_target
from mapmill.runner.publishing import print_out, publish
from mapmill.runner.workspace import workspace
from mapmill.scheduling.plan import Planner, Settings
from mapmill.scheduling.scheduler import Scheduler
from mapmill.scheduling.splits import Splitting
from mapmill.spec.errors import JobFailed, StorageError, UsageError
from mapmill.spec.failure import Failure
from mapmill.spec.job import InputFile, JobCode, RunSpec
from mapmill.spec.manifest import Manifest


class Summary(Struct, frozen=True):
    """What `--json` prints. Fields may be added, and are never renamed or removed."""

    output: str | None
    output_format: str
    seconds: float
    workers: int
    input_files: int
    input_bytes: int
    input_records: int
    output_parts: int
    output_bytes: int
    output_pairs: int
    tasks: int
    retries: int
    rejected: int
    rejected_file: str | None
    counters: dict[str, int | float]
    notes: list[str]


def job_at(path: str) -> JobCode:
    if not (os.path.isfile(path) or os.path.isdir(path)):
        raise UsageError(f"job {path} does not exist")
    if os.path.isfile(path) and os.path.splitext(path)[1].lower() not in (
        "",
        ".py",
        ".zip",
        ".whl",
    ):
        raise UsageError(f"job {path} is not a .py file, a folder, a zip or a wheel")
    return JobCode(path=os.path.abspath(path))


def run(
    code: JobCode,
    inputs: Sequence[str | InputFile],
    options: Options,
    executor: Executor,
    watch: Watcher | None = None,
) -> tuple[Summary, Manifest]:
    """Raises UsageError for a wrong call and JobFailed for a job that could not finish."""
    try:
        return _Run(code, inputs, options, executor).go(watch)
    except StorageError as error:
        raise JobFailed(Failure(str(error))) from None
    finally:
        executor.stop()


class _Run:
    def __init__(
        self, code: JobCode, inputs: Sequence[str | InputFile], options: Options, executor: Executor
    ) -> None:
        self._started_s = time.monotonic()
        self._code, self._options, self._executor = code, options, executor
        self._listing = Listing(inputs)
        for path in filter(None, (code.path, *options.files.values())):
            self._listing.protect(path)
        self._target = None if options.output is None else os.path.realpath(options.output)

    def _check_target(self) -> None:
        options = self._options
        if options.output and self._target:
            check_target(options.output, self._target, options.overwrite, self._listing.identities)

    def _scheduler(self, files: Sequence[InputFile], work_folder: str) -> Scheduler:
        options = self._options
        splitting = Splitting(self._executor.workers, options.split_bytes, options.encoding)
        settings = Settings(
            work_folder,
            splitting,
            options.reducers,
            options.input_format,
            options.format,
            options.single,
        )
        plan = Planner(files, settings).plan()
        return Scheduler(plan, work_folder, options.max_attempts, options.skip_bad_records)

    def _spec(self) -> RunSpec:
        options = self._options
        return RunSpec(
            self._code,
            options.params,
            options.files,
            options.encoding,
            options.encoding_errors,
            options.format,
            options.compression,
            options.skip_bad_records,
        )

    def go(self, watch: Watcher | None) -> tuple[Summary, Manifest]:
        options, executor = self._options, self._executor
        self._check_target()
        with workspace(self._target) as work_folder:
            # Opening the workspace puts back an output that a killed run had moved aside.
            self._check_target()
            files = self._listing.files(work_folder)
            scheduler = self._scheduler(files, work_folder)
            try:
                executor.prepare(self._spec(), work_folder)
                order = drive(scheduler, executor, watch)
            finally:
                executor.stop()
                if watch:
                    watch.close()
            if self._target:
                published = publish(order, options, self._target, work_folder, self._check_target)
            else:
                published = print_out(order, options)
        manifest = published.manifest
        summary = Summary(
            output=options.output,
            output_format=options.format,
            seconds=round(time.monotonic() - self._started_s, 3),
            workers=executor.workers,
            input_files=len(files),
            input_bytes=sum(file.blob.size for file in files),
            input_records=order.outcome.records,
            output_parts=1 if options.single else len(manifest.parts),
            output_bytes=sum(part.size for part in manifest.parts),
            output_pairs=sum(part.pairs for part in manifest.parts),
            tasks=scheduler.tally.tasks,
            retries=scheduler.tally.retries,
            rejected=manifest.rejected,
            rejected_file=published.rejected_path,
            counters=manifest.counters,
            notes=[*executor.notes, *order.outcome.notes],
        )
        return summary, manifest
