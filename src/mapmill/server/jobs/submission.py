"""Validates a submitted job, and resolves its file and job IDs to locations in storage."""

import posixpath
from dataclasses import asdict

from msgspec import Struct, field
from msgspec.structs import replace
from sqlalchemy import Connection, select

from mapmill.driver.options import Options, require_job_name
from mapmill.server.db.schema import jobs, results
from mapmill.server.errors import conflict, invalid, not_found
from mapmill.server.files.uploads import owned_files, uploaded_blob
from mapmill.spec import wire
from mapmill.spec.api import MAX_INPUTS, Input, JobOptions, NewJob
from mapmill.spec.blob import Blob
from mapmill.spec.formats import READ_AS
from mapmill.spec.job import PICKLED_JOB, InputFile, JobCode, RunSpec
from mapmill.spec.protocol import Artifact


class ResultFormat(Struct, frozen=True):
    """The Mapmill version, format and compression that a job's results were written with."""

    mapmill: str
    output_format: str
    compression: str | None


class Submission(Struct, frozen=True):
    """Everything that is needed to run a submitted job, as saved in the database.

    Locations are relative to the file store's root, and paths to a worker's folder for the job.
    """

    inputs: list[InputFile]
    artifacts: list[tuple[Artifact, Blob]] = field(name="parcels")
    code: str
    files: dict[str, str]
    job_options: JobOptions = field(name="given")
    single: bool
    image: str | None

    def options(self) -> Options:
        output = None if self.single else "results"
        return Options(output, files=self.files, **asdict(self.job_options))

    def spec(self) -> RunSpec:
        return self.options().run_spec(JobCode(self.code))

    def under(self, root: str) -> "Submission":
        def absolute(blob: Blob) -> Blob:
            return Blob(f"{root}/{blob.location}", blob.size)

        inputs = [replace(file, blob=absolute(file.blob)) for file in self.inputs]
        artifacts = [(artifact, absolute(blob)) for artifact, blob in self.artifacts]
        return replace(self, inputs=inputs, artifacts=artifacts)


def _file_name(name: str) -> str:
    """Return a base name that any worker can create, keeping the extension."""
    name = posixpath.basename(name).encode()[-200:].decode(errors="ignore")
    return name if name.strip(".") else "file"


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
    rows = owned_files(connection, owner, [each.file for each in given if each.file])
    of_jobs = {id: _results_of(connection, owner, id) for id in {e.job for e in given} if id}
    found: list[InputFile] = []
    for each in given:
        if each.file:
            row = rows[each.file]
            found.append(InputFile(row.name, uploaded_blob(row), each.format))
        found += of_jobs.get(each.job or "", ())
        if len(found) > MAX_INPUTS:
            raise invalid(f"a job may read {MAX_INPUTS:,} files")
    return found


def resolve(connection: Connection, owner: str, job: NewJob) -> tuple[Submission, str]:
    """Return the submission and the job's name. Raise UsageError if the options are invalid."""
    rows = owned_files(connection, owner, [job.code, *(side.file for side in job.files)])
    name = _file_name(job.entry or rows[job.code].name)
    if not name.endswith(PICKLED_JOB):
        require_job_name(name)
    code = "code" if job.entry == "." else f"code/{name}"
    code_artifact = Artifact("code" if job.entry else code, bool(job.entry))
    artifacts, files = [(code_artifact, uploaded_blob(rows[job.code]))], {}
    for at, side in enumerate(job.files):
        files[side.name] = f"files/{at}/{_file_name(side.name)}"
        artifacts.append((Artifact(files[side.name], side.unpack), uploaded_blob(rows[side.file])))
    if len(files) < len(job.files):
        raise invalid("two side files have the same name")
    inputs = _inputs(connection, owner, job.inputs)
    submission = Submission(inputs, artifacts, code, files, job.options, job.single, job.image)
    submission.options()  # Validates them.
    return submission, job.name or (rows[job.code].name if job.entry == "." else name)
