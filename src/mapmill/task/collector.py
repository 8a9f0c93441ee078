"""Collects the pairs that user code yields into columns, as they are at the moment of the yield."""

from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from itertools import islice, repeat
from types import AsyncGeneratorType, CoroutineType, NoneType
from typing import Any

import numpy as np

from mapmill.columns import values
from mapmill.columns.pairs import Pairs
from mapmill.job.model import Wrapper
from mapmill.keys.plain import plain_key
from mapmill.spec.errors import BadValue
from mapmill.spec.failure import shorten, show
from mapmill.task.codegen import pair_code
from mapmill.task.codegen.inliner import Calls, Inlined, inline
from mapmill.task.codegen.pair_code import Constant, Exact, Shape, loop_for

# Measured: fewer rows cost more in calls to Arrow, and more fall out of the CPU's cache.
_BATCH_ROWS = 16384
_NARROW_COLUMNS = 8
# A batch ends at this many pairs of another shape; if they were frequent, the shape is widened.
_MAX_MISMATCHES = 64
_TOLERATED_SHARE = 1 / 16
_ASK_FOR_PAIRS = "write `yield key, value`"


def require_pair(pair: Any) -> tuple[Any, Any]:
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise BadValue(
            f"expected (key, value) pairs, got {shorten(show(pair), 80)}: {_ASK_FOR_PAIRS}"
        )
    return pair


def _not_awaited(result: Any) -> BadValue:
    if isinstance(result, CoroutineType):
        result.close()
    return BadValue(
        f"expected (key, value) pairs, but {result.__name__}() is async def and was not awaited: "
        "only a mapper that is itself async def can await, as must any decorator's wrapper"
    )


def require_iterable(result: Any) -> Iterable[Any]:
    """What a function returned, as something that may hold pairs."""
    if result is None:
        return ()
    if isinstance(result, str | bytes | dict) or not hasattr(result, "__iter__"):
        if isinstance(result, CoroutineType | AsyncGeneratorType):
            raise _not_awaited(result)
        advice = "return its .items()" if isinstance(result, dict) else _ASK_FOR_PAIRS
        raise BadValue(f"expected (key, value) pairs, got {shorten(show(result), 80)}: {advice}")
    return result  # type: ignore[no-any-return]


def freeze(pair: Any, as_records: bool = False) -> tuple[Any, Any]:
    """A copy of the pair that later changes to its objects do not affect."""
    key, value = require_pair(pair)
    return plain_key(key), values.snapshot(value, 0, as_records)


class Collector:
    """Builds one batch of pairs at a time, with code generated for their usual shape.

    A pair of another shape is a mismatch, and takes a slower path. `room` is the bytes left.
    """

    def __init__(self, batch_bytes: int) -> None:
        self._batch_bytes = batch_bytes
        self._shape: tuple[Shape, Shape] | None = None
        self._pinned: tuple[Shape, Shape] | None = None
        self._clear()

    def _clear(self) -> None:
        # Until the first pairs have been seen, a shape that almost none will have.
        self._batch_shape = (
            self._pinned or self._shape or (Exact(NoneType), Constant(NoneType, None))
        )
        self._loop, lists = loop_for(self._batch_shape)
        # Short items are not measured, so wide tuples of them must come in fewer rows.
        rows = min(self._batch_bytes // 32, _BATCH_ROWS)
        self._batch_rows = max(rows * _NARROW_COLUMNS // max(lists, _NARROW_COLUMNS), 1)
        self._lists: list[list[Any]] = [[] for _ in range(lists)]
        self._mismatches: list[tuple[int, Any, Any]] = []
        self._room = self._batch_bytes

    def __len__(self) -> int:
        return len(self._lists[0]) + len(self._mismatches)

    def _mismatch(self, pair: Any) -> int:
        frozen = freeze(pair, as_records=not self._shape or pair_code.has_records(self._shape))
        self._mismatches.append((len(self), *frozen))
        # Ending the batch early serves only to change its shape.
        rows = self._batch_rows if self._pinned and self._pinned != self._shape else _MAX_MISMATCHES
        return max(pair_code.size_of(frozen), self._batch_bytes // rows + 1)

    def take(self, pairs: Iterator[Any]) -> bool:
        """Take pairs until they end or the batch is full, and say whether it is full."""
        wanted = islice(pairs, max(self._batch_rows - len(self), 0))
        self._room = self._loop(wanted, self._mismatch, self._room, *self._lists)
        return self._room < 0 or len(self) >= self._batch_rows

    @property
    def knows_shape(self) -> bool:
        return self._shape == self._batch_shape

    def inline(self, function: Any) -> Inlined | None:
        """The function with the appends to columns built in, once the shape is known."""
        return inline(function, self._batch_shape) if self.knows_shape else None

    def inline_wrapped(self, wrapper: Wrapper) -> Inlined | None:
        """Inline the user's own mapper, if the wrapper would not change pairs of this shape."""
        key, value = self._batch_shape
        plain = pair_code.is_text(key) and isinstance(value, Exact | Constant)
        return self.inline(wrapper.wrapped) if plain else None

    def feed(
        self,
        inlined: Inlined,
        calls: Calls,
        flush: Callable[[], None],
        convert: Callable[[Any], Any] | None,
    ) -> None:
        """Make the calls. A full batch is flushed from inside the function, in the same shape."""
        cells, room = inlined.cells, inlined.cells["room"]

        def begin() -> None:
            room.cell_contents = self._room
            cells["ticks"].cell_contents = repeat(None, self._batch_rows - len(self) - 1)
            for at, column in enumerate(self._lists):
                cells[f"column{at}"].cell_contents = column

        def full() -> None:
            flush()
            begin()

        def mismatch(pair: Any) -> None:
            room.cell_contents -= self._mismatch(convert(pair) if convert else pair)
            if room.cell_contents < 0:
                full()

        cells["full"].cell_contents, cells["mismatch"].cell_contents = full, mismatch
        self._pinned = self._batch_shape
        begin()
        try:
            inlined.run(calls)
            self._room = room.cell_contents
        finally:
            self._pinned = None
            # The cells and these functions hold each other, and with them a batch.
            for cell in cells.values():
                cell.cell_contents = None

    def drain(self) -> Pairs:
        count, lists = len(self._lists[0]), iter(self._lists)
        columns = (
            [pair_code.column_of(shape, lists, count) for shape in self._batch_shape]
            if count
            else []
        )
        if self._mismatches:
            rows, *mismatches = zip(*self._mismatches, strict=True)
            encoded = [values.encode(items) for items in mismatches]
            if count:
                places = [np.delete(np.arange(len(self)), rows), np.array(rows)]
                encoded = [
                    values.interleave(both, places) for both in zip(columns, encoded, strict=True)
                ]
            columns = encoded
            if len(rows) > _TOLERATED_SHARE * len(self):
                self._widen(*mismatches)
        self._clear()
        return Pairs(*columns)

    def _widen(self, keys: Iterable[Any], items: Iterable[Any]) -> None:
        key = reduce(pair_code.widen, {pair_code.shape_of(key, is_key=True) for key in keys})
        value = reduce(pair_code.widen, {pair_code.shape_of(item, is_key=False) for item in items})
        if self._shape:
            key, value = (
                pair_code.widen(key, self._shape[0]),
                pair_code.widen(value, self._shape[1]),
            )
        self._shape = key, value
