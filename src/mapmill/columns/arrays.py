"""Move between Arrow arrays and plain buffers without copying.

`pa.array`, `pa.scalar` and `to_numpy` import pandas wherever it is installed, which costs a worker
more time and memory than a small job does. The engine therefore builds arrays from buffers.
"""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Column: TypeAlias = pa.Array
Numbers: TypeAlias = NDArray[Any]

BOOL, INT, FLOAT, NONE = pa.bool_(), pa.int64(), pa.float64(), pa.null()
STR, BYTES = pa.large_string(), pa.large_binary()
_DTYPES = {INT: "i8", FLOAT: "f8", pa.int32(): "i4", pa.uint64(): "u8", pa.uint8(): "u1"}
_LEADING_BYTES = np.array([2**64 - 2 ** (64 - 8 * count) for count in range(9)], np.uint64)


def from_numpy(numbers: Numbers, valid: Numbers | None = None) -> Column:
    if numbers.dtype == bool:
        return pa.Array.from_buffers(BOOL, len(numbers), [None, _bitmap(numbers)])
    buffers = [
        None if valid is None else _bitmap(valid),
        pa.py_buffer(np.ascontiguousarray(numbers)),
    ]
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), buffers)


def _bitmap(flags: Numbers) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def to_numpy(column: Column) -> Numbers:
    if column.type == BOOL:
        return to_numpy(column.cast(pa.uint8())).view(bool)
    dtype = np.dtype(_DTYPES[column.type])
    if not len(column):
        return np.empty(0, dtype)
    return np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)


def from_offsets(data: Any, offsets: Numbers, type: pa.DataType = BYTES) -> Column:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(type, len(offsets) - 1, buffers)


def offsets_of(column: Column) -> Numbers:
    """Where each string of a column starts in its buffer, and where the last one ends."""
    if not len(column):
        return np.zeros(1, np.int64)
    return np.frombuffer(column.buffers()[1], np.int64, len(column) + 1, column.offset * 8)


def data_of(column: Column) -> Numbers:
    """The bytes of a column's strings, end to end."""
    offsets = offsets_of(column)
    data: Numbers = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    return data[offsets[0] : offsets[-1]]


class Words:
    """Reads eight bytes of every string as a uint64 that sorts as those bytes do."""

    def __init__(self, strings: Column) -> None:
        offsets = offsets_of(strings)
        self._starts = offsets[:-1] - offsets[0]
        padded = np.concatenate([data_of(strings), np.zeros(9, np.uint8)])
        self._windows: Numbers = np.ndarray(len(padded) - 7, ">u8", padded, strides=(1,))

    def at(self, position: int, lengths: Numbers, rows: Numbers | slice = slice(None)) -> Numbers:
        """Bytes beyond `lengths` from that position count as zero."""
        words: Numbers = self._windows[position:][self._starts[rows]].astype(np.uint64)
        words &= _LEADING_BYTES.take(lengths, mode="clip")
        return words


def runs_of(numbers: Numbers) -> Iterator[tuple[int, int, int]]:
    """Each number that occurs, and where it would start and end if they were sorted."""
    counts = np.bincount(numbers)
    starts = starts_from(counts).tolist()
    return ((each, starts[each], starts[each + 1]) for each in np.flatnonzero(counts).tolist())


def starts_from(lengths: Numbers) -> Numbers:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def marks(whole: int, limit: int, rows: int) -> Numbers:
    """Split points at multiples of the limit, or of the mean row size if that is larger."""
    step = max(limit, whole // max(rows, 1))
    return np.arange(step, whole + 1, step)


def spans(sizes: Numbers, limit: int) -> list[tuple[int, int]]:
    """Consecutive ranges of rows whose sizes add up to about the limit."""
    totals = np.cumsum(sizes)
    whole = int(totals[-1]) if len(totals) else 0
    ends = np.searchsorted(totals, marks(whole, limit, len(sizes))).tolist()
    return list(pairwise(dict.fromkeys([0, *ends, len(sizes)])))


def from_bytes(items: Sequence[bytes], type: pa.DataType = BYTES) -> Column:
    lengths = np.fromiter(map(len, items), np.int64, len(items))
    return from_offsets(b"".join(items), starts_from(lengths), type)


def _offsets_without(terminators: Numbers) -> Numbers:
    """The offsets that strings have once their flagged terminator bytes are removed."""
    ends = np.flatnonzero(terminators)
    offsets = np.zeros(len(ends) + 1, np.int64)
    np.subtract(ends, np.arange(len(ends)), out=offsets[1:])
    return offsets


def from_lines(data: bytes) -> Column:
    offsets = _offsets_without(np.frombuffer(data, np.uint8) == ord("\n"))
    return from_offsets(data.replace(b"\n", b""), offsets, STR)


def from_strings(items: Sequence[str]) -> Column:
    """Raises UnicodeEncodeError on a lone surrogate."""
    count, data = len(items), np.frombuffer("\0".join(items).encode() + b"\0", np.uint8)
    if len(data) - np.count_nonzero(data) != count:
        return from_bytes([item.encode() for item in items], STR)
    width, rest = divmod(len(data) - count, count)
    if width and not rest and not data[width :: width + 1].any():
        rows: Numbers = np.ndarray(count, f"V{width}", data, strides=(width + 1,))
        return from_rows(rows.copy(), STR)
    offsets = _offsets_without(flags := data == 0)
    # `join` costs per string and `compress` per byte, so long strings are joined.
    joined = "".join(items).encode() if width > 6 else data.compress(~flags)
    return from_offsets(joined, offsets, STR)


def from_rows(rows: Numbers, type: pa.DataType = BYTES) -> Column:
    """The bytes of each item as a string."""
    return from_offsets(rows.view(np.uint8), np.arange(len(rows) + 1) * rows.itemsize, type)


@cache
def _scalar(value: bytes) -> pa.Scalar:
    return from_bytes([value])[0]


def join(*parts: Column | bytes) -> Column:
    """Concatenate strings row by row; a `bytes` part stands in every row."""
    columns = (_scalar(part) if isinstance(part, bytes) else part.view(BYTES) for part in parts)
    return pc.binary_join_element_wise(*columns, _scalar(b""))


def repeat(value: bytes, count: int) -> Column:
    return pa.repeat(_scalar(value), count)


def take(column: Column, rows: Numbers) -> Column:
    return pc.take(column, from_numpy(rows), boundscheck=False)


def inverse(order: Numbers) -> Numbers:
    """The place that each row has in a permutation."""
    places = np.empty(len(order), np.int64)
    places[order] = np.arange(len(order))
    return places


def stable_order(ranks: Numbers) -> Numbers:
    """A stable argsort of ranks below 2**32. numpy's own is a quick radix sort up to 16 bits."""
    highest = int(ranks.max(initial=0))
    order = np.argsort(ranks.astype(np.uint8 if highest < 256 else np.uint16), kind="stable")
    if highest >> 16:
        high = (ranks >> 16).astype(np.min_scalar_type(highest >> 16))
        order = order[np.argsort(high[order], kind="stable")]
    return order
