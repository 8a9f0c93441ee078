"""Upload what a job needs, and submit it to a server."""

import os
from collections.abc import Sequence
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path

from mapmill.client.server import Client
from mapmill.client.uploading import PendingUpload, Uploader
from mapmill.runner.loop import ProgressListener
from mapmill.runner.options import Options
from mapmill.runner.run import list_inputs
from mapmill.runner.sources import entry_of, members_of, sendable, source_files
from mapmill.spec import api
from mapmill.spec.addresses import id_in
from mapmill.spec.errors import UsageError
from mapmill.spec.job import InputFile, JobCode
from mapmill.spec.pull import PYTHON
from mapmill.storage.anywhere import RoutingStore
from mapmill.storage.archives import write_zip
from mapmill.storage.local import blob_at


def _reference(argument: str | InputFile) -> api.Input | None:
    """`job:ID` and `file:ID` name what is on the server already."""
    if not isinstance(argument, str):
        return None
    job, file = id_in(argument, "job:"), id_in(argument, "file:")
    return api.Input(job=job, file=file) if job or file else None


class JobSubmitter:
    def __init__(self, code: JobCode, inputs: Sequence[str | InputFile], options: Options) -> None:
        for flag, given in (("--workers", options.workers), ("--memory", options.memory_bytes)):
            if given:
                raise UsageError(f"{flag} is not for a server's job: the server sets it")
        if options.resume:
            raise UsageError("a server goes on with its jobs by itself: see `mr jobs`")
        self._code, self._arguments, self._options = code, inputs, options
        self.store = RoutingStore()
        local = [argument for argument in inputs if not _reference(argument)]
        self.listing = list_inputs(code, local, options, self.store)

    def _packed_code(
        self, scratch: str, data: Sequence[InputFile]
    ) -> tuple[PendingUpload, str | None]:
        """Also return the entry, if it is an archive for the worker to unpack."""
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
