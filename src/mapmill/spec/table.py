"""The settings of one output's columns, as plain data that needs no Arrow."""

from msgspec import Struct


class ColumnType(Struct, frozen=True, order=True, array_like=True):
    """The type that a column has had in the input or in a batch mapper's arrays."""

    name: str
    # Of several types for one name, those with the highest rank count.
    rank: int
    # A serialized Arrow schema with one field.
    type: bytes


class OutputTable(Struct, frozen=True, omit_defaults=True):
    """The names, types and partitioning of one output's columns."""

    # Names for the flattened key and value, from `output_columns` or else `output_schema`.
    columns: tuple[str, ...] = ()
    # `output_schema`, serialized by Arrow.
    schema: bytes = b""
    partition_by: tuple[str, ...] = ()
    # What the run has found so far. A column keeps such a type if all its values fit.
    source_types: tuple[ColumnType, ...] = ()
