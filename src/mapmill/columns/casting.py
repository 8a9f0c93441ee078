"""Convert values to a given Arrow type, refusing any that the type would alter.

Arrow's own casts parse text, drop fields and zones, and turn True into 1. Here a value changes only
its width, unit or precision, and only if it stays equal. The one exception is a declared float
type, which takes the nearest number that it has.
"""

import datetime
from collections.abc import Callable
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mapmill.columns import arrays, objects, values, vectors
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.inference import (
    as_record,
    aware_instants,
    family_of,
    to_arrow,
    without_pandas_nulls,
)
from mapmill.columns.scalars import DECIMALS
from mapmill.spec.errors import BadValue

_types = pa.types
_FAMILIES: dict[str, tuple[Callable[[pa.DataType], bool], ...]] = {
    "bool": (_types.is_boolean,),
    "int": (_types.is_integer,),
    "float": (_types.is_floating,),
    "Decimal": (_types.is_decimal,),
    "str": (_types.is_string, _types.is_large_string, _types.is_string_view),
    "bytes": (
        _types.is_binary,
        _types.is_large_binary,
        _types.is_binary_view,
        _types.is_fixed_size_binary,
    ),
    "date": (_types.is_date,),
    "time": (_types.is_time,),
    "timedelta": (_types.is_duration,),
    "datetime with a zone": (lambda kind: _types.is_timestamp(kind) and kind.tz is not None,),
    "datetime with no zone": (_types.is_timestamp,),
    "list": (_types.is_list, _types.is_large_list, _types.is_fixed_size_list),
}
# Twice this many digits fit in a decimal256, so rescaling such a number there cannot overflow.
_DIGITS = 38
_PLAIN_TYPES = {str: pa.string(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}
_PLAIN_TYPES[datetime.date] = pa.date32()


def family_of_type(kind: pa.DataType) -> str:
    """What Python calls the values of this type. Empty for a struct, a map or a rare type."""
    return next((name for name, tests in _FAMILIES.items() if any(t(kind) for t in tests)), "")


def plainly_fits(item: Any, field: pa.Field) -> bool:
    """A quick test of one value. What does not pass it may still pass `to_field`."""
    kind = field.type
    if type(item) is int and _types.is_integer(kind):
        signed = _types.is_signed_integer(kind)
        return bool(-signed << kind.bit_width - 1 <= item < 1 << kind.bit_width - signed)
    if type(item) is str and not item.isascii():
        return False
    return bool(field.nullable if item is None else _PLAIN_TYPES.get(type(item)) == kind)


def _floats(array: Column, kind: pa.DataType, rounds: bool) -> Column:
    wide = array.cast(arrays.FLOAT)
    if kind == arrays.FLOAT:
        return wide
    narrow = wide.cast(kind, safe=False)
    before, after = (arrays.to_numpy(each.cast(arrays.FLOAT)) for each in (wide, narrow))
    if rounds and (np.isinf(after) != np.isinf(before)).any():
        raise BadValue("it is out of range")
    if not rounds and not np.array_equal(before, after, equal_nan=True):
        raise BadValue("it would be rounded")
    return narrow


def _decimals(texts: Column, kind: pa.DataType) -> Column:
    is_short = np.diff(arrays.offsets_of(texts)).max() <= _DIGITS
    if is_short and kind.scale <= _DIGITS and ord("E") not in arrays.data_of(texts):
        return texts.cast(pa.decimal256(2 * _DIGITS, kind.scale)).cast(kind)
    own = pa.array(list(map(Decimal, texts.to_pylist())))
    if not (cast := own.cast(kind)).cast(own.type).equals(own):
        raise BadValue("it is out of range")
    return cast


def _cast(array: Column, kind: pa.DataType, declared: bool) -> Column:
    """The array holds no nulls."""
    if array.type == kind:
        return array
    given, wanted = family_of_type(array.type), family_of_type(kind)
    # Undeclared, a column of floats or decimals does not change its kind on a day they are whole.
    if given != wanted and not (
        (given == "int" and wanted in ("float", "Decimal"))
        or (declared and given == "float" and wanted in ("int", "Decimal"))
    ):
        raise BadValue(f"it is a value of type {given or array.type}")
    if wanted == "float":
        return _floats(array, kind, rounds=declared and given == "float")
    if (given, wanted) == ("float", "int") and not pc.floor(array).equals(array):
        raise BadValue("it is not a whole number")
    if wanted == "Decimal":
        return _decimals(pc.utf8_upper(array.cast(arrays.STR)), kind)
    return array.cast(kind)


def _scalars(items: list[Any], types: set[type], kind: pa.DataType, declared: bool) -> Column:
    """Each Python type is converted by itself, so that a value's fate is not its neighbours'."""
    if len(types) > 1:
        rows = [[at for at, item in enumerate(items) if type(item) is each] for each in types]
        parts = [
            _scalars([items[at] for at in some], {type(items[some[0]])}, kind, declared)
            for some in rows
        ]
        return arrays.take(pa.concat_arrays(parts), arrays.inverse(np.concatenate(rows)))
    if _types.is_decimal(kind) and types <= {Decimal, int}:
        return _decimals(arrays.from_strings(list(map(str, items))), kind)
    if types == {float}:
        return _cast(values.encode_uniform(items, float), kind, declared)
    if types == {UUID}:
        return _cast(arrays.from_bytes([item.bytes for item in items]), kind, declared)
    return _cast(to_arrow(items), kind, declared)


def _require_family(items: list[Any], *families: str) -> None:
    for item in dict(zip(map(type, items), items, strict=True)).values():
        if family_of(item) not in families or (isinstance(item, tuple) and "tuple" not in families):
            raise BadValue(f"it is a value of type {type(item).__name__}")


def _lengths(rows: list[Any]) -> Numbers:
    return np.fromiter(map(len, rows), np.int64, len(rows))


def _offsets(lengths: Numbers, kind: pa.DataType) -> Column:
    starts = arrays.from_numpy(arrays.starts_from(lengths))
    return starts if _types.is_large_list(kind) else starts.cast(pa.int32())


def _flattened(rows: list[Any]) -> Column | list[Any]:
    if set(map(type, rows)) == {np.ndarray} and len({(row.dtype, row.ndim) for row in rows}) == 1:
        kind = rows[0].dtype
        if rows[0].ndim == 1 and kind.kind in "biuf" and kind.isnative:
            return arrays.from_numpy(np.concatenate(rows))
    return list(chain.from_iterable(rows))


def _lists(rows: list[Any], kind: pa.DataType, declared: bool, mask: Column | None) -> Column:
    if not declared or not all(isinstance(row, list | tuple | np.ndarray) for row in rows):
        _require_family([row for row in rows if not (declared and type(row) is tuple)], "list")
    return _lists_of(_flattened(rows), _lengths(rows), kind, declared, mask)


def _lists_of(
    items: Column | list[Any],
    lengths: Numbers,
    kind: pa.DataType,
    declared: bool,
    mask: Column | None = None,
) -> Column:
    is_fixed = _types.is_fixed_size_list(kind)
    if is_fixed and len(others := lengths[lengths != kind.list_size]):
        raise BadValue(f"its length is {others[0]}")
    inner = to_field(items, kind.value_field, declared)
    if is_fixed:
        return pa.FixedSizeListArray.from_arrays(inner, type=kind, mask=mask)
    make = pa.LargeListArray if _types.is_large_list(kind) else pa.ListArray
    return make.from_arrays(_offsets(lengths, kind), inner, type=kind, mask=mask)


def _maps(rows: list[Any], kind: pa.DataType, declared: bool, mask: Column | None) -> Column:
    # A map whose keys no dict can hold is read as a list of pairs.
    as_pairs = declared or _types.is_nested(kind.key_type)
    _require_family(rows, "record", *["list"] * as_pairs)
    rows = [row if isinstance(row, list) else as_record(row).items() for row in rows]
    entries = list(chain.from_iterable(rows))
    if not all(type(entry) is tuple and len(entry) == 2 for entry in entries):
        raise BadValue("it is neither a dict nor a list of pairs")
    keys = to_field([key for key, _ in entries], kind.key_field, declared)
    items = to_field([item for _, item in entries], kind.item_field, declared)
    offsets = _offsets(_lengths(rows), kind)
    return pa.MapArray.from_arrays(offsets, keys, items, type=kind, mask=mask)


def _structs(rows: list[Any], kind: pa.DataType, declared: bool, mask: Column | None) -> Column:
    _require_family(rows, "record", "tuple")
    names = [field.name for field in kind]
    if declared:
        rows = [
            dict(zip(names, row, strict=True))
            if type(row) is tuple and len(row) == len(names)
            else row
            for row in rows
        ]
    rows = list(map(as_record, rows))
    if unknown := [name for name in dict.fromkeys(chain.from_iterable(rows)) if name not in names]:
        raise BadValue(f"it has the field {unknown[0]!r}")
    # A field that the job has removed must not come back as nulls.
    if not declared and set(map(len, rows)) != {len(names)}:
        raise BadValue("it lacks a field")
    children = [to_field([row.get(field.name) for row in rows], field, declared) for field in kind]
    return pa.StructArray.from_arrays(children, fields=list(kind), mask=mask)


def _from_objects(items: list[Any], kind: pa.DataType, declared: bool) -> Column:
    types = set(map(type, items))
    if (plain := without_pandas_nulls(items, types)) is not items:
        return _from_objects(plain, kind, declared)
    if types <= {type(None)}:
        return _nulls(len(items), kind)
    missing = np.array([item is None for item in items]) if type(None) in types else None
    if _types.is_nested(kind):
        if missing is not None:
            # Parquet refuses a null in a required field even below a null, so a real row stands in.
            is_sized = _types.is_struct(kind) or _types.is_fixed_size_list(kind)
            filler = items[int(missing.argmin())] if is_sized else {} if _types.is_map(kind) else []
            items = [filler if item is None else item for item in items]
        build = _structs if _types.is_struct(kind) else _maps if _types.is_map(kind) else _lists
        return build(items, kind, declared, None if missing is None else arrays.from_numpy(missing))
    if missing is None:
        return _scalars(items, types, kind, declared)
    items = [item for item in items if item is not None]
    present = _scalars(items, types - {type(None)}, kind, declared)
    return present.take(arrays.from_numpy(np.cumsum(~missing) - ~missing, ~missing))


def _has_required_field(kind: pa.DataType) -> bool:
    """Lists and maps that are null have no items, so their fields do not count."""
    is_sized = _types.is_struct(kind) or _types.is_fixed_size_list(kind)
    fields = map(kind.field, range(kind.num_fields if is_sized else 0))
    return any(not field.nullable or _has_required_field(field.type) for field in fields)


def _nulls(count: int, kind: pa.DataType) -> Column:
    """`pa.array` imports pandas, but unlike `pa.nulls` it leaves no nulls in required fields."""
    return pa.array([None] * count, kind) if _has_required_field(kind) else pa.nulls(count, kind)


def _to_type(column: Column | list[Any], kind: pa.DataType, declared: bool) -> Column:
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _to_type(column, kind.storage_type, declared))
    if _types.is_dictionary(kind):
        return _to_type(column, kind.value_type, declared).dictionary_encode().cast(kind)
    if isinstance(column, list):
        return _from_objects(column, kind, declared)
    if column.type == arrays.NONE or not len(column):
        return _nulls(len(column), kind)
    if column.type == DECIMALS and _types.is_decimal(kind):
        return _decimals(column.field(0), kind)
    if not _types.is_struct(column.type):
        return _cast(column, kind, declared)
    if _types.is_timestamp(kind) and (instants := aware_instants(column)) is not None:
        return _cast(instants, kind, declared)
    if vectors.is_vectors(column) and objects.is_list(kind):
        numbers, starts = vectors.flattened(column)
        return _lists_of(arrays.from_numpy(numbers), np.diff(starts), kind, declared)
    if (named := values.dict_fields(column)) and _types.is_struct(kind):  # noqa: SIM102
        if named.keys() == set(kind.names):
            children = [to_field(named[field.name], field, declared) for field in kind]
            return pa.StructArray.from_arrays(children, fields=list(kind))
    if values.is_tuples(column) and _types.is_struct(kind):
        items, names = values.fields(column), [field.name for field in kind]
        if len(items) == len(names) and (declared or names == [f.name for f in column.type]):
            children = [to_field(item, kind[at], declared) for at, item in enumerate(items)]
            return pa.StructArray.from_arrays(children, fields=list(kind))
    return _from_objects(values.decode(column), kind, declared)


def to_field(column: Column | list[Any], field: pa.Field, declared: bool) -> Column:
    """The values in the field's type. Raises BadValue, with the reason, if one does not fit.

    A type that the job has `declared` also takes whole floats as integers, tuples as lists and
    structs, and dicts that lack some fields.
    """
    try:
        array = _to_type(column, field.type, declared)
    except (pa.ArrowException, ArithmeticError, TypeError, ValueError) as error:
        raise BadValue(str(error)) from None
    if array.null_count and not field.nullable:
        raise BadValue(f"{field.name!r} is not nullable")
    return array
