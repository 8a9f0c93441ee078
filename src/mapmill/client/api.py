"""The public functions `mr.run` and `mr.test`."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import count
from types import ModuleType
from typing import Any, Literal, TypeAlias

from msgspec.structs import replace

from mapmill.client.given import (
    ArrowStream,
    GivenRecords,
    input_of,
    is_arrow_stream,
    refuse_lazy_frame,
)
from mapmill.client.given import records as as_records
from mapmill.client.launch import launch
from mapmill.client.pack import pack_job
from mapmill.client.progress import ProgressDisplay
from mapmill.client.result import Result, TemporaryFolder
from mapmill.driver.code_bundle import entry_of
from mapmill.driver.options import Options, job_at, name_files
from mapmill.driver.run import Run
from mapmill.job.loader import JobFileWithFormat, as_job, reading_with
from mapmill.job.model import InputFunction, Job, Step
from mapmill.spec.csv_options import checked_csv
from mapmill.spec.errors import JobFailed, UsageError
from mapmill.spec.formats import JOB_INPUT, InputFormat, OutputCompression, OutputFormat, RunOn
from mapmill.spec.job import InputFile, JobCode, NamedInput
from mapmill.spec.units import parse_size

PathLike: TypeAlias = str | os.PathLike[str]
JobLike: TypeAlias = Job | Step | ModuleType | PathLike
Files: TypeAlias = Mapping[str, PathLike] | Iterable[PathLike] | PathLike


def _params(params: Mapping[str, object] | None) -> dict[str, str]:
    return {name: str(value) for name, value in (params or {}).items()}


def _files(files: Files) -> dict[str, str]:
    if isinstance(files, Mapping):
        return name_files({name: os.fspath(path) for name, path in files.items()})
    paths = [files] if isinstance(files, str | os.PathLike) else files
    return name_files(os.fspath(path) for path in paths)


Input: TypeAlias = PathLike | Result | GivenRecords | ArrowStream
Inputs: TypeAlias = Iterable[Input] | Input
TestRecords: TypeAlias = Iterable[Any] | ArrowStream


def _is_one_input(given: object) -> bool:
    return isinstance(given, str | os.PathLike | Result | GivenRecords) or is_arrow_stream(given)


def _by_name(inputs: Inputs | Mapping[str, Inputs]) -> dict[str, list[Input]]:
    named: Mapping[str, Any] = inputs if isinstance(inputs, Mapping) else {JOB_INPUT: inputs}
    found: dict[str, list[Input]] = {name: [] for name in named}
    for name, some in named.items():
        for each in some if isinstance(some, Iterable) and not _is_one_input(some) else [some]:
            if not _is_one_input(each):
                refuse_lazy_frame(each)
                raise UsageError(
                    f"an input is a path, a Result or a table, not {type(each).__name__}: "
                    "to give records, wrap them in mr.records(...)"
                )
            found[name].append(each)
    for name in found or [JOB_INPUT]:
        if not found.get(name):
            raise UsageError("there are no inputs" + f" named {name!r}" * (name != JOB_INPUT))
    return found


def _arguments(name: str, inputs: Iterable[Input], limit: int | None) -> Iterator[str | InputFile]:
    """Data from Python has its input's name as its source, with a number after the first."""
    source, numbers = "records" if name == JOB_INPUT else name, count(1)
    for each in inputs:
        if isinstance(each, Result):
            yield from each._stored.as_inputs()
        elif isinstance(each, str | os.PathLike):
            yield os.fspath(each)
        else:
            yield input_of(f"{source}-{n}" if (n := next(numbers)) > 1 else source, each, limit)


def _test_inputs(source: str, some: TestRecords) -> list[InputFile]:
    if isinstance(some, Result):
        return some._stored.as_inputs()
    return [input_of(source, as_records(some))]


def _code_of(
    job: JobLike, function: InputFunction | None, classes: list[type], resumable: bool
) -> tuple[JobCode, list[type]]:
    """`function` replaces the job's `input_format`."""
    if not isinstance(job, str | os.PathLike):
        return pack_job(reading_with(as_job(job), function), classes, resumable)
    code = job_at(os.fspath(job))
    if function is None:
        return code, classes
    packed, classes = pack_job(JobFileWithFormat(entry_of(code), function), classes, resumable)
    return replace(packed, path=code.path), classes


def _how_to_resume(step: str | None) -> str:
    return "call mr.run again with resume=True" + (f", keep={step!r}" if step else "")


