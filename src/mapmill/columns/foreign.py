"""Convert what batch mappers yield (numpy, pandas, Polars or Arrow data) to columns.

pandas and Polars are never imported here: if one is not loaded, no value can be of its types.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, objects, values, vectors
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.records import Record
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import escape_surrogates

_WIDE_TYPES = (
    (pa.types.is_integer, arrays.INT),
    (pa.types.is_floating, arrays.FLOAT),
    (lambda kind: kind in (pa.string(), pa.string_view(), arrays.STR), arrays.STR),
    (lambda kind: kind in (pa.binary(), pa.binary_view(), arrays.BYTES), arrays.BYTES),
    (lambda kind: kind == arrays.BOOL, arrays.BOOL),
)
# Marks a field of `types_of` that stands for Python values, which have no Arrow type of their own.
SAMPLED = {b"sampled": b""}
_SAMPLE_TYPES = {str: pa.string(), int: arrays.INT, float: arrays.FLOAT, bool: arrays.BOOL}
_AMBIGUOUS_DICT = (
    "a dict {} could be a table or one value. For a table, make every item a column of the same "
    "length (repeat a single value with [value] * length). For one value, put the dict in a list: "
    "[{{...}}], or [{{...}}] * length beside an array"
)


@dataclass(frozen=True)
class _Table:
    names: list[Any]
    columns: list[Any]
    rows: int

    def __len__(self) -> int:
        return self.rows


@dataclass(frozen=True)
class _Constant:
    """One value for every row."""

    value: Any


class _Matrix(list[Numbers]):
    """The rows of a two-dimensional array of numbers."""

    def __init__(self, whole: Numbers) -> None:
        super().__init__(whole)
        self.whole = whole


def _from_dict(given: dict[Any, Any]) -> _Table | _Constant:
    columns = [recognise(item) for item in given.values()]
    lengths = {length_of(column) for column in columns}
    if lengths <= {None}:
        return _Constant(given)
    if None in lengths:
        raise BadValue(_AMBIGUOUS_DICT.format("of both columns and single values"))
    if len(lengths) > 1:
        raise BadValue(_AMBIGUOUS_DICT.format("of columns that differ in length"))
    return _Table(list(given), columns, lengths.pop() or 0)


def _repeats(index: Any, column: Any) -> bool:
    return bool(column.ndim == 1 and index.equals(sys.modules["pandas"].Index(column)))


def with_index_as_columns(frame: Any) -> Any:
    """A pandas index holds data, as after `groupby`, unless it only numbers the rows."""
    levels = map(frame.index.get_level_values, range(frame.index.nlevels))
    kept = []
    for at, level in enumerate(levels):
        if level.dtype.kind not in "iu" if level.name is None else level.name not in frame:
            kept.append(at)
        elif level.name is not None and not _repeats(level, frame[level.name]):
            raise BadValue(
                f"the index and a column are both named {level.name!r}, but differ "
                "(rename one, or drop the index with reset_index(drop=True))"
            )
    return frame.reset_index(kept) if kept else frame


def _from_pandas(given: Any, pandas: Any) -> Any:
    """Whatever pandas counts as missing is None."""
    if isinstance(given, pandas.DataFrame):
        given = with_index_as_columns(given)
        columns = [_from_pandas(column, pandas) for _, column in given.items()]
        return _Table(list(map(str, given.columns)), columns, len(given))
    if isinstance(given, pandas.MultiIndex):
        return tuple(recognise(given.get_level_values(at)) for at in range(given.nlevels))
    kind = given.dtype
    kind = kind.categories.dtype if isinstance(kind, pandas.CategoricalDtype) else kind
    typed = kind.kind in "biufmM" or isinstance(kind, pandas.StringDtype | pandas.ArrowDtype)
    if typed and not isinstance(kind, pandas.SparseDtype):
        return recognise(pa.array(given, from_pandas=True))
    # Arrow would give the objects of a column one type, and periods as bare numbers.
    rows = zip(given.tolist(), pandas.isna(given).tolist(), strict=True)
    return [None if missing else item for item, missing in rows]


def _from_numpy(given: Any) -> Any:
    if given.ndim > 1:
        return _Matrix(given) if vectors.holds_matrix(given) else list(given)
    if isinstance(given, np.ma.MaskedArray):
        if given.dtype.kind not in "mM":
            return given.tolist()
        rows = zip(given.data, np.ma.getmaskarray(given), strict=True)
        return [None if masked else item for item, masked in rows]
    if given.dtype.kind in "biuf":
        return arrays.from_numpy(given.astype(given.dtype.newbyteorder("="), copy=False))
    return list(given) if given.dtype.kind in "mM" else given.tolist()


def _from_polars(given: Any, polars: Any) -> Any:
    if isinstance(given, polars.DataFrame):
        return _Table(given.columns, list(map(recognise, given.get_columns())), len(given))
    # Arrow has no such types, and would be given the addresses of objects.
    if str(given.dtype) in ("Object", "Int128", "UInt128"):
        return given.to_list()
    return recognise(pa.chunked_array(given))


def recognise(given: Any) -> Any:
    """What was yielded, as an Arrow array, a list, a table, a single value or a tuple of these."""
    if isinstance(given, pa.Array | list):
        return given
    if type(given) in values.SCALARS:
        return _Constant(given)
    if isinstance(given, tuple):
        items = tuple(recognise(item) for item in given)
        if type(given) is tuple:
            return items
        if length_of(items) is not None:
            raise BadValue(
                f"a {type(given).__name__} of arrays could be many rows or one value. For rows, "
                "yield a plain tuple or a dict of the arrays. For one value, put it in a list"
            )
    if isinstance(given, dict):
        return _from_dict(given)
    if isinstance(given, range):
        return list(given)
    if isinstance(given, pa.ChunkedArray):
        return given.chunk(0) if given.num_chunks == 1 else given.combine_chunks()
    if isinstance(given, pa.RecordBatch | pa.Table):
        return _Table(given.schema.names, list(map(recognise, given.columns)), len(given))
    if isinstance(given, pa.Scalar):
        return _Constant(objects.to_objects(pa.repeat(given, 1), tuples=True)[0])
    return _from_library(given)


def _from_library(given: Any) -> Any:
    if isinstance(given, np.ndarray) and given.ndim:
        return _from_numpy(given)
    if pandas := sys.modules.get("pandas"):
        columns = pandas.Series, pandas.Index, pandas.api.extensions.ExtensionArray
        if isinstance(given, (pandas.DataFrame, *columns)):
            return _from_pandas(given, pandas)
        if given is pandas.NA or given is pandas.NaT:
            return _Constant(None)
    polars = sys.modules.get("polars")
    if polars and isinstance(given, polars.DataFrame | polars.Series):
        return _from_polars(given, polars)
    if hasattr(given, "__arrow_c_stream__"):
        return recognise(pa.chunked_array(given))
    if hasattr(given, "__arrow_c_array__"):
        return pa.Array._import_from_c_capsule(*given.__arrow_c_array__())
    if getattr(given, "ndim", 0) > 0:
        return _from_numpy(np.asanyarray(given))
    return _Constant(None if isinstance(given, np.ndarray) and np.ma.is_masked(given) else given)


def length_of(given: Any) -> int | None:
    """How many rows there are in what `recognise` gave. None for a single value."""
    if type(given) is tuple:
        lengths = {length for item in given if (length := length_of(item)) is not None}
        if len(lengths) > 1:
            raise BadValue(f"arrays yielded together must be equally long, not {sorted(lengths)}")
        return next(iter(lengths), None)
    return None if isinstance(given, _Constant) else len(given)


def _field_of(name: str, given: Any) -> pa.Field:
    if isinstance(given, pa.Array):
        return pa.field(name, given.type)
    if isinstance(given, _Matrix):
        whole = given.whole
        return pa.field(name, pa.list_(pa.from_numpy_dtype(whole.dtype), whole.shape[1]))
    if isinstance(given, _Table):
        names = (escape_surrogates(str(each)) for each in given.names)
        return pa.field(name, pa.struct(map(_field_of, names, given.columns)))
    if type(given) is tuple:
        return pa.field(name, pa.struct(map(_field_of, map(str, range(len(given))), given)))
    sample = given.value if isinstance(given, _Constant) else given[0]
    return pa.field(name, _SAMPLE_TYPES.get(type(sample), arrays.NONE), metadata=SAMPLED)


def types_of(keys: Any, items: Any) -> pa.Schema:
    """The types in two results of `recognise`, as "key" and "value". A lone None has no field."""
    return pa.schema(
        _field_of(name, given)
        for name, given in (("key", keys), ("value", items))
        if not (isinstance(given, _Constant) and given.value is None)
    )


def _typed(array: Column) -> Column | None:
    if objects.is_numbered(array.type) and not array.null_count:
        items = [_typed(field) for field in array.flatten()]
        return None if any(item is None for item in items) else values.from_items(items)
    array = objects.without_dictionary(array)
    wide = next((wide for fits, wide in _WIDE_TYPES if fits(array.type)), None)
    if wide is None or array.null_count:
        return None
    try:
        column = array.cast(wide)
    except pa.ArrowInvalid:  # A uint64 beyond int64.
        return None
    # Numbers may be a view of a numpy array that the mapper goes on to change.
    is_numeric = wide in (arrays.INT, arrays.FLOAT)
    return arrays.from_numpy(arrays.to_numpy(column).copy()) if is_numeric else column


def _rows(given: Any, count: int) -> list[Any]:
    if isinstance(given, _Constant):
        return [given.value] * count
    if isinstance(given, _Table):
        return objects.dicts_of(given.names, [_rows(each, count) for each in given.columns], count)
    if isinstance(given, tuple):
        return list(zip(*(_rows(item, count) for item in given), strict=True)) or [()] * count
    return given if isinstance(given, list) else objects.to_objects(given, tuples=True)


def _may_be_nested(kind: pa.DataType) -> bool:
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType))


def _is_vectors(given: Any) -> bool:
    is_array = isinstance(given, pa.Array)
    return vectors.holds_lists(given) if is_array else isinstance(given, _Matrix)


def _is_scalars(given: Any) -> bool:
    if isinstance(given, list):
        return set(map(type, given)) <= values.SCALARS
    return isinstance(given, pa.Array) and not _may_be_nested(given.type)


def _is_flat(table: _Table) -> bool:
    """Whether its rows can stay in columns, as `records` describes."""
    are_flat = all(_is_vectors(column) or _is_scalars(column) for column in table.columns)
    record = Record.of(dict.fromkeys(table.names))
    return are_flat and record is not None and len(record.names) == len(table.names)


def to_column(given: Any, count: int, plain: Callable[[Any], Any]) -> Column:
    """Encode the result of `recognise`. `plain` checks each key, or snapshots each value."""
    if type(given) is tuple and 0 < len(given) <= values.MAX_TUPLE_ITEMS:
        return values.from_items([to_column(item, count, plain) for item in given])
    if isinstance(given, _Constant):
        return values.constant(plain(given.value), count)
    if isinstance(given, _Table) and plain is values.snapshot and _is_flat(given):
        columns = [to_column(column, count, plain) for column in given.columns]
        return values.from_records(dict, tuple(given.names), columns)
    if plain is values.snapshot and _is_vectors(given):
        is_matrix = isinstance(given, _Matrix)
        return vectors.from_matrix(given.whole) if is_matrix else vectors.from_lists(given)
    if isinstance(given, pa.Array) and (column := _typed(given)) is not None:
        return column
    return values.encode([plain(row) for row in _rows(given, count)])
