"""Converts an MRJob class to a Mapmill job.

Steps pass on the lines that mrjob's protocols write. Within a step whose protocol is plain
JSON, keys travel as their JSON and values as what JSON would give back, which groups and sorts the
same at a fraction of the cost. Any other combiner or reducer is run by mrjob itself, as a command.
"""

import os
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from mrjob.protocol import StandardJSONProtocol
from mrjob.step import MRStep

from mapmill.job import importing
from mapmill.job.adapters.command import Command, command
from mapmill.job.adapters.mrjob_tasks import (
    MRJobCombiner,
    MRJobMapper,
    MRJobPhase,
    MRJobReducer,
)
from mapmill.job.context import current
from mapmill.job.model import Job, Step
from mapmill.spec.errors import UsageError
from mapmill.spec.formats import PATHS
from mapmill.storage.snapshot import Snapshot

_BOOT = (
    "import sys; sys.path[:0] = {!r}; "
    "from mapmill.job.adapters.mrjob_steps import serve; serve({!r})"
)
_FOR_HADOOP = ("archives", "libjars", "hadoop_input_format", "hadoop_output_format", "partitioner")


def serve(scratch: str | None) -> None:
    """Run one of a job's combiners or reducers on standard input."""
    path, name, *arguments = sys.argv[1:]
    importing.install(Snapshot(scratch) if scratch else None)
    errors = sys.stderr.buffer
    output, sys.stdout = open(1, "wb", closefd=False), sys.stderr  # noqa: SIM115
    with output:
        job = getattr(importing.module_of(path), name)(arguments)
        job.sandbox(sys.stdin.buffer, output, errors).execute()


def _files_of(job: Any) -> dict[str, str]:
    named = [entry.partition("#") for entry in (*job.files(), *job.dirs())]
    files = {name or os.path.basename(path.rstrip("/")): path for path, _, name in named}
    pin = importing.snapshot.pin_tree if importing.snapshot else str
    files = {name: pin(os.path.abspath(path)) for name, path in files.items()}
    for name, path in files.items():
        if not os.path.exists(path) and name not in current().files:
            raise UsageError(f"the job's file {name} is not there: pass it with --file")
    return files


def _filter(text: str) -> str:
    """grep exits with 1 when nothing matches."""
    return f"{{ {text}\n}}; [ $? -le 1 ]"


def _as_command(phase: MRJobPhase, words: list[str]) -> Command:
    return replace(command(words), variables=phase.variables, files=phase.files, of_mrjob=True)


def _run_by_mrjob(phase: MRJobPhase, role: str, described: dict[str, str]) -> Command:
    if described["type"] == "command":
        return _as_command(phase, shlex.split(described["command"]))
    path = str(sys.modules[phase.kind.__module__].__file__)
    boot = _BOOT.format(sys.path, current().scratch)
    words = [sys.executable, "-P", "-c", boot, path, phase.kind.__name__]
    words += [f"--step-num={phase.number}", f"--{role}", *phase.arguments]
    if "pre_filter" in described:
        piped = f'{{ {_filter(described["pre_filter"])}; }} | "$@"'
        words = ["bash", "-o", "pipefail", "-c", piped, "bash", *words]
    return replace(_as_command(phase, words), label=phase.kind.__name__)


def _uses_plain_json(job: Any, number: int, step: Any, described: dict[str, Any]) -> bool:
    roles = [described[role] for role in ("combiner", "reducer") if role in described]
    return (
        "reducer" in described
        and all(role == {"type": "script"} for role in roles)
        and not (job.sort_values() or step["combiner_init"] or step["combiner_final"])
        and described.get("mapper", {}).get("type") != "command"
        and type(job._pick_protocol_instances(number, "reducer")[0]) is StandardJSONProtocol
    )


def _steps_of(job: Any, phase: MRJobPhase, step: Any) -> Iterator[Step]:
    described, name = step.description(phase.number), f"step {phase.number + 1}"
    mapping, plain = (
        described.get("mapper", {}),
        _uses_plain_json(job, phase.number, step, described),
    )
    if "pre_filter" in mapping:
        filtering = _as_command(phase, ["sh", "-c", _filter(mapping["pre_filter"])])
        yield Step(filtering, name=f"the filter of {name}")
    mapper: Any = partial(MRJobMapper, phase, plain, bool(mapping)) if mapping or plain else None
    if mapping.get("type") == "command":
        mapper = _run_by_mrjob(phase, "mapper", mapping)
    if plain:
        combiner = partial(MRJobCombiner, phase) if "combiner" in described else None
        yield Step(mapper, combiner, partial(MRJobReducer, phase), total_order=True, name=name)
        return
    # A combiner with no reducer after it is run once on everything.
    roles = [role for role in ("combiner", "reducer") if role in described]
    *_, combiner, reducer = (
        None,
        None,
        *(_run_by_mrjob(phase, each, described[each]) for each in roles),
    )
    by_value = bool(reducer and job.sort_values())
    yield Step(
        mapper, combiner, reducer, total_order=bool(reducer), sort_values=by_value, name=name
    )


def adapt(kind: type) -> Job:
    arguments = list(current().arguments)
    try:
        job = kind(arguments)
    except ValueError as error:
        raise UsageError(f"{kind.__name__} refuses its arguments: {error}") from None
    if job.options.args:
        raise UsageError(f"name inputs before --, not after it: {job.options.args[0]}")
    for name in _FOR_HADOOP:
        if getattr(job, name)():
            raise UsageError(f"{kind.__name__} sets {name.upper()}, which needs Hadoop")
    steps, files, given = list[Step](), _files_of(job), job.steps()
    for number, step in enumerate(given):
        if not isinstance(step, MRStep):
            raise UsageError(
                f"step {number + 1} is a {type(step).__name__}, which Mapmill cannot run"
            )
        settings = {**job.jobconf(), **(job.options.jobconf or {}), **(step["jobconf"] or {})}
        settings |= job.options.cmdenv or {}
        variables = {name: str(value) for name, value in settings.items() if value is not None}
        steps += _steps_of(job, MRJobPhase(kind, arguments, number, variables, files), step)
    adapted = Job(*steps, input_format="lines")
    adapted.takes_arguments = True
    if given[0]["mapper_raw"]:
        adapted.input_format = PATHS
    return adapted
