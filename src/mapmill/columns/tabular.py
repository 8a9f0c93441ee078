"""Convert records and pairs that have no schema to the Arrow batches that batch mappers take.

A value's type never depends on the records around it, and so not on where a split begins: a batch
ends where the type of a field changes. A null fits any type.
"""

from collections.abc import Iterator
from functools import lru_cache, reduce
from typing import Any, TypeAlias

import pyarrow as pa

from mapmill.columns import values
from mapmill.columns.inference import as_record, family_of, to_arrow
from mapmill.columns.objects import Map
from mapmill.columns.pairs import Pairs
from mapmill.spec.errors import BadValue

# An error stands for one record that no batch can hold.
Batch: TypeAlias = pa.RecordBatch | BadValue
# The name of a type and the shapes of its named parts, or None for a null.
_Shape: TypeAlias = "tuple[str, tuple[tuple[Any, _Shape], ...]] | None"
_INT, _HUGE, _FLOAT = ("int", ()), ("uint64", ()), ("float", ())
_SHAPES: dict[type, _Shape] = {
    type(None): None,
    float: _FLOAT,
    str: ("str", ()),
    bool: ("bool", ()),
}
_CONFLICT = ("conflict", ())


@lru_cache(1024)
def _merged(left: _Shape, right: _Shape, widen: bool = False) -> _Shape:
    """With `widen`, numbers of different types go together, as they must within one list."""
    if left is None or right is None or left == right:
        return left or right
    if widen and {left, right} <= {_INT, _HUGE, _FLOAT}:
        return _FLOAT if _FLOAT in (left, right) else _HUGE
    if left[0] != right[0]:
        return _CONFLICT
    parts = dict(left[1])
    for name, shape in right[1]:
        parts[name] = _merged(parts.get(name), shape, widen)
    return _CONFLICT if _CONFLICT in parts.values() else (left[0], tuple(parts.items()))


def _shape_of_all(items: Any) -> _Shape:
    return reduce(lambda left, right: _merged(left, right, True), set(map(_shape, items)), None)


def _shape(value: Any) -> _Shape:
    if (kind := type(value)) in _SHAPES:
        return _SHAPES[kind]
    if kind is int:
        return _INT if value < 2**63 else _HUGE
    if kind is Map:
        return "map", (("keys", _shape_of_all(value)), ("items", _shape_of_all(value.values())))
    if (family := family_of(value)) == "list":
        return family, (("items", _shape_of_all(value)),)
    if family == "record":
        parts = tuple([(name, _shape(item)) for name, item in as_record(value).items()])
        return f"tuple of {len(value)}" if isinstance(value, tuple) else family, parts
    return kind.__name__ if family == "number" else family, ()


def _column_name(record: Any) -> str:
    """Empty for a dict, whose keys name its columns."""
    return "" if isinstance(record, dict) else "line" if isinstance(record, str) else "value"


def _batch(records: list[Any], alike: bool = False) -> pa.RecordBatch:
    samples = dict(zip(map(type, records), records, strict=True))
    name, *others = set(map(_column_name, samples.values()))
    if others:
        raise BadValue("the records differ in type")
    if name:
        return pa.RecordBatch.from_arrays([to_arrow(records, alike=alike)], [name])
    rows = list(map(dict, records)) if Map in samples else records
    return pa.RecordBatch.from_struct_array(to_arrow(rows, alike=alike))


def _bisect_errors(records: list[Any]) -> Iterator[Batch]:
    try:
        yield _batch(records)
    except BadValue as error:
        if len(records) == 1:
            yield error
        else:
            yield from _bisect_errors(records[: len(records) // 2])
            yield from _bisect_errors(records[len(records) // 2 :])


def _runs(records: list[Any]) -> Iterator[tuple[_Shape, list[Any]]]:
    """Consecutive records whose types agree."""
    start, shape = 0, None
    for row, record in enumerate(records):
        own = _column_name(record), (("", _shape(record)),)
        if (merged := _merged(shape, own)) == _CONFLICT:
            yield shape, records[start:row]
            start, merged = row, own
        shape = merged
    yield shape, records[start:]


def _by_runs(records: list[Any]) -> Iterator[Batch]:
    """Runs may be a row or two long, so all that have one shape are converted together."""
    runs = list(_runs(records))
    alike: dict[_Shape, list[Any]] = {}
    for shape, run in runs:
        alike.setdefault(shape, []).extend(run)
    batches = {shape: next(_bisect_errors(rows)) for shape, rows in alike.items()}
    taken = dict.fromkeys(alike, 0)
    for shape, run in runs:
        if isinstance(batch := batches[shape], BadValue) or len(batch) < len(alike[shape]):
            yield from _bisect_errors(run)
        else:
            yield batch.slice(taken[shape], len(run))
            taken[shape] += len(run)


def of_records(records: list[Any]) -> Iterator[Batch]:
    """Dicts as their columns, and other records as one column."""
    try:
        return iter([_batch(records, alike=True)])
    except BadValue:
        return _by_runs(records)


def of_pairs(pairs: Pairs) -> Iterator[Batch]:
    try:
        columns = [to_arrow(pairs.keys, alike=True), to_arrow(pairs.values, alike=True)]
    except BadValue:
        rows = zip(values.decode(pairs.keys), values.decode(pairs.values), strict=True)
        return _by_runs([{"key": key, "value": value} for key, value in rows])
    return iter([pa.RecordBatch.from_arrays(columns, ["key", "value"])])
