"""An MRJob's own methods as Mapmill's functions. As under mrjob, each has its own instance."""

import json
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii
from typing import Any, ClassVar

import msgspec
from mrjob.protocol import StandardJSONProtocol

from mapmill.job.command import paths_in, task_folder, task_variables
from mapmill.job.context import current, increment
from mapmill.job.model import Wrapper

Pairs = Iterator[tuple[Any, Any]]
# JSON gives these back as they are.
_UNCHANGED = frozenset({int, str, float, bool, type(None)})
_decode = msgspec.json.Decoder().decode


@dataclass(frozen=True)
class MRJobPhase:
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
    """As `json.dumps`, which builds an encoder for each call."""
    if (kind := type(value)) is str:
        return encode_basestring_ascii(value)
    if kind is int:
        return str(value)
    if kind in (tuple, list) and len(value) < 4 and _is_flat(value):
        return f"[{', '.join(map(_dumps, value))}]"
    return json.dumps(value)


def _loads(text: str | bytes) -> Any:
    """As `json.loads`, which is left what is not strict JSON, such as NaN."""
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


def _held(key: Any) -> str | bytes:
    """A key until the shuffle. Most are strings, whose JSON can wait until they are grouped."""
    return str.__str__(key) if isinstance(key, str) else _dumps(key).encode()


def spell(keys: list[str | bytes]) -> list[str]:
    return [
        key.decode() if isinstance(key, bytes) else encode_basestring_ascii(key) for key in keys
    ]


def _restore(folder: str, environment: dict[str, str]) -> None:
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    _Task.active = None


class _Task:
    # Whose variables and folder the process has now. One task may run two steps.
    active: ClassVar["_Task | None"] = None
    streams = True

    def __init__(self, stage: MRJobPhase, role: str, has_role: bool = True) -> None:
        if _Task.active is None:
            current().cleanups.callback(_restore, os.getcwd(), dict(os.environ))
        self._folder = task_folder(stage.files)
        self._variables = task_variables(stage.variables, of_mrjob=True)
        self._activate()
        job = stage.kind(stage.arguments)
        current().used_files.update(map(os.path.abspath, paths_in(stage.arguments)))
        job.increment_counter = _count
        job.set_status = lambda text: print(f"reporter:status:{text}", file=sys.stderr)
        self._step, self._role, self._begun = job.steps()[stage.number], role, False
        self._function = self._step[role]
        self._read, self._write = job.pick_protocols(stage.number, role if has_role else "reducer")
        if type(getattr(self._write, "__self__", None)) is StandardJSONProtocol:
            self._write = _json_line
        if type(getattr(self._read, "__self__", None)) is StandardJSONProtocol:
            self._read.__self__._loads = _loads

    def _activate(self) -> None:
        for name in _Task.active._variables if _Task.active else ():
            os.environ.pop(name, None)
        os.environ.update(self._variables)
        os.chdir(self._folder)
        _Task.active = self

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


class MRJobMapper(_Task, Wrapper):
    def __init__(self, stage: MRJobPhase, plain: bool, has_mapper: bool) -> None:
        super().__init__(stage, "mapper", has_mapper)
        self._plain, self._raw = plain, self._step["mapper_raw"]
        self.wrapped = self._function if plain and not self._raw else None

    def convert(self, pair: Any) -> tuple[Any, Any]:
        key, value = pair
        return _held(key), _round_trip(value)

    def _encoded(self, pairs: Iterable[Any]) -> Pairs:
        return (self.convert(pair) for pair in pairs) if self._plain else super()._encoded(pairs)

    def calls(self, sources: Iterable[Any], lines: Iterable[Any]) -> Pairs:
        read = self._read
        for source, line in zip(sources, lines):  # noqa: B905
            if _Task.active is not self:
                self._activate()
            yield read(_whole_line(source, line) if type(source) is bytes else line)

    def __call__(self, source: Any, line: Any) -> Pairs:
        if _Task.active is not self or not self._begun:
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
                yield _held(key), _round_trip(value)

    def finish(self) -> Pairs:
        return self._finish()


def _key_of(text: str) -> Any:
    return text[1:-1] if text[0] == '"' and "\\" not in text else _loads(text)


class MRJobCombiner(_Task):
    def __init__(self, stage: MRJobPhase) -> None:
        super().__init__(stage, "combiner")

    def __call__(self, held: str | bytes, values: Iterable[Any]) -> Pairs:
        if _Task.active is not self:
            self._activate()
        key = held if type(held) is str else _loads(held)
        for given, value in self._function(key, iter(values)) or ():
            if given is held and type(value) in _UNCHANGED:
                yield held, value
            else:
                yield _held(given), _round_trip(value)


class MRJobReducer(_Task):
    def __init__(self, stage: MRJobPhase) -> None:
        super().__init__(stage, "reducer")

    def __call__(self, text: str, values: Iterable[Any]) -> Pairs:
        if _Task.active is not self or not self._begun:
            yield from self._begin()
        for key, value in self._function(_key_of(text), iter(values)) or ():
            yield None, self._write(key, value)

    def finish(self) -> Pairs:
        return self._finish()
