"""Read shuffle files on the reduce side: fetch one partition, and give each key once.

With hash partitioning, a partition is the blocks that are tagged with its number. With range
partitioning, a shuffle file holds sorted blocks and an index of each block's first and last key.
The bounds are quantiles of those keys, so no user code runs twice to sample the data.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.blocks import BlockReader, BlockWriter
from mapmill.keys.normalized import normalize
from mapmill.keys.plain import same_key
from mapmill.keys.sort import sort_normalized
from mapmill.shuffle.groups import Groups
from mapmill.shuffle.limits import MemoryLimits
from mapmill.spec.blob import Blob
from mapmill.spec.tasks import Reduce
from mapmill.storage.base import Store, is_small_listing, prefetch_chain, read_listing

_INDEX_TAG = 2**63
# The index holds only a prefix of each key. Keys with the same prefix share a partition.
_PREFIX_BYTES = 256
_ABOVE_ALL = b"\xff" * (_PREFIX_BYTES + 1)


def fetch_partition(
    store: Store,
    work: Reduce,
    descending: bool,
    limits: MemoryLimits,
    on_file: Callable[[float], None] = lambda _: None,
) -> Iterator[Groups]:
    """Read one partition's blocks from every shuffle file, in the order of the map tasks.

    `on_file` is called after each file, on any thread, with that file's share of all.
    """
    bounds = work.bounds and next(BlockReader(store, work.bounds).tagged(0))[0]

    def groups_in(blob: Blob) -> Iterator[Groups]:
        file = BlockReader(store, blob, whole=is_small and store.request_bytes(blob) > 1)
        if bounds is None:
            yield from map(Groups.from_block, file.tagged(work.partition))
        else:
            yield from _read_key_range(file, bounds, work.partition, descending)
        on_file(1 / len(blobs))

    blobs = read_listing(store, work.manifest)
    # A remote store keeps the files of a small shuffle, so a worker's next task fetches nothing.
    is_small = is_small_listing(blobs)
    if not blobs or (request_bytes := store.request_bytes(blobs[0])) == 1:
        return chain.from_iterable(map(groups_in, blobs))
    # Each prefetched file holds up to one request's bytes in memory.
    at_once = max(limits.buffer_bytes // (4 * request_bytes), 3)
    return prefetch_chain(map(groups_in, blobs), at_once)


def _prefix(normalized: pa.Scalar) -> bytes:
    return bytes(normalized.as_py()[:_PREFIX_BYTES])


class RangeIndex:
    """The first and last key of each block in a range-partitioned shuffle file."""

    def __init__(self, descending: bool) -> None:
        self._descending = descending
        self._firsts: list[bytes] = []
        self._lasts: list[bytes] = []

    def add(self, block: Groups) -> None:
        first, last = block.first_and_last(self._descending)
        self._firsts.append(_prefix(first))
        self._lasts.append(_prefix(last))

    def write(self, file: BlockWriter) -> None:
        file.write([arrays.from_bytes(self._firsts), arrays.from_bytes(self._lasts)], _INDEX_TAG)


def choose_bounds(store: Store, outputs: Sequence[Blob], partitions: int) -> Column:
    """The upper bound of each partition, chosen so that they hold about equal bytes."""
    last_keys, sizes = [], []
    for blob in outputs:
        file = BlockReader(store, blob)
        last_keys.append(next(file.tagged(_INDEX_TAG))[1])
        sizes.append(file.index["length"][:-1])
    bounds = [_ABOVE_ALL] * partitions
    if sum(map(len, last_keys)):
        lasts = values.concat(last_keys)
        order, _ = sort_normalized(lasts)
        totals = np.cumsum(np.concatenate(sizes)[order])
        shares = np.arange(1, partitions) * (totals[-1] / partitions)
        bounds[:-1] = arrays.take(lasts, order[np.searchsorted(totals, shares)]).to_pylist()
    return arrays.from_bytes(bounds)


def _read_key_range(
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
                bisect_right(found, low, key=_prefix), bisect_right(found, high, key=_prefix)
            )
        if len(groups):
            yield groups


@dataclass
class LongGroup:
    """One key whose values span several batches, and so are streamed. `key` has one row."""

    key: Column
    value_batches: Iterator[Column]


def _continues(before: Groups, after: Groups | None) -> bool:
    return after is not None and same_key(
        *values.decode(before.keys[-1:]), *values.decode(after.keys[:1])
    )


class _KeyStream:
    """Looks one batch ahead, to find the keys that continue into the next."""

    def __init__(self, batches: Iterator[Groups]) -> None:
        self._batches = batches
        self._error: BaseException | None = None
        self._current = next(batches, None)
        self._following = next(batches, None)

    def _advance(self) -> None:
        try:
            self._current, self._following = self._following, next(self._batches, None)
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
            batches = self._long_values(last.values)
            yield LongGroup(last.keys, batches)
            for _ in batches:  # The reducer need not have read to the end.
                pass
            # Our error surfaced inside the reducer, which may have swallowed it.
            if self._error:
                raise self._error


def whole_keys(batches: Iterable[Groups]) -> Iterator[Groups | LongGroup]:
    """Regroup sorted batches in which a key may continue, so that each key comes exactly once."""
    yield from _KeyStream(iter(batches))


def with_first_key_form(batches: Iterable[Groups]) -> Iterator[Groups]:
    """The same batches, in which a key that continues keeps its first form, such as 1.0 or 1."""
    for item in whole_keys(batches):
        if isinstance(item, Groups):
            yield item
            continue
        for column in item.value_batches:
            yield Groups(item.key, np.array([0, len(column)]), column)
