"""The built-in reducers in plain Python. `task.aggregates` has faster forms for numbers."""

import builtins
import heapq
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import Any

from mapmill.spec.errors import BadValue, UsageError
from mapmill.spec.failure import shorten, show

Fold = Callable[[Iterable[Any]], Iterable[Any]]
_TUPLES_AT_ONCE = 1024


class Builtin:
    """A reducer that gives the values of `reduce` under the key, and can combine by itself.

    On the map side, values are first made into partial results: `count` makes each a 1, `mean` a
    (value, 1), and the others take them as they are. `combine` shortens a list of partial results
    and `finish` gives the answer from one.
    """

    # The user's function that ranks values, for `top`.
    key: Callable[[Any], Any] | None = None

    def __init__(
        self, name: str, reduce: Fold, combine: Fold | None = None, finish: Fold | None = None
    ) -> None:
        self.name, self.reduce = name, reduce
        self.combine, self.finish = combine or reduce, finish or reduce

    def __call__(self, key: Any, values: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        for value in self.reduce(values):
            yield key, value

    def is_like(self, other: "Builtin") -> bool:
        return self.name == other.name and self.key is other.key

    def __repr__(self) -> str:
        return f"mr.{self.name}"


def _total(values: Iterable[Any]) -> Any:
    rest = iter(values)
    first = next(rest, 0)
    if not isinstance(first, tuple):
        return builtins.sum(rest, 0 + first)
    rows = [first]
    while True:
        rows += islice(rest, _TUPLES_AT_ONCE)
        for row in rows:
            if not isinstance(row, tuple) or len(row) != len(first):
                raise BadValue(
                    f"cannot add {shorten(show(row), 80)} to a tuple of {len(first)}: "
                    "yield tuples of one length for a key"
                )
        totals = tuple([_total(items) for items in zip(*rows, strict=True)])
        if len(rows) <= _TUPLES_AT_ONCE:
            return totals
        rows = [totals]


def _sum(values: Iterable[Any]) -> list[Any]:
    return [_total(values)]


def _count(values: Iterable[Any]) -> list[int]:
    return [builtins.sum(1 for _ in values)]


def _extreme(pick: Callable[..., Any], values: Iterable[Any]) -> list[Any]:
    return [pick(values)]


def _combine_extreme(pick: Callable[..., Any], values: Iterable[Any]) -> list[Any]:
    """A NaN wins only if it is the very first value, so keep the best of what follows it too."""
    values = list(values)
    best = pick(values)
    rest = [value for value in values if value == value] if best != best else []
    return [best, pick(rest)] if rest else [best]


def _combine_mean(partials: Iterable[Any]) -> list[Any]:
    total = count = 0
    for value, weight in partials:
        total, count = total + value, count + weight
    return [(total, count)]


def _finish_mean(partials: Iterable[Any]) -> list[Any]:
    return [total / count for total, count in _combine_mean(partials)]


def _mean(values: Iterable[Any]) -> list[Any]:
    return _finish_mean((value, 1) for value in values)


sum = Builtin("sum", _sum)
count = Builtin("count", _count, _sum, _sum)
min = Builtin("min", partial(_extreme, builtins.min), partial(_combine_extreme, builtins.min))
max = Builtin("max", partial(_extreme, builtins.max), partial(_combine_extreme, builtins.max))
mean = Builtin("mean", _mean, _combine_mean, _finish_mean)
distinct = Builtin("distinct", dict.fromkeys)


def _largest(n: int, values: Iterable[Any]) -> list[Any]:
    """NaN has no rank. Left in, it would make the answer depend on where tasks begin."""
    return heapq.nlargest(n, (v for v in values if not hasattr(v, "as_integer_ratio") or v == v))


def _largest_by(n: int, key: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    ranked = ((rank, value) for value in values if (rank := key(value)) == rank)
    return [value for _, value in heapq.nlargest(n, ranked, key=itemgetter(0))]


def top(n: int, key: Callable[[Any], Any] | None = None) -> Builtin:
    """A reducer that yields a key's n largest values, largest first, one pair each.

    With `key`, values are ranked by `key(value)`. Values of equal rank keep their input order.
    """
    if type(n) is not int or n < 1:
        raise UsageError(f"mr.top takes how many values to keep, as in mr.top(10), not {n!r}")
    if key is None:
        return Builtin(f"top({n})", partial(_largest, n))
    if not callable(key):
        raise UsageError(f"mr.top's key must be a function of one value, not {key!r}")
    name = getattr(key, "__name__", type(key).__name__)
    reducer = Builtin(f"top({n}, key={name})", partial(_largest_by, n, key))
    reducer.key = key
    return reducer
