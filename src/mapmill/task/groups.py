"""Hand keys and their values to a reducer or combiner."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, repeat
from operator import getitem, length_hint
from typing import Any, NoReturn

import numpy as np
from msgspec import Struct

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.keys.check import same_key
from mapmill.shuffle.groups import Groups
from mapmill.shuffle.reader import LongGroup
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import Place, show

Deliver = Callable[
    [Iterator[Any], Iterable[Any], Callable[[int], Place], Callable[[int], Any]], None
]
# Gives the pieces that are being delivered once more, from their beginning.
Again = Callable[[], Iterable[Groups]]


class Values(Struct, eq=False):
    """A key's values, for one pass. A second pass would find nothing, so asking for it raises.

    A Struct, because one is made for every key and that takes no Python call.
    """

    # Over a list.
    _iterator: Iterator[Any]
    _begun: bool = False

    def __iter__(self) -> Iterator[Any]:
        if self._begun and self._is_spent():
            raise RuntimeError("a key's values can be read only once: keep them with list(values)")
        self._begun = True
        return self._iterator

    def _is_spent(self) -> bool:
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

    def _is_spent(self) -> bool:
        return not length_hint(self._end)


def decoded(pieces: Iterable[Column]) -> Iterator[Any]:
    return chain.from_iterable(map(_decoded, pieces))


def _decoded(piece: Column) -> Iterable[Any]:
    if len(piece) and values.is_constant(piece):
        return repeat(values.decode(piece[:1])[0], len(piece))
    return values.decode(piece)


def _values_of(key: Any, again: Again) -> Iterator[Column]:
    for groups in again():
        for row, found in enumerate(values.decode(groups.keys)):
            if same_key(found, key):
                yield groups.slice(row, row + 1).values


def _deliver_long(
    group: LongGroup,
    deliver: Deliver,
    again: Again,
    arrange: Callable[[Iterable[Column]], Iterable[Any]],
) -> None:
    passed = False

    def pieces() -> Iterator[Column]:
        # Not `yield from`, which would close the stream if the user drops this one unfinished.
        for piece in group.pieces:  # noqa: UP028
            yield piece
        if passed:
            raise BadValue("a key's values were read after its call: keep them with list(values)")

    (key,) = values.decode(group.key)
    deliver(
        iter([key]),
        [_StreamedValues.of(arrange(pieces()))],
        lambda _: Place(show(key)),
        lambda _: (key, _values_of(key, again)),
    )
    passed = True


def _lists_of(groups: Groups) -> Iterator[list[Any]]:
    if values.is_constant(groups.values):
        one, counts = values.decode(groups.values[:1]), np.diff(groups.offsets).tolist()
        return map({count: one * count for count in set(counts)}.__getitem__, counts)
    flat, bounds = values.decode(groups.values), groups.offsets.tolist()
    slices = map(slice, bounds, bounds[1:])
    return map(getitem, repeat(flat), slices)  # type: ignore[arg-type]


def deliver_item(
    item: Groups | LongGroup,
    deliver: Deliver,
    again: Again,
    arrange: Callable[[list[Any]], list[Any]] | None = None,
    arrange_long: Callable[[Iterable[Column]], Iterable[Any]] = decoded,
) -> None:
    """The two ways to arrange a key's values are for a list and for a stream of columns."""
    if isinstance(item, LongGroup):
        _deliver_long(item, deliver, again, arrange_long)
        return
    keys, lists = values.decode(item.keys), _lists_of(item)
    if arrange:
        # Not `map`, which would take a StopIteration from the user's code for the last key.
        lists = (arrange(items) for items in lists)
    deliver(
        iter(keys),
        map(Values, map(iter, lists)),
        lambda row: Place(show(keys[row])),
        lambda row: (keys[row], [item.slice(row, row + 1).values]),
    )
