"""Hive's partition folders, such as `day=2026-01-02/`: how one is named, and what it says."""

import re
from collections.abc import Iterable
from urllib.parse import quote, unquote

NULL_MARKER = "__HIVE_DEFAULT_PARTITION__"

# The names and values of a file's partition columns, outermost folder first.
Partition = tuple[tuple[str, str | None], ...]

# What Hive escapes, with spaces and the characters that Windows does not allow in a name.
_ESCAPED = re.compile(r"""[\x00-\x20\x7f"#%'*/:<=>?\[\\\]^{|}]""")


def _escape(text: str) -> str:
    return _ESCAPED.sub(lambda found: quote(found[0], safe=""), text)


def _unescape(text: str) -> str:
    """A `%` that begins no escape of UTF-8 is text, as some writers escape nothing."""
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        return text


def partition_folder(name: str, value: str | None) -> str:
    """The name of the folder for one column's value. `partition_of` gives both back exactly."""
    # Polars and DuckDB do not unescape a column's name.
    name = _escape(name).replace("%20", " ")
    if value == NULL_MARKER:
        return f"{name}=%5F{value[1:]}"
    return f"{name}={NULL_MARKER if value is None else _escape(value)}"


def partition_of(path: str) -> Partition:
    """What the folders in a file's relative path say. Of two with one name, the inner counts."""
    columns: dict[str, str | None] = {}
    for folder in path.split("/")[:-1]:
        name, equals, value = folder.partition("=")
        if name and equals:
            columns[_unescape(name)] = None if value == NULL_MARKER else _unescape(value)
    return tuple(columns.items())


def partition_names(partitions: Iterable[Partition]) -> tuple[str, ...]:
    return tuple({name: None for partition in partitions for name, _ in partition})


def filled(partition: Partition, names: Iterable[str]) -> Partition:
    """With None for each of an input's partition columns that no folder of this file names."""
    return tuple((dict.fromkeys(names) | dict(partition)).items())
