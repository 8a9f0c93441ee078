"""Split lines of bytes into keys and values at a tab, as Hadoop Streaming does."""

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.pairs import Pairs

_TAB, _LINE_FEED = 9, 10


def _spans(data: Numbers, starts: Numbers, ends: Numbers) -> Column:
    """The bytes of these ranges, which must ascend and not overlap."""
    offsets = np.empty(2 * len(starts) + 1, np.int64)
    offsets[0], offsets[1::2], offsets[2::2] = 0, starts, ends
    return arrays.take(arrays.from_offsets(data, offsets), np.arange(1, len(offsets) - 1, 2))


def _key_ends(data: Numbers, starts: Numbers, ends: Numbers, fields: int) -> Numbers:
    """Each line's n-th tab, or its end if it has fewer."""
    tabs = np.flatnonzero(data == _TAB)
    if fields == 1 and len(tabs) == len(ends) and ((starts <= tabs) & (tabs < ends)).all():
        return tabs
    wanted = np.minimum(np.searchsorted(tabs, starts) + fields - 1, len(tabs))
    return np.minimum(np.append(tabs, len(data))[wanted], ends)  # type: ignore[no-any-return]


def split_lines(lines: bytes | memoryview, key_fields: int) -> Pairs:
    """Each line ends with LF. One that has only a key has the value None."""
    data = np.frombuffer(lines, np.uint8)
    ends = np.flatnonzero(data == _LINE_FEED)
    starts = np.concatenate([[0], ends[:-1] + 1])
    middles = _key_ends(data, starts, ends, key_fields)
    rows = [np.flatnonzero(middles < ends), np.flatnonzero(middles == ends)]
    kinds = [_spans(data, middles[rows[0]] + 1, ends[rows[0]]), pa.nulls(len(rows[1]))]
    items = values.interleave(kinds, rows) if all(map(len, rows)) else max(kinds, key=len)
    return Pairs(_spans(data, starts, middles), items)


def leading_fields(keys: Column, fields: int) -> Column:
    offsets = arrays.offsets_of(keys)
    data, offsets = arrays.data_of(keys), offsets - offsets[0]
    return _spans(data, offsets[:-1], _key_ends(data, offsets[:-1], offsets[1:], fields))
