"""Follow a server's job, and put its results where a local run would have put them."""

import signal
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from mapmill.client.server import Client
from mapmill.client.submit import JobSubmitter
from mapmill.driver.commit.base import Output, OutputCommitter
from mapmill.driver.driver import ProgressListener
from mapmill.driver.inputs import InputListing
from mapmill.driver.journal import Journal
from mapmill.driver.options import Options
from mapmill.driver.run import committer_for
from mapmill.spec import api
from mapmill.spec.blob import Blob
from mapmill.spec.errors import JobFailed, StorageError, UsageError
from mapmill.spec.failure import Failure, printable
from mapmill.spec.job import InputFile, JobCode
from mapmill.spec.manifest import FORMAT_VERSION, Manifest, ManifestPart, is_part_name
from mapmill.spec.summary import DOWNLOADING, Progress, Summary
from mapmill.spec.units import MB
from mapmill.storage.routing import RoutingStore
from mapmill.storage.signed import read_url

_THREADS, _REQUEST_BYTES = 4, 8 * MB


def follow(client: Client, job: str, watch: ProgressListener | None) -> api.Job:
    """Report a job's progress until it ends."""
    shown = -1

    def show(found: api.Job) -> None:
        nonlocal shown
        for stage in found.stages:
            if watch and stage.progress.stage >= shown:
                watch.update(stage.progress)
                shown = stage.progress.stage

    return client.wait(job, show)


def summary_of(job: api.Job) -> Summary:
    """Return the job's summary, or raise if it has not succeeded."""
    if job.summary:
        return job.summary
    if job.state in api.UNFINISHED:
        raise UsageError(f"job {job.id} has not ended: `mr status {job.id} --watch` waits for it")
    if job.error and job.error.wrong_call:
        raise UsageError(job.error.message)
    failed = JobFailed(job.error.failure() if job.error else Failure("the job was cancelled"))
    failed.add_note(f"What the job printed: mr logs {job.id}")
    if job.error and job.error.replayable:
        failed.add_note(f"To stop there in the debugger:\n  mr debug {job.id}")
    raise failed


@contextmanager
def _open_output(
    options: Options, listing: InputListing, store: RoutingStore
) -> Iterator[OutputCommitter]:
    committer = committer_for(options, listing, store)
    committer.check()
    committer.open()
    try:
        committer.clear()
        yield committer
    finally:
        committer.close(keep=False, in_a_hurry=False)


def fetch(store: RoutingStore, location: str, files: Iterable[api.Download]) -> Blob:
    upload, size = store.create(location, durable=True), 0
    try:
        for file in files:
            size += file.size
            for start in range(0, file.size, _REQUEST_BYTES):
                end = min(start + _REQUEST_BYTES, file.size)
                upload.write(read_url(file.url, Blob(file.name, file.size), start, end))
        upload.commit()
    finally:
        upload.discard()
    return Blob(location, size)


def _result_files(client: Client, job: api.Job, rejected: bool) -> Iterator[api.ResultFile]:
    """List result files lazily: URLs expire, so each page is requested only when needed."""
    return (
        file for page in client.results(job.id) for file in page.items if file.rejected == rejected
    )


def _download(
    client: Client,
    job: api.Job,
    committer: OutputCommitter,
    single: bool,
    watch: ProgressListener | None,
) -> Output:
    summary, get = summary_of(job), partial(fetch, RoutingStore())
    files, blobs = list[api.ResultFile](), list[Blob]()
    with ThreadPoolExecutor(_THREADS) as pool:
        for page in client.results(job.id):
            wanted = [] if single else [[file] for file in page.items if not file.rejected]
            places = [f"{committer.work_folder}/{len(blobs) + at}" for at in range(len(wanted))]
            files += page.items
            for blob in pool.map(get, places, wanted):
                blobs.append(blob)
                if watch:
                    sizes = sum(each.size for each in blobs), summary.output_bytes
                    watch.update(
                        Progress(DOWNLOADING, "download", *sizes, len(blobs), summary.output_parts)
                    )
    parts = [file for file in files if not file.rejected]
    if not all(is_part_name(part.name) for part in parts):
        raise StorageError("the server lists a result whose name is not a part's")
    if single:
        blobs = [get(f"{committer.work_folder}/whole", _result_files(client, job, rejected=False))]
    rejected = _result_files(client, job, rejected=True) if len(parts) < len(files) else None
    manifest = Manifest(
        page.mapmill,
        FORMAT_VERSION,
        page.output_format,
        page.compression,
        tuple(ManifestPart(part.name, part.size, part.pairs) for part in parts),
        summary.counters,
        summary.rejected,
        summary.null_keys,
    )
    lists = [get(f"{committer.work_folder}/rejected", rejected)] if rejected else []
    return Output(manifest, blobs, lists)


def _publish(
    client: Client,
    job: api.Job,
    committer: OutputCommitter,
    options: Options,
    watch: ProgressListener | None,
) -> tuple[Summary, Manifest]:
    try:
        output = _download(client, job, committer, options.single, watch)
    finally:
        if watch:
            watch.close()
    committer.publish(output, Journal(committer))
    rejected_file = committer.rejected_path() if output.rejected else None
    summary = replace(summary_of(job), output=options.output, rejected_file=rejected_file)
    return summary, output.manifest


def download_results(
    client: Client, job: api.Job, options: Options, watch: ProgressListener | None
) -> Summary:
    store = RoutingStore()
    with _open_output(options, InputListing([], store), store) as committer:
        return _publish(client, job, committer, options, watch)[0]


def _echo_logs(client: Client, job: api.Job, watch: ProgressListener | None) -> None:
    for log in client.logs(job.id):
        if watch:
            watch.close()
        sys.stderr.write(printable(log.text, one_line=False))


def _report(client: Client, job: api.Job, path: str) -> None:
    from mapmill.client.report import write_report
    from mapmill.report.page import JobReport, standalone

    job_report = JobReport(job, list(client.attempts(job.id)), list(client.logs(job.id)))
    write_report(path, standalone(job_report))


def run_on_server(
    code: JobCode,
    inputs: Sequence[str | InputFile],
    options: Options,
    watch: ProgressListener | None,
) -> tuple[Summary, Manifest]:
    started_s, client, submission = time.monotonic(), Client(), JobSubmitter(code, inputs, options)
    job: api.Job | None = None
    with _open_output(options, submission.listing, submission.store) as committer:
        try:
            job = submission.submit(client, committer.scratch, watch, options.single)
            job = follow(client, job.id, watch)
            _echo_logs(client, job, watch)
            if options.report:
                _report(client, job, options.report)
            summary, manifest = _publish(client, job, committer, options, watch)
        except KeyboardInterrupt as error:
            if job and error.args == (signal.SIGHUP,):
                error.add_note(f"The job keeps running: see mr status {job.id}")
            elif job:
                with suppress(StorageError, UsageError):
                    Client().cancel(job.id)
            raise
        except StorageError as error:
            failed = JobFailed(Failure(str(error)))
            if job:
                failed.add_note(f"The job stays on the server: see mr status {job.id}")
            raise failed from None
        finally:
            if watch:
                watch.close()
    notes = [*summary.notes, f"its results also stay on the server, until `mr delete {job.id}`"]
    return replace(summary, seconds=round(time.monotonic() - started_s, 3), notes=notes), manifest
