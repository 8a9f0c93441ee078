"""Infer Arrow types for Python values, refusing any mixture that Arrow would quietly alter."""

import dataclasses
import datetime
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values, vectors
from mapmill.columns.arrays import Column
from mapmill.columns.nanoseconds import extra_ns, total_ns
from mapmill.columns.objects import Map
from mapmill.columns.scalars import ENCODERS
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import SURROGATE

_MAX_SPARSE_COLUMNS = 1000
_MAX_COLUMNS = 20_000
_NARROW = {arrays.STR: pa.string(), arrays.BYTES: pa.binary()}
PANDAS_NULLS = ("NaTType", "NAType")
# Polars, DuckDB and Spark read up to 38 digits. Spark gives Python's decimals 18 places;
# the other scales hold quotients, which Python rounds to 28 digits.
_DECIMAL_DIGITS, _DECIMAL_SCALES = 38, (18, 28, 36)
_MIXED_SIGNS = (
    "no integer column can hold both negative numbers and those of 2**63 or more "
    "(yield them as strings)"
)


def fields_of(instance: Any) -> dict[str, Any]:
    return {field.name: getattr(instance, field.name) for field in dataclasses.fields(instance)}


def require_few_names(names: int, widest_row: int) -> None:
    """Dicts keyed by data would give a column for each key, and take memory in every row."""
    if names > max(_MAX_SPARSE_COLUMNS, 4 * widest_row):
        raise BadValue(
            f"dicts with {names:,} different keys would need as many columns "
            "(yield a list of their items)"
        )


def transpose(rows: Sequence[Any]) -> dict[str, list[Any]]:
    names = dict.fromkeys(chain.from_iterable(filter(None, rows)))
    require_few_names(len(names), max(map(len, filter(None, rows)), default=0))
    for name in names:
        if not isinstance(name, str) or SURROGATE.search(name):
            raise BadValue(f"a column's name must be valid text, not {name!r}")
    return {name: [row.get(name) if row else None for row in rows] for name in names}


def family_of(item: Any) -> str:
    """Arrow would quietly turn some of these into others: True into 1.0, a str into bytes."""
    if isinstance(item, dict | tuple) or dataclasses.is_dataclass(item):
        return "record"
    if isinstance(item, list | np.ndarray):
        return "list"
    if isinstance(item, bool | np.bool_):
        return "bool"
    if isinstance(item, int | float | np.number):
        return "number"
    if isinstance(item, datetime.datetime):
        return "datetime with a zone" if item.tzinfo else "datetime"
    if isinstance(item, datetime.timedelta):
        return "timedelta"
    if isinstance(item, datetime.time):
        return "time"
    return "str" if isinstance(item, str) else type(item).__name__


def as_record(item: Any) -> Any:
    if isinstance(item, tuple):
        return dict(zip(getattr(item, "_fields", map(str, range(len(item)))), item, strict=True))
    return item if item is None or isinstance(item, dict) else fields_of(item)


def _is_map(items: list[Any], kind: pa.DataType | None) -> bool:
    return Map in set(map(type, items)) if kind is None else bool(pa.types.is_map(kind))


def _nested(items: list[Any], family: str, kind: pa.DataType | None, alike: bool) -> Column:
    missing = arrays.from_numpy(np.array([item is None for item in items], bool))
    if family == "list" or _is_map(items, kind):
        rows = items if family == "list" else [as_record(item) for item in items]
        lists: list[Any] = [() if row is None else row for row in rows]
        starts = arrays.starts_from(np.array(list(map(len, lists)), np.int64))
        offsets, flat = arrays.from_numpy(starts).cast(pa.int32()), [*chain.from_iterable(lists)]
        if family == "list":
            inner = _from_objects(flat, kind and kind.value_type, alike)
            return pa.ListArray.from_arrays(offsets, inner, mask=missing)
        if None in flat:
            raise BadValue("a map's key cannot be None")
        keys = _from_objects(flat, kind.key_type if kind else None if flat else pa.string(), alike)
        flat = [item for row in lists if row for item in row.values()]
        inner = _from_objects(flat, kind and kind.item_type, alike)
        return pa.MapArray.from_arrays(offsets, keys, inner, mask=missing)
    fields = transpose([as_record(item) for item in items])
    kinds = dict.fromkeys(fields) if kind is None else {field.name: field.type for field in kind}
    if not kinds:
        present = arrays.from_numpy(~arrays.to_numpy(missing)).buffers()[1]
        return pa.Array.from_buffers(pa.struct([]), len(items), [present], children=[])
    children = [
        to_arrow(fields.get(name, [None] * len(items)), kinds[name], name, alike) for name in kinds
    ]
    return pa.StructArray.from_arrays(children, names=list(kinds), mask=missing)


