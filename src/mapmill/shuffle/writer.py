"""The map side: buffer pairs, combine them, and write them by partition into one file.

A full buffer becomes a run of blocks at the end of the file; runs are never merged here. A
partition's blocks, read in file order, therefore give each key's values in input order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.blocks import BlockWriter
from mapmill.columns.pairs import Pairs
from mapmill.keys.ordinals import kinds_of
from mapmill.shuffle.census import Census
from mapmill.shuffle.groups import Coded, Groups, weigh
from mapmill.shuffle.limits import Limits
from mapmill.shuffle.ranges import RangeIndex
from mapmill.spec.tasks import Written
from mapmill.spec.units import MB

# Measured: hashing this much at a time costs half as much a row as hashing a full buffer.
_CACHED_BYTES = 24 * MB


class Combining(Protocol):
    def fold(self, coded: Coded) -> Coded | None:
        """Combine without making Python objects, if that is possible."""

    def combine(self, coded: Coded) -> Coded: ...


@dataclass
class Partitioning:
    count: int
    # The partition of each key, or None for key ranges that are chosen after the map stage.
    assign: Callable[[Column], Numbers] | None
    descending: bool = False
    # The keys as they are to be sorted, if not as they came.
    spell: Callable[[Column], Column] | None = None


class ShuffleWriter:
    def __init__(
        self,
        file: BlockWriter,
        partitioning: Partitioning,
        combiner: Combining | None,
        limits: Limits,
    ) -> None:
        self._file, self._partitioning = file, partitioning
        self._combiner, self._limits = combiner, limits
        self._fresh: list[Pairs] = []
        self._buffer: list[Coded] = []
        self._fresh_bytes = self._buffered_bytes = 0
        self.census = Census(partitioning.count)
        self._sorts_only = not (partitioning.assign or partitioning.spell or combiner)
        self._keys_repeat = True
        self._ranges = RangeIndex(partitioning.descending)
        self.key_kinds: set[str] = set()

    def add(self, pairs: Pairs) -> None:
        self._fresh.append(pairs)
        self._fresh_bytes += weigh(pairs.keys, pairs.values)
        cached_bytes = min(_CACHED_BYTES, self._limits.buffer_bytes)
        if self._fresh_bytes >= cached_bytes and not self._sorts_only:
            self._buffer_fresh()
        if self._buffered_bytes + self._fresh_bytes >= self._limits.buffer_bytes:
            self._write_run()

    def commit(self) -> Written:
        self._write_run()
        if not self._partitioning.assign:
            self._ranges.write(self._file)
        return self._file.commit(self.census.pairs)

    def _buffer_fresh(self, last: bool = False) -> None:
        """Hash keys while their table fits the CPU's cache, as long as that thins them out."""
        pairs, self._fresh, self._fresh_bytes = Pairs.concat(self._fresh), [], 0
        if self._keys_repeat and not last:
            coded = Coded.of(pairs)
            self._keys_repeat = 2 * len(coded.keys) <= len(pairs)
            coded = (self._combiner and self._combiner.fold(coded)) or coded
        else:
            coded = Coded(pairs.keys, np.arange(len(pairs), dtype=np.int32), pairs.values)
        self._buffer.append(coded)
        self._buffered_bytes += coded.weight_bytes

    def _drain(self) -> list[Coded]:
        buffer, self._buffer, self._buffered_bytes = self._buffer, [], 0
        return buffer

    def _write_run(self) -> None:
        if self._fresh:
            self._buffer_fresh(last=True)
        if not self._buffer:
            return
        assign = self._partitioning.assign
        if self._sorts_only:
            (whole,) = self._drain()
            self._write_ranges(Groups(whole.keys, np.arange(len(whole.keys) + 1), whole.values))
            return
        coded = Coded.merge(self._drain())
        if self._combiner:
            coded = self._combiner.fold(coded) or self._combiner.combine(coded)
        if not len(coded.keys):
            return
        if spell := self._partitioning.spell:
            coded.keys = spell(coded.keys)
        if assign:
            self._write_partitions(coded, assign(coded.keys))
        else:
            self._write_ranges(coded.to_groups())

    def _write_partitions(self, coded: Coded, partitions: Numbers) -> None:
        groups = coded.reorder_keys(arrays.stable_order(partitions)).to_groups()
        self._account(groups)
        counts = np.bincount(partitions)
        starts = arrays.starts_from(counts).tolist()
        for partition in np.flatnonzero(counts).tolist():
            share = groups.slice(starts[partition], starts[partition + 1])
            for piece in share.cut(self._limits.block_bytes):
                self.census.count_bytes(partition, self._file.write(piece.to_block(), partition))

    def _write_ranges(self, groups: Groups) -> None:
        groups = groups.sorted(self._partitioning.descending)
        self._account(groups)
        # A reducer also reads the blocks that straddle its bounds, so give it several of its own.
        count = self._partitioning.count
        blocks = min(4 * count, max(count, 256))
        for piece in groups.cut(min(groups.weight_bytes // blocks + 1, self._limits.block_bytes)):
            self._file.write(piece.to_block())
            self._ranges.add(piece)

    def _account(self, groups: Groups) -> None:
        self.key_kinds |= kinds_of(groups.keys)
        self.census.count_run(groups)
