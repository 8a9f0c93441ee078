"""Checks a job's `outputs`, and gives each its own settings for columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from mapmill.job.output_table import checked_table
from mapmill.spec.errors import UsageError
from mapmill.spec.manifest import subfolder_problem
from mapmill.spec.table import OutputTable


def _folder_problem(name: str, earlier: Sequence[str]) -> str | None:
    if "/" in name:
        return "it may have no '/'"
    if "=" in name:
        return "with '=', it would be read back as a partition column"
    if twin := next((each for each in earlier if each.casefold() == name.casefold()), None):
        return f"some file systems take it for {twin!r}"
    return subfolder_problem(name)


def _for_each(option: str, given: Any, outputs: Sequence[str]) -> Mapping[str, Any]:
    """A setting by output name. One that is not such a dict holds for every output."""
    by_name = isinstance(given, Mapping)
    if by_name and option == "output_schema":
        import pyarrow as pa

        # One schema may be a dict too, whose values are types.
        by_name = not all(isinstance(each, pa.DataType | str) for each in given.values())
    if not by_name:
        return dict.fromkeys(outputs, given)
    if unknown := [name for name in given if name not in outputs]:
        raise UsageError(
            f"{option} is given for {unknown[0]!r}, which is not in outputs ({', '.join(outputs)})"
        )
    return dict(given)


def checked_outputs(
    outputs: object, steps: Sequence[str], columns: object, schema: object, partition_by: object
) -> dict[str, OutputTable]:
    """The table of each output, by name. `steps` are the names of the job's steps."""
    names = list(outputs) if isinstance(outputs, list | tuple) else []
    if not names:
        raise UsageError(f"outputs takes a list of one or more names of steps, not {outputs!r}")
    for at, name in enumerate(names):
        if name not in steps:
            known = ", ".join(dict.fromkeys(steps)) or "none; give a step name=..."
            raise UsageError(f"outputs lists {name!r}, but no step has that name (known: {known})")
        if name in names[:at]:
            raise UsageError(f"outputs names {name!r} twice")
        if problem := _folder_problem(name, names[:at]):
            raise UsageError(f"the output {name!r} cannot be a folder: {problem}; rename its step")
    settings = [
        _for_each("output_columns", columns, names),
        _for_each("output_schema", schema, names),
        _for_each("partition_by", partition_by, names),
    ]
    tables = {}
    for name in names:
        try:
            tables[name] = checked_table(*(each.get(name) for each in settings))
        except UsageError as error:
            raise UsageError(f"for the output {name!r}, {error}") from None
    return tables
