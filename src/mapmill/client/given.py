"""Inputs that are given from Python: tables with Arrow's stream interface, and `mr.records`.

Each is written to a file as the run begins, a batch at a time, and tasks read that file.
"""

import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, Protocol, TypeGuard
from weakref import WeakSet

from mapmill.spec.blob import Blob
from mapmill.spec.errors import BadValue, UsageError
from mapmill.spec.job import InputFile, UnwrittenInput
from mapmill.spec.units import MB
from mapmill.storage.attempt_files import AttemptFile

if TYPE_CHECKING:
    import pyarrow as pa

# The most rows that are converted at once.
_MAX_ROWS = 65_536
# An Arrow reader that is used up looks like one with no rows.
_used_readers: WeakSet[object] = WeakSet()


class ArrowStream(Protocol):
    """A table or a column of pandas, Polars, DuckDB, Arrow or the like."""

    def __arrow_c_stream__(self, requested_schema: Any = None, /) -> object: ...


def is_arrow_stream(given: object) -> TypeGuard[ArrowStream]:
    return hasattr(type(given), "__arrow_c_stream__")


def refuse_lazy_frame(given: object) -> None:
    if (polars := sys.modules.get("polars")) and isinstance(given, polars.LazyFrame):
        raise UsageError("a LazyFrame has no rows yet: pass its .collect()")


@dataclass(eq=False)
class GivenRecords:
    """An input of Python values, as `mr.records` returns it."""

    items: Iterable[Any]
    was_read: bool = False

    def __iter__(self) -> Iterator[Any]:
        if self.was_read and isinstance(self.items, Iterator):
            raise UsageError(
                "these records come from an iterator that has been read already: "
                "call mr.records with a new one, or with a list"
            )
        self.was_read = True
        return iter(self.items)


def records(items: Iterable[Any] | ArrowStream) -> GivenRecords | ArrowStream:
    """Make an input for `mr.run` from any iterable. Each item is one record."""
    refuse_lazy_frame(items)
    if isinstance(items, GivenRecords) or is_arrow_stream(items):
        return items
    if isinstance(items, str | bytes):
        raise UsageError("records must be a list, such as text.splitlines()")
    if not (isinstance(items, Iterable) or hasattr(items, "__getitem__")):
        raise UsageError(f"records must be a list or another iterable, not {type(items).__name__}")
    return GivenRecords(items)  # type: ignore[arg-type]


def input_of(source: str, given: GivenRecords | ArrowStream, limit: int | None = None) -> InputFile:
    """With a limit, the data is taken only that far, so it may be endless."""
    if not isinstance(given, GivenRecords) and _is_column(given):
        given = GivenRecords(_values_of(source, given))
    if isinstance(given, GivenRecords):
        return UnwrittenInput(
            source, Blob("", 0), "given", write=partial(_write_records, source, given, limit)
        )
    return UnwrittenInput(
        source, Blob("", 0), "arrow", write=partial(_write_table, source, given, limit)
    )


def _write_records(source: str, items: Iterable[Any], limit: int | None, file: AttemptFile) -> None:
    from mapmill.formats.given import write_given

    write_given(file, source, items if limit is None else islice(items, limit))


def _is_column(given: Any) -> bool:
    """A Series or a chunked array."""
    return any(hasattr(type(given), name) for name in ("dtype", "num_chunks"))


def _values_of(source: str, column: Any) -> Iterator[Any]:
    from mapmill.columns import foreign, objects

    rows = getattr(column, "iloc", column)
    for start in range(0, len(column), _MAX_ROWS):
        try:
            part = foreign.recognise(rows[start : start + _MAX_ROWS])
            yield from part if isinstance(part, list) else objects.to_objects(part)
        except BadValue as error:
            raise UsageError(f"a record of {source}: {error}") from None


def _pandas_batches(frame: Any) -> "tuple[pa.Schema, Iterator[pa.RecordBatch]]":
    """By itself, pandas converts all rows at once, and drops or renames an index."""
    import pyarrow as pa

    from mapmill.columns.foreign import with_index_as_columns
    from mapmill.columns.object_columns import require_unaltered

    frame = with_index_as_columns(frame)
    frame = frame.set_axis(list(map(str, frame.columns)), axis=1)
    _require_distinct(list(frame.columns))
    fields = []
    for name, kind in frame.dtypes.items():
        if str(getattr(kind, "categories", frame[name]).dtype).startswith("period"):
            raise ValueError(f"the column {name!r} holds periods, which would be bare numbers")
        try:
            require_unaltered(getattr(kind, "categories", frame[name]))
            fields += pa.Schema.from_pandas(frame[[name]], preserve_index=False)
        except (pa.ArrowException, BadValue, TypeError, OverflowError) as error:
            raise ValueError(f"in the column {name!r}, {error}") from None
    schema = pa.schema(fields)
    convert = partial(pa.Table.from_pandas, schema=schema, preserve_index=False, nthreads=1)
    parts = (convert(frame.iloc[at : at + _MAX_ROWS]) for at in range(0, len(frame), _MAX_ROWS))
    return schema, (batch for part in parts for batch in part.to_batches())


def _require_distinct(names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise ValueError(f"two columns are named {max(names, key=names.count)!r}")


def _batches(table: Any) -> "tuple[pa.Schema, Iterator[pa.RecordBatch]]":
    import pyarrow as pa

    if (pandas := sys.modules.get("pandas")) and isinstance(table, pandas.DataFrame):
        return _pandas_batches(table)
    if (polars := sys.modules.get("polars")) and isinstance(table, polars.DataFrame):
        for name, kind in table.schema.items():
            if kind == polars.Object:
                raise ValueError(f"the column {name!r} holds objects, which would be addresses")
    reader = pa.RecordBatchReader.from_stream(table)
    _require_distinct(reader.schema.names)
    return reader.schema, iter(reader)


def _first_rows(batches: "Iterable[pa.RecordBatch]", rows: int) -> "Iterator[pa.RecordBatch]":
    for batch in batches:
        yield batch.slice(0, rows)
        if (rows := rows - len(batch)) <= 0:
            return


def _write_table(source: str, table: ArrowStream, limit: int | None, file: AttemptFile) -> None:
    import pyarrow as pa

    from mapmill.columns.slices import Slicer, plain_schema

    if isinstance(table, pa.RecordBatchReader):
        if table in _used_readers:
            raise UsageError(
                f"{source} is an Arrow reader that has been read already: make a new one"
            )
        _used_readers.add(table)
    slicer = Slicer(MB, _MAX_ROWS, trusted=True)
    try:
        schema, batches = _batches(table)
    except (pa.ArrowException, BadValue, ValueError) as error:
        raise UsageError(
            f"{source} cannot be read as an Arrow table: {error}; "
            "change that, or pass its rows as dicts to mr.records"
        ) from None
    try:
        with pa.ipc.new_file(file, plain_schema(schema)) as writer:
            for batch in batches if limit is None else _first_rows(batches, limit):
                for part in slicer.slices(batch):
                    writer.write_batch(part)
    except (pa.ArrowException, OSError) as error:
        raise UsageError(f"{source} could not be read to its end: {error}") from error
