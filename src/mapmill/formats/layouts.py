"""Find the layout of a table, which is an Arrow schema, and convert pairs to its columns.

A column's type is the one that `output_schema` declares, or else the one that it had in its source
if all its values fit, or else the one that its values suggest. Each task surveys its own pairs.
Where tasks disagree on a source's type, the planner has them survey again.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
from msgspec.structs import replace

from mapmill.columns import objects, values
from mapmill.columns.arrays import Column
from mapmill.columns.casting import family_of_type, plainly_fits, to_field
from mapmill.columns.inference import common_type, storable, to_arrow, transpose
from mapmill.columns.pairs import Pairs
from mapmill.formats.hive_folders import partition_folders, plainly_has_folder
from mapmill.formats.json_text import to_json
from mapmill.formats.render import render_lines, render_objects, survey_csv
from mapmill.formats.rows import Columns, Mismatch, named_columns, record_fields, row_of
from mapmill.formats.source_types import kept_types
from mapmill.spec.errors import BadValue, TaskError
from mapmill.spec.failure import SURROGATE, Failure, Place, show
from mapmill.spec.formats import TABLE_FORMATS
from mapmill.spec.table import COLUMN_FORMATS, OutputTable, SourceTypes, TypeFindings, in_order

T = TypeVar("T")
_EMPTY_LAYOUT = pa.schema([("key", pa.null()), ("value", pa.null())])


def cannot_hold(format: str, problem: object) -> str:
    if isinstance(problem, Mismatch):
        return str(problem)
    return f"the {format} format cannot hold this output: {problem}; --output-format pairs can"


def unwritable(format: str, problem: object) -> TaskError:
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


def converted(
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
        raise unwritable(format, error) from None


@lru_cache(64)
def read_schema(data: bytes) -> pa.Schema:
    return pa.ipc.read_schema(pa.py_buffer(data))


def _as_declared(column: Column | list[Any], field: pa.Field) -> Column:
    try:
        return to_field(column, field, declared=True)
    except BadValue as error:
        problem = error
    while len(column) > 1:
        try:
            to_field(first := column[: len(column) // 2], field, declared=True)
            column = column[len(first) :]
        except BadValue:
            column = first
    try:
        to_field(column, field, declared=True)
    except BadValue as error:
        problem = error
    (value,) = column if isinstance(column, list) else values.decode(column)
    raise Mismatch(
        f"the column {field.name!r} is {field.type} in output_schema, "
        f"and cannot hold {show(value)}: {problem}"
    )


def _declared(columns: Columns, schema: pa.Schema, rows: int) -> dict[str, Column]:
    if unknown := columns.keys() - set(schema.names):
        raise Mismatch(
            f"the column {min(unknown)!r} is not in output_schema ({', '.join(schema.names)})"
        )
    return {f.name: _as_declared(columns.get(f.name, pa.nulls(rows)), f) for f in schema}


class Surveyed(NamedTuple):
    """A batch of pairs as the columns of a table."""

    layout: pa.Schema
    columns: Columns
    # For Parquet: the same columns, each in its own Arrow type.
    typed: dict[str, Column]
    # For CSV and TSV: some cell holds one.
    has_line_breaks: bool = False
    # Whether each column that has a source's type fits it. A dict's fields are "column.field".
    fits: Mapping[str, bool] = {}


class Table:
    """The rules by which one output's pairs become columns in a format."""

    def __init__(self, format: str, settings: OutputTable, null_keys: bool = False) -> None:
        self.format, self.settings, self.null_keys = format, settings, null_keys
        self._schema = read_schema(settings.schema) if settings.schema else None
        self._is_typed = format == "parquet"
        keeps_types = self._is_typed and not settings.schema
        self._source_types = kept_types(replace(settings, misfits=())) if keeps_types else {}

    def _kept(self, name: str, within: str = "") -> pa.DataType | None:
        """The source's type for a column, or for a field `within` one, unless it is a misfit."""
        return None if within + name in self.settings.misfits else self._source_types.get(name)

    def columns(self, pairs: Pairs) -> Columns:
        """Checked against `output_schema`, and in its order, but as the job yielded them."""
        columns = named_columns(pairs, self.settings, self.null_keys)
        if self._schema is None:
            return columns
        typed = _declared(columns, self._schema, len(pairs))
        return {name: columns.get(name, pa.nulls(len(pairs))) for name in typed}

    def lines(self, pairs: Pairs) -> memoryview:
        if self.settings.is_declared and self.format in COLUMN_FORMATS:
            return render_objects(self.columns(pairs))
        return render_lines(self.format, pairs, self.null_keys)

    def folders(self, pairs: Pairs) -> Column:
        return partition_folders(pairs, self.settings, self.null_keys, self._partition_values)

    def _partition_values(self, name: str, column: Column) -> list[Any]:
        """In their declared type, so that 1 and 1.0, or one time in two zones, share a folder."""
        if self._schema is not None:
            field = self._schema.field(name)
            family = family_of_type(field.type)
            if family in ("int", "Decimal", "datetime with a zone") or field.type == pa.float64():
                return objects.to_objects(_as_declared(column, field))
        return values.decode(column)

    def survey(self, pairs: Pairs) -> Surveyed:
        """Raises BadValue if the output cannot hold these pairs."""
        if self.settings.partition_by:
            self.folders(pairs)
        if self.format not in TABLE_FORMATS:
            (self.columns if self.format == "pairs" else self.lines)(pairs)
            return Surveyed(pa.schema([]), {}, {})
        if not self._is_typed:
            columns = self.columns(pairs)
            breaks = list(map(survey_csv, columns.values()))
            layout = pa.schema([(name, pa.null()) for name in columns])
            return Surveyed(layout, columns, {}, any(breaks))
        columns = named_columns(pairs, self.settings, self.null_keys)
        if self._schema is not None:
            return Surveyed(self._schema, columns, _declared(columns, self._schema, len(pairs)))
        fits: dict[str, bool] = {}
        typed = {name: self._typed(name, column, fits) for name, column in columns.items()}
        layout = pa.schema([(name, typed[name].type) for name in typed])
        return Surveyed(layout, columns, typed, fits=fits)

    def _typed(
        self, name: str, column: Column | list[Any], fits: dict[str, bool], within: str = ""
    ) -> Column:
        """In its source's type if it fits, which is noted in `fits`, or else in its own."""
        if (kind := self._kept(name, within)) is not None:
            fits[within + name] = False
            with suppress(BadValue):
                array = to_field(column, pa.field(name, kind), declared=False)
                fits[within + name] = True
                return array
        if self._source_types and not within:
            column, fields, mask = record_fields(column)
            if fields:
                children = [self._typed(*each, fits, f"{name}.") for each in fields.items()]
                return pa.StructArray.from_arrays(children, list(fields), mask=mask)
        return to_arrow(column, name=within and name)

    def is_plainly_writable(self, key: Any, value: Any) -> bool:
        """A quick test of one pair. What does not pass it may still pass `survey`."""
        if self.settings.partition_by and not plainly_has_folder(key, value, self.settings):
            return False
        has_columns = self.format in COLUMN_FORMATS
        try:
            row = row_of(key, value, self.settings.columns if has_columns else ())
            if self._schema is not None and has_columns:
                fields = self._schema
                if len(row) != len(fields) or not all(
                    field.name in row and plainly_fits(row[field.name], field) for field in fields
                ):
                    return False
            if self.format in TABLE_FORMATS:
                transpose([row])
            # Parquet lacks some of what JSON has, such as lists of mixed types.
            if self._is_typed:
                return self._schema is not None or all(map(_is_plain_scalar, row.values()))
            return self.format == "pairs" or bool(to_json([row]))
        except BadValue:
            return False

    def merged(self, layouts: Sequence[pa.Schema]) -> pa.Schema:
        """The layout of all the pairs that these layouts were found in."""
        if self._schema is not None and self._is_typed:
            return self._schema
        if not (found := [layout for layout in layouts if len(layout)]):
            names = self.settings.columns if self._schema is None else self._schema.names
            kinds = [pa.null() if (kind := self._kept(n)) is None else kind for n in names]
            return pa.schema(list(zip(names, kinds, strict=True)) or _EMPTY_LAYOUT)
        try:
            merged = pa.schema(common_type([pa.struct(layout) for layout in found]))
        except BadValue as error:
            raise unwritable(self.format, error) from None
        names = merged.names
        if not self.settings.is_declared and "key" in names and "value" in names:  # noqa: SIM102
            if names.index("value") < names.index("key"):
                return merged.remove(names.index("key")).insert(0, merged.field("key"))
        return merged

    def stored(self, layout: pa.Schema) -> pa.Schema:
        """The schema of a file with this layout."""
        if self._schema is not None or not self._is_typed:
            return layout
        return pa.schema(map(self._stored, layout))

    def _stored(self, field: pa.Field, within: str = "") -> pa.Field:
        kind = field.type
        if self._kept(field.name, within) is not None:
            return field
        if not within and pa.types.is_struct(kind) and kind.num_fields:
            return field.with_type(pa.struct([self._stored(f, f"{field.name}.") for f in kind]))
        return field.with_type(storable(kind))

    def batch(
        self, schema: pa.Schema, pairs: Pairs, found: Surveyed | None = None
    ) -> pa.RecordBatch:
        """`schema` comes from `stored`."""
        columns = found.columns if found else named_columns(pairs, self.settings, self.null_keys)
        typed = found.typed if found else {}
        converted = []
        for field in schema:
            column = columns.get(field.name, pa.nulls(len(pairs)))
            own = typed.get(field.name)
            if own is not None and own.type == field.type:
                converted.append(own)
            elif self._schema is not None:
                converted.append(_as_declared(column, field))
            elif own is not None and storable(own.type, keeps_structs=True) == field.type:
                converted.append(own.cast(field.type))
            else:
                converted.append(self._as_stored(column, field))
        return pa.RecordBatch.from_arrays(converted, schema=schema)

    def _as_stored(self, column: Column | list[Any], field: pa.Field, within: str = "") -> Column:
        kind = field.type
        if self._kept(field.name, within) is not None:
            return to_field(column, field, declared=False)
        if self._source_types and not within and pa.types.is_struct(kind):
            column, fields, mask = record_fields(column)
            if fields:
                nulls, within = pa.nulls(len(column)), f"{field.name}."
                children = [self._as_stored(fields.get(f.name, nulls), f, within) for f in kind]
                return pa.StructArray.from_arrays(children, fields=list(kind), mask=mask)
        return to_arrow(column, kind, within and field.name)


