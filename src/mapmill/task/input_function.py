"""Reads a file with the user's own `input_format` function.

The function may change or close a record once it resumes, as `yield element; element.clear()`
does. So only copies of plain data wait in a batch, and any other record is mapped at once.
"""

import io
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from mapmill.columns.values import is_immutable
from mapmill.formats.given import row_place
from mapmill.formats.records import ReadContext, Records
from mapmill.formats.text import stored_bytes
from mapmill.job.model import Function
from mapmill.spec.errors import BadValue, StorageError, TaskError
from mapmill.spec.failure import Place
from mapmill.spec.tasks import Split
from mapmill.spec.units import KB
from mapmill.task.errors import UserErrors

_BUFFER_BYTES = 64 * KB
# What a value counts for in a batch, apart from its text.
_VALUE_BYTES = 32
_MAX_COPIED_DEPTH = 16
_NUMBERS = {int, float, bool, type(None)}


class _ChunkStream(io.RawIOBase):
    """Chunks as a binary stream that is read once."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._chunk, self._position = chunks, io.BytesIO(), 0
        self._error: Exception | None = None

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def readinto(self, buffer: Any) -> int:
        self.raise_error()
        try:
            while not (size := self._chunk.readinto(buffer)) and (data := next(self._chunks, b"")):
                self._chunk = io.BytesIO(data)
        except (TaskError, StorageError) as error:
            self._error = error
            raise
        self._position += size
        return size

    def raise_error(self) -> None:
        """A parser may catch the error of a damaged file, and take it for the end."""
        if self._error:
            raise self._error


class _Batch:
    """Records that have yet to be mapped, and about how many bytes they hold."""

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.size = 0

    def add(self, record: Any) -> bool:
        """Return whether it may wait while the function runs on."""
        try:
            self.items.append(self._copy(record, 0))
        except BadValue:
            self.items.append(record)
            return False
        return True

    def _copy(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self.size += _VALUE_BYTES
        if kind is str or kind is bytes:
            self.size += len(value)
            return value
        if kind in _NUMBERS:
            return value
        if kind is dict and depth < _MAX_COPIED_DEPTH:
            return {name: self._copy(item, depth + 1) for name, item in value.items()}
        if (kind is list or kind is tuple) and depth < _MAX_COPIED_DEPTH:
            return kind([self._copy(item, depth + 1) for item in value])
        if is_immutable(value):
            return value
        raise BadValue("not plain data")


def _records_of(result: Any) -> Iterator[Any]:
    if result is None or isinstance(result, str | bytes | Mapping):
        raise BadValue(f"it must yield its records, but returned {type(result).__name__}")
    records: Iterator[Any] = iter(result)
    return records


def read_with(function: Function, reading: ReadContext, split: Split) -> Iterator[Records]:
    """An error in the function cannot be skipped, since the function cannot go on after it."""
    raw = _ChunkStream(stored_bytes(reading, split, 0, split.end))
    first, batch, has_ended = 0, _Batch(), False
    failure: TaskError | None = None
    errors = UserErrors(
        "input_format", lambda: Place("", split.source, first + len(batch.items) + 1)
    )
    with io.BufferedReader(raw, _BUFFER_BYTES) as stream:
        records: Iterator[Any] | None = None
        while not (has_ended or failure):
            try:
                with errors:
                    if records is None:
                        records = _records_of(function(split.source, stream))
                    for record in records:
                        if not batch.add(record) or batch.size >= reading.batch_bytes:
                            break
                    else:
                        has_ended = True
            except TaskError as error:
                failure = error
            raw.raise_error()
            if items := batch.items:
                yield Records(split.source, items, partial(row_place, split.source, first, items))
            first, batch = first + len(items), _Batch()
    if failure:
        raise failure
