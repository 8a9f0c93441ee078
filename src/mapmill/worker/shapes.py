"""The shape of the pairs that a function yields, and a loop made for that shape.

Python touches each pair once, here, so this loop is most of what Mapmill costs. It is generated
so that it holds exactly the checks and appends that one shape needs. For `(word, 1)` it is:

    for pair in pairs:
        if type(pair) is tuple:
            try: k, v = pair
            except ValueError: pass
            else:
                if type(k) is str and len(k) < 128 and v is constant_v:
                    column0.append(k)
                    continue
        room -= misfit(pair)
        if room < 0: break
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.columns.values import MAX_TUPLE_DEPTH, MAX_TUPLE_ITEMS, SCALARS, Pickled
from mapmill.keys.check import plain_key

# Below this, a limit on rows bounds a batch and strings need not be added up.
SHORT = 128
# CPython keeps one object for each of these, so `is` checks type and value at once.
_CACHED_INTEGERS = range(-5, 257)


@dataclass(frozen=True)
class Constant:
    kind: type
    value: object


@dataclass(frozen=True)
class Exact:
    kind: type
    long: bool = False


@dataclass(frozen=True)
class Anything:
    pass


Shape = Constant | Exact | Anything | tuple["Shape", ...]


def shape_of(value: Any, is_key: bool, depth: int = 0) -> Shape:
    kind = type(value)
    if kind is tuple and 0 < len(value) <= MAX_TUPLE_ITEMS and depth < MAX_TUPLE_DEPTH:
        return tuple(shape_of(item, is_key, depth + 1) for item in value)
    if kind not in SCALARS:
        return Anything()
    if kind is str or kind is bytes:
        return Exact(kind, len(value) >= SHORT)
    if not is_key and kind is not float and (kind is not int or value in _CACHED_INTEGERS):
        return Constant(kind, value)
    return Exact(kind)


def widen(left: Shape, right: Shape) -> Shape:
    """The narrowest shape that fits both."""
    if left == right:
        return left
    if isinstance(left, tuple) and isinstance(right, tuple) and len(left) == len(right):
        return tuple(map(widen, left, right))
    if isinstance(left, Constant | Exact) and isinstance(right, Constant | Exact):  # noqa: SIM102
        if left.kind is right.kind:
            return Exact(left.kind, left.kind in (str, bytes))
    return Anything()


def weigh(value: Any) -> int:
    return sum(map(weigh, value), 8) if type(value) is tuple else int(value.__sizeof__())


class _Source:
    def __init__(self) -> None:
        self.names: dict[str, Any] = {
            "plain_key": plain_key,
            "weigh": weigh,
            "dumps": values.dumps,
            "Pickled": Pickled,
            "FROZEN": SCALARS | {Pickled},
            "NoneType": type(None),
        }
        # Each is the unpackings that a level of tuples needs, and the checks on what they give.
        self.levels: list[tuple[list[str], list[str]]] = [(["k, v = pair"], [])]
        self.conversions: list[str] = []
        self.leaves: list[str] = []
        self.sizes: list[str] = []

    def add(self, name: str, shape: Shape, depth: int = 0) -> None:
        checks = self.levels[depth][1]
        if isinstance(shape, tuple):
            checks.append(f"type({name}) is tuple")
            items = [f"{name}_{at}" for at in range(len(shape))]
            if len(self.levels) == depth + 1:
                self.levels.append(([], []))
            self.levels[depth + 1][0].append(f"{', '.join(items)}, = {name}")
            for item, inner in zip(items, shape, strict=True):
                self.add(item, inner, depth + 1)
        elif isinstance(shape, Constant):
            checks.append(
                f"{name} is {shape.value!r}"
                if shape.kind is not int
                else f"{name} is constant_{name}"
            )
            self.names[f"constant_{name}"] = shape.value
        else:
            self._add_leaf(name, shape, checks)

    def _add_leaf(self, name: str, shape: Exact | Anything, checks: list[str]) -> None:
        self.leaves.append(name)
        if isinstance(shape, Exact):
            checks.append(f"type({name}) is {shape.kind.__name__}")
            if shape.long:
                self.sizes.append(f"len({name})")
            elif shape.kind in (str, bytes):
                checks.append(f"len({name}) < {SHORT}")
        elif name.startswith("k"):
            self.conversions.append(f"{name} = plain_key({name})")
            self.sizes.append(f"weigh({name})")
        else:
            self.conversions.append(
                f"if type({name}) not in FROZEN: {name} = Pickled(dumps({name}))"
            )
            self.sizes.append(f"{name}.__sizeof__()")

    def text(self) -> str:
        columns = [f"column{at}" for at in range(len(self.leaves))]
        # Defaults are local variables, which are quicker to reach than globals and built-ins.
        bound = [f"{name}={name}" for name in (*self.names, "type", "len", "tuple", "str", "int")]
        lines = [f"def take(pairs, misfit, room, {', '.join(columns + bound)}):"]
        lines.append(" for pair in pairs:")
        lines.append("  if type(pair) is tuple:")
        indent = "   "
        for unpackings, checks in self.levels:
            lines += [f"{indent}try: {'; '.join(unpackings)}", f"{indent}except ValueError: pass"]
            lines += [f"{indent}else:", f"{indent} if {' and '.join(checks) or True}:"]
            indent += "  "
        body = [*self.conversions, *map("{}.append({})".format, columns, self.leaves)]
        if self.sizes:
            body += [f"room -= {' + '.join(self.sizes)}", "if room < 0: break"]
        lines += [indent + line for line in (*body, "continue")]
        return "\n".join([*lines, "  room -= misfit(pair)", "  if room < 0: break", " return room"])


@cache
def loop_for(key: Shape, value: Shape) -> tuple[Callable[..., int], int]:
    """The loop, and how many lists it appends to. Its source holds nothing of the user's."""
    source = _Source()
    source.add("k", key)
    source.add("v", value)
    exec(compile(source.text(), "<mapmill collector>", "exec"), source.names)
    return source.names["take"], len(source.leaves)


def column_of(shape: Shape, lists: Iterator[list[Any]], count: int) -> Column:
    if isinstance(shape, tuple):
        return values.from_items([column_of(item, lists, count) for item in shape])
    if isinstance(shape, Constant):
        return values.constant(shape.value, count)
    if isinstance(shape, Exact):
        return values.encode_uniform(next(lists), shape.kind)
    return values.encode(next(lists))
