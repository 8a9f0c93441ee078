"""Sizes and forms of rows that do not depend on the batch in which they were encoded.

Among other neighbours, the same value may be typed, one of a mixture, or a pickle. `--part-size`
uses these instead, so that a part ends at the same pair however the work was divided.
"""

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers


def _snapshots(column: Column) -> list[object]:
    """The rows as they were when they were yielded, before any batch was encoded."""
    return [values.snapshot(row, as_records=True) for row in values.decode(column)]


def row_bytes(column: Column) -> Numbers:
    """About how much memory each row would take among rows of its own kind."""
    sizes = values.row_bytes(column)
    if values.is_mixed(column):
        for rows, member in values.unmix(column):
            sizes[rows] = row_bytes(member)
    elif column.type == values.PICKLES:
        items = _snapshots(column)
        for numbers in values.rows_by_kind(items) if items else ():
            alike = values.encode([items[row] for row in numbers])
            if alike.type != values.PICKLES:
                sizes[numbers] = row_bytes(alike)
    elif _varies(column):
        for field in values.fields(column):
            sizes += row_bytes(field) - values.row_bytes(field)
    return sizes


def _varies(column: Column) -> bool:
    """Whether its rows might have had another form."""
    if column.type == values.PICKLES or values.is_mixed(column):
        return True
    return pa.types.is_struct(column.type) and any(map(_varies, values.fields(column)))


def form(column: Column) -> Column:
    """A slice as its rows would be by themselves: with no unused types, and no spare bytes."""
    if _varies(column):
        return values.encode(_snapshots(column))
    return arrays.take(column, np.arange(len(column)))
