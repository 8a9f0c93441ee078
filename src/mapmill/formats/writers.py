"""Write pairs into one file of an output format."""

import gzip
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol, TypeVar

import pyarrow as pa

from mapmill.columns.blocks import BlockWriter
from mapmill.columns.inference import to_arrow
from mapmill.columns.pairs import Pairs
from mapmill.formats import tables
from mapmill.formats.render import render_csv, render_lines
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import Failure, Place, show
from mapmill.spec.units import MB
from mapmill.storage.outbox import OutFile

T = TypeVar("T")
# Small enough to be the unit of splitting for whoever reads the file next.
_ROW_GROUP_BYTES = 32 * MB


class Writer(Protocol):
    def write(self, pairs: Pairs) -> None: ...

    def close(self) -> None: ...


def _unwritable(format: str, problem: object, place: Place | None = None) -> TaskError:
    message = f"the {format} format cannot hold this output: {problem}; --output-format pairs can"
    return TaskError(Failure(message, place, final=True))


def _converted(format: str, convert: Callable[[Pairs], T], pairs: Pairs) -> T:
    """Convert a batch. If that fails, halve it until the pair at fault stands alone."""
    try:
        return convert(pairs)
    except BadValue as error:
        if len(pairs) == 1:
            key, value = pairs.pair(0)
            raise _unwritable(format, error, Place(f"{show(key)}, with {show(value)}")) from None
        _converted(format, convert, pairs.slice(0, len(pairs) // 2))
        _converted(format, convert, pairs.slice(len(pairs) // 2, len(pairs)))
        raise _unwritable(format, error) from None


def _merged(format: str, layouts: Sequence[pa.Schema]) -> pa.Schema:
    try:
        return tables.merge_layouts(layouts)
    except BadValue as error:
        raise _unwritable(format, error) from None


class Survey:
    """Learns the columns that the pairs of one task need."""

    def __init__(self, format: str) -> None:
        self._format = format
        self._layouts: dict[pa.Schema, None] = {}

    def add(self, pairs: Pairs) -> None:
        layout_of = partial(tables.layout_of, format=self._format)
        self._layouts[_converted(self._format, layout_of, pairs)] = None

    def result(self) -> bytes:
        if not any(map(len, self._layouts)):
            return b""
        return bytes(_merged(self._format, list(self._layouts)).serialize())


class _StreamWriter:
    def __init__(
        self, file: OutFile, format: str, compression: str | None, render: Callable[[Pairs], Any]
    ) -> None:
        self._format, self._render = format, render
        self.stream: Any = file
        if compression == "gzip":
            self.stream = gzip.GzipFile("", "wb", compresslevel=6, fileobj=file, mtime=0)
        elif compression:
            self.stream = pa.CompressedOutputStream(pa.PythonFile(file, "w"), compression)

    def write(self, pairs: Pairs) -> None:
        self.stream.write(_converted(self._format, self._render, pairs))

    def close(self) -> None:
        self.stream.close()


def _csv_rows(separator: bytes, names: Sequence[str], pairs: Pairs) -> memoryview:
    columns = tables.columns_of(pairs)
    return render_csv([columns.get(name, [None] * len(pairs)) for name in names], separator)


class _ParquetWriter:
    def __init__(
        self, file: OutFile, compression: str | None, layout: pa.Schema, buffer_bytes: int
    ) -> None:
        import pyarrow.parquet as pq

        self._layout, self._limit_bytes = layout, min(buffer_bytes // 2, _ROW_GROUP_BYTES)
        self._batches: list[pa.RecordBatch] = []
        self._buffered_bytes = 0
        try:
            self._writer = pq.ParquetWriter(file, layout, compression=compression or "snappy")
        except pa.ArrowNotImplementedError as error:
            raise _unwritable("parquet", error) from None

    def _batch(self, pairs: Pairs) -> pa.RecordBatch:
        columns = tables.columns_of(pairs)
        converted = [
            to_arrow(columns.get(field.name, [None] * len(pairs)), field.type)
            for field in self._layout
        ]
        return pa.RecordBatch.from_arrays(converted, schema=self._layout)

    def write(self, pairs: Pairs) -> None:
        self._batches.append(_converted("parquet", self._batch, pairs))
        self._buffered_bytes += self._batches[-1].nbytes
        if self._buffered_bytes >= self._limit_bytes:
            self._write_row_group()

    def _write_row_group(self) -> None:
        if self._batches:
            self._writer.write_table(pa.Table.from_batches(self._batches))
        self._batches, self._buffered_bytes = [], 0

    def close(self) -> None:
        self._write_row_group()
        self._writer.close()


class _PairsWriter:
    def __init__(self, file: OutFile) -> None:
        self._blocks = BlockWriter(file)

    def write(self, pairs: Pairs) -> None:
        self._blocks.write([pairs.keys, pairs.values])

    def close(self) -> None:
        self._blocks.finish()


def open_writer(
    file: OutFile,
    format: str,
    compression: str | None = None,
    layouts: Sequence[bytes] = (),
    buffer_bytes: int = 0,
) -> Writer:
    if format == "pairs":
        return _PairsWriter(file)
    layout = _merged(format, [pa.ipc.read_schema(pa.py_buffer(layout)) for layout in layouts])
    if format == "parquet":
        return _ParquetWriter(file, compression, layout, buffer_bytes)
    if format not in ("csv", "tsv"):
        return _StreamWriter(file, format, compression, partial(render_lines, format))
    separator = b"," if format == "csv" else b"\t"
    writer = _StreamWriter(file, format, compression, partial(_csv_rows, separator, layout.names))
    writer.stream.write(render_csv([[name] for name in layout.names], separator))
    return writer
