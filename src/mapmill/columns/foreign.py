"""Between our columns and the Arrow and numpy arrays that batch mappers take and give."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.inference import to_arrow
from mapmill.spec.errors import BadValue

_WIDE_TYPES = (
    (lambda kind: pa.types.is_integer(kind), arrays.INT),
    (lambda kind: pa.types.is_floating(kind), arrays.FLOAT),
    (lambda kind: kind in (pa.string(), pa.string_view(), arrays.STR), arrays.STR),
    (lambda kind: kind in (pa.binary(), pa.binary_view(), arrays.BYTES), arrays.BYTES),
    (lambda kind: kind == arrays.BOOL, arrays.BOOL),
)
_ARROW = (pa.Array, pa.ChunkedArray, pa.RecordBatch, pa.Table)


def length_of(given: Any) -> int | None:
    """How many rows an array, or a tuple of them, has. None for a value for every row."""
    if type(given) is tuple:
        lengths = {length for item in given if (length := length_of(item)) is not None}
        if len(lengths) > 1:
            raise BadValue(f"arrays yielded together must be equally long, not {sorted(lengths)}")
        return next(iter(lengths), None)
    if isinstance(given, (list, range, *_ARROW)) or getattr(given, "ndim", 0) > 0:
        return len(given)
    return None


def _typed(array: Column) -> Column | None:
    if pa.types.is_struct(array.type) and not array.null_count:
        numbered = array.type.names == list(map(str, range(array.type.num_fields or 1)))
        items = [_typed(field) for field in array.flatten()] if numbered else [None]
        return None if any(item is None for item in items) else values.from_items(items)
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    wide = next((wide for fits, wide in _WIDE_TYPES if fits(array.type)), None)
    if wide is None or array.null_count:
        return None
    try:
        column = array.cast(wide)
    except pa.ArrowInvalid:  # A uint64 beyond int64.
        return None
    # Numbers may be a view of a numpy array that the mapper goes on to change.
    return (
        arrays.from_numpy(arrays.to_numpy(column).copy())
        if wide in (arrays.INT, arrays.FLOAT)
        else column
    )


def to_column(given: Any, count: int, plain: Callable[[Any], Any]) -> Column:
    """`plain` checks a key or freezes a value, where rows have to become Python objects."""
    if type(given) is tuple and 0 < len(given) <= values.MAX_TUPLE_ITEMS:
        return values.from_items([to_column(item, count, plain) for item in given])
    if length_of(given) is None:
        return values.constant(
            plain(given.as_py() if isinstance(given, pa.Scalar) else given), count
        )
    if isinstance(given, pa.ChunkedArray):
        given = given.combine_chunks()
    elif hasattr(given, "columns") and not isinstance(given, _ARROW):
        given = pa.table(given)
    elif not isinstance(given, (list, range, *_ARROW)):
        given = np.asanyarray(given)
        if (
            given.ndim == 1
            and not isinstance(given, np.ma.MaskedArray)
            and given.dtype.kind in "biuf"
        ):
            given = arrays.from_numpy(given.astype(given.dtype.newbyteorder("="), copy=False))
        elif given.ndim == 1 and given.dtype.kind not in "mM":
            given = given.tolist()
    if isinstance(given, pa.Array) and (column := _typed(given)) is not None:
        return column
    return values.encode(
        list(map(plain, given.to_pylist() if isinstance(given, _ARROW) else given))
    )


def to_batch(records: list[Any]) -> pa.RecordBatch:
    """Dicts as their columns, and other records as one column."""
    if isinstance(records[0], dict):
        return pa.RecordBatch.from_struct_array(to_arrow(records))
    name = "line" if isinstance(records[0], str) else "value"
    return pa.RecordBatch.from_arrays([to_arrow(values.encode(records))], [name])
