"""One run from beginning to end: list inputs, check the output, drive, publish, clean up."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from msgspec import structs

from mapmill.driver.code_bundle import RunSnapshot, source_files
from mapmill.driver.commit.base import OutputCommitter
from mapmill.driver.commit.local import LocalCommitter, StdoutCommitter
from mapmill.driver.driver import Driver, Executor, ProgressListener, RunContext
from mapmill.driver.failure_snapshots import forget_failure, keep_failure
from mapmill.driver.history import RunHistory
from mapmill.driver.incremental import (
    DEFAULT_LIMIT_BYTES,
    IncrementalExecutor,
    MapOutputCache,
    default_cache,
)
from mapmill.driver.inputs import InputListing
from mapmill.driver.journal import Journal, inputs_fingerprint, settings_fingerprint
from mapmill.driver.options import Options
from mapmill.scheduler.scheduler import Scheduler
from mapmill.spec.blob import is_s3
from mapmill.spec.errors import Damaged, JobFailed, StorageError, UsageError
from mapmill.spec.failure import Failure
from mapmill.spec.job import InputArgument, InputFile, JobCode
from mapmill.spec.journal import Published, Publishing
from mapmill.spec.manifest import Manifest
from mapmill.spec.summary import Summary
from mapmill.spec.units import plural
from mapmill.storage.routing import RoutingStore
from mapmill.storage.snapshot import Snapshot

# Returns the command that resumes a run, given the step to keep, if any.
HowToResume = Callable[[str | None], str]


def committer_for(options: Options, listing: InputListing, store: RoutingStore) -> OutputCommitter:
    if options.output is None:
        return StdoutCommitter()
    if not is_s3(options.output):
        return LocalCommitter(options, listing.identities)
    from mapmill.driver.commit.s3 import S3Committer

    return S3Committer(options, store, listing.objects)


def list_inputs(
    code: JobCode, inputs: Sequence[InputArgument], options: Options, store: RoutingStore
) -> InputListing:
    listing = InputListing(inputs, store)
    for path in filter(None, (code.path, *options.files.values())):
        listing.protect(path)
    return listing


def _in_work_folder(file: InputFile, committer: OutputCommitter, store: RoutingStore) -> InputFile:
    """Data from Python is written to this machine's disk, which Ray's other nodes do not see."""
    folder, name = os.path.split(file.blob.location)
    if folder != committer.scratch or not file.format:
        return file
    store.copy(file.blob, location := f"{committer.work_folder}/{name}")
    return structs.replace(file, blob=structs.replace(file.blob, location=location))


def _cannot_be_resumed(error: BaseException, committer: OutputCommitter) -> bool:
    """An input has changed, or a part is gone from a half-built output."""
    if isinstance(error, JobFailed):
        damaged = error.failure.damaged
        return bool(damaged) and not damaged.startswith(committer.work_folder)
    return isinstance(error, Damaged)


class Run:
    """One run of a job from `mr run` or `mr.run`: sets up the Driver and cleans up after it."""

    def __init__(
        self,
        code: JobCode,
        inputs: Sequence[InputArgument],
        options: Options,
        watch: ProgressListener | None = None,
        how_to_resume: HowToResume | None = None,
    ) -> None:
        """Without `how_to_resume`, a run that fails keeps nothing."""
        self._started_s = time.time()
        self.history = RunHistory()
        self._code, self._inputs, self._options, self._watch = code, inputs, options, watch
        self._how_to_resume = how_to_resume if options.output else None
        self._store = RoutingStore()
        # The name under which a failure is saved for `mr debug`. None saves nothing.
        self.debug_name: str | None = None
        # Whether code and side files are copied first: not for trials, which are many and brief.
        self.copies_ahead = True
        self._scheduler: Scheduler | None = None
        self._notes: list[str] = []
        # False while the work folder still holds an earlier run's files.
        self._owns_work = False

    def on(self, executor: Executor) -> tuple[Summary, Manifest]:
        """Raises UsageError for a wrong call and JobFailed for a job that could not finish."""
        try:
            return self._with_committer(executor)
        except StorageError as error:
            failed = JobFailed(Failure(str(error)))
            failed.__notes__ = getattr(error, "__notes__", [])
            raise failed from None
        finally:
            executor.stop()

    def _with_committer(self, executor: Executor) -> tuple[Summary, Manifest]:
        options = self._options
        listing = list_inputs(self._code, self._inputs, options, self._store)
        if listing.has_pipes:
            if options.resume:
                raise UsageError("a run that reads a pipe cannot be resumed")
            self._how_to_resume = None
        committer, keep, failed = committer_for(options, listing, self._store), False, False
        if not options.resume:
            committer.check()
        committer.open()
        try:
            return self._execute(committer, listing, executor)
        except BaseException as error:
            kept = self._scheduler.accepted_tasks if self._scheduler and self._how_to_resume else 0
            if _cannot_be_resumed(error, committer):
                kept, self._owns_work = 0, True
            keep, failed = kept > 0 or not self._owns_work, True
            for advice in self._advice(error, committer, kept):
                error.add_note(advice)
            raise
        finally:
            listing.close()
            committer.close(keep, in_a_hurry=failed)

    def _advice(self, error: BaseException, committer: OutputCommitter, kept: int) -> Iterator[str]:
        failure = error.failure if isinstance(error, JobFailed) else None
        if kept and (how := self._how_to_resume) and self._scheduler:
            yield (
                f"Kept {plural(kept, 'finished task')} in {committer.work_folder}. To go on:\n  "
                + how(None)
            )
            in_code = failure and not failure.message.startswith("cannot ")
            if in_code and (step := self._scheduler.step_to_keep()):
                yield f"Or, after fixing code that comes after what is kept:\n  {how(step)}"
        if failure and failure.capsule and self.debug_name is not None:
            spec = self._options.run_spec(self._code)
            if command := keep_failure(self.debug_name, spec, self._store, failure.capsule):
                yield f"To stop there in the debugger:\n  {command}"

    def _open_journal(
        self, committer: OutputCommitter, fingerprint: dict[str, str], code: Snapshot
    ) -> Journal:
        journal, options = Journal(committer), self._options
        resumed = options.resume and journal.resume(fingerprint, None if options.keep else code)
        if options.keep and journal.last(Publishing):
            raise UsageError("that run has finished all its tasks: leave out --keep")
        if journal.last(Published) and not committer.has_output():
            resumed = False
        if not resumed or not journal.last(Publishing):
            committer.check()
        if not resumed:
            if options.resume:
                self._notes.append(
                    "there was nothing to resume, so the run started from the beginning"
                )
            committer.clear()
            self._owns_work = True
            journal.begin(fingerprint)
        return journal

    def _execute(
        self, committer: OutputCommitter, listing: InputListing, executor: Executor
    ) -> tuple[Summary, Manifest]:
        options, code, store = self._options, self._code, self._store
        # Both compare the hash of a URL's copy, which a deferred one does not have yet.
        defers = not (options.resume or options.incremental)
        files = listing.files(committer.scratch, options.limit, defers)
        if any(file.partial for file in files):
            self._how_to_resume = None
        data = [file.blob.location for file in files]
        data += [options.output or "", committer.rejected_path()]
        recorded = self._how_to_resume or options.incremental
        sources = source_files(code, data) if self.copies_ahead else {}
        snapshot = RunSnapshot(committer.scratch, code, sources)
        spec = options.run_spec(code)
        if self.copies_ahead:
            spec = structs.replace(spec, files=snapshot.side_files(options.files, set(data)))
        setting = settings_fingerprint(code, snapshot, options) if recorded else {}
        fingerprint = setting | inputs_fingerprint(files) if self._how_to_resume else {}
        journal = self._open_journal(committer, fingerprint, snapshot.code)
        if options.on == "ray" and is_s3(committer.work_folder):
            files = [_in_work_folder(file, committer, store) for file in files]
        context = RunContext(
            spec,
            snapshot.sources,
            files,
            committer.work_folder,
            committer.scratch,
            store,
            journal,
            listing.read_more,
        )
        if options.keep and not self._owns_work:
            earlier = Driver(committer, options, executor, context, self.history, None).scheduler
            earlier.start()
            journal.keep(fingerprint, earlier.keeping(options.keep))
        if options.incremental:
            cache = MapOutputCache(options.cache or default_cache(options.output), store)
            executor = IncrementalExecutor(
                executor, cache, options.cache_bytes or DEFAULT_LIMIT_BYTES, setting, snapshot.code
            )
        driver = Driver(committer, options, executor, context, self.history, self._watch)
        self._scheduler = driver.scheduler
        summary, output = driver.complete(self._started_s)
        if self.debug_name:
            forget_failure(self.debug_name)
        reused = len(executor.reused) if isinstance(executor, IncrementalExecutor) else 0
        edits = [] if executor.remote else snapshot.notes()
        notes = [*self._notes, *edits, *summary.notes]
        return replace(summary, notes=notes, reused_tasks=reused), output.manifest
