"""Write pairs into one file of an output format.

All parts of a CSV or Parquet output share a layout, which is an Arrow schema. Each task surveys
its own pairs, and writes them as a draft in their own layout. If tasks find different layouts,
these are merged and the parts written again, so that a column or type which turns up late is in
every part.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from itertools import chain
from typing import Any, NamedTuple, Protocol, TypeVar

import pyarrow as pa

from mapmill.columns.arrays import Column
from mapmill.columns.blocks import BlockWriter
from mapmill.columns.inference import common_type, storable, to_arrow, transpose
from mapmill.columns.pairs import Pairs
from mapmill.formats.compression import Compressor, compressor
from mapmill.formats.json_text import to_json
from mapmill.formats.render import CsvRenderer, render_lines, survey_csv
from mapmill.formats.rows import Columns, named_columns, row_of
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import SURROGATE, Failure, Place, show
from mapmill.spec.formats import ARRAY_COMMA, ARRAY_END, ARRAY_START, TABLE_FORMATS
from mapmill.spec.job import RunSpec
from mapmill.spec.table import OutputTable
from mapmill.spec.tasks import ToOutput, WrittenFile
from mapmill.spec.units import MB
from mapmill.storage.attempt_files import AttemptFile

T = TypeVar("T")
_EMPTY_LAYOUT = pa.schema([("key", pa.null()), ("value", pa.null())])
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


def cannot_hold(format: str, problem: object) -> str:
    return f"the {format} format cannot hold this output: {problem}; --output-format pairs can"


def _unwritable(format: str, problem: object) -> TaskError:
    return TaskError(Failure(cannot_hold(format, problem), final=True))


class UnwritablePairs(TaskError):
    """Some pairs of a batch do not fit the format. None of the batch has been written."""

    def __init__(self, first: tuple[int, Failure], others: Iterator[tuple[int, Failure]]) -> None:
        super().__init__(first[1])
        # Each one's row and failure. They are found lazily.
        self.faults = chain([first], others)


def _bisect_errors(
    format: str, convert: Callable[[Pairs], object], pairs: Pairs, start: int = 0
) -> Iterator[tuple[int, Failure]]:
    """Halve a batch that cannot be converted, until each pair at fault stands alone."""
    try:
        convert(pairs)
    except BadValue as error:
        problem = cannot_hold(format, error)
    else:
        return
    if half := len(pairs) // 2:
        yield from _bisect_errors(format, convert, pairs.slice(0, half), start)
        yield from _bisect_errors(format, convert, pairs.slice(half, len(pairs)), start + half)
    else:
        key, value = pairs.pair(0)
        yield start, Failure(problem, Place(f"{show(key)}, with {show(value)}"), final=True)


def _converted(
    format: str,
    convert: Callable[[Pairs], T],
    pairs: Pairs,
    dry_run: Callable[[Pairs], object] | None = None,
) -> T:
    """`dry_run` replaces a `convert` that has side effects while bad pairs are searched for."""
    try:
        return convert(pairs)
    except BadValue as error:
        faults = _bisect_errors(format, dry_run or convert, pairs)
        if first := next(faults, None):
            raise UnwritablePairs(first, faults) from None
        raise _unwritable(format, error) from None


class Surveyed(NamedTuple):
    """A batch of pairs as the columns of a table."""

    layout: pa.Schema
    columns: Columns
    # For Parquet: the same columns, each in its own Arrow type.
    typed: dict[str, Column]
    # For CSV and TSV: some cell holds one.
    has_line_breaks: bool = False


def _surveyed(format: str, pairs: Pairs, null_keys: bool = False) -> Surveyed:
    if format not in TABLE_FORMATS:
        render_lines(format, pairs)
        return Surveyed(pa.schema([]), {}, {})
    columns = named_columns(pairs, OutputTable(), null_keys)
    if format == "parquet":
        typed = {name: to_arrow(column) for name, column in columns.items()}
        return Surveyed(pa.schema([(name, typed[name].type) for name in typed]), columns, typed)
    breaks = list(map(survey_csv, columns.values()))
    return Surveyed(pa.schema([(name, pa.null()) for name in columns]), columns, {}, any(breaks))


def require_writable(format: str, pairs: Pairs) -> None:
    """Raise BadValue if the format cannot hold these pairs."""
    _surveyed(format, pairs)


def is_plainly_writable(format: str, key: Any, value: Any) -> bool:
    """A quick test of one pair. What does not pass it may still pass `require_writable`."""
    row = row_of(key, value)
    try:
        if format in TABLE_FORMATS:
            transpose([row])
        # Parquet lacks some of what JSON has, such as lists of mixed types.
        if format == "parquet":
            return all(map(_is_plain_scalar, row.values()))
        return bool(to_json([row]))
    except BadValue:
        return False


def _is_plain_scalar(item: Any) -> bool:
    if type(item) is int:
        return abs(item) < 2**63
    if type(item) is str:
        return not SURROGATE.search(item)
    return item is None or type(item) in (bool, float, bytes)


def _merge_layouts(format: str, layouts: Sequence[pa.Schema]) -> pa.Schema:
    if not (found := [layout for layout in layouts if len(layout)]):
        return _EMPTY_LAYOUT
    try:
        merged = pa.schema(common_type([pa.struct(layout) for layout in found]))
    except BadValue as error:
        raise _unwritable(format, error) from None
    names = merged.names
    if "key" in names and "value" in names[: names.index("key")]:
        return merged.remove(names.index("key")).insert(0, merged.field("key"))
    return merged


class Survey:
    """Infers the layout of one task's pairs, and raises UnwritablePairs if some do not fit."""

    def __init__(self, format: str, null_keys: bool) -> None:
        self._format, self._null_keys = format, null_keys
        self._layouts: dict[pa.Schema, None] = {}
        self.has_line_breaks = False

    def add(self, pairs: Pairs) -> Surveyed:
        survey = partial(_surveyed, self._format, null_keys=self._null_keys)
        found = _converted(self._format, survey, pairs)
        self._layouts[found.layout] = None
        self.has_line_breaks |= found.has_line_breaks
        return found

    def result(self) -> bytes:
        if not any(map(len, self._layouts)):
            return b""
        return bytes(_merge_layouts(self._format, list(self._layouts)).serialize())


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
        self._put(_converted(self._format, self._render, pairs))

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
        if lines := _converted(self._format, self._render, pairs):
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
        self, file: AttemptFile, format: str, run: RunSpec, output: ToOutput, names: Sequence[str]
    ) -> None:
        self._names, self._null_keys = names, output.null_keys
        self.renderer = CsvRenderer(
            b"," if format == "csv" else b"\t", run.exact_csv, output.null_keys
        )
        super().__init__(file, format, run, partial(self._rows, self.renderer))
        # Much TSV has no quoting. Quoted names tell a reader that a quote here may span lines.
        self._put(self.renderer.header(names, format == "tsv" and output.has_line_breaks))

    def _rows(
        self, renderer: CsvRenderer, pairs: Pairs, found: Surveyed | None = None
    ) -> memoryview:
        columns = found.columns if found else named_columns(pairs, OutputTable(), self._null_keys)
        return renderer.rows([columns.get(name, [None] * len(pairs)) for name in self._names])

    def write(self, pairs: Pairs) -> None:
        dry_run = partial(self._rows, copy(self.renderer))
        self._put(_converted(self._format, self._render, pairs, dry_run))

    def write_surveyed(self, pairs: Pairs, found: Surveyed) -> None:
        self._put(self._rows(self.renderer, pairs, found))


