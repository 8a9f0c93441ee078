"""One run from beginning to end: list inputs, check the output, drive, publish, clean up."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from mapmill.runner.fingerprint import fingerprint
from mapmill.runner.inputs import Listing
from mapmill.runner.journal import Journal
from mapmill.runner.local_site import LocalSite, StdoutSite
from mapmill.runner.loop import Engagement, Executor, Loop, Watcher
from mapmill.runner.options import Options
from mapmill.runner.parts import name_parts
from mapmill.runner.site import Site
from mapmill.runner.sources import source_files
from mapmill.scheduling.plan import Planner, Settings
from mapmill.scheduling.scheduler import Policy, Scheduler
from mapmill.scheduling.splits import Splitting
from mapmill.spec.blob import is_s3
from mapmill.spec.errors import Damaged, JobFailed, StorageError, UsageError
from mapmill.spec.failure import Failure
from mapmill.spec.job import InputFile, JobCode
from mapmill.spec.journal import Published, Publishing
from mapmill.spec.manifest import Manifest
from mapmill.spec.units import plural
from mapmill.storage.anywhere import Anywhere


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
    resumed_tasks: int
    retries: int
    rejected: int
    rejected_file: str | None
    counters: dict[str, int | float]
    notes: list[str]


def _is_past_resuming(error: BaseException, site: Site) -> bool:
    """An input has changed, or a part is gone from a half-built output."""
    if isinstance(error, JobFailed):
        return bool(error.failure.damaged) and not error.failure.damaged.startswith(
            site.work_folder
        )
    return isinstance(error, Damaged)


class Run:
    def __init__(
        self,
        code: JobCode,
        inputs: Sequence[str | InputFile],
        options: Options,
        watch: Watcher | None = None,
        how_to_resume: str | None = None,
    ) -> None:
        """Without `how_to_resume`, a run that fails keeps nothing."""
        self._started_s = time.monotonic()
        self._code, self._inputs, self._options, self._watch = code, inputs, options, watch
        self._how_to_resume = how_to_resume if options.output else None
        self._store = Anywhere()
        self._scheduler: Scheduler | None = None
        self._notes: list[str] = []
        # Until this run has made the work folder its own, what is in it is another run's.
        self._owns_work = False

    def on(self, executor: Executor) -> tuple[Summary, Manifest]:
        """Raises UsageError for a wrong call and JobFailed for a job that could not finish."""
        try:
            return self._in_site(executor)
        except StorageError as error:
            failed = JobFailed(Failure(str(error)))
            failed.__notes__ = getattr(error, "__notes__", [])
            raise failed from None
        finally:
            executor.stop()

    def _find_site(self, listing: Listing) -> Site:
        if self._options.output is None:
            return StdoutSite(self._options)
        if not is_s3(self._options.output):
            return LocalSite(self._options, listing.identities)
        from mapmill.runner.s3_site import S3Site

        return S3Site(self._options, self._store, listing.objects)

    def _in_site(self, executor: Executor) -> tuple[Summary, Manifest]:
        options, listing = self._options, Listing(self._inputs, self._store)
        for path in filter(None, (self._code.path, *options.files.values())):
            listing.protect(path)
        if listing.has_pipes:
            if options.resume:
                raise UsageError("a run that reads a pipe cannot be resumed")
            self._how_to_resume = None
        site, keep, failed = self._find_site(listing), False, False
        if not options.resume:
            site.check()
        site.open()
        try:
            return self._work(site, listing.files(site.scratch), executor)
        except BaseException as error:
            kept = self._scheduler.accepted_tasks if self._scheduler and self._how_to_resume else 0
            if _is_past_resuming(error, site):
                kept, self._owns_work = 0, True
            keep, failed = kept > 0 or not self._owns_work, True
            if kept:
                error.add_note(
                    f"Kept {plural(kept, 'finished task')} in {site.work_folder}. "
                    f"To go on:\n  {self._how_to_resume}"
                )
            raise
        finally:
            site.close(keep, in_a_hurry=failed)

    def _open_journal(
        self, site: Site, sources: dict[str, Path], files: Sequence[InputFile]
    ) -> Journal:
        journal, options = Journal(site), self._options
        found = fingerprint(self._code, sources, files, options) if self._how_to_resume else {}
        resumed = options.resume and journal.resume(found)
        if journal.last(Published) and not site.has_output():
            resumed = False
        if not resumed or not journal.last(Publishing):
            site.check()
        if not resumed:
            self._notes += ["there was nothing to resume, so the run began afresh"] * options.resume
            site.clear()
            self._owns_work = True
            journal.begin(found)
        return journal

    def _make_scheduler(
        self, site: Site, files: Sequence[InputFile], journal: Journal, remote: bool
    ) -> Scheduler:
        options = self._options
        settings = Settings(
            site.work_folder,
            Splitting(options.split_bytes, options.encoding),
            options.reducers,
            options.input_format,
            options.format,
            options.single,
            site.joins_parts,
        )
        policy = Policy(
            options.max_attempts, options.skip_bad_records, options.task_timeout_s, remote
        )
        epoch = os.urandom(4).hex()
        return Scheduler(
            lambda: Planner(files, settings).plan(),
            site.work_folder,
            policy,
            epoch,
            journal.entries,
        )

    def _work(
        self, site: Site, files: Sequence[InputFile], executor: Executor
    ) -> tuple[Summary, Manifest]:
        options = self._options
        data = [*(file.blob.location for file in files), options.output or "", site.rejected_path()]
        sources = source_files(self._code, data) if self._how_to_resume or executor.remote else {}
        journal = self._open_journal(site, sources, files)
        self._scheduler = scheduler = self._make_scheduler(site, files, journal, executor.remote)
        resumed_tasks = scheduler.accepted_tasks
        try:
            executor.prepare(
                Engagement(
                    options.run_spec(self._code), sources, site.scratch, self._store, journal
                )
            )
            order = Loop(scheduler, executor, site, self._store, journal, self._watch).drive()
        finally:
            executor.stop()
            if self._watch:
                self._watch.close()
        if not journal.last(Published):
            site.publish(order, journal)
            journal.add(Published())
            journal.flush()
        manifest = name_parts(order, options)[0]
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
            tasks=scheduler.tasks,
            resumed_tasks=resumed_tasks,
            retries=scheduler.retries,
            rejected=manifest.rejected,
            rejected_file=site.rejected_path() if manifest.rejected else None,
            counters=manifest.counters,
            notes=[*self._notes, *executor.notes, *order.outcome.notes],
        )
        return summary, manifest
