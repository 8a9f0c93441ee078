"""Encode any Python values as one Arrow column that decodes to exactly those values.

A column is one of:

- a plain array of None, bool, int64, float64, str or bytes, with no nulls among the last five;
- dates, datetimes, times, durations, decimals or UUIDs, as `scalars` encodes them;
- tuples of one length: a struct of columns named "0", "1", ...;
- lists of numbers, or rows of a matrix, from a batch mapper, as `vectors` describes;
- dicts or dataclass instances of such scalars and vectors, as `records` describes;
- pickles: a struct whose one field is "pickle";
- a mixture: a struct whose field "tag" says which of the other fields holds each row.

Arrow slices, takes, concatenates and serialises all of them alike.
"""

import pickle
import struct
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import lru_cache
from types import NoneType
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa

from mapmill.columns import arrays, objects, records, vectors
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.records import Header, Record
from mapmill.columns.scalars import DECIMALS, ENCODERS, UUIDS, ZONED, in_named_zone, is_named_zone
from mapmill.spec.errors import BadValue

SCALARS = frozenset({NoneType, bool, int, float, str, bytes})
IMMUTABLE = SCALARS | (ENCODERS.keys() - ZONED)
PICKLES = pa.struct([("pickle", arrays.BYTES)])
# Longer or deeper tuples, and richer mixtures, are cheaper as pickles than as many thin columns.
MAX_TUPLE_ITEMS = 16
MAX_TUPLE_DEPTH = 3
MAX_MIXED_TYPES = 8
# What a decoded record takes for each name, beyond the value.
_NAME_BYTES = 16
_REPEATED_ROWS = 16384
_SMALL_ARRAY_BYTES = 2**14
_PICKLED_NONE = pickle.dumps(None, 5)


class _SmallArray(tuple[Any, ...]):
    """Unpickles as an array. numpy's own pickle spends most of its time on the dtype."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return np.ndarray, self[:]


def dumps(value: object) -> bytes:
    if type(value) is np.ndarray and value.nbytes <= _SMALL_ARRAY_BYTES and value.flags.carray:
        kind = value.dtype
        if kind.isbuiltin == 1 and kind.kind in "biufc":
            value = _SmallArray((value.shape, kind.char, bytearray(value.data)))
    try:
        return pickle.dumps(value, 5)
    except Exception:
        # Classes made in a function, and lambdas, have no name that pickle could look up.
        from mapmill.spec import pickling

        try:
            return pickling.dumps(value)
        except Exception as error:
            message = f"a value of type {type(value).__name__} cannot be pickled: {error}"
            raise BadValue(message) from None


class Pickled(bytes):
    """A value frozen as its pickle. Inside another pickle it stands for that value."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return pickle.loads, (bytes(self),)


def is_immutable(value: Any) -> bool:
    """Whether this is a scalar that cannot change, and holds no object of the user's."""
    if type(value) in ZONED:
        return value.tzinfo is None or value.tzinfo is UTC or is_named_zone(value.tzinfo)
    return type(value) in IMMUTABLE


def snapshot(value: Any, depth: int = 0, as_records: bool = False) -> Any:
    """The value as it is now, in a form that nothing can change."""
    kind = type(value)
    if kind in SCALARS or kind is Pickled or is_immutable(value):
        return value
    if kind is tuple and len(value) <= MAX_TUPLE_ITEMS and depth < MAX_TUPLE_DEPTH:
        return tuple([snapshot(item, depth + 1, as_records) for item in value])
    # Other values are pickled together, since they may refer to each other or to the record.
    if as_records and (record := Record.of(value)) and all(map(is_immutable, record.items)):
        return record
    return Pickled(dumps(value))


def from_pickles(pickles: Sequence[bytes]) -> Column:
    return pa.StructArray.from_arrays([arrays.from_bytes(pickles)], names=["pickle"])


def from_items(items: Sequence[Column]) -> Column:
    return pa.StructArray.from_arrays(items, names=[str(at) for at in range(len(items))])


def from_records(kind: type, names: tuple[str, ...], items: Sequence[Column]) -> Column:
    return pa.StructArray.from_arrays([from_items(items)], [records.header_text(kind, names)])


