"""Read lines, JSON Lines and whole files, and split lines at a tab as Hadoop Streaming does."""

import codecs
import io
import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain
from tempfile import NamedTemporaryFile
from typing import Any, TypedDict

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column, Numbers
from mapmill.columns.pairs import Pairs
from mapmill.formats.records import BLANK, BadRecord, Lines, ReadContext, Records
from mapmill.formats.text import (
    SplitText,
    decode,
    require_decoded,
    stored_bytes,
    with_line_feeds,
)
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import SHOWN_CHARACTERS, Failure, Place
from mapmill.spec.formats import MAX_WHOLE_FILE_BYTES
from mapmill.spec.tasks import Split
from mapmill.spec.units import format_size
from mapmill.storage.local import os_errors

_TAB, _LINE_FEED = 9, 10
# Every 61st byte is enough to rule out thousands of digits in a row.
_DIGIT_STRIDE = 61
_decode_json = msgspec.json.Decoder().decode
JSON_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def _line_place(text: SplitText, first: int, lines: Any, row: int) -> Place:
    return text.place(first + row, str(lines[row]))


def _block_place(text: SplitText, first: int, data: bytes, row: int) -> Place:
    return text.place(first + row, data.split(b"\n")[row].decode(errors="surrogateescape"))


def _ending_in_line_feeds(chunk: bytes) -> bytes:
    data = with_line_feeds(chunk)
    return data if data.endswith(b"\n") else data + b"\n"


def _lines(
    reading: ReadContext,
    split: Split,
    text: SplitText,
    chunk: bytes | Iterator[bytes],
    as_table: bool,
) -> Records:
    if not isinstance(chunk, bytes):
        records = _long_line(reading, split, text, chunk, as_table)
        text.lines_read += 1
        return records
    data = _ending_in_line_feeds(chunk)
    if as_table and (data.isascii() or _is_utf8(data)):
        lines, is_valid = _line_array(data), True
        items = pa.RecordBatch.from_arrays([lines], ["line"])
    else:
        decoded, is_valid = decode(data, reading)
        items = lines = decoded.split("\n")
        lines.pop()
    records = Records(split.source, items, partial(_line_place, text, text.lines_read, lines))
    text.lines_read += len(lines)
    return records if is_valid else _reject_undecoded(records, reading)


def _reject_undecoded(records: Records, reading: ReadContext) -> Records:
    return records.convert_each(partial(require_decoded, reading=reading), reading)


def _without_end(parts: Iterable[bytes]) -> Iterator[bytes]:
    return (part.rstrip(b"\r\n") for part in parts)


def _joined(parts: Iterable[bytes]) -> bytes:
    """Unlike `join`, this never holds both the parts and the whole."""
    buffer = io.BytesIO()
    buffer.writelines(parts)
    return buffer.getvalue()


def _long_line(
    reading: ReadContext, split: Split, text: SplitText, parts: Iterable[bytes], as_table: bool
) -> Records:
    """One record, made while holding one copy of it."""
    errors = "surrogateescape" if reading.encoding_errors == "strict" else reading.encoding_errors
    parts = _without_end(parts)
    if as_table and _is_utf8(data := _joined(parts)):
        buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int32)), pa.py_buffer(data)]
        column = pa.Array.from_buffers(pa.string(), 1, buffers)
        items = pa.RecordBatch.from_arrays([column], ["line"])
        return Records(split.source, items, partial(_line_place, text, text.lines_read, column))
    line = ""
    for part in codecs.iterdecode([data] if as_table else parts, "utf-8", errors):
        line += part  # CPython grows the string in place.
    records = Records(split.source, [line], partial(_line_place, text, text.lines_read, [line]))
    return records if line.isascii() else _reject_undecoded(records, reading)


def _line_array(data: bytes) -> Column:
    whole = arrays.from_offsets(data, np.array([0, len(data) - 1]), arrays.STR)
    return pc.split_pattern(whole.cast(pa.string()), "\n").values


