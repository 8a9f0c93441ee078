"""Reads a file with the user's own `input_format` function.

The function may change or close a record once it resumes, as `yield element; element.clear()`
does. So only copies of plain data wait in a batch. Any other record is mapped before it resumes.
"""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice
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
from mapmill.task.progress import ENGINE, Meter, TaskProgress

_BUFFER_BYTES = 64 * KB
# What a value counts for in a batch, apart from its text.
_VALUE_BYTES = 32
_MAX_COPIED_DEPTH = 16
_NUMBERS = {int, float, bool, type(None)}
_CONTAINERS = {dict, list, tuple}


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


class LiveRecords:
    """A batch that runs the function as it is iterated over, and holds only the current record.

    Its length is how many it has given so far.
    """

    MAX_LENGTH = 4096

    def __init__(self, first: Any, rest: Iterator[Any]) -> None:
        self._current, self._rest, self._count = first, rest, 0
        # What the function raised. It ends the batch, so that the mapper is not blamed for it.
        self.error: BaseException | None = None

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Any:
        return self._current

    def __iter__(self) -> Iterator[Any]:
        try:
            for record in chain([self._current], islice(self._rest, self.MAX_LENGTH - 1)):
                if type(record) in _CONTAINERS:
                    (batch := _Batch()).add(record)
                    record = batch.items.pop()
                self._current = record
                self._count += 1
                yield record
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error


def _records_of(result: Any) -> Iterator[Any]:
    if result is None or isinstance(result, str | bytes | Mapping):
        raise BadValue(f"it must yield its records, but returned {type(result).__name__}")
    records: Iterator[Any] = iter(result)
    return records


@contextmanager
def _following(meter: Meter, stream: io.BufferedIOBase) -> Iterator[None]:
    """Take the function to have finished the bytes that it has read."""

    def position() -> float:
        with suppress(ValueError):  # The function has closed the stream.
            return stream.tell()
        return meter.given - meter.done

    meter.in_batch = position
    try:
        yield
    finally:
        meter.in_batch, meter.done = None, meter.given


def read_with(
    function: Function, progress: TaskProgress, reading: ReadContext, split: Split
) -> Iterator[Records]:
    """An error in the function cannot be skipped, since the function cannot go on after it."""
    meter = progress.meter("input_format", ENGINE)

    def chunks() -> Iterator[bytes]:
        for chunk in stored_bytes(reading, split, 0, split.end):
            progress.give_read(meter, len(chunk))
            yield chunk

    raw = _ChunkStream(chunks())
    first, batch, has_ended = 0, _Batch(), False
    live: LiveRecords | None = None
    failure: TaskError | None = None
    errors = UserErrors(
        "input_format", lambda: Place("", split.source, first + len(batch.items) + 1)
    )

    def placed(items: Any) -> Records:
        return Records(split.source, items, partial(row_place, split.source, first, items))

    with io.BufferedReader(raw, _BUFFER_BYTES) as stream, _following(meter, stream):
        records: Iterator[Any] | None = None
        while not (has_ended or failure):
            try:
                with errors, progress.timing(meter):
                    if records is None:
                        records = _records_of(function(split.source, stream))
                    if live is not None and live.error:
                        raise live.error
                    live = None
                    for record in records:
                        if not batch.add(record):
                            if reading.maps_in_turn:
                                live = LiveRecords(batch.items.pop(), records)
                            break
                        if batch.size >= reading.batch_bytes:
                            break
                    else:
                        has_ended = True
            except TaskError as error:
                failure = error
            raw.raise_error()
            if items := batch.items:
                yield placed(items)
            first, batch = first + len(items), _Batch()
            if live is not None and not failure:
                yield placed(live)
                first += len(live)
    if failure:
        raise failure
