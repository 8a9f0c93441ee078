"""Key ranges for a total order.

Map outputs are sorted blocks plus each block's first and last key. Bounds are quantiles of those
keys, so they reflect all the data and no user code runs twice to sample it.

Tell the keys whose values are all at hand from those that must be streamed.
"""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.blocks import BlockReader, BlockWriter
from mapmill.keys.check import same_key
from mapmill.keys.normalized import normalize
from mapmill.keys.sort import sort_normalized
from mapmill.shuffle.groups import Groups
from mapmill.shuffle.limits import MemoryLimits
from mapmill.spec.blob import Blob
from mapmill.spec.tasks import Reduce
from mapmill.storage.base import Store, prefetch_chain, read_listing

_INDEX_TAG = 2**63
# Edges are clipped, so huge keys cost no memory. Keys that agree this far share a partition.
_EDGE_BYTES = 256
_ABOVE_ALL = b"\xff" * (_EDGE_BYTES + 1)


def fetch_partition(
    store: Store, work: Reduce, descending: bool, limits: MemoryLimits
) -> Iterator[Groups]:
    """Read one partition's blocks from every shuffle file, in the order of the map tasks."""
    bounds = work.bounds and next(BlockReader(store, work.bounds).tagged(0))[0]

    def groups_in(blob: Blob) -> Iterator[Groups]:
        file = BlockReader(store, blob)
        if bounds is None:
            yield from map(Groups.from_block, file.tagged(work.partition))
        else:
            yield from read_range(file, bounds, work.partition, descending)

    blobs = read_listing(store, work.manifest)
    if not blobs or (request_bytes := store.request_bytes(blobs[0])) == 1:
        return chain.from_iterable(map(groups_in, blobs))
    # Each prefetched file holds up to one request's bytes in memory.
    at_once = max(limits.buffer_bytes // (4 * request_bytes), 3)
    return prefetch_chain(map(groups_in, blobs), at_once)


def _edge(ordinal: pa.Scalar) -> bytes:
    return bytes(ordinal.as_py()[:_EDGE_BYTES])


class RangeIndex:
    def __init__(self, descending: bool) -> None:
        self._descending = descending
        self._firsts: list[bytes] = []
        self._lasts: list[bytes] = []

    def add(self, block: Groups) -> None:
        first, last = block.first_and_last(self._descending)
        self._firsts.append(_edge(first))
        self._lasts.append(_edge(last))

    def write(self, file: BlockWriter) -> None:
        file.write([arrays.from_bytes(self._firsts), arrays.from_bytes(self._lasts)], _INDEX_TAG)


def choose_bounds(store: Store, outputs: Sequence[Blob], partitions: int) -> Column:
    """The last edge of each partition."""
    edges, sizes = [], []
    for blob in outputs:
        file = BlockReader(store, blob)
        edges.append(next(file.tagged(_INDEX_TAG))[1])
        sizes.append(file.index["length"][:-1])
    bounds = [_ABOVE_ALL] * partitions
    if sum(map(len, edges)):
        lasts = values.concat(edges)
        order, _ = sort_normalized(lasts)
        totals = np.cumsum(np.concatenate(sizes)[order])
        shares = np.arange(1, partitions) * (totals[-1] / partitions)
        bounds[:-1] = arrays.take(lasts, order[np.searchsorted(totals, shares)]).to_pylist()
    return arrays.from_bytes(bounds)


def read_range(
    file: BlockReader, bounds: Column, partition: int, descending: bool
) -> Iterator[Groups]:
    """The groups of one map output that lie above the previous bound, up to this partition's."""
    low = bounds[partition - 1].as_py() if partition else b""
    high = bounds[partition].as_py()
    firsts, lasts = (column.to_pylist() for column in next(file.tagged(_INDEX_TAG)))
    wanted = [at for at in range(len(firsts)) if lasts[at] > low and firsts[at] <= high]
    for at, block in zip(wanted, file.read(file.index[wanted]), strict=True):
        groups = Groups.from_block(block)
        if firsts[at] <= low or lasts[at] > high:
            found = normalize(groups.keys, descending)
            groups = groups.slice(
                bisect_right(found, low, key=_edge), bisect_right(found, high, key=_edge)
            )
        if len(groups):
            yield groups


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


def with_first_key_form(pieces: Iterable[Groups]) -> Iterator[Groups]:
    """The same pieces, in which a key that continues keeps its first spelling, such as 1.0 or 1."""
    for item in whole_keys(pieces):
        if isinstance(item, Groups):
            yield item
            continue
        for piece in item.pieces:
            yield Groups(item.key, np.array([0, len(piece)]), piece)
