"""Calls a reducer or combiner with each key and an iterator over its values."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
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


def decoded(chunks: Iterable[Column]) -> Iterator[Any]:
    return chain.from_iterable(map(_decoded, chunks))


def _decoded(chunk: Column) -> Iterable[Any]:
    if len(chunk) and values.is_constant(chunk):
        return repeat(values.decode(chunk[:1])[0], len(chunk))
    return values.decode(chunk)


def _values_of(key: Any, source: GroupSource) -> Iterator[Column]:
    for groups in source.read_groups():
        for row, found in enumerate(values.decode(groups.keys)):
            if same_key(found, key):
                yield groups.slice(row, row + 1).values


def _call_for_long_group(
    group: LongGroup,
    runner: FunctionRunner,
    source: GroupSource,
    arrange: Callable[[Iterable[Column]], Iterable[Any]],
) -> None:
    call_ended = False

    def chunks() -> Iterator[Column]:
        # Not `yield from`, which would close the stream if the user drops this one unfinished.
        for chunk in group.value_batches:  # noqa: UP028
            yield chunk
        if call_ended:
            raise BadValue("a key's values were read after its call: keep them with list(values)")

    (key,) = values.decode(group.key)
    runner.call_each(
        iter([key]),
        [_StreamedValues.of(arrange(chunks()))],
        lambda _: Place(show(key)),
        lambda _: (key, _values_of(key, source)),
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
    arrange_long: Callable[[Iterable[Column]], Iterable[Any]] = decoded,
) -> None:
    """Call the function for each key. `arrange` orders a list, `arrange_long` a stream."""
    if isinstance(item, LongGroup):
        _call_for_long_group(item, runner, source, arrange_long)
        return
    keys, lists = values.decode(item.keys), _lists_of(item)
    if arrange:
        # Not `map`, which would take a StopIteration from the user's code for the last key.
        lists = (arrange(items) for items in lists)
    runner.call_each(
        iter(keys),
        map(Values, map(iter, lists)),
        lambda row: Place(show(keys[row])),
        lambda row: (keys[row], [item.slice(row, row + 1).values]),
    )
