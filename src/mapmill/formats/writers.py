"""Write pairs into one file of an output format.

All parts of a CSV or Parquet output share a layout. Each task writes its pairs as a draft in their
own layout. If tasks find different layouts, these are merged and the parts written again, so that
a column or type which turns up late is in every part.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any, Protocol

import pyarrow as pa

from mapmill.columns.blocks import BlockWriter
from mapmill.columns.pairs import Pairs
from mapmill.formats.compression import Compressor, compressor
from mapmill.formats.layouts import Survey, Surveyed, Table, converted, read_schema, unwritable
from mapmill.formats.render import CsvRenderer
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import Failure
from mapmill.spec.formats import ARRAY_COMMA, ARRAY_END, ARRAY_START, TABLE_FORMATS
from mapmill.spec.job import RunSpec
from mapmill.spec.table import ONLY_PARTITIONS
from mapmill.spec.tasks import ToOutput, WrittenFile
from mapmill.spec.units import MB
from mapmill.storage.attempt_files import AttemptFile

# Small enough to be the unit of splitting for whoever reads the file next.
_ROW_GROUP_BYTES = 32 * MB
# About what each column of each row group adds to a Parquet file's footer.
_FOOTER_ENTRY_BYTES = 100


class Writer(Protocol):
    """Writes batches of pairs to one output file."""

    def write(self, pairs: Pairs) -> None: ...

    def flush(self) -> int:
        """Write what is buffered, and return about the size that closing the file would give."""

    def close(self) -> None: ...


class _StreamWriter:
    def __init__(
        self, file: AttemptFile, format: str, run: RunSpec, render: Callable[[Pairs], Any]
    ) -> None:
        self._file, self._format, self._render = file, format, render
        self._run = run
        self._compressor: Compressor | None = None

    def _put(self, data: bytes | memoryview) -> None:
        if compression := self._run.compression:
            self._compressor = self._compressor or compressor(
                compression, self._run.compression_level
            )
            data = self._compressor.compress(data)
        self._file.write(data)

    def write(self, pairs: Pairs) -> None:
        self._put(converted(self._format, self._render, pairs))

    def flush(self) -> int:
        if self._compressor:
            self._file.write(self._compressor.flush())
            self._compressor = None
        return self._file.size

    def close(self) -> None:
        if not self._file.size:  # Even an empty compressed file needs a stream.
            self._put(b"")
        self.flush()


class _JsonArrayWriter(_StreamWriter):
    """Writes the lines of JSON Lines as the elements of an array, each on a line of its own."""

    def __init__(
        self, file: AttemptFile, run: RunSpec, render: Callable[[Pairs], Any], brackets: bool
    ) -> None:
        super().__init__(file, "json", run, render)
        self._brackets, self._separator = brackets, b"\n"
        if brackets:
            self._put(ARRAY_START)

    def write(self, pairs: Pairs) -> None:
        if lines := converted(self._format, self._render, pairs):
            self._put(self._separator)
            self._separator = ARRAY_COMMA + b"\n"
            self._put(bytes(lines[:-1]).replace(b"\n", self._separator))

    def close(self) -> None:
        if self._brackets:
            self._put(ARRAY_END)
        super().close()


class CsvWriter(_StreamWriter):
    """Writes CSV or TSV, and counts the cells that it keeps a spreadsheet from computing."""

    def __init__(
        self, file: AttemptFile, table: Table, run: RunSpec, output: ToOutput, names: Sequence[str]
    ) -> None:
        self._names, self._table, format = names, table, table.format
        self.renderer = CsvRenderer(
            b"," if format == "csv" else b"\t", run.exact_csv, output.null_keys
        )
        super().__init__(file, format, run, partial(self._rows, self.renderer))
        # Much TSV has no quoting. Quoted names tell a reader that a quote here may span lines.
        self._put(self.renderer.header(names, format == "tsv" and output.has_line_breaks))

    def _rows(
        self, renderer: CsvRenderer, pairs: Pairs, found: Surveyed | None = None
    ) -> memoryview:
        columns = found.columns if found else self._table.columns(pairs)
        return renderer.rows([columns.get(name, [None] * len(pairs)) for name in self._names])

    def write(self, pairs: Pairs) -> None:
        dry_run = partial(self._rows, copy(self.renderer))
        self._put(converted(self._format, self._render, pairs, dry_run))

    def write_surveyed(self, pairs: Pairs, found: Surveyed) -> None:
        self._put(self._rows(self.renderer, pairs, found))


class ParquetWriter:
    """Writes Parquet, in row groups that fit its buffer."""

    def __init__(
        self,
        file: AttemptFile,
        run: RunSpec,
        layout: pa.Schema,
        buffer_bytes: int,
        table: Table,
    ) -> None:
        import pyarrow.parquet as pq

        self._layout, self._limit_bytes = layout, min(buffer_bytes // 2, _ROW_GROUP_BYTES)
        self._batches: list[pa.RecordBatch] = []
        self._file, self._footer_bytes = file, 0
        self._buffered_bytes, self._table = 0, table
        # The size in Arrow's form of all that it has been given.
        self.added_bytes = 0
        try:
            self._writer = pq.ParquetWriter(
                file,
                layout,
                compression=run.compression or "snappy",
                compression_level=run.compression_level,
            )
        except pa.ArrowNotImplementedError as error:
            raise unwritable("parquet", error) from None

    def write(self, pairs: Pairs) -> None:
        self._add(converted("parquet", partial(self._table.batch, self._layout), pairs))

    def write_surveyed(self, pairs: Pairs, found: Surveyed) -> None:
        self._add(self._table.batch(self._layout, pairs, found))

    def _add(self, batch: pa.RecordBatch) -> None:
        self._batches.append(batch)
        self._buffered_bytes += (size := batch.nbytes)
        self.added_bytes += size
        if self._buffered_bytes >= self._limit_bytes:
            self._write_row_group()

    def _write_row_group(self) -> None:
        if self._batches:
            self._writer.write_table(pa.Table.from_batches(self._batches))
            self._footer_bytes += _FOOTER_ENTRY_BYTES * len(self._layout)
        self._batches, self._buffered_bytes = [], 0

    def flush(self) -> int:
        self._write_row_group()
        return self._file.size + self._footer_bytes

    def close(self) -> None:
        self._write_row_group()
        self._writer.close()


class PairsWriter:
    """Writes Mapmill's own `pairs` format. With a `table`, each pair must suit its columns."""

    def __init__(self, file: AttemptFile, table: Table | None = None) -> None:
        self._file, self._blocks, self._table = file, BlockWriter(file), table

    def write(self, pairs: Pairs) -> None:
        if self._table:
            converted("pairs", self._table.columns, pairs)
        self._blocks.write([pairs.keys, pairs.values])

    def flush(self) -> int:
        return self._file.size

    def close(self) -> None:
        self._blocks.finish()


