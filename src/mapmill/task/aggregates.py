"""The built-in reducers, vectorized for columns of numbers and for sums of tuples.

Where the answer could differ from plain Python's, they return None and the Python form runs.
"""

from operator import truediv

import numpy as np

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.job.builtins import Builtin


def partials(builtin: Builtin, column: Column) -> Column:
    if builtin.name == "count":
        return values.constant(1, len(column))
    if builtin.name == "mean":
        return values.from_items([column, values.constant(1, len(column))])
    return column


def _sums(column: Column, codes: Numbers, count: int) -> Column | None:
    if column.type not in (arrays.INT, arrays.FLOAT, arrays.BOOL):
        return None
    numbers = arrays.to_numpy(column)
    if column.type != arrays.FLOAT:
        numbers = numbers.astype(np.int64, copy=False)
        if max(int(numbers.max()), -int(numbers.min())) * len(numbers) >= 2**63:
            return None
    totals = np.zeros(count, numbers.dtype)
    with np.errstate(all="ignore"):
        np.add.at(totals, codes, numbers)
    return arrays.from_numpy(totals)


def _item_sums(column: Column, codes: Numbers, count: int) -> Column | None:
    if not values.is_tuples(column):
        return _sums(column, codes, count)
    totals = [_item_sums(field, codes, count) for field in values.fields(column)]
    return None if any(total is None for total in totals) else values.from_items(totals)


def _extremes(pick: np.ufunc, column: Column, codes: Numbers, count: int) -> Column | None:
    if column.type not in (arrays.INT, arrays.FLOAT):
        return None
    numbers = arrays.to_numpy(column)
    # With a NaN or a -0.0, Python's answer depends on which value came first.
    if column.type == arrays.FLOAT and (
        np.isnan(numbers).any() or np.signbit(numbers[numbers == 0]).any()
    ):
        return None
    best = np.empty(count, numbers.dtype)
    best[codes] = numbers
    pick.at(best, codes, numbers)
    return arrays.from_numpy(best)


def combine(builtin: Builtin, column: Column, codes: Numbers, count: int) -> Column | None:
    """One partial result for each of `count` keys, from partial results and their keys' numbers."""
    if builtin.name in ("sum", "count"):
        return _item_sums(column, codes, count)
    if builtin.name in ("min", "max"):
        return _extremes(np.minimum if builtin.name == "min" else np.maximum, column, codes, count)
    if builtin.name == "mean" and values.is_tuples(column):
        totals, counts = (_sums(field, codes, count) for field in values.fields(column))
        return None if totals is None else values.from_items([totals, counts])
    return None


def finish(builtin: Builtin, column: Column, codes: Numbers, count: int) -> Column | None:
    combined = combine(builtin, column, codes, count)
    if combined is None or builtin.name != "mean":
        return combined
    return values.encode_uniform(
        list(map(truediv, *map(values.decode, values.fields(combined)))), float
    )
