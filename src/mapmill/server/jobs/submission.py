"""A submitted job, checked and with its IDs resolved: all that is needed to run it."""

import posixpath
from dataclasses import asdict
from typing import Any

from msgspec import Struct
from msgspec.structs import replace
from sqlalchemy import Connection, select

from mapmill.driver.options import Options, require_job_name
from mapmill.server.db.schema import jobs, results
from mapmill.server.errors import conflict, invalid, not_found
from mapmill.server.files.uploads import location_of, owned
from mapmill.spec import wire
from mapmill.spec.api import MAX_INPUTS, Input, JobOptions, NewJob
from mapmill.spec.blob import Blob
from mapmill.spec.formats import READ_AS
from mapmill.spec.job import PICKLED_JOB, InputFile, JobCode, RunSpec
from mapmill.spec.protocol import Artifact


class ResultFormat(Struct, frozen=True):
    mapmill: str
    output_format: str
    compression: str | None


class Submission(Struct, frozen=True):
    """Locations are relative to the storage, and paths to a worker's folder for the job."""

    inputs: list[InputFile]
    parcels: list[tuple[Artifact, Blob]]
    code: str
    files: dict[str, str]
    given: JobOptions
    single: bool
    image: str | None

    def options(self) -> Options:
        return Options(None if self.single else "results", files=self.files, **asdict(self.given))

    def spec(self) -> RunSpec:
        return self.options().run_spec(JobCode(self.code))

    def at(self, root: str) -> "Submission":
        def placed(blob: Blob) -> Blob:
            return Blob(f"{root}/{blob.location}", blob.size)

        inputs = [replace(file, blob=placed(file.blob)) for file in self.inputs]
        parcels = [(parcel, placed(blob)) for parcel, blob in self.parcels]
        return replace(self, inputs=inputs, parcels=parcels)


def _file_name(name: str) -> str:
    """One that any worker can make, with the extension that says what it is."""
    name = posixpath.basename(name).encode()[-200:].decode(errors="ignore")
    return name if name.strip(".") else "file"


def _blob(row: Any) -> Blob:
    if not row.ready:
        raise conflict(f"the upload of file {row.id} is not complete")
    return Blob(location_of(row), row.size)


def _results_of(connection: Connection, owner: str, id: str) -> list[InputFile]:
    query = select(jobs.c.written_as).where(jobs.c.id == id, jobs.c.owner == owner)
    if (job := connection.execute(query).first()) is None:
        raise not_found(f"job: {id}")
    if job.written_as is None:
        raise conflict(f"job {id} has no results")
    format = wire.decode(job.written_as, ResultFormat).output_format
    parts = select(results).where(results.c.job == id, ~results.c.rejected).order_by(results.c.seq)
    return [
        InputFile(f"{id}/{row.name}", Blob(row.location, row.size), READ_AS.get(format, format))
        for row in connection.execute(parts)
    ]


def _inputs(connection: Connection, owner: str, given: list[Input]) -> list[InputFile]:
    if any((each.file is None) == (each.job is None) for each in given):
        raise invalid("an input names either a file or a job")
    rows = owned(connection, owner, [each.file for each in given if each.file])
    of_jobs = {id: _results_of(connection, owner, id) for id in {e.job for e in given} if id}
    found: list[InputFile] = []
    for each in given:
        if each.file:
            found.append(InputFile(rows[each.file].name, _blob(rows[each.file]), each.format))
        found += of_jobs.get(each.job or "", ())
        if len(found) > MAX_INPUTS:
            raise invalid(f"a job may read {MAX_INPUTS:,} files")
    return found


def resolve(connection: Connection, owner: str, job: NewJob) -> tuple[Submission, str]:
    """Also return a name for the job. Raises UsageError for options that do not fit."""
    rows = owned(connection, owner, [job.code, *(side.file for side in job.files)])
    name = _file_name(job.entry or rows[job.code].name)
    if not name.endswith(PICKLED_JOB):
        require_job_name(name)
    code = "code" if job.entry == "." else f"code/{name}"
    parcels = [(Artifact("code" if job.entry else code, bool(job.entry)), _blob(rows[job.code]))]
    files = {}
    for at, side in enumerate(job.files):
        files[side.name] = f"files/{at}/{_file_name(side.name)}"
        parcels.append((Artifact(files[side.name], side.unpack), _blob(rows[side.file])))
    if len(files) < len(job.files):
        raise invalid("two side files have one name")
    order = Submission(
        _inputs(connection, owner, job.inputs),
        parcels,
        code,
        files,
        job.options,
        job.single,
        job.image,
    )
    order.options()
    return order, job.name or (rows[job.code].name if job.entry == "." else name)
