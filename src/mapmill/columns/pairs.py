"""The batch in which pairs move between the parts of a task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.spec.failure import Place, show


@dataclass(slots=True)
class Pairs:
    """A batch of key-value pairs, as two columns of equal length."""

    keys: Column
    values: Column

    def __len__(self) -> int:
        return len(self.keys)

    @property
    def nbytes(self) -> int:
        return values.size_of(self.keys) + values.size_of(self.values)

    def take(self, rows: Numbers) -> "Pairs":
        return Pairs(arrays.take(self.keys, rows), arrays.take(self.values, rows))

    def slice(self, start: int, end: int) -> "Pairs":
        return Pairs(self.keys[start:end], self.values[start:end])

    def pair(self, row: int) -> tuple[Any, Any]:
        pair = self.slice(row, row + 1)
        return values.decode(pair.keys)[0], values.decode(pair.values)[0]

    def place(self, source: str, row: int) -> Place:
        return Place(show(self.pair(row)), source)

    def split(self, limit_bytes: int) -> Iterator["Pairs"]:
        """Split into batches of about this size."""
        if self.nbytes <= limit_bytes:
            yield self
            return
        sizes = values.row_bytes(self.keys) + values.row_bytes(self.values)
        for start, end in arrays.spans(sizes, limit_bytes):
            yield self.slice(start, end)

    @staticmethod
    def concat(batches: Sequence["Pairs"]) -> "Pairs":
        return Pairs(
            values.concat([batch.keys for batch in batches]),
            values.concat([batch.values for batch in batches]),
        )
