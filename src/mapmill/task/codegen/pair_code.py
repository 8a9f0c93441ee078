"""Generates the source that appends pairs of one shape (their types and nesting) to columns.

Python touches each pair once, here, so this is most of what Mapmill costs. It is generated so that
it holds exactly the checks and appends that one shape needs. For `(word, 1)` it is:

    for p in pairs:
        if type(p) is tuple:
            try: p_0, p_1, = p
            except ValueError: pass
            else:
                if type(p_0) is str and len(p_0) < 128 and p_1 is constant_p_1:
                    column0.append(p_0)
                    continue
        room -= mismatch(p)
        p = p_0 = p_1 = None
        if room < 0: break

Once a pair is taken, no variable here holds an object of the user's. Built-in scalars may stay,
since nothing can tell when they end.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC
from decimal import Decimal
from functools import cache
from operator import countOf
from typing import Any

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.columns.records import Record
from mapmill.columns.scalars import ENCODERS, ZONED
from mapmill.columns.values import IMMUTABLE, MAX_TUPLE_DEPTH, MAX_TUPLE_ITEMS, SCALARS, Pickled
from mapmill.keys.plain import MAX_DECIMAL_DIGITS, plain_key

# Below this, a limit on rows bounds a batch and strings and integers need not be added up.
SHORT = 128
SHORT_BITS = 8 * SHORT
# CPython keeps one object for each of these, so `is` checks type and value at once.
_CACHED_INTEGERS = range(-5, 257)


@dataclass(frozen=True)
class Constant:
    """The shape of an item that is always the same object, and so needs no column."""

    kind: type
    value: object


@dataclass(frozen=True)
class Exact:
    """The shape of an item of exactly one scalar type. The sizes of `long` ones are added up."""

    kind: type
    long: bool = False


@dataclass(frozen=True)
class AnyScalar:
    """The shape of a record's value whose type varies."""


@dataclass(frozen=True)
class Fields:
    """The shape of a dict or a dataclass instance that holds only scalars."""

    kind: type
    names: tuple[str, ...]
    items: tuple["Shape", ...]


@dataclass(frozen=True)
class Anything:
    """The shape of an item of any type."""


Shape = Constant | Exact | AnyScalar | Fields | Anything | tuple["Shape", ...]


def shape_of(value: Any, is_key: bool, depth: int = 0) -> Shape:
    kind = type(value)
    if kind is tuple and 0 < len(value) <= MAX_TUPLE_ITEMS and depth < MAX_TUPLE_DEPTH:
        return tuple(shape_of(item, is_key, depth + 1) for item in value)
    if kind is Record:
        # As for keys, no constants: the more values a shape has, the sooner one would differ.
        return Fields(value.kind, value.names, tuple(shape_of(item, True) for item in value.items))
    if kind in ENCODERS and values.is_immutable(value):
        return Exact(kind, long=kind is Decimal)
    if kind not in SCALARS:
        return Anything()
    if kind is str or kind is bytes:
        return Exact(kind, len(value) >= SHORT)
    if kind is int and value.bit_length() >= SHORT_BITS:
        return Exact(int, long=True)
    if not is_key and kind is not float and (kind is not int or value in _CACHED_INTEGERS):
        return Constant(kind, value)
    return Exact(kind)


def has_records(shape: Shape) -> bool:
    return any(map(has_records, shape)) if isinstance(shape, tuple) else isinstance(shape, Fields)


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
    if isinstance(left, Fields) and isinstance(right, Fields):  # noqa: SIM102
        if (left.kind, left.names) == (right.kind, right.names):
            items = map(widen, left.items, right.items)
            scalars = (AnyScalar() if item == Anything() else item for item in items)
            return Fields(left.kind, left.names, tuple(scalars))
    return Anything()


def size_of(value: Any) -> int:
    if type(value) is Record:
        return size_of(value.items)
    return sum(map(size_of, value), 8) if type(value) is tuple else int(value.__sizeof__())


