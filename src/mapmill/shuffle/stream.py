"""Tell the keys whose values are all at hand from those that must be streamed."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.keys.check import same_key
from mapmill.shuffle.groups import Groups


@dataclass
class LongGroup:
    """One key, as a column of one row, and its values in as many pieces as it takes."""

    key: Column
    pieces: Iterator[Column]


def _continues(before: Groups, after: Groups | None) -> bool:
    return after is not None and same_key(
        *values.decode(before.keys[-1:]), *values.decode(after.keys[:1])
    )


class _Stream:
    def __init__(self, pieces: Iterator[Groups]) -> None:
        self._pieces = pieces
        self._error: BaseException | None = None
        self._current = next(pieces, None)
        self._following = next(pieces, None)

    def _advance(self) -> None:
        try:
            self._current, self._following = self._following, next(self._pieces, None)
        except BaseException as error:
            self._error = error
            raise

    def _long_values(self, first: Column) -> Iterator[Column]:
        yield first
        while self._current and _continues(self._current, self._following):
            self._advance()
            yield self._current.slice(0, 1).values
            if len(self._current) > 1:
                self._current = self._current.slice(1, len(self._current))
                return
        self._advance()

    def __iter__(self) -> Iterator[Groups | LongGroup]:
        while current := self._current:
            if not _continues(current, self._following):
                yield current
                self._advance()
                continue
            last = current.slice(len(current) - 1, len(current))
            if len(current) > 1:
                yield current.slice(0, len(current) - 1)
            pieces = self._long_values(last.values)
            yield LongGroup(last.keys, pieces)
            for _ in pieces:  # The reducer need not have read to the end.
                pass
            # Our error surfaced inside the reducer, which may have swallowed it.
            if self._error:
                raise self._error


def whole_keys(pieces: Iterable[Groups]) -> Iterator[Groups | LongGroup]:
    """Regroup pieces in which a key may continue, so that every key comes up exactly once."""
    yield from _Stream(iter(pieces))


def spelt_alike(pieces: Iterable[Groups]) -> Iterator[Groups]:
    """The same pieces, in which a key that continues keeps its first spelling, such as 1.0 or 1."""
    for item in whole_keys(pieces):
        if isinstance(item, Groups):
            yield item
            continue
        for piece in item.pieces:
            yield Groups(item.key, np.array([0, len(piece)]), piece)
