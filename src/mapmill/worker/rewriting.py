"""Change a generator's syntax tree: a `yield` becomes the source that takes its pair."""

import ast
from typing import Any

from mapmill.worker.loops import PAIR, PairCode, items_of
from mapmill.worker.shapes import Constant, Shape, is_text

# Begins every name that is put into the user's function, since no name of theirs can.
OURS = "."
_LEFT_ALONE = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Try, ast.TryStar, ast.With)
# Counts a row without making an integer.
_TICK = ("for _ in ticks: break", "else: full()")
# A longer list is taken key by key, so that batches stay small.
_MOST_KEYS = 1024


def ours(text: str, place: ast.AST) -> Any:
    """One statement, in names of our own and at the place of one of the user's."""
    (statement,) = ast.parse(text).body
    for node in ast.walk(statement):
        ast.copy_location(node, place)
        if isinstance(node, ast.Name):
            node.id = OURS + node.id
    return statement


def _assign(name: str, value: ast.expr, place: ast.AST) -> ast.stmt:
    statement: ast.Assign = ours(f"{name} = None", place)
    statement.value = value
    return statement


def _bind(name: str, value: ast.expr, shape: Shape, source: PairCode, into: list[ast.stmt]) -> str:
    """A tuple that is written out is never built, unless it turns out not to fit."""
    items = value.elts if isinstance(value, ast.Tuple) else []
    starred = any(isinstance(item, ast.Starred) for item in items)
    if isinstance(shape, tuple) and len(shape) == len(items) and not starred:
        parts = zip(items_of(name, len(items)), items, shape, strict=True)
        return f"({', '.join(_bind(*part, source, into) for part in parts)},)"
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
    def __init__(self, shape: tuple[Shape, Shape]) -> None:
        self._shape = shape

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Expr(ast.Yield(value)) if value:
                return self._take(value, node)
            case ast.Expr(ast.YieldFrom(value)):
                loop = ours(f"for {PAIR} in pairs: pass", node)
                loop.iter, loop.body = value, self._take(ours(PAIR, node).value, node)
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
        lines = ["while True:", *source.lines("full()", *_TICK, "break"), f" misfit({whole})"]
        return [*statements, ours("\n".join([*lines, f" {source.release}", " break"]), place)]

    def _take_list(self, loop: ast.For, value: ast.expr) -> list[ast.stmt]:
        """`for word in words: yield word, 1` takes a list of strings in one go."""
        # No subclass, whose instances would live on in the batch with all that they refer to.
        fits = "type(keys) is list and countOf(map(type, keys), str) == len(keys)"
        before, size = [_assign("keys", loop.iter, loop)], 'len("".join(keys))'
        match loop.iter:
            case ast.Call(ast.Attribute(owner, "split" | "findall" as name) as method):
                # The built-in methods give no subclass, so their lists need no check.
                method.value = ours("owner", loop).value
                if name == "split":
                    release = "if type(owner) is not str: owner = None"
                    fits, size = f"(owner or {fits})", f"(len(owner) if owner else {size})"
                else:
                    release = "owner = owner is re or type(owner) is Pattern"
                    fits = f"(owner and keys and type(keys[0]) is str or {fits})"
                before = [_assign("owner", owner, loop), *before, ours(release, loop)]
        source, bound = PairCode(size), list[ast.stmt]()
        _bind(f"{PAIR}_1", value, self._shape[1], source, bound)
        taken = source.lines("full()", "break")
        head = f"if {fits} and 0 < len(keys) <= {_MOST_KEYS}:"
        whole = ours("\n".join([head, *taken]), loop)
        last = ours("each = keys[-1]", loop)
        last.targets = [loop.target]
        whole.body[:0] = [last, *bound]
        # As in the user's own loop, only its iterator then holds what is looped over.
        loop.iter = ours("(keys, keys := None)[0]", loop).value
        block = ours("while True: break", loop)
        block.body[:0] = [whole, self.generic_visit(loop)]
        return [*before, block, ours("del keys", loop)]
