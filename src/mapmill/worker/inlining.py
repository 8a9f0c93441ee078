"""Recompile a generator function so that each `yield` is the source that takes its pair.

That spares a generator for each record, and a tuple and two changes of frame for each pair. Line
numbers, globals and closures stay the user's. A function is left as it is unless its file still
compiles to the very code that is running, and every `yield` is a statement of its own outside `try`
and `with`, where the user's code cannot see what taking a pair returns or raises.
"""

import ast
import copy
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from mapmill.worker.loops import PAIR, Source, items_of
from mapmill.worker.shapes import Constant, Shape

# Begins every name that is put into the user's function, since no name of theirs can.
_OURS = "."
_INLINED = f"{_OURS}inlined"
_SEES_ITS_FRAME = {"locals", "vars", "dir", "eval", "exec", "_getframe", "currentframe"}
_LEFT_ALONE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Try, ast.TryStar, ast.With)
# Counts a row without making an integer.
_TICK = ("for _ in ticks: break", "else: full()")
_SHARED = ("room", "ticks", "full", "misfit")


def _ours(text: str, place: ast.AST) -> Any:
    """One statement, in names of our own and at the place of one of the user's."""
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
        if isinstance(node, ast.Name):
            node.id = _OURS + node.id
    return statement


class _Yields(ast.NodeTransformer):
    def __init__(self, shape: Shape) -> None:
        self._shape = shape

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expr(ast.Yield(value)) if value:
                return self._take(value, node)
            case ast.Expr(ast.YieldFrom(value)):
                loop = _ours("for each in pairs: pass", node)
                loop.iter, loop.body = value, self._take(_ours("each", node).value, node)
                return loop
        descend = not isinstance(node, (*_LEFT_ALONE, ast.expr))
        return self.generic_visit(node) if descend else node

    def _take(self, pair: ast.expr, place: ast.AST) -> list[ast.stmt]:
        source, statements = Source(), []

        def bind(name: str, value: ast.expr, shape: Shape) -> str:
            """A tuple that is written out is never built, unless it turns out not to fit."""
            items = value.elts if isinstance(value, ast.Tuple) else []
            starred = any(isinstance(item, ast.Starred) for item in items)
            if isinstance(shape, tuple) and len(shape) == len(items) and not starred:
                return f"({', '.join(map(bind, items_of(name, len(items)), items, shape))},)"
            literal = value.value if isinstance(value, ast.Constant) else ...
            if shape == Constant(type(literal), literal):
                return repr(literal)
            statements.append(_ours(f"{name} = None", place))
            statements[-1].value = value
            source.add(name, shape)
            return name

        whole = bind(PAIR, pair, self._shape)
        lines = ["while True:", *source.lines("full()", *_TICK, "break"), f" misfit({whole})"]
        return [*statements, _ours("\n".join([*lines, " break"]), place)]


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes(constant)


def _compiled(tree: ast.Module, path: str) -> Iterator[CodeType]:
    return _codes(compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True))


def _definition(tree: ast.Module, code: CodeType) -> ast.FunctionDef | None:
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            lines = [node.lineno, *(decorator.lineno for decorator in node.decorator_list)]
            if min(lines) == code.co_firstlineno:
                return node
    return None


def _renamed(item: Any, old: str, new: str) -> Any:
    """What a function defines has that function's name within its own."""
    if isinstance(item, CodeType):
        constants = tuple(_renamed(each, old, new) for each in item.co_consts)
        return item.replace(co_consts=constants, co_qualname=_renamed(item.co_qualname, old, new))
    return item.replace(old, new) if isinstance(item, str) else item


def _rewrite(code: CodeType, path: str, shape: Shape) -> tuple[CodeType, Source] | None:
    tree = ast.parse("".join(linecache.getlines(path)))
    if code not in _compiled(tree, path) or not (outer := _definition(tree, code)):
        return None
    source, inner = Source(), copy.copy(outer)
    source.add(PAIR, shape)
    _Yields(shape).generic_visit(inner)
    inner.name, inner.decorator_list = _INLINED, []
    inner.body.insert(0, ast.copy_location(ast.Nonlocal([f"{_OURS}room"]), inner))
    # The old definition is never run. It makes our names free variables of the new one.
    names = [ast.arg(_OURS + name) for name in (*_SHARED, *source.names, *source.columns)]
    outer.args = ast.arguments([], names, None, [], [], None, [])
    outer.body = [inner]
    new = next(each for each in _compiled(tree, path) if each.co_name == _INLINED)
    theirs = {name for name in new.co_freevars if not name.startswith(_OURS)}
    if new.co_flags & inspect.CO_GENERATOR or theirs != set(code.co_freevars):
        return None
    return _renamed(new, new.co_qualname, code.co_qualname).replace(co_name=code.co_name), source


@lru_cache(64)
def _rewritten(code: CodeType, path: str, shape: Shape) -> tuple[CodeType, Source] | None:
    """Equal code may come from different files, so the path is part of what is asked."""
    if not code.co_flags & inspect.CO_GENERATOR or _SEES_ITS_FRAME.intersection(code.co_names):
        return None
    # The user has had the compiler's warnings already.
    with warnings.catch_warnings(action="ignore"):
        try:
            return _rewrite(code, path, shape)
        except (SyntaxError, ValueError, RecursionError):  # An edited file, or too deep a nest.
            return None


@dataclass(frozen=True)
class Inlined:
    call: Callable[[Any, Any], object]
    # `room`, `ticks`, `full`, `misfit` and each `column`, for the caller to fill.
    cells: Mapping[str, CellType]


def inline(function: Any, shape: Shape) -> Inlined | None:
    """For a function, a bound method or a callable object. A proxy would pass `isinstance`."""
    if type(function) not in (FunctionType, MethodType):
        call = inspect.getattr_static(type(function), "__call__", None)
        function = MethodType(call, function) if type(call) is FunctionType else None
    plain = function.__func__ if type(function) is MethodType else function
    if type(plain) is not FunctionType:
        return None
    if not (found := _rewritten(plain.__code__, plain.__code__.co_filename, shape)):
        return None
    code, source = found
    cells = {name: CellType() for name in (*_SHARED, *source.columns)}
    cells |= {name: CellType(value) for name, value in source.names.items()}
    known = dict(zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True))
    closure = tuple(known.get(name) or cells[name.removeprefix(_OURS)] for name in code.co_freevars)
    new = FunctionType(code, plain.__globals__, None, plain.__defaults__, closure)
    new.__kwdefaults__ = plain.__kwdefaults__
    return Inlined(new if plain is function else MethodType(new, function.__self__), cells)