def run(
    job: JobLike,
    inputs: Inputs | Mapping[str, Inputs],
    output: PathLike | None = None,
    *,
    reducers: int | None = None,
    workers: int | None = None,
    memory: int | str | None = None,
    on: RunOn = "local",
    image: str | None = None,
    limit: int | None = None,
    input_format: InputFormat | InputFunction | None = None,
    encoding: str = "utf-8",
    encoding_errors: Literal["strict", "replace"] = "strict",
    csv: Mapping[str, object] | None = None,
    exact_csv: bool = False,
    output_format: OutputFormat | None = None,
    compress: OutputCompression | None = None,
    compress_level: int | None = None,
    part_size: int | str | None = None,
    params: Mapping[str, object] | None = None,
    files: Files = (),
    arguments: Iterable[str] = (),
    skip_bad_records: int = 0,
    split_size: int | str | None = None,
    max_attempts: int | None = None,
    task_timeout: float | None = None,
    overwrite: bool = False,
    resume: bool = False,
    keep: str | int | None = None,
    incremental: bool = False,
    cache: PathLike | None = None,
    cache_size: int | str | None = None,
    report: PathLike | None = None,
    progress: bool | None = None,
) -> Result:
    """Run a job on every core. The keywords are the options of `mr run`.

    Raises JobFailed if the job cannot finish, and UsageError for a wrong call.
    """
    by_name = _by_name(inputs)
    given = [each for some in by_name.values() for each in some]
    if resume and output is None:
        raise UsageError("resume needs the output of the run to continue")
    temporary = TemporaryFolder() if output is None else None
    options = Options(
        output=os.path.join(temporary.path, "out") if temporary else os.fspath(output or ""),
        reducers=reducers,
        workers=workers,
        memory_bytes=None if memory is None else parse_size(memory, "memory"),
        on=on,
        image=image,
        input_names=list(by_name),
        limit=limit,
        input_format=None if callable(input_format) else input_format,
        encoding=encoding,
        encoding_errors=encoding_errors,
        csv=checked_csv(csv),
        exact_csv=bool(exact_csv),
        output_format=output_format or ("pairs" if temporary else None),
        compression=compress,
        compression_level=compress_level,
        part_bytes=None if part_size is None else parse_size(part_size, "part_size"),
        params=_params(params),
        files=_files(files),
        arguments=list(arguments),
        skip_bad_records=skip_bad_records,
        split_bytes=None if split_size is None else parse_size(split_size, "split_size"),
        max_attempts=max_attempts,
        task_timeout_s=task_timeout,
        overwrite=overwrite,
        resume=resume,
        keep=None if keep is None else str(keep),
        incremental=incremental,
        cache=None if cache is None else os.fspath(cache),
        cache_bytes=None if cache_size is None else parse_size(cache_size, "cache_size"),
        report=None if report is None else os.fspath(report),
    )
    classes = [kind for each in given if isinstance(each, Result) for kind in each._classes]
    function = input_format if callable(input_format) else None
    code, classes = _code_of(job, function, classes, resumable=incremental or not temporary)
    display, advice = ProgressDisplay(progress), None if temporary else _how_to_resume
    named = [
        NamedInput(name, each)
        for name, some in by_name.items()
        for each in _arguments(name, some, limit)
    ]
    summary, manifest = launch(code, named, options, display, advice)
    return Result(options, manifest, summary, code, classes, temporary)


def test(
    job: JobLike,
    records: TestRecords | Mapping[str, TestRecords],
    *,
    params: Mapping[str, object] | None = None,
    files: Files = (),
) -> Result:
    """Run a job on records in this process, so that breakpoints and coverage work.

    The mapper's source is "records", or each key if `records` is a dict of lists. Those keys are
    the inputs' names too.
    """
    from mapmill.client.inline import InlineExecutor

    temporary = TemporaryFolder()
    by_source = records if isinstance(records, Mapping) else {"records": records}
    inputs = [
        NamedInput(str(source) if by_source is records else JOB_INPUT, file)
        for source, some in by_source.items()
        for file in _test_inputs(str(source), some)
    ]
    output = os.path.join(temporary.path, "out")
    options = Options(
        output, output_format="pairs", params=_params(params), files=_files(files), max_attempts=1
    )
    if isinstance(job, str | os.PathLike):
        code, executor = job_at(os.fspath(job)), InlineExecutor(None)
    else:
        code, executor = JobCode(), InlineExecutor(as_job(job))
    try:
        summary, manifest = Run(code, inputs, options).on(executor)
    except JobFailed as error:
        raise error from (executor.runner.last_error if executor.runner else None)
    return Result(options, manifest, summary, code, [], temporary)


# pytest must not take this for a test where a test module imports it by name.
test.__test__ = False  # type: ignore[attr-defined]
