"""Key ranges for a total order.

Map outputs are sorted blocks plus each block's first and last key. Bounds are quantiles of those
keys, so they reflect all the data and no user code runs twice to sample it.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.blocks import BlockReader, BlockWriter
from mapmill.keys.ordinals import normalize
from mapmill.keys.sort import sort_normalized
from mapmill.shuffle.groups import Groups
from mapmill.spec.blob import Blob
from mapmill.storage.base import Store

_INDEX_TAG = 2**63
# Edges are clipped, so huge keys cost no memory. Keys that agree this far share a partition.
_EDGE_BYTES = 256
_ABOVE_ALL = b"\xff" * (_EDGE_BYTES + 1)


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