class _ParquetWriter:
    def __init__(
        self,
        file: AttemptFile,
        run: RunSpec,
        layout: pa.Schema,
        buffer_bytes: int,
        null_keys: bool,
    ) -> None:
        import pyarrow.parquet as pq

        layout = pa.schema(storable(pa.struct(layout)))
        self._layout, self._limit_bytes = layout, min(buffer_bytes // 2, _ROW_GROUP_BYTES)
        self._batches: list[pa.RecordBatch] = []
        self._file, self._footer_bytes = file, 0
        self._buffered_bytes, self._null_keys = 0, null_keys
        try:
            self._writer = pq.ParquetWriter(
                file,
                layout,
                compression=run.compression or "snappy",
                compression_level=run.compression_level,
            )
        except pa.ArrowNotImplementedError as error:
            raise _unwritable("parquet", error) from None

    def _batch(self, pairs: Pairs, found: Surveyed | None = None) -> pa.RecordBatch:
        columns = found.columns if found else named_columns(pairs, OutputTable(), self._null_keys)
        typed = found.typed if found else {}
        converted = [
            typed[field.name]
            if field.name in typed and typed[field.name].type == field.type
            else to_arrow(columns.get(field.name, [None] * len(pairs)), field.type)
            for field in self._layout
        ]
        return pa.RecordBatch.from_arrays(converted, schema=self._layout)

    def write(self, pairs: Pairs) -> None:
        self._add(_converted("parquet", self._batch, pairs))

    def write_surveyed(self, pairs: Pairs, found: Surveyed) -> None:
        self._add(self._batch(pairs, found))

    def _add(self, batch: pa.RecordBatch) -> None:
        self._batches.append(batch)
        self._buffered_bytes += batch.nbytes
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
    """Writes Mapmill's own `pairs` format."""

    def __init__(self, file: AttemptFile) -> None:
        self._file, self._blocks = file, BlockWriter(file)

    def write(self, pairs: Pairs) -> None:
        self._blocks.write([pairs.keys, pairs.values])

    def flush(self) -> int:
        return self._file.size

    def close(self) -> None:
        self._blocks.finish()


def open_writer(
    file: AttemptFile, format: str, run: RunSpec, output: ToOutput, buffer_bytes: int
) -> Writer:
    if format == "pairs":
        return PairsWriter(file)
    if format not in TABLE_FORMATS:
        render = partial(render_lines, format, null_keys=output.null_keys)
        if format == "json":
            return _JsonArrayWriter(file, run, render, brackets=not output.elements_only)
        return _StreamWriter(file, format, run, render)
    layout = _merge_layouts(
        format, [pa.ipc.read_schema(pa.py_buffer(each)) for each in output.layouts]
    )
    return _table_writer(file, format, run, output, layout, buffer_bytes)


def _table_writer(
    file: AttemptFile,
    format: str,
    run: RunSpec,
    output: ToOutput,
    layout: pa.Schema,
    buffer_bytes: int,
) -> CsvWriter | _ParquetWriter:
    if format == "parquet":
        return _ParquetWriter(file, run, layout, buffer_bytes, output.null_keys)
    return CsvWriter(file, format, run, output, layout.names)


class Draft:
    """A part of a table, written in the layout of its first batch for as long as that holds.

    It is given up at a batch that does not fit. The stage that then writes the part reports errors.
    """

    def __init__(
        self, file: AttemptFile, format: str, run: RunSpec, null_keys: bool, buffer_bytes: int
    ) -> None:
        self._file, self._format, self._null_keys = file, format, null_keys
        self._open = partial(_table_writer, file, format, run, buffer_bytes=buffer_bytes)
        self._layout: pa.Schema | None = None
        self._has_line_breaks = False
        self.writer: CsvWriter | _ParquetWriter | None = None

    def add(self, pairs: Pairs, found: Surveyed) -> None:
        try:
            if self._layout is None:
                self._layout = _merge_layouts(self._format, [found.layout])
                self._has_line_breaks = found.has_line_breaks
                output = ToOutput((), self._null_keys, found.has_line_breaks)
                self.writer = self._open(output, self._layout)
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
        if self._format == "tsv" and found.has_line_breaks > self._has_line_breaks:
            return False
        return bool(_merge_layouts(self._format, [self._layout, found.layout]) == self._layout)

    def commit(self, pairs: int, layout: bytes) -> WrittenFile | None:
        """Keep the file if it has the layout that the survey of all its pairs has found."""
        if self.writer and self._layout and bytes(self._layout.serialize()) == layout:
            self.writer.close()
            return self._file.commit(pairs)
        self._give_up()
        return None


def as_arrow(
    read: Callable[[], Iterable[Pairs]], table: OutputTable, null_keys: bool
) -> pa.RecordBatchReader:
    """Stored pairs as the table that a Parquet output would hold. `read` is called more than once.

    Raises TaskError if no table can hold them.
    """
    survey = Survey("parquet", null_keys)
    for pairs in read():
        survey.add(pairs)
    layout = pa.schema(storable(pa.struct(_merge_layouts("parquet", list(survey._layouts)))))

    def batch(pairs: Pairs) -> pa.RecordBatch:
        columns = named_columns(pairs, table, null_keys)
        typed = [to_arrow(columns.get(f.name, [None] * len(pairs)), f.type) for f in layout]
        return pa.RecordBatch.from_arrays(typed, schema=layout)

    return pa.RecordBatchReader.from_batches(layout, map(batch, read()))