def _is_utf8(data: bytes) -> bool:
    try:
        arrays.from_bytes([data], arrays.STR).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def _undecoded_lines(reading: ReadContext, split: Split) -> Iterator[Records]:
    text = SplitText(reading, split)
    for chunk in text.runs():
        items: Lines | list[bytes]
        if isinstance(chunk, bytes):
            data = _ending_in_line_feeds(chunk)
            wants_block = reading.wants_table
            items = Lines(data, data.count(b"\n")) if wants_block else data.split(b"\n")[:-1]
        else:
            data = _joined(chain(_without_end(chunk), [b"\n" * reading.wants_table]))
            items = Lines(data, 1) if reading.wants_table else [data]
        yield Records(split.source, items, partial(_block_place, text, text.lines_read, data))
        text.lines_read += len(items)
        del data, items  # The next line may be as long.


def read_lines(reading: ReadContext, split: Split) -> Iterator[Records]:
    if reading.undecoded:
        return _undecoded_lines(reading, split)
    text = SplitText(reading, split)
    return (_lines(reading, split, text, chunk, reading.wants_table) for chunk in text.runs())


def read_path(reading: ReadContext, split: Split) -> Iterator[Records]:
    """The path of a local, decompressed copy of the file, whose name ends as the file's does."""
    name = os.path.basename(split.source)[-50:]
    suffix = f"-{os.path.splitext(name)[0] if split.compression else name}"
    with (
        os_errors("copy", split.source),
        NamedTemporaryFile(suffix=suffix, dir=reading.scratch) as copy,
    ):
        copy.writelines(stored_bytes(reading, split, 0, split.end))
        copy.flush()
        yield Records(split.source, [copy.name], lambda _: Place("", split.source))


def _parse_json(line: str) -> Any:
    """Python's own parser has the better messages, and reads the NaN that Python writes."""
    try:
        return json.loads(line) if line and not line.isspace() else BLANK
    except json.JSONDecodeError as error:
        problem = f"{error.msg}, column {error.colno}"
    except (ValueError, RecursionError) as error:
        problem = str(error)
    raise BadRecord(
        f"not valid JSON ({problem}): put one JSON value on each line, or pass --input-format lines"
    )


@lru_cache(16)
def _fields_decoder(names: tuple[str, ...], many: bool) -> Callable[[bytes], Any]:
    """Decodes an object's fields of these names, and skips the others."""
    if not "".join(names).isascii():  # msgspec 0.23 confuses such a name with the empty one.
        return _decode_json
    fields = TypedDict("fields", dict.fromkeys(names, Any), total=False)  # type: ignore[misc]
    return msgspec.json.Decoder(list[fields] if many else fields).decode


def _can_skip_fields(data: bytes) -> bool:
    """In a value that it skips, msgspec notices neither bad UTF-8 nor too long an integer."""
    digits = sys.get_int_max_str_digits() // _DIGIT_STRIDE
    if digits and re.search(rb"\d{%d}" % digits, data[::_DIGIT_STRIDE]):
        return False
    return data.isascii() or _is_utf8(data)


def json_decoder(
    data: bytes, columns: tuple[str, ...] | None, many: bool = False
) -> Callable[[bytes], Any]:
    """Decodes a value from this data, or an array of `many`, with at least these columns."""
    skips = columns is not None and _can_skip_fields(data)
    return _fields_decoder(columns, many) if skips else _decode_json


def _json_records(
    split: Split, text: SplitText, chunk: bytes, columns: tuple[str, ...] | None
) -> Records | None:
    """The records straight from the bytes, or None unless every line is plainly valid."""
    data = with_line_feeds(chunk)
    decode_json = json_decoder(data, columns)
    try:
        # A file object finds the ends of lines several times as fast as `split` does.
        items = list(map(decode_json, io.BytesIO(data)))
    except JSON_ERRORS:
        return None
    place = partial(_block_place, text, text.lines_read, data)
    text.lines_read += len(items)
    return Records(split.source, items, place)


