"""Put a function's body in a loop over its calls, where that changes nothing but the time.

A call's variables end with the call: each round of the loop releases them as Python would, so a
file that one call leaves open is flushed before the next begins. A call that raises ends the loop,
and its variables go with the frame.
"""

import ast
import sys
from collections.abc import Iterator, Sequence
from types import CodeType

from mapmill.worker.rewriting import OURS, ours

# CPython clears a frame in the order of `co_varnames`, and since 3.14 backwards.
_CLEARING_STEP = -1 if sys.version_info >= (3, 14) else 1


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
        statements = [ours("variable = None", place) for _ in self._variables]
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
    loop = ours("for key, value in calls: pass", function)
    loop.target.elts[0].id, loop.target.elts[1].id = key.arg, value.arg
    loop.body = [*exits.visit(function).body, *exits.releases(function.body[-1])]
    function.args = ast.arguments([], [*kept, ast.arg(f"{OURS}calls")], None, [], [], None, [])
    function.body = [loop]
