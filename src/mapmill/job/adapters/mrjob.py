"""Converts an MRJob class to a Mapmill job. As in mrjob, each function has its own instance.

Steps pass on the lines that mrjob's protocols write. Within a step whose protocol is plain
JSON, keys travel as their JSON and values as what JSON would give back, which groups and sorts the
same at a fraction of the cost. Any other combiner or reducer is run by mrjob itself, as a command.
"""

import json
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

import msgspec
from mrjob.protocol import StandardJSONProtocol
from mrjob.step import MRStep

from mapmill.job import importing
from mapmill.job.adapters.command import Command, command, paths_in, task_folder, task_variables
from mapmill.job.context import current, increment
from mapmill.job.model import Adapter, Job, Step, Wrapper
from mapmill.spec.errors import UsageError
from mapmill.spec.formats import PATHS
from mapmill.storage.snapshot import Snapshot

Pairs = Iterator[tuple[Any, Any]]
# JSON gives these back as they are.
_UNCHANGED = frozenset({int, str, float, bool, type(None)})
_decode = msgspec.json.Decoder().decode
_BOOT = "import sys; sys.path[:0] = {!r}; from mapmill.job.adapters.mrjob import serve; serve({!r})"
_FOR_HADOOP = ("archives", "libjars", "hadoop_input_format", "hadoop_output_format", "partitioner")


@dataclass(frozen=True)
class MRJobPhase:
    """One step of an MRJob, and all that is needed to make an instance that runs it."""

    kind: type
    arguments: list[str]
    number: int
    variables: dict[str, str]
    files: dict[str, str]


def _count(group: object, counter: object, amount: int = 1) -> None:
    if not isinstance(amount, int):
        raise TypeError(f"a counter's amount must be an integer, not {amount!r}")
    increment(f"{group}.{counter}".replace(",", ";"), amount)


def _is_flat(value: Any) -> bool:
    return type(value) in (tuple, list) and _UNCHANGED.issuperset(map(type, value))


def _dumps(value: Any) -> str:
    """A faster `json.dumps`, which would build an encoder for each call."""
    if (kind := type(value)) is str:
        return encode_basestring_ascii(value)
    if kind is int:
        return str(value)
    if kind in (tuple, list) and len(value) < 4 and _is_flat(value):
        return f"[{', '.join(map(_dumps, value))}]"
    return json.dumps(value)


def _loads(text: str | bytes) -> Any:
    """A faster `json.loads`. It falls back to that for what is not strict JSON, such as NaN."""
    try:
        return _decode(text)
    except (ValueError, msgspec.DecodeError):
        return json.loads(text if isinstance(text, str) else text.decode())


def _json_line(key: Any, value: Any) -> bytes:
    return f"{_dumps(key)}\t{_dumps(value)}".encode()


def _round_trip(value: Any) -> Any:
    if type(value) in _UNCHANGED:
        return value
    return list(value) if _is_flat(value) else _loads(json.dumps(value))


def _shuffle_key(key: Any) -> str | bytes:
    """A key on the map side. Most are strings, which become JSON only once they are grouped."""
    return str.__str__(key) if isinstance(key, str) else _dumps(key).encode()


def _json_keys(keys: list[str | bytes]) -> list[str]:
    return [
        key.decode() if isinstance(key, bytes) else encode_basestring_ascii(key) for key in keys
    ]


def _restore(folder: str, environment: dict[str, str]) -> None:
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _MRJobFunction.active = None


class _MRJobFunction(Adapter):
    # Whose variables and folder the process has now. One task may run two steps.
    active: ClassVar["_MRJobFunction | None"] = None

    def __init__(self, phase: MRJobPhase, role: str, has_role: bool = True) -> None:
        if _MRJobFunction.active is None:
            current().cleanups.callback(_restore, os.getcwd(), dict(os.environ))
        self._folder = task_folder(phase.files)
        self._variables = task_variables(phase.variables, of_mrjob=True)
        self._activate()
        job = phase.kind(phase.arguments)
        current().used_files.update(map(os.path.abspath, paths_in(phase.arguments)))
        job.increment_counter = _count
        job.set_status = lambda text: print(f"reporter:status:{text}", file=sys.stderr)
        self._step, self._role, self._begun = job.steps()[phase.number], role, False
        self._function = self._step[role]
        self._read, self._write = job.pick_protocols(phase.number, role if has_role else "reducer")
        if type(getattr(self._write, "__self__", None)) is StandardJSONProtocol:
            self._write = _json_line
        if type(getattr(self._read, "__self__", None)) is StandardJSONProtocol:
            self._read.__self__._loads = _loads

    def _activate(self) -> None:
        for name in _MRJobFunction.active._variables if _MRJobFunction.active else ():
            os.environ.pop(name, None)
        os.environ.update(self._variables)
        os.chdir(self._folder)
        _MRJobFunction.active = self

    def _encoded(self, pairs: Iterable[Any]) -> Pairs:
        return ((None, self._write(key, value)) for key, value in pairs)

    def _hook(self, when: str) -> Pairs:
        hook = self._step[f"{self._role}_{when}"]
        return self._encoded((hook and hook()) or ())

    def _begin(self) -> Pairs:
        self._activate()
        if not self._begun:
            self._begun = True
            yield from self._hook("init")

    def _finish(self) -> Pairs:
        yield from self._begin()
        yield from self._hook("final")


