"""The reduce side: put a partition in key order, on disk if it does not fit in memory.

Invariant: every step is stable, so a key's values keep the order in which they were fetched.

Order or thin out one key's values by Python's own rules, when they do not fit in memory.
"""

import gc
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, groupby, islice
from operator import itemgetter
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.blocks import Spilled, SpillFile
from mapmill.keys.normalized import normalize
from mapmill.shuffle.groups import Groups
from mapmill.shuffle.limits import MERGE_FAN_IN, MemoryLimits

Run = list[Spilled]
Key = Callable[[Any], Any] | None
_WEIGHED_ROWS = 3
# Values may turn large at any row, so only this many are encoded before their size is known.
_ROWS_AT_ONCE = 256
# A value's slots in the lists that sorting needs.
_SLOT_BYTES = 64


class _Cursor:
    """The unread rest of a sorted run, one block at a time."""

    def __init__(self, file: SpillFile, run: Run, descending: bool) -> None:
        self._blocks = map(file.read, run)
        self._descending = descending
        self.spent = False
        self._advance()

    def _advance(self) -> None:
        if (block := next(self._blocks, None)) is None:
            self.spent = True
            return
        self._groups, self._start = Groups.from_block(block), 0
        self._normalized = normalize(self._groups.keys, self._descending)
        self.last: bytes = self._normalized[-1].as_py()

    def take_below(self, cutoff: bytes) -> Groups:
        start = self._start
        self._start = bisect_left(self._normalized, cutoff, start, key=lambda item: item.as_py())
        return self._groups.slice(start, self._start)

    def take_equal(self, cutoff: bytes) -> Iterator[Groups]:
        while not self.spent and self._normalized[self._start].as_py() == cutoff:
            yield self._groups.slice(self._start, self._start + 1)
            self._start += 1
            if self._start == len(self._groups):
                self._advance()


class ExternalSorter:
    """Sorts fetched groups. In what it yields, a key may continue from one piece into the next."""

    def __init__(self, limits: MemoryLimits, descending: bool) -> None:
        self._limits, self._descending = limits, descending
        self.total_values = self.spills = 0
        self._last_spilled = b""

    def sort(self, fetched: Iterable[Groups]) -> Iterator[Groups]:
        with ExitStack() as files:
            buffer: list[Groups] = []
            runs: list[Run] = []
            file, buffered_bytes = None, 0
            for groups in fetched:
                buffer.append(groups)
                buffered_bytes += groups.weight_bytes
                self.total_values += len(groups.values)
                if buffered_bytes >= self._limits.buffer_bytes:
                    file = file or files.enter_context(closing(SpillFile(self._limits.scratch)))
                    self._add_run(file, runs, self._sort_and_clear(buffer))
                    buffered_bytes, self.spills = 0, self.spills + 1
            if file is None:
                if buffer:
                    yield self._sort_and_clear(buffer)
                return
            if buffer:
                self._add_run(file, runs, self._sort_and_clear(buffer))
            while len(runs) > MERGE_FAN_IN:
                merged = files.enter_context(closing(SpillFile(self._limits.scratch)))
                runs = [
                    self._spill(merged, self._merge(file, runs[at : at + MERGE_FAN_IN]))
                    for at in range(0, len(runs), MERGE_FAN_IN)
                ]
                file.close()
                file = merged
            if runs[1:]:
                yield from self._merge(file, runs)
            else:
                yield from map(Groups.from_block, map(file.read, runs[0]))

    def _add_run(self, file: SpillFile, runs: list[Run], groups: Groups) -> None:
        """What follows on from the last run, as one hot key does, needs no merging with it."""
        first, last = groups.first_and_last(self._descending).to_pylist()
        if not runs or first < self._last_spilled:
            runs.append([])
        runs[-1] += self._spill(file, [groups])
        self._last_spilled = last

    def _sort_and_clear(self, buffer: list[Groups]) -> Groups:
        groups = Groups.concat(buffer)
        buffer.clear()
        return groups.sorted(self._descending)

    def _spill(self, file: SpillFile, pieces: Iterable[Groups]) -> Run:
        return [
            file.write(block.to_block())
            for piece in pieces
            for block in piece.cut(self._limits.block_bytes)
        ]

    def _merge(self, file: SpillFile, runs: Sequence[Run]) -> Iterator[Groups]:
        """Merge a window at a time, so that Python's share is per block and not per key.

        Keys below the smallest last key of the blocks in hand are complete, and are sorted
        together. That key itself may go on for any number of blocks, and is streamed run by run.
        """
        cursors = [_Cursor(file, run, self._descending) for run in runs]
        window: list[Groups] = []
        while cursors := [cursor for cursor in cursors if not cursor.spent]:
            cutoff = min(cursor.last for cursor in cursors)
            window += filter(len, (cursor.take_below(cutoff) for cursor in cursors))
            added_bytes = 0
            for cursor in cursors:
                for groups in cursor.take_equal(cutoff):
                    window.append(groups)
                    added_bytes += groups.weight_bytes
                    if added_bytes >= self._limits.block_bytes:
                        yield self._sort_and_clear(window)
                        added_bytes = 0
            if window:
                yield self._sort_and_clear(window)


def _object_bytes(root: object) -> int:
    """The memory that an object and all that it refers to take, apart from code."""
    seen: dict[int, int] = {}
    pending = [root]
    while pending:
        item = pending.pop()
        if id(item) not in seen and not isinstance(item, type | ModuleType | FunctionType):
            seen[id(item)] = sys.getsizeof(item)
            pending += gc.get_referents(item)
            # The collector does not list a dict's keys if they are all strings.
            pending += item if type(item) is dict else ()
    return sum(seen.values())