def read_jsonl(reading: ReadContext, split: Split) -> Iterator[Records]:
    text = SplitText(reading, split)
    for chunk in text.runs():
        # Of a long line, msgspec would make one more copy if it has escapes.
        records = None
        if isinstance(chunk, bytes):
            records = _json_records(split, text, chunk, reading.columns)
        if records is None:
            records = _lines(reading, split, text, chunk, False).convert_each(_parse_json, reading)
        yield records
        del records  # The next line may be as long.


def _read_whole(split: Split, chunks: Iterable[bytes]) -> bytes:
    parts: list[bytes] = []
    size = 0 if split.compression else split.blob.size
    for chunk in chunks:
        size += len(chunk) if split.compression else 0
        if size > MAX_WHOLE_FILE_BYTES:
            limit = format_size(MAX_WHOLE_FILE_BYTES)
            message = f"{split.source} is over the limit of {limit} for a file read as one record"
            raise TaskError(Failure(message, final=True))
        parts.append(chunk)
    return b"".join(parts)


def read_bytes(reading: ReadContext, split: Split) -> Iterator[Records]:
    data = _read_whole(split, stored_bytes(reading, split, 0, split.end))
    yield Records(
        split.source, [data], lambda _: Place(repr(data[:SHOWN_CHARACTERS]), split.source)
    )


def read_file(reading: ReadContext, split: Split) -> Iterator[Records]:
    text = SplitText(reading, split)
    content, is_valid = decode(with_line_feeds(_read_whole(split, text.utf8())), reading)
    content = content.removeprefix("\ufeff")
    try:
        for index, line in enumerate([] if is_valid else content.split("\n")):  # noqa: B007
            require_decoded(line, reading)
    except BadRecord as error:
        reading.reject(Failure(str(error), text.place(index, line), final=True))
        return
    yield Records(
        split.source, [content], lambda _: Place(content[:SHOWN_CHARACTERS], split.source)
    )


def _spans(data: Numbers, starts: Numbers, ends: Numbers) -> Column:
    """The bytes of these ranges, which must ascend and not overlap."""
    offsets = np.empty(2 * len(starts) + 1, np.int64)
    offsets[0], offsets[1::2], offsets[2::2] = 0, starts, ends
    return arrays.take(arrays.from_offsets(data, offsets), np.arange(1, len(offsets) - 1, 2))


def _key_ends(data: Numbers, starts: Numbers, ends: Numbers, fields: int) -> Numbers:
    """Each line's n-th tab, or its end if it has fewer."""
    tabs = np.flatnonzero(data == _TAB)
    if fields == 1 and len(tabs) == len(ends) and ((starts <= tabs) & (tabs < ends)).all():
        return tabs
    wanted = np.minimum(np.searchsorted(tabs, starts) + fields - 1, len(tabs))
    return np.minimum(np.append(tabs, len(data))[wanted], ends)  # type: ignore[no-any-return]


def split_lines(lines: bytes | memoryview, key_fields: int) -> Pairs:
    """Each line ends with LF. One that has only a key has the value None."""
    data = np.frombuffer(lines, np.uint8)
    ends = np.flatnonzero(data == _LINE_FEED)
    starts = np.concatenate([[0], ends[:-1] + 1])
    middles = _key_ends(data, starts, ends, key_fields)
    rows = [np.flatnonzero(middles < ends), np.flatnonzero(middles == ends)]
    kinds = [_spans(data, middles[rows[0]] + 1, ends[rows[0]]), pa.nulls(len(rows[1]))]
    items = values.interleave(kinds, rows) if all(map(len, rows)) else max(kinds, key=len)
    return Pairs(_spans(data, starts, middles), items)


def leading_fields(keys: Column, fields: int) -> Column:
    offsets = arrays.offsets_of(keys)
    data, offsets = arrays.data_of(keys), offsets - offsets[0]
    return _spans(data, offsets[:-1], _key_ends(data, offsets[:-1], offsets[1:], fields))