def _whole_line(key: bytes, value: bytes | None) -> bytes:
    """A command's lines come as their key and value."""
    return key if value is None else key + b"\t" + value


class MRJobMapper(_MRJobFunction, Wrapper):
    """Runs an MRJob's mapper with its protocols, `mapper_init` and `mapper_final`."""

    def __init__(self, phase: MRJobPhase, plain: bool, has_mapper: bool) -> None:
        super().__init__(phase, "mapper", has_mapper)
        self._plain, self._raw = plain, self._step["mapper_raw"]
        self.wrapped = self._function if plain and not self._raw else None

    def convert(self, pair: Any) -> tuple[Any, Any]:
        key, value = pair
        return _shuffle_key(key), _round_trip(value)

    def _encoded(self, pairs: Iterable[Any]) -> Pairs:
        return (self.convert(pair) for pair in pairs) if self._plain else super()._encoded(pairs)

    def calls(self, sources: Iterable[Any], lines: Iterable[Any]) -> Pairs:
        read = self._read
        for source, line in zip(sources, lines):  # noqa: B905
            if _MRJobFunction.active is not self:
                self._activate()
            yield read(_whole_line(source, line) if type(source) is bytes else line)

    def __call__(self, source: Any, line: Any) -> Pairs:
        if _MRJobFunction.active is not self or not self._begun:
            yield from self._begin()
        if self._raw:
            yield from self._encoded(self._raw(line, source) or ())
            return
        # Not `*`, with which Python calls a function the slow way.
        key, value = self._read(_whole_line(source, line) if type(source) is bytes else line)
        pairs = self._function(key, value) or ()
        if not self._plain:
            yield from self._encoded(pairs)
            return
        for key, value in pairs:
            if type(key) is str and type(value) is int:
                yield key, value
            else:
                yield _shuffle_key(key), _round_trip(value)

    def finish(self) -> Pairs:
        return self._finish()


def _key_of(text: str) -> Any:
    return text[1:-1] if text[0] == '"' and "\\" not in text else _loads(text)


class MRJobCombiner(_MRJobFunction):
    """Runs an MRJob's combiner, in a step whose protocol is plain JSON."""

    def __init__(self, phase: MRJobPhase) -> None:
        super().__init__(phase, "combiner")

    def __call__(self, shuffle_key: str | bytes, values: Iterable[Any]) -> Pairs:
        if _MRJobFunction.active is not self:
            self._activate()
        key = shuffle_key if type(shuffle_key) is str else _loads(shuffle_key)
        for given, value in self._function(key, iter(values)) or ():
            if given is shuffle_key and type(value) in _UNCHANGED:
                yield shuffle_key, value
            else:
                yield _shuffle_key(given), _round_trip(value)


class MRJobReducer(_MRJobFunction):
    """Runs an MRJob's reducer, in a step whose protocol is plain JSON."""

    sort_keys = staticmethod(_json_keys)

    def __init__(self, phase: MRJobPhase) -> None:
        super().__init__(phase, "reducer")

    def __call__(self, text: str, values: Iterable[Any]) -> Pairs:
        if _MRJobFunction.active is not self or not self._begun:
            yield from self._begin()
        for key, value in self._function(_key_of(text), iter(values)) or ():
            yield None, self._write(key, value)

    def finish(self) -> Pairs:
        return self._finish()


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
    mapping = described.get("mapper", {})
    plain = _uses_plain_json(job, phase.number, step, described)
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
    commands = [_run_by_mrjob(phase, role, described[role]) for role in roles]
    first, reducer = [None, None, *commands][-2:]
    by_value = bool(reducer and job.sort_values())
    yield Step(mapper, first, reducer, total_order=bool(reducer), sort_values=by_value, name=name)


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
