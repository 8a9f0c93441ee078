"""The shape of the pairs that a function yields, and the columns that each shape fills."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.columns.values import MAX_TUPLE_DEPTH, MAX_TUPLE_ITEMS, SCALARS

# Below this, a limit on rows bounds a batch and strings and integers need not be added up.
SHORT = 128
SHORT_BITS = 8 * SHORT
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
    if kind is int and value.bit_length() >= SHORT_BITS:
        return Exact(int, long=True)
    if not is_key and kind is not float and (kind is not int or value in _CACHED_INTEGERS):
        return Constant(kind, value)
    return Exact(kind)


def is_text(shape: Shape) -> bool:
    return isinstance(shape, Exact) and shape.kind is str


def widen(left: Shape, right: Shape) -> Shape:
    """The narrowest shape that fits both."""
    if left == right:
        return left
    if isinstance(left, tuple) and isinstance(right, tuple) and len(left) == len(right):
        return tuple(map(widen, left, right))
    if isinstance(left, Constant | Exact) and isinstance(right, Constant | Exact):  # noqa: SIM102
        if left.kind is right.kind:
            return Exact(left.kind, Exact(left.kind, long=True) in (left, right))
    return Anything()


def weigh(value: Any) -> int:
    return sum(map(weigh, value), 8) if type(value) is tuple else int(value.__sizeof__())


def column_of(shape: Shape, lists: Iterator[list[Any]], count: int) -> Column:
    if isinstance(shape, tuple):
        return values.from_items([column_of(item, lists, count) for item in shape])
    if isinstance(shape, Constant):
        return values.constant(shape.value, count)
    if isinstance(shape, Exact):
        return values.encode_uniform(next(lists), shape.kind)
    return values.encode(next(lists))
