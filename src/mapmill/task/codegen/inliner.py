"""Recompiles a generator function so that each `yield` appends its pair to the columns.

That saves a generator for each record, and a tuple and two changes of frame for each pair. Line
numbers, globals and closures stay the user's. A function is left as it is unless its file still
compiles to the very code that is running, and every `yield` is a statement of its own outside `try`
and `with`, where the user's code cannot see what taking a pair returns or raises.
"""

import ast
import copy
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache, partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from mapmill.task.codegen.pair_code import PAIR, PairCode, Shape
from mapmill.task.codegen.rewrite import OURS, Yields, can_loop, put_in_loop

Calls = Iterable[tuple[Any, Any]]
_INLINED = f"{OURS}inlined"
SEES_ITS_FRAME = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}
_SHARED = ("room", "ticks", "full", "mismatch")


def codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from codes_in(constant)


def _compiled(tree: ast.Module, path: str) -> Iterator[CodeType]:
    return codes_in(compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True))


def _definition(tree: ast.Module, code: CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            lines = [node.lineno, *(decorator.lineno for decorator in node.decorator_list)]
            if min(lines) == code.co_firstlineno:
                return node
    return None


def _renamed(item: Any, old: str, new: str) -> Any:
    """Fix the qualified names of nested functions, which include the outer function's name."""
    if isinstance(item, CodeType):
        constants = tuple(_renamed(each, old, new) for each in item.co_consts)
        return item.replace(co_consts=constants, co_qualname=_renamed(item.co_qualname, old, new))
    return item.replace(old, new) if isinstance(item, str) else item


# The new code, what it needs, and whether it loops over the calls itself.
_Rewritten = tuple[CodeType, PairCode, bool] | None


def _rewrite(code: CodeType, path: str, shape: tuple[Shape, Shape], bound: bool) -> _Rewritten:
    tree = ast.parse("".join(linecache.getlines(path)))
    if code not in _compiled(tree, path) or not (outer := _definition(tree, code)):
        return None
    source, inner = PairCode(), copy.copy(outer)
    source.add(PAIR, shape)
    loops = can_loop(inner, code, bound)
    Yields(shape).generic_visit(inner)
    if loops:
        put_in_loop(inner, code)
    inner.name, inner.decorator_list = _INLINED, []
    inner.body.insert(0, ast.copy_location(ast.Nonlocal([f"{OURS}room"]), inner))
    # The old definition is never run. It makes our names free variables of the new one.
    names = [ast.arg(OURS + name) for name in (*_SHARED, *source.names, *source.columns)]
    outer.args = ast.arguments([], names, None, [], [], None, [])
    outer.body = [inner]
    new = next(each for each in _compiled(tree, path) if each.co_name == _INLINED)
    theirs = {name for name in new.co_freevars if not name.startswith(OURS)}
    if new.co_flags & inspect.CO_GENERATOR or theirs != set(code.co_freevars):
        return None
    new = _renamed(new, new.co_qualname, code.co_qualname)
    return new.replace(co_name=code.co_name), source, loops


@lru_cache(64)
def _rewritten(code: CodeType, path: str, shape: tuple[Shape, Shape], bound: bool) -> _Rewritten:
    """Equal code may come from different files, so the path is part of the cache key."""
    if not code.co_flags & inspect.CO_GENERATOR or SEES_ITS_FRAME.intersection(code.co_names):
        return None
    # The user has had the compiler's warnings already.
    with warnings.catch_warnings(action="ignore"):
        try:
            return _rewrite(code, path, shape, bound)
        except (SyntaxError, ValueError, RecursionError):  # An edited file, or too deep a nest.
            return None


@dataclass(frozen=True)
class Inlined:
    """A recompiled function, and the closure cells through which it reaches the `Collector`."""

    run: Callable[[Calls], object]
    # `room`, `ticks`, `full`, `mismatch` and each `column`, for the caller to fill.
    cells: Mapping[str, CellType]


def _call_each(function: Callable[[Any, Any], object], calls: Calls) -> None:
    for key, value in calls:
        function(key, value)


def inline(function: Any, shape: tuple[Shape, Shape]) -> Inlined | None:
    """For a function, a bound method or a callable object. A proxy would pass `isinstance`."""
    if type(function) not in (FunctionType, MethodType):
        call = inspect.getattr_static(type(function), "__call__", None)
        function = MethodType(call, function) if type(call) is FunctionType else None
    plain = function.__func__ if type(function) is MethodType else function
    if type(plain) is not FunctionType:
        return None
    bound = plain is not function
    if not (found := _rewritten(plain.__code__, plain.__code__.co_filename, shape, bound)):
        return None
    code, source, loops = found
    cells = {name: CellType() for name in (*_SHARED, *source.columns)}
    cells |= {name: CellType(value) for name, value in source.names.items()}
    known = dict(zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True))
    closure = tuple(known.get(name) or cells[name.removeprefix(OURS)] for name in code.co_freevars)
    new = FunctionType(code, plain.__globals__, None, plain.__defaults__, closure)
    new.__kwdefaults__ = plain.__kwdefaults__
    made = MethodType(new, function.__self__) if bound else new
    return Inlined(made if loops else partial(_call_each, made), cells)
