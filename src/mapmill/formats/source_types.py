"""Record the types of input columns and of batch mappers' arrays, for the output to keep.

Values travel through a job in Python's types, which have no width, unit or precision. So tasks
report the types that they meet, and a column of the output takes the one that is known by its name.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pyarrow as pa

from mapmill.columns import objects
from mapmill.columns.casting import family_of_type
from mapmill.columns.foreign import SAMPLED
from mapmill.formats.rows import row_of
from mapmill.spec.errors import BadValue
from mapmill.spec.table import OutputTable, SourceTypes

_types = pa.types
_WITHOUT_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_INFERRED = {pa.int64(), pa.float64(), pa.timestamp("us"), pa.timestamp("us", "UTC")}
_INFERRED |= {pa.time64("us"), pa.duration("us"), pa.string(), pa.binary(), pa.bool_(), pa.date32()}


def of_input(fields: Iterable[pa.Field]) -> SourceTypes:
    return SourceTypes(_serialized(pa.schema([(field.name, field.type) for field in fields])))


@lru_cache(64)
def of_batch(pair: pa.Schema, step: int, is_inferred: bool) -> SourceTypes | None:
    """`pair` comes from `foreign.types_of`. None if the output would infer the same types."""
    if is_inferred and _could_be_inferred(pa.struct(pair)):
        return None
    return SourceTypes(_serialized(pair), step, is_inferred)


def _serialized(schema: pa.Schema) -> bytes:
    return bytes(schema.serialize())


def _keepable(kind: pa.DataType) -> pa.DataType:
    """Without views, dictionaries and metadata. Raises LookupError unless Parquet can hold it."""

    def inner(field: pa.Field) -> pa.Field:
        return pa.field(field.name, _keepable(field.type), field.nullable)

    if isinstance(kind, pa.BaseExtensionType):
        _keepable(kind.storage_type)
        return kind
    if _types.is_dictionary(kind):
        return _keepable(kind.value_type)
    if _types.is_struct(kind) and kind.num_fields:
        return pa.struct(map(inner, kind))
    if _types.is_map(kind):
        return pa.map_(inner(kind.key_field), inner(kind.item_field))
    if _types.is_large_list(kind):
        return pa.large_list(inner(kind.value_field))
    if (family := family_of_type(kind)) == "list":
        return pa.list_(inner(kind.value_field), getattr(kind, "list_size", -1))
    if not family or (family == "Decimal" and kind.scale < 0):
        raise LookupError
    return _WITHOUT_VIEWS.get(kind, kind)


def _could_be_inferred(kind: pa.DataType) -> bool:
    if _types.is_list(kind) or _types.is_struct(kind) or _types.is_map(kind):
        return all(_could_be_inferred(kind.field(at).type) for at in range(kind.num_fields))
    return bool(kind in _INFERRED or _types.is_null(kind) or _types.is_decimal(kind))


def _outline(pair: pa.Schema, name: str) -> Any:
    """The key or the value, with fields in place of its items."""
    if name not in pair.names:
        return None
    if not _types.is_struct(kind := pair.field(name).type):
        return pair.field(name)
    return tuple(kind) if objects.is_numbered(kind) else {field.name: field for field in kind}


def _blank(outline: Any) -> Any:
    if isinstance(outline, tuple):
        return tuple(map(_blank, outline))
    return outline and pa.field("", pa.null())


def _whole(outline: Any) -> pa.DataType:
    if isinstance(outline, pa.Field):
        return pa.null() if outline.metadata == SAMPLED else outline.type
    return pa.struct(outline.values() if isinstance(outline, dict) else outline or ())


def _named_types(source: SourceTypes, table: OutputTable) -> dict[str, pa.DataType]:
    """Arrays with no names of their own are named as the pairs that they became would be."""
    schema = pa.ipc.read_schema(pa.py_buffer(source.schema))
    if source.step is None:
        return {field.name: field.type for field in schema}
    key, value = _outline(schema, "key"), _outline(schema, "value")
    found = dict(value) if isinstance(value, dict) else {}
    if source.step == table.last_mapper:
        is_kept = table.keeps_values or isinstance(value, dict)
        with suppress(BadValue):
            found |= row_of(key, value if is_kept else _blank(value), table.columns)
    return {name: _whole(outline) for name, outline in found.items()}


def _rank(source: SourceTypes, kind: pa.DataType, table: OutputTable) -> tuple[int, int]:
    """The nearer a mapper is to the output, the more its arrays count, and any more than the input.

    But one that is given inferred types says nothing by passing them on.
    """
    if source.step is None:
        return 1, 0
    if source.is_inferred and _could_be_inferred(kind):
        return 0, source.step
    return 2 + (source.step == table.last_mapper), source.step


@lru_cache(16)
def kept_types(table: OutputTable) -> dict[str, pa.DataType]:
    """The type that a column of each name has if its values fit. Files that differ are widened."""
    found: dict[str, dict[tuple[int, int], list[pa.Schema]]] = {}
    for source in table.sources:
        for name, kind in _named_types(source, table).items():
            if source.is_inferred and _types.is_decimal(kind):
                continue  # Its precision follows the values of one batch.
            with suppress(LookupError):
                column = pa.schema([(name, _keepable(kind))])
                found.setdefault(name, {}).setdefault(_rank(source, kind, table), []).append(column)
    kept = {}
    for name in found:
        schemas = found[name][max(found[name])]
        if len({family_of_type(schema[0].type) for schema in schemas}) == 1:
            with suppress(pa.ArrowException):
                kept[name] = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    return kept
