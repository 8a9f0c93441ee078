"""Regroups what readers and earlier steps give into the batches of `@mr.batch(size=N)`."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import pyarrow as pa

from mapmill.columns.pairs import Pairs
from mapmill.spec.failure import Place


class Rows(NamedTuple):
    """Consecutive rows of one file or step."""

    # A list of records, a `pyarrow.RecordBatch` or `Pairs`.
    items: Any
    source: str
    place: Callable[[int], Place]
    # Their types were inferred from Python values.
    is_inferred: bool
    # The number by which `place` knows the first of them.
    first: int = 0

    def slice(self, start: int, end: int) -> "Rows":
        items = self.items
        some = items.slice(start, end) if isinstance(items, Pairs) else items[start:end]
        return self._replace(items=some, first=self.first + start)


class Origins:
    """Where each row of a batch came from."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self._parts = parts
        self._starts = [0, *accumulate(len(part.items) for part in parts)]

    def _part_at(self, row: int) -> int:
        return bisect_right(self._starts, row, hi=len(self._parts)) - 1

    def place(self, row: int) -> Place:
        part = self._parts[at := self._part_at(row)]
        return part.place(part.first + row - self._starts[at])

    def source(self, start: int, end: int) -> str | None:
        """The file or step of these rows, or None if they are from several files."""
        parts = self._parts[self._part_at(start) : self._part_at(max(end - 1, start)) + 1]
        return parts[0].source if all(part.source == parts[0].source for part in parts) else None


def _common_schema(left: pa.Schema, right: pa.Schema) -> pa.Schema | None:
    """None unless they have the same columns, and no value would change its type."""
    if left.equals(right):
        return left
    if left.names != right.names:
        return None
    types = list(zip(left.types, right.types, strict=True))
    if any(one != other and pa.null() not in (one, other) for one, other in types):
        return None
    common = [other if one == pa.null() else one for one, other in types]
    return pa.schema(list(zip(left.names, common, strict=True)))


class Regrouper:
    """Holds rows until there are `size` of them, or until rows come that cannot join them."""

    def __init__(self, size: int, by_source: bool) -> None:
        """With `by_source`, the rows of two files never join."""
        self._size, self._by_source = size, by_source
        self._held: list[Rows] = []
        self._count = 0
        self._kind: object = None
        self._schema: pa.Schema | None = None

    def add(self, rows: Rows, input_name: str) -> Iterator[tuple[Any, list[Rows]]]:
        """Yield each batch that is now complete: its items, and the parts that they came from."""
        kind = input_name, type(rows.items), self._by_source and rows.source
        own = schema = rows.items.schema if isinstance(rows.items, pa.RecordBatch) else None
        if self._held and kind == self._kind and own is not None:
            schema = _common_schema(self._schema, own)
        if kind != self._kind or (own is not None and schema is None):
            yield from self.flush()
            schema = own
        self._kind, self._schema = kind, schema
        start, count = 0, len(rows.items)
        while start < count:
            end = min(start + self._size - self._count, count)
            self._held.append(rows.slice(start, end))
            self._count, start = self._count + end - start, end
            if self._count == self._size:
                yield from self.flush()
                self._schema = own

    def flush(self) -> Iterator[tuple[Any, list[Rows]]]:
        parts, self._held, self._count = self._held, [], 0
        if not parts:
            return
        try:
            joined = self._join([part.items for part in parts])
        except pa.ArrowException:  # A column would pass 2 GB, or a dictionary its index's range.
            yield from ((part.items, [part]) for part in parts)
        else:
            yield joined, parts

    def _join(self, items: list[Any]) -> Any:
        if len(items) == 1:
            return items[0]
        if isinstance(items[0], list):
            return list(chain.from_iterable(items))
        if isinstance(items[0], Pairs):
            return Pairs.concat(items)
        schema = self._schema
        return pa.concat_batches(
            [each if each.schema.equals(schema) else each.cast(schema) for each in items]
        )