def _decoded_bytes(column: Column, *lists: Sequence[Any]) -> int:
    """About what a column's rows take as the Python objects in these lists, judged by a few.

    A dict takes some eight times the bytes of its pickle, and a set of small numbers thirty.
    """
    sizes = values.row_bytes(column)
    totals = np.cumsum(sizes)
    rows = np.searchsorted(totals, (np.arange(_WEIGHED_ROWS) + 0.5) * totals[-1] / _WEIGHED_ROWS)
    ratios = [_object_bytes([items[row] for items in lists]) / sizes[row] for row in rows]
    return int(totals[-1] * max(np.mean(ratios), 1)) + _SLOT_BYTES * len(column)


def _batches(items: Iterable[Any], limit_bytes: int) -> Iterator[Column]:
    """Columns that take about this much memory once they are decoded."""
    items, count, ratio = iter(items), 1, 0.0
    parts: list[Column] = []
    size = 0
    while batch := list(islice(items, count)):
        parts.append(column := values.encode(batch))
        ratio = ratio or _decoded_bytes(column, batch) / max(values.size_of(column), 1)
        weight_bytes = int(ratio * values.size_of(column)) + _SLOT_BYTES * len(batch)
        count = max(min(2 * count, count * limit_bytes // weight_bytes, _ROWS_AT_ONCE), 1)
        if (size := size + weight_bytes) >= limit_bytes:
            yield values.concat(parts)
            parts, size, ratio = [], 0, 0.0
    if parts:
        yield values.concat(parts)


def _spill(file: SpillFile, items: Iterable[Any], limits: MemoryLimits) -> list[Spilled]:
    return [file.write([column]) for column in _batches(items, limits.batch_bytes)]


def _merged(file: SpillFile, runs: Sequence[list[Spilled]], key: Key) -> Iterator[Any]:
    """Not `heapq.merge`, which takes a StopIteration from the user's code for the end of a run,
    and keeps ties in order only if they also compare equal."""

    def items(run: list[Spilled]) -> Iterator[Any]:
        return chain.from_iterable(values.decode(file.read(block)[0]) for block in run)

    # Each run's next value, in order, and the keys of those values.
    heads: list[tuple[int, Any, Iterator[Any]]] = []
    keys: list[Any] = []
    unread = list(enumerate(map(items, runs)))
    while unread or heads:
        if unread:
            number, rest = unread.pop()
        else:
            number, value, rest = heads.pop(0)
            del keys[0]
            yield value
        for value in rest:
            own = value if key is None else key(value)
            at = bisect_left(keys, own)
            while at < len(heads) and heads[at][0] < number and not own < keys[at]:
                at += 1
            heads.insert(at, (number, value, rest))
            keys.insert(at, own)
            break


def _in_order(items: list[Any], keys: list[Any]) -> Iterator[Any]:
    return map(items.__getitem__, sorted(range(len(keys)), key=keys.__getitem__))


def sorted_values(pieces: Iterable[Column], key: Key, limits: MemoryLimits) -> Iterator[Any]:
    """What `sorted(values, key=key)` gives."""
    with ExitStack() as files:
        held: list[Any] = []
        keys: list[Any] = []
        runs: list[list[Spilled]] = []
        file, held_bytes = None, 0
        for piece in filter(len, pieces):
            items = values.decode(piece)
            new_keys = items if key is None else [key(item) for item in items]
            held += items
            keys += new_keys
            held_bytes += _decoded_bytes(piece, items, new_keys)
            if held_bytes >= limits.buffer_bytes:
                file = file or files.enter_context(closing(SpillFile(limits.scratch)))
                runs.append(_spill(file, _in_order(held, keys), limits))
                held, keys, held_bytes = [], [], 0
        if file is None:
            yield from _in_order(held, keys)
            return
        runs.append(_spill(file, _in_order(held, keys), limits))
        del held, keys
        while len(runs) > MERGE_FAN_IN:
            merged = files.enter_context(closing(SpillFile(limits.scratch)))
            runs = [
                _spill(merged, _merged(file, runs[at : at + MERGE_FAN_IN], key), limits)
                for at in range(0, len(runs), MERGE_FAN_IN)
            ]
            file.close()
            file = merged
        yield from _merged(file, runs, key)


def distinct_values(pieces: Iterable[Column], limits: MemoryLimits) -> Iterator[Any]:
    """What `dict.fromkeys(values)` gives: sort by hash, drop repeats, sort back by position."""

    def numbered() -> Iterator[Column]:
        seen = 0
        for piece in pieces:
            hashes = np.array([hash(value) for value in values.decode(piece)], np.int64)
            positions = np.arange(seen, seen + len(piece))
            yield values.from_items(
                [arrays.from_numpy(hashes), arrays.from_numpy(positions), piece]
            )
            seen += len(piece)

    def firsts() -> Iterator[tuple[int, Any]]:
        for _, alike in groupby(sorted_values(numbered(), itemgetter(0), limits), itemgetter(0)):
            positions: dict[Any, int] = {}
            for _, position, value in alike:
                positions.setdefault(value, position)
            yield from ((position, value) for value, position in positions.items())

    in_order = sorted_values(_batches(firsts(), limits.batch_bytes), itemgetter(0), limits)
    return map(itemgetter(1), in_order)
