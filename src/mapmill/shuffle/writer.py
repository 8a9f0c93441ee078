"""The map side: buffer pairs, combine them, and write them by partition into one file.

A full buffer becomes a run of blocks at the end of the file; runs are never merged here. A
partition's blocks, read in file order, therefore give each key's values in input order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.blocks import BlockWriter
from mapmill.columns.pairs import Pairs
from mapmill.keys.ordinals import kinds_of
from mapmill.shuffle.census import Census
from mapmill.shuffle.dealing import Dealer
from mapmill.shuffle.groups import Coded, Groups, weigh
from mapmill.shuffle.limits import Limits
from mapmill.shuffle.ranges import RangeIndex
from mapmill.spec.tasks import Written
from mapmill.spec.units import MB

# Measured: hashing this much at a time costs half as much a row as hashing a full buffer.
_CACHED_BYTES = 24 * MB
_PROBED_BYTES = MB


class Combining(Protocol):
    def fold(self, coded: Coded) -> Coded | None:
        """Combine without making Python objects, if that is possible."""

    def combine(self, parts: Sequence[Coded]) -> Coded: ...


@dataclass
class Partitioning:
    count: int
    # The partition of each key, or None for key ranges that are chosen after the map stage.
    assign: Callable[[Column], Numbers] | None
    descending: bool = False
    # The keys as they are to be sorted, if not as they came.
    spell: Callable[[Column], Column] | None = None
    # Whether `assign` is our own hash, which is even, and cheap enough for every pair.
    hashed: bool = False


def _repeat(coded: Coded) -> bool:
    return 2 * len(coded.keys) <= len(coded.codes)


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
        # Whether the first pairs are yet to show if dealing would pay.
        self._probing = partitioning.hashed and partitioning.count > 1 and not combiner
        self._dealer: Dealer | None = None
        self._ranges = RangeIndex(partitioning.descending)
        self.key_kinds: set[str] = set()

    def add(self, pairs: Pairs) -> None:
        self._fresh_bytes += weigh(pairs.keys, pairs.values)
        if self._dealer:
            self._dealer.add(pairs)
        else:
            self._fresh.append(pairs)
        if self._probing and self._fresh_bytes >= min(_PROBED_BYTES, self._limits.buffer_bytes):
            self._probe()
        cached_bytes = min(_CACHED_BYTES, self._limits.buffer_bytes)
        if self._fresh and self._fresh_bytes >= cached_bytes and not self._sorts_only:
            self._buffer_fresh()
        if self._buffered_bytes + self._fresh_bytes >= self._limits.buffer_bytes:
            self._write_run()

    def _probe(self) -> None:
        pairs, self._probing = Pairs.concat(self._fresh), False
        if (assign := self._partitioning.assign) and not _repeat(Coded.of(pairs)):
            self._dealer, self._fresh = Dealer(self._partitioning.count, assign), []
            self._dealer.add(pairs)

    def commit(self) -> Written:
        self._write_run()
        if not self._partitioning.assign:
            self._ranges.write(self._file)
        return self._file.commit(self.census.pairs)

    def _take_fresh(self) -> Pairs:
        pairs, self._fresh, self._fresh_bytes = Pairs.concat(self._fresh), [], 0
        return pairs

    def _buffer_fresh(self, last: bool = False) -> None:
        """Hash keys while their table fits the CPU's cache, as long as that thins them out."""
        pairs = self._take_fresh()
        if self._keys_repeat and not last:
            coded = Coded.of(pairs)
            self._keys_repeat = _repeat(coded)
            coded = (self._combiner and self._combiner.fold(coded)) or coded
        else:
            coded = Coded(pairs.keys, np.arange(len(pairs), dtype=np.int32), pairs.values)
        self._buffer.append(coded)
        self._buffered_bytes += coded.weight_bytes

    def _drain(self) -> list[Coded]:
        buffer, self._buffer, self._buffered_bytes = self._buffer, [], 0
        return buffer

    def _write_run(self) -> None:
        if self._dealer:
            self._write_dealt(self._dealer)
        elif self._fresh and self._sorts_only:
            self._write_ranges(Groups.of(self._take_fresh()))
        elif self._fresh or self._buffer:
            self._write_grouped()

    def _write_dealt(self, dealer: Dealer) -> None:
        sizes, self._fresh_bytes = dealer.sizes(), 0
        self._dealer, self._probing = None, True
        for partition, share in dealer.drain():
            self.key_kinds |= kinds_of(share.keys)
            self.census.count_share(share.keys, sizes, partition)
            self._write_share(partition, share)

    def _write_grouped(self) -> None:
        if self._fresh:
            self._buffer_fresh(last=True)
        coded = (self._combiner.combine if self._combiner else Coded.merge)(self._drain())
        if not len(coded.keys):
            return
        if spell := self._partitioning.spell:
            coded.keys = spell(coded.keys)
        if assign := self._partitioning.assign:
            self._write_partitions(coded, assign(coded.keys))
        else:
            self._write_ranges(coded.to_groups())

    def _write_partitions(self, coded: Coded, partitions: Numbers) -> None:
        groups = coded.reorder_keys(arrays.stable_order(partitions)).to_groups()
        self._account(groups)
        for partition, start, end in arrays.runs_of(partitions):
            self._write_share(partition, groups.slice(start, end))

    def _write_share(self, partition: int, share: Groups) -> None:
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
