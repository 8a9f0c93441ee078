"""Whether two runs gave the same pairs, in any order and up to the rounding of sums."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

Pair = tuple[Any, Any]
_TOLERANCE = 1e-9


def _outline(value: Any, floats: list[float]) -> Any:
    """The value with its floats taken out. Classes count by name, since each run loads its own."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        floats.append(value)
        return "float"
    if isinstance(value, list | tuple):
        return type(value).__name__, *(_outline(item, floats) for item in value)
    if isinstance(value, dict):
        return "dict", _outline(sorted(value.items(), key=lambda item: repr(item[0])), floats)
    if isinstance(value, set | frozenset):
        return "set", *sorted(repr(item) for item in value)
    if " at 0x" in (text := repr(value)) and not isinstance(value, str | bytes):
        return type(value).__name__, _outline(value.__getstate__(), floats)
    if hasattr(value, "__dataclass_fields__"):
        return _outline([getattr(value, name) for name in value.__dataclass_fields__], floats)
    return text


def _grouped(pairs: Sequence[Pair]) -> dict[Any, list[tuple[list[float], Pair]]]:
    groups = defaultdict(list)
    for pair in pairs:
        floats: list[float] = []
        groups[_outline(pair, floats)].append((floats, pair))
    return groups


def _close(left: list[float], right: list[float]) -> bool:
    return all(
        math.isclose(a, b, rel_tol=_TOLERANCE, abs_tol=1e-12) or (a != a and b != b)
        for a, b in zip(left, right, strict=True)
    )


def differences(left: Sequence[Pair], right: Sequence[Pair]) -> tuple[list[Pair], list[Pair]]:
    """The pairs that only the one has, and those that only the other has."""
    only_left, unmatched = [], _grouped(right)
    for outline, own in _grouped(left).items():
        others = unmatched[outline]
        for floats, pair in own:
            match = next((at for at, each in enumerate(others) if _close(floats, each[0])), None)
            if match is None:
                only_left.append(pair)
            else:
                del others[match]
    return only_left, [pair for others in unmatched.values() for _, pair in others]