def _is_plain_scalar(item: Any) -> bool:
    if type(item) is int:
        return abs(item) < 2**63
    if type(item) is str:
        return not SURROGATE.search(item)
    return item is None or type(item) in (bool, float, bytes)


class Survey:
    """Infers the layout of one task's pairs, and raises UnwritablePairs if some do not fit."""

    def __init__(self, table: Table, met: Iterable[SourceTypes] = ()) -> None:
        """`met` holds the task's own source types by the time of its first batch."""
        self.table, self._met = table, met
        self._layouts: dict[pa.Schema, None] = {}
        self._kept: set[str] = set()
        self._misfits: set[str] = set()
        self.has_line_breaks = False

    def _change(self, **settings: Any) -> None:
        table = self.table
        self.table = Table(table.format, replace(table.settings, **settings), table.null_keys)

    def add(self, pairs: Pairs) -> Surveyed:
        if not self._layouts and self._met:
            self._change(sources=in_order([*self.table.settings.sources, *self._met]))
        found = converted(self.table.format, self.table.survey, pairs)
        if misfits := {name for name, fits in found.fits.items() if not fits}:
            self._misfits |= misfits
            self._change(misfits=tuple(sorted({*self.table.settings.misfits, *misfits})))
        self._kept |= found.fits.keys() - misfits
        self._layouts[found.layout] = None
        self.has_line_breaks |= found.has_line_breaks
        return found

    @property
    def is_settled(self) -> bool:
        """False if a column has had its source's type in some batches only."""
        return self._kept.isdisjoint(self._misfits)

    def findings(self) -> TypeFindings | None:
        if self.table.format != "parquet" or self.table.settings.schema or not self._layouts:
            return None
        kept, misfits = tuple(sorted(self._kept)), tuple(sorted(self._misfits))
        return TypeFindings(len(self.table.settings.sources), kept, misfits)

    def layout(self) -> pa.Schema | None:
        """None if no pair has had a column, or the survey must be repeated."""
        if not any(map(len, self._layouts)) or not self.is_settled:
            return None
        return self.table.merged(list(self._layouts))
