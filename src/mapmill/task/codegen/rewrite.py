"""The two changes that the inliner makes to a generator's syntax tree.

`Yields` replaces each `yield` with appends. `put_in_loop` puts the body in a loop over its calls.

A call's variables end with the call: each round of the loop releases them as Python would, so a
file that one call leaves open is flushed before the next begins. A call that raises ends the loop,
and its variables go with the frame.
"""

import ast
import sys
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any

from mapmill.task.codegen.pair_code import (
    PAIR,
    Constant,
    Fields,
    PairCode,
    Shape,
    is_text,
    items_of,
    names_of,
)

# Begins every name that is put into the user's function, since no name of theirs can.
OURS = "."
_LEFT_ALONE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Try, ast.TryStar, ast.With)
# Counts a row without making an integer.
_TICK = ("for _ in ticks: break", "else: full()")
# A longer list is taken key by key, so that batches stay small.
_MOST_KEYS = 1024
# CPython clears a frame in the order of `co_varnames`, and since 3.14 backwards.
_CLEARING_STEP = -1 if sys.version_info >= (3, 14) else 1


def _statement(text: str, place: ast.AST) -> Any:
    """Parse one statement, prefix its names with `OURS`, and give it the position of `place`."""
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
        if isinstance(node, ast.Name):
            node.id = OURS + node.id
    return statement


def _assign(name: str, value: ast.expr, place: ast.AST) -> ast.stmt:
    statement: ast.Assign = _statement(f"{name} = None", place)
    statement.value = value
    return statement


def _bind(name: str, value: ast.expr, shape: Shape, source: PairCode, into: list[ast.stmt]) -> str:
    """A tuple or dict that is written out is never built, unless it turns out not to fit."""
    items = value.elts if isinstance(value, ast.Tuple) else []
    starred = any(isinstance(item, ast.Starred) for item in items)
    if isinstance(shape, tuple) and len(shape) == len(items) and not starred:
        parts = zip(items_of(name, len(items)), items, shape, strict=True)
        return f"({', '.join(_bind(*part, source, into) for part in parts)},)"
    if isinstance(shape, Fields) and shape.kind is dict and isinstance(value, ast.Dict):
        names = tuple(key.value if isinstance(key, ast.Constant) else None for key in value.keys)
        if all(type(each) is str for each in names) and names == shape.names:
            parts = zip(items_of(name, len(names)), value.values, shape.items, strict=True)
            bound = [_bind(*part, source, into) for part in parts]
            entries = map("constant_{}: {}".format, names_of(name, len(names)), bound)
            return f"{{{', '.join(entries)}}}"
    literal = value.value if isinstance(value, ast.Constant) else ...
    if shape == Constant(type(literal), literal):
        return repr(literal)
    into.append(_assign(name, value, value))
    source.add(name, shape)
    return name


def _is_the_same_for_each(value: ast.expr, key: str) -> bool:
    if isinstance(value, ast.Tuple):
        return all(_is_the_same_for_each(item, key) for item in value.elts)
    return isinstance(value, ast.Constant) or (isinstance(value, ast.Name) and value.id != key)


class Yields(ast.NodeTransformer):
    """Replaces each `yield` statement with the source that appends its pair to the columns."""

    def __init__(self, shape: tuple[Shape, Shape]) -> None:
        self._shape = shape

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expr(ast.Yield(value)) if value:
                return self._take(value, node)
            case ast.Expr(ast.YieldFrom(value)):
                loop = _statement(f"for {PAIR} in pairs: pass", node)
                loop.iter, loop.body = value, self._take(_statement(PAIR, node).value, node)
                return loop
            case ast.For(
                ast.Name(each), _, [ast.Expr(ast.Yield(ast.Tuple([ast.Name(key), value])))], []
            ) if is_text(self._shape[0]) and each == key and _is_the_same_for_each(value, key):
                return self._take_list(node, value)
        descend = not isinstance(node, (*_LEFT_ALONE, ast.expr))
        return self.generic_visit(node) if descend else node

    def _take(self, pair: ast.expr, place: ast.AST) -> list[ast.stmt]:
        source, statements = PairCode(), list[ast.stmt]()
        whole = _bind(PAIR, pair, self._shape, source, statements)
        lines = ["while True:", *source.lines("full()", *_TICK, "break"), f" mismatch({whole})"]
        return [*statements, _statement("\n".join([*lines, f" {source.release}", " break"]), place)]

    def _take_list(self, loop: ast.For, value: ast.expr) -> list[ast.stmt]:
        """`for word in words: yield word, 1` takes a list of strings in one go."""
        # No subclass, whose instances would live on in the batch with all that they refer to.
        fits = "type(keys) is list and countOf(map(type, keys), str) == len(keys)"
        before, size = [_assign("keys", loop.iter, loop)], 'len("".join(keys))'
        match loop.iter:
            case ast.Call(ast.Attribute(owner, "split" | "findall" as name) as method):
                # The built-in methods give no subclass, so their lists need no check.
                method.value = _statement("owner", loop).value
                if name == "split":
                    release = "if type(owner) is not str: owner = None"
                    fits, size = f"(owner or {fits})", f"(len(owner) if owner else {size})"
                else:
                    release = "owner = owner is re or type(owner) is Pattern"
                    fits = f"(owner and keys and type(keys[0]) is str or {fits})"
                before = [_assign("owner", owner, loop), *before, _statement(release, loop)]
        source, bound = PairCode(size), list[ast.stmt]()
        _bind(f"{PAIR}_1", value, self._shape[1], source, bound)
        taken = source.lines("full()", "break")
        head = f"if {fits} and 0 < len(keys) <= {_MOST_KEYS}:"
        whole = _statement("\n".join([head, *taken]), loop)
        last = _statement("each = keys[-1]", loop)
        last.targets = [loop.target]
        whole.body[:0] = [last, *bound]
        # As in the user's own loop, only its iterator then holds what is looped over.
        loop.iter = _statement("(keys, keys := None)[0]", loop).value
        block = _statement("while True: break", loop)
        block.body[:0] = [whole, self.generic_visit(loop)]
        return [*before, block, _statement("del keys", loop)]