def _pickle_each(values: Sequence[Any]) -> Column:
    return from_pickles([dumps(value) for value in values])


def _pickle_datetimes(values: Sequence[datetime]) -> Column:
    """Pickling a zone is slow, and keys repeat, so each distinct datetime is pickled once."""
    # The state holds every field and `fold`. Unlike `hash`, it calls no method of the zone.
    states = [(value.__reduce_ex__(5)[1][0], id(value.tzinfo)) for value in values]
    pickles = {
        state: dumps(value) for state, value in dict(zip(states, values, strict=True)).items()
    }
    return from_pickles([pickles[state] for state in states])


def _zoned_datetimes(values: Sequence[datetime]) -> Column:
    if not (found := in_named_zone(values)):
        return _pickle_datetimes(values)
    instants, inexact = found
    return with_rows_replaced(
        instants, inexact, lambda rows: _pickle_datetimes([values[row] for row in rows.tolist()])
    )


def with_rows_replaced(
    column: Column, flags: Numbers, replacement: Callable[[Numbers], Column]
) -> Column:
    """`replacement` makes a column for the rows that are flagged, if there are any."""
    if not flags.any():
        return column
    rows = np.flatnonzero(~flags), np.flatnonzero(flags)
    return interleave([arrays.take(column, rows[0]), replacement(rows[1])], rows)


def encode_uniform(values: Sequence[Any], kind: type) -> Column:
    """Encode values that all have exactly this type, and one form if they are tuples or records.

    Instances of a subclass of `str` count as their plain value.
    """
    count = len(values)
    try:
        if kind is str:
            return arrays.from_strings(values)
        if kind is int:
            return arrays.from_numpy(np.frombuffer(struct.pack(f"{count}q", *values), np.int64))
    except (UnicodeEncodeError, struct.error):  # A lone surrogate, or more than 64 bits.
        return _pickle_each(list(map(str.__str__, values)) if kind is str else values)
    if kind is float or kind is bool:
        return arrays.from_numpy(np.fromiter(values, kind, count))
    if kind is bytes:
        return arrays.from_bytes(values)
    if kind is NoneType:
        return pa.nulls(count)
    if kind is Pickled:
        return from_pickles(values)
    if kind is tuple and 0 < len(values[0]) <= MAX_TUPLE_ITEMS:
        return from_items([encode(items) for items in zip(*values, strict=True)])
    if kind is Record:
        columns = zip(*[record.items for record in values], strict=True)
        return from_records(values[0].kind, values[0].names, list(map(encode, columns)))
    if kind in ENCODERS and (column := ENCODERS[kind](values)) is not None:
        return column
    return _zoned_datetimes(values) if kind is datetime else _pickle_each(values)


def rows_by_kind(values: Sequence[Any]) -> list[Sequence[int]]:
    """The positions of the values of each type; each form of tuple or record counts as a type."""
    kinds = set(map(type, values))
    alike = len(kinds) == 1 and Record not in kinds
    if alike and (tuple not in kinds or len(set(map(len, values))) == 1):
        return [range(len(values))]
    rows: defaultdict[object, list[int]] = defaultdict(list)
    for row, value in enumerate(values):
        if (kind := type(value)) is Record:
            rows[value.kind, value.names].append(row)
        else:
            rows[len(value) if kind is tuple else kind].append(row)
    return list(rows.values())


def encode(values: Sequence[Any]) -> Column:
    if not values:
        return pa.nulls(0)
    kinds = rows_by_kind(values)
    if len(kinds) == 1:
        return encode_uniform(values, type(values[0]))
    if len(kinds) > MAX_MIXED_TYPES:
        return _pickle_each(values)
    parts = [encode_uniform([values[row] for row in rows], type(values[rows[0]])) for rows in kinds]
    return interleave(parts, kinds)


@lru_cache(8)
def _repeated(number: int) -> Column:
    return arrays.from_numpy(np.full(_REPEATED_ROWS, number, np.int64))


def constant(value: Any, count: int) -> Column:
    if type(value) is int and abs(value) < 256 and count <= _REPEATED_ROWS:
        return _repeated(value)[:count]
    return pa.repeat(encode([value])[0], count)


