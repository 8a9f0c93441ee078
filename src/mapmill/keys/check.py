"""Which values may be keys."""

from typing import Any

import numpy as np

from mapmill.columns.values import SCALARS
from mapmill.spec.errors import BadValue

MAX_DEPTH = 16


def plain_key(key: Any, depth: int = 0) -> Any:
    """The key in built-in types only: subclasses and numpy scalars count as their plain value."""
    if type(key) in SCALARS:
        return key
    if isinstance(key, tuple):
        if depth == MAX_DEPTH:
            raise BadValue(f"a key may nest tuples {MAX_DEPTH} deep, and no more")
        return tuple(
            [item if type(item) in SCALARS else plain_key(item, depth + 1) for item in key]
        )
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, np.bool_):
        return bool(key)
    if isinstance(key, int | np.integer) and not isinstance(key, np.timedelta64):
        return int(key)
    if isinstance(key, float | np.floating):
        return float(key)
    if isinstance(key, bytes):
        return bytes(key)
    hint = ": use tuple(...)" if isinstance(key, list) else ""
    raise BadValue(
        "a key must be None, bool, int, float, str, bytes or a tuple of these, "
        f"not {type(key).__name__}{hint}"
    )


def same_key(left: Any, right: Any) -> bool:
    """Equality of plain keys: as in a dict, except that all NaNs are one key."""
    if type(left) is tuple and type(right) is tuple:
        return len(left) == len(right) and all(map(same_key, left, right))
    return bool(left == right or (left != left and right != right))
