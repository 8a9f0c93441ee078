"""Finds the job among the names that a job file defines."""

import difflib
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, ModuleType
from typing import Any

from mapmill.job.builtins import Builtin
from mapmill.job.model import Job, Step
from mapmill.spec.errors import UsageError

_ROLES = ("mapper", "combiner", "reducer")
_OPTIONS = ("partitioner", "sort_values", "total_order", "descending", "reducers")
_WRONG_NAMES = {
    f"{verb}{suffix}": role
    for verb, role in (("map", "mapper"), ("combine", "combiner"), ("reduce", "reducer"))
    for suffix in ("", "f", "fn", "_fn", "_func")
}


def as_job(found: object) -> Job:
    if isinstance(found, ModuleType):
        return _from_names(vars(found), getattr(found, "__file__", None) or found.__name__)
    if isinstance(found, Step):
        return Job(found)
    if isinstance(found, Job):
        return found
    raise UsageError(f"a job must be an mr.Job, not {type(found).__name__}")


def _from_names(names: Mapping[str, Any], where: str) -> Job:
    if isinstance(names.get("job"), Job | Step):
        return as_job(names["job"])
    for name, value in names.items():
        if isinstance(value, Job):
            raise UsageError(f"{where} calls its mr.Job {name!r}: name it 'job'")
    if kind := _mrjob_class(names, where):
        from mapmill.job.adapters.mrjob import adapt

        return adapt(kind)
    _refuse_misnamed(names, where)
    if not any(role in names for role in _ROLES):
        raise UsageError(f"{where} defines no mapper, reducer or job = mr.Job(...)")
    step = Step(**{name: names[name] for name in (*_ROLES, *_OPTIONS) if _is_set(names, name)})
    extras = {name: names[name] for name in ("input_format", "output_folder") if name in names}
    # The name is also that of a module, and a natural one for a path or a text.
    if isinstance(names.get("csv"), Mapping):
        extras["csv"] = names["csv"]
    return Job(step, **extras)


def _mrjob_class(names: Mapping[str, Any], where: str) -> type | None:
    """The file's own subclass of MRJob that no other of them extends."""
    if (module := sys.modules.get("mrjob.job")) is None:
        return None
    classes = {each for each in names.values() if isinstance(each, type)}
    own = [k for k in classes if issubclass(k, module.MRJob) and k.__module__ == names["__name__"]]
    last = [kind for kind in own if sum(issubclass(other, kind) for other in own) == 1]
    if last[1:]:
        listed = " and ".join(sorted(kind.__name__ for kind in last))
        raise UsageError(f"{where} defines {listed}: keep one MRJob in a file")
    return next(iter(last), None)


def _is_set(names: Mapping[str, Any], name: str) -> bool:
    return name in names and not isinstance(names[name], ModuleType)


def _used_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _used_names(constant)


def _refuse_misnamed(names: Mapping[str, Any], where: str) -> None:
    """A missing function passes pairs through, so a misspelt one would fail silently."""
    own = {
        name: value
        for name, value in names.items()
        if isinstance(value, Builtin)
        or (callable(value) and getattr(value, "__module__", None) == names["__name__"])
    }
    members = [
        member
        for value in own.values()
        for member in (vars(value).values() if isinstance(value, type) else [value])
    ]
    used = {
        name for each in members if hasattr(each, "__code__") for name in _used_names(each.__code__)
    }
    in_roles = [names[role] for role in _ROLES if role in names]
    for name, value in own.items():
        if name in used or any(value is function for function in in_roles):
            continue
        close = difflib.get_close_matches(name.lower(), _ROLES, 1, 0.8)
        role = _WRONG_NAMES.get(name.lower()) or next(iter(close), None)
        if role and role not in names:
            raise UsageError(f"{where} defines {name!r} but no {role!r}: did you mean {role!r}?")
