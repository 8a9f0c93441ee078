"""Deal pairs out to their partitions ungrouped, while they are still in the CPU's cache.

Where few keys repeat, grouping them on the map side saves little and misses the cache at every row.
"""

from collections.abc import Callable, Iterator

import numpy as np

from mapmill.columns import arrays
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.pairs import Pairs
from mapmill.shuffle.groups import Groups

# For each partition. Fewer would spend the time on slicing.
_ROWS_AT_ONCE = 1024


class HashPartitionBuffer:
    def __init__(self, count: int, assign: Callable[[Column], Numbers]) -> None:
        self._assign = assign
        self._fresh: list[Pairs] = []
        self._fresh_rows = 0
        self._partitions: list[list[Pairs]] = [[] for _ in range(count)]

    def add(self, pairs: Pairs) -> None:
        self._fresh.append(pairs)
        self._fresh_rows += len(pairs)
        if self._fresh_rows >= _ROWS_AT_ONCE * len(self._partitions):
            self._deal()

    def _deal(self) -> None:
        pairs, self._fresh, self._fresh_rows = Pairs.concat(self._fresh), [], 0
        partitions = self._assign(pairs.keys)
        pairs = pairs.take(arrays.stable_order(partitions))
        for partition, start, end in arrays.runs_of(partitions):
            self._partitions[partition].append(pairs.slice(start, end))

    def sizes(self) -> Numbers:
        """The pairs of each partition."""
        if self._fresh:
            self._deal()
        return np.array([sum(map(len, batches)) for batches in self._partitions])

    def drain(self) -> Iterator[tuple[int, Groups]]:
        """After `sizes`, which deals what is left."""
        for partition, batches in enumerate(self._partitions):
            if batches:
                self._partitions[partition] = []
                yield partition, Groups.of(Pairs.concat(batches))