def column_of(shape: Shape, lists: Iterator[list[Any]], count: int) -> Column:
    if isinstance(shape, tuple):
        return values.from_items([column_of(item, lists, count) for item in shape])
    if isinstance(shape, Fields):
        items = [column_of(item, lists, count) for item in shape.items]
        return values.from_records(shape.kind, shape.names, items)
    if isinstance(shape, Constant):
        return values.constant(shape.value, count)
    if isinstance(shape, Exact):
        return values.encode_uniform(next(lists), shape.kind)
    return values.encode(next(lists))


PAIR = "p"
_KEY = f"{PAIR}_0"
# What a key in a list counts beyond its characters, so that their batches are as long as others.
_LISTED_BYTES = 64
# Every name that the source uses, since a user's function may have its own `len` or `type`.
_HELPERS: tuple[Any, ...] = (
    *(type, len, tuple, list, dict, map, countOf, re, re.Pattern, ValueError, *SCALARS),
    *(plain_key, size_of, values.dumps, Pickled, values.is_immutable, *ENCODERS),
)


def items_of(name: str, count: int) -> list[str]:
    return [f"{name}_{at}" for at in range(count)]


def names_of(record: str, count: int) -> list[str]:
    return items_of(f"{record}_name", count)


class PairCode:
    """Generates the source that appends one pair to the column lists. No user text is put in it."""

    def __init__(self, size_of_keys: str = "") -> None:
        """Given an expression for the size of the list `keys`, one value is taken with each."""
        self.names: dict[str, Any] = {helper.__name__: helper for helper in _HELPERS}
        self.names |= {"IMMUTABLE": IMMUTABLE, "FROZEN": IMMUTABLE | {Pickled}}
        self.names |= {"ZONED": ZONED, "UTC": UTC}
        # Each is the unpackings that a level of tuples needs, and the checks on what they give.
        self._levels: list[tuple[list[str], list[str]]] = [([], [])]
        self._conversions: list[str] = []
        self._size_of_keys = size_of_keys
        self._leaves: list[str] = ["keys"] if size_of_keys else []
        self._sizes: list[str] = []
        self._variables: list[str] = []
        # The tuples that may hold more than scalars.
        self._holders: list[str] = []

    @property
    def columns(self) -> list[str]:
        return [f"column{at}" for at in range(len(self._leaves))]

    @property
    def release(self) -> str:
        """The statement that follows a pair of another shape."""
        return " = ".join([*self._variables, "None"])

    def add(self, name: str, shape: Shape, depth: int = 0) -> None:
        """Take a variable: the pair, or else each of its parts in their order."""
        checks, converted = self._levels[depth][1], len(self._conversions)
        self._variables.append(name)
        if isinstance(shape, tuple):
            checks.append(f"type({name}) is tuple")
            items = items_of(name, len(shape))
            self._unpack(items, name, depth + 1)
            for item, inner in zip(items, shape, strict=True):
                self.add(item, inner, depth + 1)
            if len(self._conversions) > converted:
                self._holders.append(name)
        elif isinstance(shape, Fields):
            self._add_record(name, shape, depth)
        elif isinstance(shape, Constant):
            checks.append(f"{name} is constant_{name}")
            self.names[f"constant_{name}"] = shape.value
        else:
            self._add_leaf(name, shape, checks)

    def _unpack(self, items: list[str], whole: str, depth: int) -> None:
        if len(self._levels) == depth:
            self._levels.append(([], []))
        self._levels[depth][0].append(f"{', '.join(items)}, = {whole}")

    def _add_record(self, name: str, shape: Fields, depth: int) -> None:
        self.names[f"constant_{name}"] = shape.kind
        checks, state = self._levels[depth][1], name
        checks.append(f"type({name}) is constant_{name}")
        if shape.kind is not dict:
            state = f"{name}.__dict__"
            checks.append(f"type({state}) is dict")
        keys, items = names_of(name, len(shape.names)), items_of(name, len(shape.names))
        self._unpack(keys, state, depth + 1)
        self._unpack(items, f"{state}.values()", depth + 1)
        self._variables += keys
        for key, text, item, inner in zip(keys, shape.names, items, shape.items, strict=True):
            self.names[f"constant_{key}"] = text
            same = f"({key} is constant_{key} or type({key}) is str and {key} == constant_{key})"
            self._levels[depth + 1][1].append(same)
            self.add(item, inner, depth + 1)
        self._conversions.append(f"{name} = None")

    def _add_leaf(self, name: str, shape: Exact | AnyScalar | Anything, checks: list[str]) -> None:
        self._leaves.append(name)
        if isinstance(shape, Exact):
            checks.append(f"type({name}) is {shape.kind.__name__}")
            if shape.long:
                self._sizes.append(
                    f"len({name})" if shape.kind in (str, bytes) else f"{name}.__sizeof__()"
                )
                if shape.kind is Decimal and name.startswith(_KEY):
                    checks.append(f"{name}.adjusted() < {MAX_DECIMAL_DIGITS}")
                    checks.append(f"not {name}.is_snan()")
            elif shape.kind is int:
                checks.append(f"{name}.bit_length() < {SHORT_BITS}")
            elif shape.kind in ZONED:
                from zoneinfo import ZoneInfo

                self.names["ZoneInfo"], zone = ZoneInfo, f"{name}.tzinfo"
                checks.append(f"({zone} is None or {zone} is UTC or type({zone}) is ZoneInfo)")
            elif shape.kind in (str, bytes):
                checks.append(f"len({name}) < {SHORT}")
        elif isinstance(shape, AnyScalar):
            checks.append(f"(type({name}) in IMMUTABLE or is_immutable({name}))")
            self._sizes.append(f"{name}.__sizeof__()")
        elif name.startswith(_KEY):
            self._conversions.append(f"{name} = plain_key({name})")
            self._sizes.append(f"size_of({name})")
        else:
            frozen = f"type({name}) in FROZEN or type({name}) in ZONED and is_immutable({name})"
            self._conversions.append(f"if not ({frozen}): {name} = Pickled(dumps({name}))")
            self._sizes.append(f"{name}.__sizeof__()")

    def lines(self, when_full: str, *when_taken: str) -> list[str]:
        """The body of a block. A pair of another shape falls through it."""
        lines, indent = [], " "
        for unpackings, checks in self._levels:
            if unpackings:
                lines += [f"{indent}try: {'; '.join(unpackings)}"]
                lines += [f"{indent}except ValueError: pass", f"{indent}else:"]
            indent += " " * bool(unpackings)
            lines.append(f"{indent}if {' and '.join(checks) or True}:")
            indent += " "
        # First, since a value's size is that of its pickle.
        lines += [indent + line for line in self._conversions]
        lines += [f"{indent}{name} = None" for name in self._holders]
        sizes, body = self._sizes, list(map("{}.append({})".format, self.columns, self._leaves))
        if self._size_of_keys:
            if sizes:  # Each key gets a copy of the value, and the copies must fit the batch.
                lines += [f"{indent}if len(keys) * ({' + '.join(sizes)}) <= room:"]
                indent += " "
            body = list(map("{}.extend([{}] * len(keys))".format, self.columns, self._leaves))
            body[0] = "column0.extend(keys)"
            sizes = [
                self._size_of_keys,
                f"len(keys) * ({' + '.join([*sizes, str(_LISTED_BYTES)])})",
            ]
        if sizes:
            body += [f"room -= {' + '.join(sizes)}", f"if room < 0: {when_full}"]
        return lines + [indent + line for line in (*body, *when_taken)]


@cache
def loop_for(shape: Shape) -> tuple[Callable[..., int], int]:
    """The loop, and how many lists it appends to."""
    source = PairCode()
    source.add(PAIR, shape)
    # Defaults are local variables, which are quicker to reach than globals and built-ins.
    parameters = [*source.columns, *(f"{name}={name}" for name in source.names)]
    mismatch = [f" room -= mismatch({PAIR})", f" {source.release}", " if room < 0: break"]
    lines = [f"for {PAIR} in pairs:", *source.lines("break", "continue"), *mismatch, "return room"]
    text = "\n ".join([f"def take(pairs, mismatch, room, {', '.join(parameters)}):", *lines])
    exec(compile(text, "<mapmill collector>", "exec"), source.names)
    return source.names["take"], len(source.columns)
