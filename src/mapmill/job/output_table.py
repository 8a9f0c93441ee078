"""Checks a job's `output_columns`, `output_schema` and `partition_by`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from mapmill.spec.errors import UsageError
from mapmill.spec.failure import SURROGATE
from mapmill.spec.hive import partition_folder
from mapmill.spec.manifest import subfolder_problem
from mapmill.spec.table import OutputTable

if TYPE_CHECKING:
    from mapmill.job.model import Step


def _column_names(option: str, given: object) -> tuple[str, ...]:
    if given is None:
        return ()
    is_list = isinstance(given, list | tuple) and given
    names = tuple(given) if isinstance(given, list | tuple) else ()
    if not is_list or not all(isinstance(n, str) and n and not SURROGATE.search(n) for n in names):
        raise UsageError(f"{option} takes a list of one or more names, not {given!r}")
    if repeated := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{option} names {repeated[0]!r} twice")
    return names


def _partition_names(given: object, columns: tuple[str, ...]) -> tuple[str, ...]:
    names = _column_names("partition_by", given)
    for name in names:
        if columns and name not in columns:
            raise UsageError(
                f"partition_by names {name!r}, which is not among the columns "
                f"({', '.join(columns)})"
            )
        if name.startswith(("_", ".")):
            raise UsageError(
                f"partition_by names {name!r}, but readers skip a folder that begins with "
                f"{name[0]!r}: rename the column"
            )
        if (folder := partition_folder(name, "x")) != f"{name}=x":
            raise UsageError(
                f"partition_by names {name!r}, which some readers would give as "
                f"{folder.removesuffix('=x')!r}: rename the column"
            )
        if problem := subfolder_problem(folder):
            raise UsageError(f"partition_by names {name!r}, which cannot be a folder: {problem}")
    return names


def checked_table(output_columns: object, output_schema: Any, partition_by: object) -> OutputTable:
    """Without `output_columns`, a schema names the columns, unless it has the default names."""
    columns = _column_names("output_columns", output_columns)
    if output_schema is None:
        return OutputTable(columns, b"", _partition_names(partition_by, columns))
    import pyarrow as pa

    try:
        schema = pa.schema(output_schema)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"output_schema takes a pyarrow schema, or a dict of names and types: {error}"
        ) from None
    for at, field in enumerate(schema):
        # Each batch finds its own categories, so they have no order, and no bound on their number.
        if pa.types.is_dictionary(field.type):
            kind = (
                pa.string() if field.type.value_type == pa.string_view() else field.type.value_type
            )
            categories = pa.dictionary(pa.int32(), kind)
            schema = schema.set(at, pa.field(field.name, categories, field.nullable))
    names = _column_names("output_schema", schema.names)
    if columns and set(columns) != set(names):
        raise UsageError(
            f"output_columns ({', '.join(columns)}) and output_schema ({', '.join(names)}) "
            "must name the same columns"
        )
    if not columns and set(names) not in ({"key", "value"}, {"value"}):
        columns = names
    return OutputTable(columns, bytes(schema.serialize()), _partition_names(partition_by, names))


def with_last_mapper(table: OutputTable, steps: Sequence["Step"], name: str = "") -> OutputTable:
    """Find the mapper whose arrays become the keys and values of the named step, or the last."""
    keeps_values = True
    wanted: tuple[str, ...] = (name,) if name else ()
    for number, step in reversed(list(enumerate(steps))):
        if wanted and (step.name,) != wanted:
            continue
        selects = step.builtin is not None and step.builtin.name in ("min", "max")
        keeps_values &= step.reducer is None or selects
        if step.mapper is not None:
            return replace(table, last_mapper=number, keeps_values=keeps_values)
        wanted = step.inputs
    return table