def _integers(items: list[int], alike: bool) -> Column:
    least, most = min(items), max(items)
    if least < -(2**63) or most >= 2**64:
        raise BadValue("an integer has more than 64 bits")
    if most >= 2**63 and least < (2**63 if alike else 0):
        raise BadValue(_MIXED_SIGNS)
    return arrays.from_numpy(np.array(items, np.int64 if most < 2**63 else np.uint64))


def _times(items: list[Any], family: str) -> Column:
    """By itself, Arrow drops nanoseconds and a time's zone, and takes the first zone it sees."""
    extras = [extra_ns(item) for item in items]
    unit = "ns" if any(extras) else "us"
    if family == "timedelta":
        kind, ticks = pa.duration(unit), list(map(total_ns, items))
    elif family == "time":
        if any(item.tzinfo for item in items):
            raise BadValue("a time of day cannot have a zone")
        seconds = (((item.hour * 60 + item.minute) * 60 + item.second, item) for item in items)
        kind = pa.time64(unit)
        ticks = [
            whole * 10**9 + item.microsecond * 1000 + extra_ns(item) for whole, item in seconds
        ]
    else:
        zone = None if family == "datetime" else datetime.UTC
        kind, epoch = pa.timestamp(unit, zone and "UTC"), datetime.datetime(1970, 1, 1, tzinfo=zone)
        spans = (datetime.datetime.__sub__(item, epoch) for item in items)
        ticks = [total_ns(span) + extra for span, extra in zip(spans, extras, strict=True)]
    try:
        numbers = np.array(ticks if unit == "ns" else [tick // 1000 for tick in ticks], np.int64)
    except OverflowError:
        raise BadValue(
            "a column with nanoseconds reaches only 292 years from 1970 or from zero"
            if unit == "ns"
            else "a duration has more than 64 bits of microseconds"
        ) from None
    return arrays.from_numpy(numbers).view(kind)


def _scalars(items: list[Any], family: str, types: set[type], alike: bool) -> Column:
    """The items hold no None. `pa.array` imports pandas, so it is left to the rarer types."""
    if types == {int}:
        return _integers(items, alike)
    if types == {int, float}:
        if any(type(item) is int and abs(item) > 2**53 for item in items):
            raise BadValue("a column of floats cannot hold an integer beyond 2**53 exactly")
        return arrays.from_numpy(np.array(items, float))
    if family == "str":
        return arrays.from_strings(items).cast(pa.string())
    if types in ({float}, {bool}, {bytes}):
        column = values.encode_uniform(items, type(items[0]))
        return column.cast(_NARROW.get(column.type, column.type))
    if family.startswith("datetime") or family in ("time", "timedelta"):
        return _times(items, family)
    if family == "date":
        return ENCODERS[datetime.date](items)
    return pa.array(items)


def without_pandas_nulls(items: list[Any], types: Iterable[type]) -> list[Any]:
    """With None for NaT and NA. The same list if none of the items' `types` is theirs."""
    missing = {each for each in types if each.__name__ in PANDAS_NULLS}
    return [None if type(item) in missing else item for item in items] if missing else items


def _from_objects(items: list[Any], kind: pa.DataType | None, alike: bool) -> Column:
    samples = dict(zip(map(type, items), items, strict=True))
    if (plain := without_pandas_nulls(items, samples)) is not items:
        return _from_objects(plain, kind, alike)
    has_nulls = samples.pop(type(None), False) is None
    if not samples:
        return pa.nulls(len(items), kind)
    present = [item for item in items if item is not None] if has_nulls else items
    zoned = any(issubclass(each, datetime.datetime) for each in samples)
    family, *others = sorted(set(map(family_of, present if zoned else samples.values())))
    if others:
        raise BadValue(f"one column cannot hold both {family} and {others[0]}")
    if alike and (len(samples) > 1 or (tuple in samples and len(set(map(len, present))) > 1)):
        raise BadValue("the values differ in type")
    if family in ("record", "list"):
        return _nested(items, family, kind, alike)
    array = _scalars(present, family, set(samples), alike)
    if has_nulls:
        valid = np.array([item is not None for item in items])
        array = array.take(arrays.from_numpy(np.cumsum(valid) - valid, valid))
    return _cast(array, kind)


def _cast(array: Column, kind: pa.DataType | None) -> Column:
    try:
        return array if kind is None else array.cast(kind)
    except pa.ArrowInvalid:
        if kind == pa.uint64():
            raise BadValue(_MIXED_SIGNS) from None
        raise


def aware_instants(column: Column) -> Column | None:
    """A mixture of aware datetimes, such as a named zone gives, converted member by member."""
    if not values.is_mixed(column):
        return None
    rows, members = zip(*values.unmix(column), strict=True) if len(column) else ((), ())
    if any(getattr(member.type, "tz", None) for member in members):
        with suppress(BadValue):
            parts = list(map(to_arrow, members))
            if all(
                part.type == pa.timestamp("us", "UTC") and not part.null_count for part in parts
            ):
                return values.interleave(parts, rows)
    return None


def to_arrow(
    column: Column | list[Any], kind: pa.DataType | None = None, name: str = "", alike: bool = False
) -> Column:
    """In the given type, or else its own. Tuples are structs with the fields "0", "1", ...

    With `alike`, no value may change its type to suit the others, as an integer beside floats does.
    """
    try:
        if isinstance(column, list):
            return _from_objects(column, kind, alike)
        if column.type == arrays.NONE:
            return pa.nulls(len(column), kind)
        if kind is None and values.is_tuples(column):
            fields = [to_arrow(field, alike=alike) for field in values.fields(column)]
            return values.from_items(fields)
        if kind is None and vectors.is_vectors(column):
            return vectors.as_inferred(column)
        if (instants := aware_instants(column)) is not None:
            return _cast(instants, kind)
        if pa.types.is_struct(column.type):
            return _from_objects(values.decode(column), kind, alike)
        if pa.types.is_timestamp(column.type) and column.type.tz:
            column = column.view(pa.timestamp(column.type.unit, "UTC"))  # As `_times` gives it.
        return _cast(column, _NARROW.get(column.type) if kind is None else kind)
    except (BadValue, pa.ArrowException, OverflowError, TypeError, UnicodeError) as error:
        raise BadValue(f"in {name!r}, {error}" if name else str(error)) from None


def common_type(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """The type that holds the values of all these, as `to_arrow` would have made it of them all."""
    types = pa.types
    kinds = [kind for kind in dict.fromkeys(kinds) if not types.is_null(kind)]
    if len(kinds) <= 1:
        return kinds[0] if kinds else arrays.NONE
    if all(map(types.is_struct, kinds)):
        fields: dict[str, list[pa.DataType]] = {}
        for field in chain.from_iterable(kinds):
            fields.setdefault(field.name, []).append(field.type)
        require_few_names(len(fields), widest_row=_MAX_COLUMNS // 4)
        return pa.struct([(name, common_type(found)) for name, found in fields.items()])
    if all(map(types.is_list, kinds)):
        return pa.list_(common_type([kind.value_type for kind in kinds]))
    if all(types.is_map(kind) or types.is_struct(kind) for kind in kinds):
        entries = [
            (pa.string(), field.type) for kind in filter(types.is_struct, kinds) for field in kind
        ]
        entries += [(kind.key_type, kind.item_type) for kind in filter(types.is_map, kinds)]
        # Maps that are all empty have string keys only as a default.
        keys = [key for key, item in entries if (key, item) != (pa.string(), arrays.NONE)]
        return pa.map_(common_type(keys or [pa.string()]), common_type([i for _, i in entries]))
    if pa.uint64() in kinds and all(map(types.is_integer, kinds)):
        return pa.uint64()
    return _widest(kinds)


def _widest(kinds: Sequence[pa.DataType]) -> pa.DataType:
    """Unify the types, but refuse those that one task would refuse in one column."""
    types = pa.types
    for belongs in (types.is_string, types.is_decimal, types.is_nested):
        if len(sides := {belongs(kind): kind for kind in kinds}) > 1:
            raise BadValue(f"one column cannot hold both {sides[True]} and {sides[False]}")
    try:
        schemas = [pa.schema([("value", kind)]) for kind in kinds]
        return pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException as error:
        raise BadValue(f"a column's values differ in type: {error}") from None


def _stable_decimal(kind: pa.DataType) -> pa.DataType:
    most = _DECIMAL_DIGITS - (kind.precision - kind.scale)
    scales = (scale for scale in (*_DECIMAL_SCALES, kind.scale) if kind.scale <= scale <= most)
    return next((pa.decimal128(_DECIMAL_DIGITS, scale) for scale in scales), kind)


def storable(kind: pa.DataType, keeps_structs: bool = False) -> pa.DataType:
    """The type in which Parquet stores an inferred one.

    Decimals get one of a few types, so that the outputs of different runs can be read together.
    Parquet has no struct without fields, so dicts that are always empty become maps.
    """
    inner = partial(storable, keeps_structs=keeps_structs)
    if pa.types.is_struct(kind):
        fields = [(field.name, inner(field.type)) for field in kind]
        return pa.struct(fields) if fields or keeps_structs else pa.map_(pa.string(), pa.string())
    if pa.types.is_map(kind):
        return pa.map_(inner(kind.key_type), inner(kind.item_type))
    if pa.types.is_decimal(kind):
        return _stable_decimal(kind)
    return pa.list_(inner(kind.value_type)) if pa.types.is_list(kind) else kind
