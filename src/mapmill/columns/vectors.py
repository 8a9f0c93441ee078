"""Vectors, which are lists of numbers or one-dimensional numpy arrays, as a column of their bytes.

The column is a struct with one field. Its name says what each row decodes to and the type of the
numbers, such as "list of float32".
"""

from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, objects
from mapmill.columns.arrays import Column, Numbers

# Without uint64, whose numbers may or may not be inferred as int64.
_DTYPES = {
    pa.from_numpy_dtype(dtype): dtype
    for dtype in map(np.dtype, ("i1", "i2", "i4", "i8", "u1", "u2", "u4", "f2", "f4", "f8"))
}
_FORMS = {
    pa.struct([(f"{form} of {dtype.name}", arrays.BYTES)]): (form, dtype)
    for form in ("list", "array")
    for dtype in _DTYPES.values()
}


def is_vectors(column: Column) -> bool:
    return column.type in _FORMS


def _column(form: str, numbers: Numbers, lengths: Numbers) -> Column:
    """The numbers are copied, since a mapper may go on to change its array."""
    offsets = arrays.starts_from(lengths) * numbers.itemsize
    data = arrays.from_offsets(numbers.tobytes(), offsets)
    return pa.StructArray.from_arrays([data], [f"{form} of {numbers.dtype.name}"])


def holds_lists(array: Column) -> bool:
    """Whether `from_lists` takes this array."""
    if not objects.is_list(array.type) or array.type.value_type not in _DTYPES or array.null_count:
        return False
    numbers = array.flatten()
    return bool(len(numbers) and not numbers.null_count)


def from_lists(array: Column) -> Column:
    numbers = objects.numbers_of(array.flatten(), _DTYPES[array.type.value_type])
    return _column("list", numbers, objects.numbers_of(array.value_lengths()))


def holds_matrix(given: Numbers) -> bool:
    """Whether `from_matrix` takes this array."""
    is_plain = type(given) is np.ndarray and given.ndim == 2 and given.size > 0
    return is_plain and given.dtype in _DTYPES.values()


def from_matrix(matrix: Numbers) -> Column:
    return _column("array", matrix, np.full(len(matrix), matrix.shape[1]))


def flattened(column: Column) -> tuple[Numbers, Numbers]:
    """All the numbers, and where each row starts among them and the last one ends."""
    data, dtype = column.field(0), _FORMS[column.type][1]
    offsets = arrays.offsets_of(data)
    return arrays.data_of(data).view(dtype), (offsets - offsets[0]) // dtype.itemsize


def decode(column: Column) -> list[Any]:
    numbers, starts = flattened(column)
    rows = (numbers[start:end] for start, end in pairwise(starts.tolist()))
    is_list = _FORMS[column.type][0] == "list"
    return [row.tolist() if is_list else row.copy() for row in rows]


def as_inferred(column: Column) -> Column:
    """Arrow's lists, of the type that the decoded values would be given."""
    numbers, starts = flattened(column)
    if _FORMS[column.type][0] == "list":
        numbers = numbers.astype(float if numbers.dtype.kind == "f" else np.int64, copy=False)
    offsets = arrays.from_numpy(starts).cast(pa.int32())
    return pa.ListArray.from_arrays(offsets, arrays.from_numpy(numbers))
