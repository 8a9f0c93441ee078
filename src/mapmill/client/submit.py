"""Upload a job's code and inputs to a server, and submit the job."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from itertools import islice
from pathlib import Path

from xxhash import xxh3_128

from mapmill.client.server import Client
from mapmill.driver.code_bundle import entry_of, members_of, sendable, source_files
from mapmill.driver.driver import ProgressListener
from mapmill.driver.options import Options
from mapmill.driver.run import list_inputs
from mapmill.spec import api
from mapmill.spec.addresses import id_in
from mapmill.spec.blob import Blob, is_s3
from mapmill.spec.errors import Damaged, StorageError, UsageError
from mapmill.spec.failure import SURROGATE
from mapmill.spec.job import InputFile, JobCode
from mapmill.spec.protocol import PYTHON
from mapmill.spec.summary import UPLOADING, Progress
from mapmill.spec.units import MB
from mapmill.storage.archives import write_zip
from mapmill.storage.base import read_chunks
from mapmill.storage.http import retry_request
from mapmill.storage.local import blob_at
from mapmill.storage.routing import RoutingStore
from mapmill.storage.signed import put_to

_THREADS = 4


@dataclass(frozen=True)
class PendingUpload:
    """A file to upload, with the name that it gets on the server."""

    name: str
    blob: Blob
    kind: api.FileKind = "raw"


class Uploader:
    """Sends files straight to a server's storage, skipping the parts that it already has."""

    def __init__(self, client: Client, store: RoutingStore, watch: ProgressListener | None) -> None:
        self._client, self._store, self._watch = client, store, watch
        self.sent_bytes = 0

    def upload(self, files: Sequence[PendingUpload]) -> list[api.File]:
        for file in files:
            if SURROGATE.search(file.name) or len(file.name) > api.MAX_NAME_CHARACTERS:
                raise UsageError(
                    f"{file.name} cannot be uploaded: a server takes names in UTF-8, "
                    f"of up to {api.MAX_NAME_CHARACTERS:,} characters"
                )
        done: list[api.File] = []
        self._done_bytes, self._done_files = 0, 0
        self._total = sum(file.blob.size for file in files), len(files)
        pool = ThreadPoolExecutor(_THREADS)
        try:
            for at in range(0, len(files), api.MAX_UPLOADS_AT_ONCE):
                done += self._batch(files[at : at + api.MAX_UPLOADS_AT_ONCE], pool)
                self._done_files = len(done)
                self._advance(0)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return done

    def _advance(self, size: int) -> None:
        self._done_bytes += size
        if self._watch:
            (total_bytes, total), done = self._total, self._done_files
            self._watch.update(
                Progress(UPLOADING, "upload", self._done_bytes, total_bytes, done, total)
            )

    def _describe(self, file: PendingUpload) -> api.NewFile:
        blob, digest = file.blob, xxh3_128()
        if is_s3(blob.location) and blob.version:
            digest.update(f"{blob.location} {blob.version}".encode())
        else:
            for chunk in read_chunks(self._store, blob, 0, blob.size, MB):
                digest.update(chunk)
        return api.NewFile(file.name, blob.size, digest.hexdigest(), file.kind)

    def _batch(self, files: Sequence[PendingUpload], pool: ThreadPoolExecutor) -> list[api.File]:
        described = list(pool.map(self._describe, files))
        blobs = dict(zip(described, (file.blob for file in files), strict=True))
        uploads = self._client.begin_uploads(described)
        self._advance(sum(each.file.size - each.missing_bytes for each in uploads))
        pending = dict(zip(described, uploads, strict=True))
        while parts := [(blobs[new], part) for new, each in pending.items() for part in each.parts]:
            for size in pool.map(self._send, parts):
                self.sent_bytes += size
                self._advance(size)
            more = [
                new
                for new, each in pending.items()
                if each.missing_bytes > sum(part.size for part in each.parts)
            ]
            pending = dict(zip(more, self._client.begin_uploads(more) if more else (), strict=True))
        stored = [each.file for each in uploads]
        if all(file.ready for file in stored):
            return stored
        return self._client.complete_uploads([file.id for file in stored])

    def _send(self, item: tuple[Blob, api.Part]) -> int:
        blob, part = item
        try:
            # This fails if the file has changed since it was hashed.
            data = self._store.read(blob, part.offset, part.offset + part.size)
        except Damaged:
            raise StorageError(f"{blob.location} changed while it was being uploaded") from None
        retry_request(f"upload {blob.location}", lambda: put_to(part.url, [data], blob.location))
        return part.size