def _first_field(column: Column) -> str:
    return str(column.type.field(0).name) if pa.types.is_struct(column.type) else ""


def is_tuples(column: Column) -> bool:
    return _first_field(column) == "0"


def is_mixed(column: Column) -> bool:
    return _first_field(column) == "tag"


def fields(column: Column) -> list[Column]:
    return [column.field(at) for at in range(column.type.num_fields)]


def header_of(column: Column) -> Header | None:
    """None unless this is a column of records."""
    return records.parse_header(name) if (name := _first_field(column)).startswith("{") else None


def dict_fields(column: Column) -> dict[str, Column] | None:
    """The column of each name, if this is a column of dicts."""
    if not (header := header_of(column)) or header.module:
        return None
    return dict(zip(header.names, fields(column.field(0)), strict=True))


def _nested(column: Column) -> Iterator[Column]:
    """The column, and all that it is made of."""
    yield column
    if pa.types.is_struct(column.type):
        for field in fields(column):
            yield from _nested(field)


def holds_pickles(column: Column) -> bool:
    """The class of records counts, since it is loaded as a pickle's would be."""
    return any(
        part.type == PICKLES or ((header := header_of(part)) and header.module)
        for part in _nested(column)
    )


def unmix(column: Column) -> Iterator[tuple[Numbers, Column]]:
    """The unmixed columns that a column consists of, each with the rows that it fills."""
    if not is_mixed(column):
        yield np.arange(len(column)), column
        return
    tags, *members = fields(column)
    for tag, member in enumerate(members):
        if len(rows := np.flatnonzero(arrays.to_numpy(tags) == tag)):
            yield rows, arrays.take(member, rows)


def _unpickle(pickles: list[bytes]) -> list[Any]:
    try:
        # Not `map`, which would take a StopIteration from the user's code for the end.
        return [pickle.loads(data) for data in pickles]
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        raise BadValue(f"a value was pickled, but cannot be unpickled ({problem})") from error


def _decode_records(header: Header, items: Column) -> list[Any]:
    names = tuple(map(sys.intern, header.names)) if header.module else header.names
    kind = _unpickle([header.pickled_class])[0] if header.module else dict
    if kind is not dict and not records.is_plain_dataclass(kind):  # It has been edited since.
        return _unpickle([dumps(Record(kind, names, row)) for row in decode(items)])
    states = objects.dicts_of(names, list(map(decode, fields(items))), len(items))
    return states if kind is dict else records.instances_of(kind, states)


def decode(column: Column) -> list[Any]:
    values: list[Any]
    if column.type in (arrays.INT, arrays.FLOAT):
        values = arrays.to_numpy(column).tolist()
    elif column.type == PICKLES:
        values = _unpickle(column.field(0).to_pylist())
    elif is_tuples(column):
        values = list(zip(*map(decode, fields(column)), strict=True))
    elif is_mixed(column):
        merged = np.empty(len(column), object)
        for rows, member in unmix(column):
            merged[rows] = np.fromiter(decode(member), object, len(rows))
        values = merged.tolist()
    elif header := header_of(column):
        values = _decode_records(header, column.field(0))
    elif column.type == DECIMALS:
        values = list(map(Decimal, column.field(0).to_pylist()))
    elif column.type == UUIDS:
        values = [UUID(bytes=data) for data in column.field(0).to_pylist()]
    elif vectors.is_vectors(column):
        values = vectors.decode(column)
    elif pa.types.is_temporal(column.type):
        values = objects.to_objects(column)
    else:
        values = column.to_pylist()
    return values


def distinct_as_stored(column: Column) -> tuple[Column, Numbers]:
    """The pickles or decimals whose bytes differ, and each row's number among them."""
    coded = column.field(0).dictionary_encode()
    found = pa.StructArray.from_arrays([coded.dictionary], [_first_field(column)])
    return found, arrays.to_numpy(coded.indices)


