"""Tells from a reducer's code whether it may carry state from key to key.

Such a reducer must see its partition whole. A false alarm costs only idle workers.
"""

import dis
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import IOBase
from random import Random
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any

from mapmill.job.builtins import Builtin

_STORES = {"STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "DELETE_ATTR", "DELETE_SUBSCR"}
_CHANGING_METHODS = {
    *("add", "append", "appendleft", "clear", "difference_update", "discard", "extend", "insert"),
    *("pop", "popitem", "popleft", "remove", "rotate", "setdefault", "subtract", "update"),
}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _start(instruction: dis.Instruction) -> object:
    """Where its expression begins, which for `seen[key].add` is where `seen` does."""
    return (at := instruction.positions) and (at.lineno, at.col_offset)


def _lasting_values(function: FunctionType) -> dict[str, Any]:
    """What its names mean in every call: globals, default arguments and closure variables."""
    code = function.__code__
    found = {k: v for k, v in function.__globals__.items() if k not in code.co_varnames}
    parameters = reversed(code.co_varnames[: code.co_argcount])
    found |= zip(parameters, reversed(function.__defaults__ or ()), strict=False)
    found |= function.__kwdefaults__ or {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _is_made_to_change(value: Any) -> bool:
    """An iterator, a random generator or an empty container, or a method of one."""
    if isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
        value = value.__self__
    if isinstance(value, dict | list | set | deque):
        return not value
    return isinstance(value, Iterator | Random) and not isinstance(value, IOBase)


def _changes_state(function: FunctionType, given: dict[str, Any], seen: set[object]) -> bool:
    """`given` has the arguments that a `partial` binds."""
    if function in seen:
        return False
    seen.add(function)
    lasting = _lasting_values(function) | given
    instructions = list(_instructions(function.__code__))
    changed = {
        _start(each)
        for each in instructions
        if each.opname in _STORES
        or (each.opname in ("LOAD_ATTR", "LOAD_METHOD") and each.argval in _CHANGING_METHODS)
    }
    for each in instructions:
        if each.opname == "STORE_GLOBAL" or (
            each.opname == "STORE_DEREF" and each.argval in function.__code__.co_freevars
        ):
            return True
        if not each.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            continue
        # Python 3.13 may load two local variables with one instruction.
        names = each.argval if isinstance(each.argval, tuple) else [each.argval]
        for value in (lasting[name] for name in names if name in lasting):
            if isinstance(value, ModuleType):
                continue
            if _start(each) in changed or _is_made_to_change(value):
                return True
            if _is_helper(value, function) and _changes_state(value, {}, seen):
                return True
    return False


def _is_helper(value: Any, caller: FunctionType) -> bool:
    """Whether it is a function of the caller's module, or the one that a decorator wraps."""
    return isinstance(value, FunctionType) and (
        value.__globals__ is caller.__globals__ or value is getattr(caller, "__wrapped__", None)
    )


def may_keep_state(reducer: Any) -> bool:
    """Whether it is an object, or a function that may change something that outlasts a call."""
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    while isinstance(reducer, partial):
        arguments, keywords = reducer.args + arguments, reducer.keywords | keywords
        reducer = reducer.func
    if isinstance(reducer, Builtin | None):
        return False
    if not isinstance(reducer, FunctionType) or hasattr(reducer, "finish"):
        return True
    given = dict(zip(reducer.__code__.co_varnames, arguments, strict=False)) | keywords
    return _changes_state(reducer, given, set())