def _reference(argument: str | InputFile) -> api.Input | None:
    """`job:ID` and `file:ID` name what is on the server already."""
    if not isinstance(argument, str):
        return None
    job, file = id_in(argument, "job:"), id_in(argument, "file:")
    return api.Input(job=job, file=file) if job or file else None


class JobSubmitter:
    """Uploads what one job needs, and submits it."""

    def __init__(self, code: JobCode, inputs: Sequence[str | InputFile], options: Options) -> None:
        for flag, given in (("--workers", options.workers), ("--memory", options.memory_bytes)):
            if given:
                raise UsageError(f"{flag} is not for a server's job: the server sets it")
        if options.resume:
            raise UsageError("a server resumes its jobs by itself: see `mr jobs`")
        self._code, self._arguments, self._options = code, inputs, options
        self.store = RoutingStore()
        local = [argument for argument in inputs if not _reference(argument)]
        self.listing = list_inputs(code, local, options, self.store)

    def _packed_code(
        self, scratch: str, data: Sequence[InputFile]
    ) -> tuple[PendingUpload, str | None]:
        """Return the code to upload, and its entry file if it is a zip for workers to unpack."""
        code, packed = self._code, f"{scratch}/code"
        left_out = [*(file.blob.location for file in data), self._options.output or ""]
        sources = dict(sendable(source_files(code, left_out), code, scratch))
        name = os.path.basename(code.path) or entry_of(code)
        if list(sources) == [entry_of(code)]:
            return PendingUpload(name, blob_at(str(sources[entry_of(code)])), "code"), None
        write_zip(packed, sources.items())
        return PendingUpload(f"{name}.zip", blob_at(packed), "code"), entry_of(code)

    def _packed_sides(self, scratch: str) -> list[PendingUpload]:
        packed = []
        for at, (name, path) in enumerate(self._options.files.items()):
            if os.path.isdir(path):
                write_zip(archive := f"{scratch}/side-{at}", members_of(Path(path)))
                name, path = f"{name}.zip", archive
            packed.append(PendingUpload(name, blob_at(path)))
        return packed

    def submit(
        self,
        client: Client,
        scratch: str,
        watch: ProgressListener | None,
        single: bool,
        name: str | None = None,
        key: str | None = None,
    ) -> api.Job:
        options = self._options
        if self._code.pickled and (theirs := client.about().python) != PYTHON:
            raise UsageError(
                f"the server has Python {theirs}, not {PYTHON}: give the job as a file"
            )
        data = self.listing.files(scratch)
        for file in data:
            file.refuse_mixed_folder(options.input_format)
        if len(data) > api.MAX_INPUTS:
            raise UsageError(f"a server's job may read {api.MAX_INPUTS:,} files")
        code, entry = self._packed_code(scratch, data)
        outgoing = [
            code,
            *self._packed_sides(scratch),
            *(PendingUpload(f.name, f.blob) for f in data),
        ]
        ids = (file.id for file in Uploader(client, self.store, watch).upload(outgoing))
        code_id = next(ids)
        sides = [api.SideFile(n, next(ids), os.path.isdir(p)) for n, p in options.files.items()]
        uploaded = (api.Input(next(ids), format=file.format) for file in data)  # type: ignore[arg-type]
        counts, inputs = iter(self.listing.counts), list[api.Input]()
        for reference in map(_reference, self._arguments):
            inputs += [reference] if reference else islice(uploaded, next(counts))
        given = {each.name: getattr(options, each.name) for each in fields(api.JobOptions)}
        chosen = replace(api.JobOptions(**given), output_format=options.format)
        return client.submit(
            api.NewJob(code_id, inputs, entry, sides, chosen, single, name, options.image), key
        )