class _Dependent(Exception):
    """A call might see what the one before it left behind."""


def _set_by(target: ast.expr) -> set[str]:
    if isinstance(target, ast.Tuple):
        return set[str]().union(*map(_set_by, target.elts))
    return {target.id} if isinstance(target, ast.Name) else set()


def _set_after(
    body: Sequence[ast.stmt], known: set[str], local: set[str], in_loop: bool = False
) -> set[str]:
    """The local variables that are sure to be set. Each that is read must be among them."""

    def read(*nodes: ast.AST) -> None:
        names = [name for node in nodes for name in ast.walk(node) if isinstance(name, ast.Name)]
        if {name.id for name in names if isinstance(name.ctx, ast.Load)} & (local - known):
            raise _Dependent

    for statement in body:
        match statement:
            case ast.Assign(targets, value):
                read(value, *targets)
                known = known.union(*map(_set_by, targets))
            case ast.AugAssign(ast.Name(name)) if name in local - known:
                raise _Dependent
            case ast.If(test, then, otherwise):
                read(test)
                known = _set_after(then, known, local, in_loop) & _set_after(
                    otherwise, known, local, in_loop
                )
            case ast.For(target, values, inner, []):
                read(values, target)
                _set_after(inner, known | _set_by(target), local, in_loop=True)
            case ast.Return(None) if not in_loop:
                pass
            case ast.Expr() | ast.AugAssign() | ast.Raise() | ast.Continue() | ast.Break():
                read(statement)
            case _:
                raise _Dependent
    return known


def _assigned(node: ast.AST) -> Iterator[str]:
    """Not a comprehension's variables, which are its own even where they share the frame."""
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    elif not isinstance(node, ast.comprehension):
        for child in ast.iter_child_nodes(node):
            yield from _assigned(child)


class _Exits(ast.NodeTransformer):
    def __init__(self, variables: Sequence[str]) -> None:
        self._variables = variables

    def releases(self, place: ast.AST) -> list[ast.stmt]:
        statements = [_statement("variable = None", place) for _ in self._variables]
        for statement, name in zip(statements, self._variables, strict=True):
            statement.targets[0].id = name
        return statements

    def visit_Return(self, node: ast.Return) -> list[ast.stmt]:
        return [*self.releases(node), ast.copy_location(ast.Continue(), node)]


def can_loop(function: ast.FunctionDef, code: CodeType, bound: bool) -> bool:
    """A `bound` function is a method, whose first parameter is given once."""
    given = [argument.arg for argument in function.args.args]
    simple = len(given) == 2 + bound and len(list(ast.iter_child_nodes(function.args))) == len(
        given
    )
    # A closure would share its variables with those of later calls.
    if not simple or code.co_cellvars:
        return False
    for node in ast.walk(function):
        stores = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id
        # A private name has another spelling in the code than in the tree.
        private = isinstance(node, ast.Name) and node.id.startswith("__")
        if private or isinstance(node, ast.NamedExpr) or (bound and stores == given[0]):
            return False
    try:
        _set_after(function.body, set(given), set(code.co_varnames))
    except _Dependent:
        return False
    return True


def put_in_loop(function: ast.FunctionDef, code: CodeType) -> None:
    """In place of its last two parameters, it takes an iterable of their pairs.

    A parameter that is never assigned needs no release, since the caller holds the argument too.
    """
    assigned = {name for statement in function.body for name in _assigned(statement)}
    exits = _Exits([name for name in code.co_varnames[::_CLEARING_STEP] if name in assigned])
    *kept, key, value = function.args.args
    loop = _statement("for key, value in calls: pass", function)
    loop.target.elts[0].id, loop.target.elts[1].id = key.arg, value.arg
    loop.body = [*exits.visit(function).body, *exits.releases(function.body[-1])]
    function.args = ast.arguments([], [*kept, ast.arg(f"{OURS}calls")], None, [], [], None, [])
    function.body = [loop]
