"""Calls a reducer or combiner with each key and an iterator over its values."""

import sys
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, repeat
from operator import getitem, length_hint
from typing import Any, NoReturn, Protocol

import numpy as np
from msgspec import Struct

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.keys.plain import same_key
from mapmill.shuffle.groups import Groups
from mapmill.shuffle.reader import LongGroup
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import Place, show
from mapmill.task.calls import FunctionRunner

_KEYS_AT_ONCE = 8192
# Progress follows each key's values only if one key has at least this share of a batch.
_HOT_SHARE = 1 / 64


class GroupSource(Protocol):
    """Where groups came from. It is read again only to save a failed call for `mr debug`."""

    def read_groups(self) -> Iterable[Groups]: ...


class Values(Struct, eq=False):
    """A one-pass iterator over a key's values. A second pass raises, as it would find nothing.

    A Struct, because one is made for every key and that takes no Python call.
    """

    # Always the iterator of a list, except in `_StreamedValues`.
    _iterator: Iterator[Any]
    _begun: bool = False

    def __iter__(self) -> Iterator[Any]:
        if self._begun and self._is_exhausted():
            raise RuntimeError("a key's values can be read only once: keep them with list(values)")
        self._begun = True
        return self._iterator

    def _is_exhausted(self) -> bool:
        """A list's iterator gives its position only until it has run out."""
        return len(self._iterator.__reduce__()) < 3

    def __next__(self) -> Any:
        return next(self._iterator)

    def __reduce__(self) -> NoReturn:
        raise TypeError("it is a one-pass iterator; yield list(values)")

    __copy__ = __reduce__


class _StreamedValues(Values, kw_only=True):
    _end: Iterator[None]

    @classmethod
    def of(cls, items: Iterable[Any]) -> Values:
        # The chain swallows this None when the items run out. Loops thus stay in C.
        end = iter((None,))
        return cls(chain(items, filter(None, end)), _end=end)

    def _is_exhausted(self) -> bool:
        return not length_hint(self._end)


def in_lists(keys: Column) -> Iterator[list[Any]]:
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        yield values.decode(keys[start : start + _KEYS_AT_ONCE])


def _decoded(chunk: Column) -> Iterable[Any]:
    if len(chunk) and values.is_constant(chunk):
        return repeat(values.decode(chunk[:1])[0], len(chunk))
    return values.decode(chunk)


class _ValuesTaken:
    """Counts the values that the user's code has taken, by what is left of their iterator."""

    def __init__(self) -> None:
        self._current: tuple[int, Iterator[Any]] = 0, iter(())

    def follow(self, lists: Iterable[Iterable[Any]]) -> Iterator[Iterator[Any]]:
        total = 0
        for items in lists:
            iterator = iter(items)
            total += length_hint(iterator)
            self._current = total, iterator
            yield iterator

    def follow_each(self, items: Iterable[Any]) -> Iterator[Any]:
        """For values that come one by one."""
        self._current = sys.maxsize, (ticks := repeat(True, sys.maxsize))
        return compress(items, ticks)

    def finished(self, row: int) -> int:
        """The last one taken is still being worked on."""
        total, iterator = self._current
        return total - length_hint(iterator) - 1


def _values_of(key: Any, source: GroupSource) -> Iterator[Column]:
    for groups in source.read_groups():
        for row, found in enumerate(values.decode(groups.keys)):
            if same_key(found, key):
                yield groups.slice(row, row + 1).values


def _call_for_long_group(
    group: LongGroup,
    runner: FunctionRunner,
    source: GroupSource,
    arrange: Callable[[Iterable[Column]], Iterable[Any]] | None,
) -> None:
    call_ended, count, taken = False, 0, _ValuesTaken()

    def chunks() -> Iterator[Column]:
        nonlocal count
        for chunk in group.value_batches:
            count += len(chunk)
            yield chunk
        if call_ended:
            raise BadValue("a key's values were read after its call: keep them with list(values)")

    (key,) = values.decode(group.key)
    items: Iterator[Any] = (
        taken.follow_each(arrange(chunks()))
        if arrange
        else chain.from_iterable(taken.follow(map(_decoded, chunks())))
    )
    runner.call_each(
        iter([key]),
        [_StreamedValues.of(items)],
        lambda _: Place(show(key)),
        lambda _: (key, _values_of(key, source)),
        lambda row: count if row else taken.finished(row),
    )
    call_ended = True


def _lists_of(groups: Groups) -> Iterator[list[Any]]:
    if values.is_constant(groups.values):
        one, counts = values.decode(groups.values[:1]), np.diff(groups.offsets).tolist()
        return map({count: one * count for count in set(counts)}.__getitem__, counts)
    flat, bounds = values.decode(groups.values), groups.offsets.tolist()
    slices = map(slice, bounds, bounds[1:])
    return map(getitem, repeat(flat), slices)  # type: ignore[arg-type]


def call_for_groups(
    item: Groups | LongGroup,
    runner: FunctionRunner,
    source: GroupSource,
    arrange: Callable[[list[Any]], list[Any]] | None = None,
    arrange_long: Callable[[Iterable[Column]], Iterable[Any]] | None = None,
) -> None:
    """Call the function for each key. `arrange` orders a list, `arrange_long` a stream."""
    if isinstance(item, LongGroup):
        _call_for_long_group(item, runner, source, arrange_long)
        return
    keys, lists = values.decode(item.keys), _lists_of(item)
    if arrange:
        # Not `map`, which would take a StopIteration from the user's code for the last key.
        lists = (arrange(items) for items in lists)
    offsets, taken = item.offsets - item.offsets[0], _ValuesTaken()
    is_hot = np.diff(offsets).max(initial=0) >= max(_HOT_SHARE * len(item.values), 2)
    runner.call_each(
        iter(keys),
        map(Values, taken.follow(lists) if is_hot else map(iter, lists)),
        lambda row: Place(show(keys[row])),
        lambda row: (keys[row], [item.slice(row, row + 1).values]),
        lambda row: max(int(offsets[row]), taken.finished(row)),
    )
