"""Count what a map attempt writes, to show skew and what a combiner would save."""

import zlib
from collections import Counter

import numpy as np

from mapmill.columns import arrays, values
from mapmill.shuffle.groups import Groups
from mapmill.spec.failure import shorten, show
from mapmill.spec.figures import HOT_KEYS, PARTITION_BINS, SHOWN_CHARACTERS, Shuffled

# A key with less than this share of a run is not hot.
_LEAST_SHARE = 1 / 200


def _name(key: object) -> str:
    if len(text := show(key)) <= SHOWN_CHARACTERS:
        return text
    return f"{shorten(text, SHOWN_CHARACTERS)} ({zlib.crc32(text.encode()):08x})"


class Census:
    def __init__(self, reducers: int) -> None:
        self._reducers, self._hot = reducers, Counter[str]()
        self._bins: list[int] = []
        self.pairs = self._keys = 0

    def count_run(self, groups: Groups) -> None:
        self.pairs, self._keys = self.pairs + len(groups.values), self._keys + len(groups)
        if not groups.one_value_each:
            counts = np.diff(groups.offsets)
            rows = np.flatnonzero(counts > max(_LEAST_SHARE * len(groups.values), 1))
            rows = rows[np.argsort(-counts[rows], kind="stable")[:HOT_KEYS]]
            names = map(_name, values.decode(arrays.take(groups.keys, rows)))
            self._hot.update(dict(zip(names, counts[rows].tolist(), strict=True)))

    def count_bytes(self, partition: int, size: int) -> None:
        self._bins = self._bins or [0] * min(self._reducers, PARTITION_BINS)
        self._bins[partition * len(self._bins) // self._reducers] += size

    def result(self, combinable: bool) -> Shuffled:
        hot = tuple(self._hot.most_common(HOT_KEYS))
        return Shuffled(self._reducers, self.pairs, self._keys * combinable, tuple(self._bins), hot)