def concat(columns: Sequence[Column]) -> Column:
    columns = [column for column in columns if len(column)] or columns[:1]
    if len(columns) == 1:
        return columns[0]
    if len({column.type for column in columns}) == 1:
        return pa.concat_arrays(columns)
    if all(map(is_tuples, columns)) and len({column.type.num_fields for column in columns}) == 1:
        return from_items([concat(items) for items in zip(*map(fields, columns), strict=True)])
    if header_of(columns[0]) and len(set(map(header_of, columns))) == 1:
        items = concat([column.field(0) for column in columns])
        return pa.StructArray.from_arrays([items], [_first_field(columns[0])])
    return _mix(columns)


def _mix(columns: Sequence[Column]) -> Column:
    members: defaultdict[object, list[tuple[Numbers, Column]]] = defaultdict(list)
    count = 0
    for column in columns:
        for rows, member in unmix(column):
            members[header_of(member) or member.type].append((rows + count, member))
        count += len(column)
    # A member takes room in every row, which is too much for records that fill few of them.
    for kind, parts in list(members.items()):
        few = 2 * sum(len(rows) for rows, _ in parts) <= count
        if few and any(map(header_of, _nested(parts[0][1]))):
            members[PICKLES] += [(rows, _pickle_each(decode(part))) for rows, part in parts]
            del members[kind]
    if len(members) > MAX_MIXED_TYPES:
        return pa.concat_arrays(
            [part if part.type == PICKLES else _pickle_each(decode(part)) for part in columns]
        )
    tags, spread = np.full(count, len(members), np.uint8), []
    for tag, parts in enumerate(members.values()):
        rows = np.concatenate([rows for rows, _ in parts])
        tags[rows] = tag
        places = np.zeros(count, np.int64)
        places[rows] = np.arange(len(rows))
        dense = concat([member for _, member in parts])
        if len(members) == 1:
            return arrays.take(dense, places)
        spread.append(dense.take(arrays.from_numpy(places, valid=tags == tag)))
    names = ["tag", *map(str, range(len(spread)))]
    return pa.StructArray.from_arrays([arrays.from_numpy(tags), *spread], names=names)


def interleave(columns: Sequence[Column], rows: Sequence[Sequence[int] | Numbers]) -> Column:
    """One column in which each of `columns` fills its own rows, which are in ascending order."""
    if len(columns) == 1:
        return columns[0]
    order = np.concatenate([np.asarray(part, np.int64) for part in rows])
    return arrays.take(concat(columns), arrays.inverse(order))


def size_of(column: Column) -> int:
    """As Arrow's `nbytes`, which takes as long as mapping hundreds of records."""
    if (kind := column.type) in (arrays.INT, arrays.FLOAT):
        return 8 * len(column)
    if kind in (arrays.STR, arrays.BYTES):
        offsets = arrays.offsets_of(column)
        return int(offsets[-1] - offsets[0]) + 8 * len(column)
    if pa.types.is_struct(kind):
        return sum(map(size_of, fields(column)), _name_bytes(column) * len(column))
    return int(column.nbytes)


def _name_bytes(column: Column) -> int:
    return _NAME_BYTES * len(header.names) if (header := header_of(column)) else 0


def is_constant(column: Column) -> bool:
    """Whether every row is the same integer, or None. Such values need no reordering."""
    if column.type != arrays.INT or not len(column):
        return bool(column.type == arrays.NONE)
    numbers = arrays.to_numpy(column)
    return bool(numbers[0] == numbers[-1] and (numbers == numbers[0]).all())


def row_bytes(column: Column) -> Numbers:
    """About how much memory each row takes."""
    sizes: Numbers = np.full(len(column), 8 + _name_bytes(column))
    if pa.types.is_struct(column.type):
        for field in fields(column):
            sizes += row_bytes(field)
    elif column.type in (arrays.STR, arrays.BYTES):
        sizes += np.diff(arrays.offsets_of(column))
    return sizes


def pickled_nones(column: Column) -> Numbers:
    """Which rows of a column of pickles hold None."""
    flags = np.zeros(len(column), bool)
    pickles = column.field(0)
    short = np.flatnonzero(np.diff(arrays.offsets_of(pickles)) == len(_PICKLED_NONE))
    flags[short] = [data == _PICKLED_NONE for data in arrays.take(pickles, short).to_pylist()]
    return flags
