"""An output as an Arrow table, with the columns that a Parquet output would have."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, Protocol

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from mapmill.client.output_reader import OutputReader, parsed
from mapmill.columns import values
from mapmill.columns.arrays import Column
from mapmill.columns.casting import family_of_type
from mapmill.columns.pairs import Pairs
from mapmill.formats.layouts import Survey, Table, converted, read_schema
from mapmill.formats.render import nones
from mapmill.spec.errors import TaskError
from mapmill.spec.formats import READ_AS
from mapmill.spec.table import OutputTable

_ROWS = 4096
Batches = tuple[pa.Schema, Iterable[pa.RecordBatch]]


class Holder(Protocol):
    """Keeps columns until the table's schema is known: a SpillFile, or `InMemory`."""

    def write(self, columns: list[Column], /) -> Any: ...

    def read(self, block: Any, /) -> list[Column]: ...


class InMemory:
    """A holder for a table that will be in memory anyway."""

    def write(self, columns: list[Column]) -> list[Column]:
        return columns

    def read(self, block: list[Column]) -> list[Column]:
        return block


def _from_pairs(read: Callable[[], Iterator[Pairs]], table: Table, holder: Holder) -> Batches:
    """Each batch is converted as it is surveyed, and again only if the whole has other types."""
    while True:
        survey, held = Survey(table), []
        for pairs in read():
            found = survey.add(pairs)
            held.append((found.layout, holder.write(list(found.typed.values()))))
        table = survey.table
        if survey.is_settled:
            break
    layout = survey.layout()
    schema = table.stored(table.merged([] if layout is None else [layout]))

    def batches() -> Iterator[pa.RecordBatch]:
        rereads = any(own != schema for own, _ in held)
        again = read() if rereads else iter(())
        for own, block in held:
            pairs = next(again, None)
            if pairs is None or own == schema:
                yield pa.RecordBatch.from_arrays(holder.read(block), schema=schema)
            else:
                yield converted("parquet", partial(table.batch, schema), pairs)

    return schema, batches()


def _from_parquet(output: OutputReader, holder: Holder) -> Batches:
    from mapmill.formats.parquet_groups import Footer
    from mapmill.storage.routing import RoutingStore

    batches = (records.items for records in output.batches(wants_table=True))
    if (first := next(batches, None)) is not None:
        return first.schema, chain([first], batches)
    if output.blobs:
        return Footer(RoutingStore(), output.blobs[0]).schema, ()
    return _from_pairs(lambda: iter(()), Table("parquet", output.table), holder)


def _as_tuple(item: Any) -> Any:
    return tuple(item) if isinstance(item, list) else item


def _as_text(item: Any) -> Any:
    return (
        item if item is None or isinstance(item, str) else json.dumps(item, separators=(",", ":"))
    )


# Text has no tuples, and does not tell 12 from "12". These are tried until the values agree.
_READINGS: list[Callable[[Any, Any], tuple[Any, Any]]] = [
    lambda key, value: (key, value),
    lambda key, value: (_as_tuple(key), value),
    lambda key, value: (_as_tuple(key), _as_tuple(value)),
    lambda key, value: (_as_text(key), _as_text(value)),
]


def _text_pairs(output: OutputReader, reading: Callable[[Any, Any], Any]) -> Iterator[Pairs]:
    def rows() -> Iterator[Any]:
        for key, value in output.pairs():
            if (
                output.format not in ("json", "jsonl")
                and isinstance(key, str)
                and key.startswith("[")
            ):
                key = parsed(key)
            elif output.format in READ_AS and key is None and str(value).startswith("{"):
                value = parsed(value)
            yield reading(key, value)

    pairs = rows()
    while some := list(islice(pairs, _ROWS)):
        yield Pairs(*map(values.encode, zip(*some, strict=True)))


def _parsed_as(kind: pa.DataType, column: Column) -> Column:
    if pa.types.is_string(column.type) and family_of_type(kind) != "str":
        column = pc.if_else(pc.equal(column, ""), None, column)
    return column.cast(kind)


def _as_declared(found: Batches, declared: pa.Schema, holder: Holder) -> Batches:
    """A column gets its declared type if Arrow can parse all its batches as that."""
    own, held = found[0], []
    kinds = {field.name: field.type for field in declared if field.name in own.names}
    for batch in found[1]:
        held.append(holder.write(batch.select(list(kinds)).columns))
        for name, kind in kinds.items():
            try:
                _parsed_as(kind, batch[name])
            except pa.ArrowException:
                kinds[name] = own.field(name).type

    def parsed_batch(block: Any) -> pa.RecordBatch:
        columns = zip(kinds.values(), holder.read(block), strict=True)
        typed = [each if each.type == kind else _parsed_as(kind, each) for kind, each in columns]
        return pa.record_batch(typed, list(kinds))

    return pa.schema(kinds), map(parsed_batch, held)


def _with_partitions_as_declared(found: Batches, table: OutputTable, holder: Holder) -> Batches:
    """Parquet's partition columns are read last and as text, whatever the job has declared."""
    if table.schema:
        return _as_declared(found, read_schema(table.schema), holder)
    if not (names := list(table.columns)):
        return found
    return pa.schema(map(found[0].field, names)), (batch.select(names) for batch in found[1])


def _from_text(output: OutputReader, holder: Holder) -> Batches:
    table = Table("parquet", replace(output.table, schema=b""), output.null_keys)
    for reading in _READINGS[:-1]:
        with suppress(TaskError):
            return _from_pairs(partial(_text_pairs, output, reading), table, holder)
    return _from_pairs(partial(_text_pairs, output, _READINGS[-1]), table, holder)


def table_of(output: OutputReader, holder: Holder) -> Batches:
    """Raises TaskError if no table can hold the pairs."""
    if output.format == "parquet":
        return _with_partitions_as_declared(_from_parquet(output, holder), output.table, holder)
    if output.format != "pairs":
        found, declared = _from_text(output, holder), output.table.schema
        return _as_declared(found, read_schema(declared), holder) if declared else found
    has_keys = (not nones(pairs.keys).all() for pairs in output.batches())
    null_keys = output.table.null_group and any(has_keys)
    return _from_pairs(output.batches, Table("parquet", output.table, null_keys), holder)


def data_frame(table: pa.Table) -> Any:
    """By itself, Arrow makes floats of integers that are beside nulls, which rounds large ones."""
    import pandas as pd

    gapped = [pa.types.is_integer(each.type) and each.null_count for each in table.columns]
    others = [at for at, flag in enumerate(gapped) if not flag]
    frame = table.select(others).to_pandas(integer_object_nulls=True)
    for at in filter(gapped.__getitem__, range(len(gapped))):
        name = str(table[at].type).capitalize().replace("Uint", "UInt")
        column = table[at].to_pandas(
            types_mapper={table[at].type: pd.api.types.pandas_dtype(name)}.get
        )
        frame.insert(at, table.column_names[at], column)
    return frame
