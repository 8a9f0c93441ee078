"""Checks a pandas column of Python objects, whose values Arrow would quietly make alike."""

from datetime import datetime, time, timedelta
from itertools import chain
from typing import Any

import numpy as np

from mapmill.columns.inference import PANDAS_NULLS, family_of, transpose
from mapmill.columns.nanoseconds import extra_ns
from mapmill.spec.errors import BadValue

_SEQUENCES = (list, tuple, set, np.ndarray)
_MISSING = ("NoneType", *PANDAS_NULLS)


def _require_exact_times(items: list[Any]) -> None:
    if any(map(extra_ns, items)):
        raise BadValue("objects would lose their nanoseconds")
    if isinstance(items[0], timedelta):
        return
    zones = {id(item.tzinfo): item.tzinfo for item in items}
    first, *others = sorted({str(zone or "no zone") for zone in zones.values()})
    if others:
        raise BadValue(f"one column cannot hold times in both {first} and {others[0]}")
    if isinstance(items[0], time) and items[0].tzinfo:
        raise BadValue("a time of day would lose its zone")


def _require_alike(items: list[Any]) -> None:
    types = set(map(type, items))
    missing = {kind for kind in types if kind.__name__ in _MISSING}
    if len(types - missing) <= 1 and types - missing <= {str, bytes, int, float, bool}:
        return
    if len(types) > 1 or missing:
        nan = float | np.floating
        items = [
            item
            for item in items
            if type(item) not in missing and not (isinstance(item, nan) and item != item)
        ]
    samples = dict(zip(map(type, items), items, strict=True)).values()
    names = {"list" if isinstance(each, _SEQUENCES) else family_of(each) for each in samples}
    family, *others = sorted({name.removesuffix(" with a zone") for name in names}) or [""]
    if others:
        raise BadValue(f"one column cannot hold both {family} and {others[0]}")
    if family == "list":
        # An array of numbers has one type already.
        rows = (row for row in items if type(row) is not np.ndarray or row.dtype.hasobject)
        _require_alike(list(chain.from_iterable(rows)))
    elif family and isinstance(items[0], datetime | time | timedelta):
        _require_exact_times(items)
    elif family and all(isinstance(each, dict) for each in samples):
        for field in transpose(items).values():
            _require_alike(field)


def require_unaltered(column: Any) -> None:
    """Raise BadValue where Arrow would change a value, as it cuts a datetime beside a date.

    Integers beside floats may become floats, and a dict may gain its neighbours' names as None.
    """
    if column.dtype == object:
        _require_alike(column.tolist())
