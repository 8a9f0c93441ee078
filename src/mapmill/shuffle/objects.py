"""Order or thin out one key's values by Python's own rules, when they do not fit in memory."""

import heapq
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import chain, groupby, islice
from operator import itemgetter
from typing import Any

import numpy as np

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.blocks import Spilled, SpillFile
from mapmill.shuffle.limits import MERGE_FAN_IN, Limits

Key = Callable[[Any], Any] | None
# What a small value takes as a Python object, beyond its bytes in a column.
_OBJECT_BYTES = 100


def _batches(items: Iterable[Any], limit_bytes: int) -> Iterator[Column]:
    """Columns of about this size. The count per batch grows slowly and shrinks at once."""
    items, count = iter(items), 1
    while batch := list(islice(items, count)):
        column = values.encode(batch)
        weight_bytes = column.nbytes + _OBJECT_BYTES * len(batch)
        count = max(min(2 * count, count * limit_bytes // weight_bytes), 1)
        yield column


def _spill(file: SpillFile, items: Iterable[Any], limits: Limits) -> list[Spilled]:
    return [file.write([column]) for column in _batches(items, limits.batch_bytes)]


def _merged(file: SpillFile, runs: Sequence[list[Spilled]], key: Key) -> Iterator[Any]:
    def items(run: list[Spilled]) -> Iterator[Any]:
        return chain.from_iterable(values.decode(file.read(block)[0]) for block in run)

    return heapq.merge(*map(items, runs), key=key)


def sorted_values(pieces: Iterable[Column], key: Key, limits: Limits) -> Iterator[Any]:
    """What `sorted(values, key=key)` gives."""
    with ExitStack() as files:
        held: list[Any] = []
        runs: list[list[Spilled]] = []
        file, held_bytes = None, 0
        for piece in pieces:
            held += values.decode(piece)
            held_bytes += piece.nbytes + _OBJECT_BYTES * len(piece)
            if held_bytes >= limits.buffer_bytes:
                file = file or files.enter_context(closing(SpillFile(limits.scratch)))
                held.sort(key=key)
                runs.append(_spill(file, held, limits))
                held, held_bytes = [], 0
        held.sort(key=key)
        if file is None:
            yield from held
            return
        runs.append(_spill(file, held, limits))
        del held
        while len(runs) > MERGE_FAN_IN:
            merged = files.enter_context(closing(SpillFile(limits.scratch)))
            runs = [
                _spill(merged, _merged(file, runs[at : at + MERGE_FAN_IN], key), limits)
                for at in range(0, len(runs), MERGE_FAN_IN)
            ]
            file.close()
            file = merged
        yield from _merged(file, runs, key)


def distinct_values(pieces: Iterable[Column], limits: Limits) -> Iterator[Any]:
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
