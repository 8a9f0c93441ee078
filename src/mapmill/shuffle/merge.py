"""The reduce side: put a partition in key order, on disk if it does not fit in memory.

Invariant: every step is stable, so a key's values keep the order in which they were fetched.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing

from mapmill.columns.blocks import Spilled, SpillFile
from mapmill.keys.ordinals import normalize
from mapmill.shuffle.groups import Groups
from mapmill.shuffle.limits import MERGE_FAN_IN, MemoryLimits

Run = list[Spilled]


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