def open_writer(
    file: AttemptFile, table: Table, run: RunSpec, output: ToOutput, buffer_bytes: int
) -> Writer:
    if table.format == "pairs":
        return PairsWriter(file, table if table.settings.is_declared else None)
    if table.format == "json":
        return _JsonArrayWriter(file, run, table.lines, brackets=not output.elements_only)
    if table.format not in TABLE_FORMATS:
        return _StreamWriter(file, table.format, run, table.lines)
    layout = table.stored(table.merged(list(map(read_schema, output.layouts))))
    if table.format == "parquet" and (partition_by := table.settings.partition_by):
        # Readers add these from the folders' names, and some fail if a file has them too.
        layout = pa.schema([f for f in layout if f.name not in partition_by], layout.metadata)
        if not len(layout):
            raise TaskError(Failure(ONLY_PARTITIONS, final=True))
    return _table_writer(file, table, run, output, layout, buffer_bytes)


def _table_writer(
    file: AttemptFile,
    table: Table,
    run: RunSpec,
    output: ToOutput,
    layout: pa.Schema,
    buffer_bytes: int,
) -> CsvWriter | ParquetWriter:
    if table.format == "parquet":
        return ParquetWriter(file, run, layout, buffer_bytes, table)
    return CsvWriter(file, table, run, output, layout.names)


class Draft:
    """A part of a table, written in the layout of its first batch for as long as that holds.

    It is given up at a batch that does not fit. The stage that then writes the part reports errors.
    """

    def __init__(self, file: AttemptFile, survey: Survey, run: RunSpec, buffer_bytes: int) -> None:
        self._file, self._survey, self._run, self._buffer_bytes = file, survey, run, buffer_bytes
        # The layout of the first batch, and the file's schema.
        self._first: pa.Schema | None = None
        self._schema: pa.Schema | None = None
        self._has_line_breaks = False
        self.writer: CsvWriter | ParquetWriter | None = None

    def add(self, pairs: Pairs, found: Surveyed) -> None:
        table = self._survey.table
        try:
            if self._first is None:
                self._first, self._has_line_breaks = found.layout, found.has_line_breaks
                self._schema = table.stored(table.merged([found.layout]))
                output = ToOutput((), table.null_keys, found.has_line_breaks)
                self.writer = _table_writer(
                    self._file, table, self._run, output, self._schema, self._buffer_bytes
                )
            if self.writer and self._fits(found):
                self.writer.write_surveyed(pairs, found)
                return
        except (BadValue, TaskError):
            pass
        self._give_up()

    def _give_up(self) -> None:
        self._file.discard()
        self.writer = None

    def _fits(self, found: Surveyed) -> bool:
        table = self._survey.table
        if table.format == "tsv" and found.has_line_breaks > self._has_line_breaks:
            return False
        return self._survey.is_settled and (
            found.layout == self._first
            or table.stored(table.merged([self._first, found.layout])) == self._schema
        )

    def commit(self, pairs: int, schema: pa.Schema | None) -> WrittenFile | None:
        """Keep the file if it has the schema that the survey of all its pairs has found."""
        if self.writer and schema is not None and schema == self._schema:
            self.writer.close()
            return self._file.commit(pairs)
        self._give_up()
        return None
