"""Read the rows of CSV and TSV files, in chunks that begin at the start of a row."""

import csv
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import repeat
from typing import Any

from mapmill.columns import objects
from mapmill.formats.csv_arrow import parse_regular, regular_rows
from mapmill.formats.csv_header import (
    IF_TEXT,
    INSIDE_QUOTES,
    HeaderReader,
    join_lines,
    row_reader,
    split_lines,
    unquoted_fields,
)
from mapmill.formats.records import BLANK, BadRecord, ReadContext, Records
from mapmill.formats.text import SplitText, count_lines, decode, require_decoded
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.tasks import CsvHeader, Split
from mapmill.spec.units import plural


class CsvChunk:
    """A chunk of CSV lines that starts at the start of a row. The last row may be unfinished."""

    def __init__(
        self, data: bytes, header: CsvHeader, text: SplitText, reading: ReadContext
    ) -> None:
        self.data, self._header, self._text, self._reading = data, header, text, reading
        self._first = text.lines_read
        self._is_valid = True
        self._regular = regular_rows(data, header)

    @property
    def is_row_per_line(self) -> bool:
        """Whether any run of its lines is regular and has no short row, so needs no new check."""
        rows = self._regular
        return rows is not None and not (rows.has_short_row or rows.has_multiline_row)

    @cached_property
    def line_count(self) -> int:
        """After `drop_unfinished`."""
        return self._regular.lines if self._regular else count_lines(self.data)

    @cached_property
    def _lines(self) -> list[str]:
        decoded, self._is_valid = decode(self.data, self._reading)
        return split_lines(decoded)

    @cached_property
    def _parsed(self) -> tuple[list[Any], Sequence[int]]:
        """The finished rows or their errors; the line where each starts, and where they end."""
        new_reader = partial(row_reader, self._lines, self._header)
        try:
            if len(rows := list(new_reader())) == len(self._lines):
                return rows, range(len(rows) + 1)
        except csv.Error:
            pass
        header, reader, rows, starts = self._header, new_reader(), [], [0]
        while starts[-1] < len(self._lines):
            try:
                rows.append(next(reader))
            except csv.Error as error:
                if str(error) == INSIDE_QUOTES:
                    break
                if reader.line_num > starts[-1] + 1:
                    if rows:  # They are read first, since they may be all that is wanted.
                        break
                    # Which of these lines were meant as rows is unknown, so none can be skipped.
                    raise self.stray_quote(
                        starts[-1], f"is not closed properly ({error})"
                    ) from None
                as_text = header.doubts_quotes
                rows.append(unquoted_fields(self._lines[starts[-1]], header) if as_text else error)
            if header.doubts_quotes and self._joins_rows(starts[-1], reader.line_num):
                if starts[-1]:
                    rows.pop()
                    break
                raise self.stray_quote(
                    0,
                    "would take in lines that are complete rows by themselves",
                    "; if they enclose fields, pass --csv quote='\"'",
                )
            starts.append(reader.line_num)
        return rows, starts

    def _joins_rows(self, start: int, end: int) -> bool:
        """Much tab-separated text has no quoting, and two stray quotes would join its rows."""
        if end <= start + 1:
            return False
        width = len(self._header.names)
        first, *others = (line.count("\t") + 1 >= width for line in self._lines[start:end])
        return first and any(others)

    def stray_quote(self, line: int, problem: str, more: str = "") -> TaskError:
        place = self._text.place(self._first + line, self._lines[line].rstrip("\r\n"))
        message = f"a quote that opens in this row {problem}: {IF_TEXT}{more}"
        if not self._header.quote:
            message = f"the file ends with the escape {self._header.escape!r}"
        return TaskError(Failure(message, place, final=True))

    def drop_unfinished(self) -> bytes:
        """Remove and return a last row that goes on, in open quotes or after an escape."""
        if self._regular:
            end = self._regular.size_bytes
            self.data, rest = self.data[:end], self.data[end:]
            return rest
        marks = self._header.quote + self._header.escape
        if not any(mark.encode() in self.data for mark in marks):
            return b""
        if (end := self._parsed[1][-1]) == len(self._lines):
            return b""
        self.data = join_lines(self._lines[:end])
        return join_lines(self._lines[end:])

    def _place(self, row: int) -> Place:
        start, end = self._parsed[1][row], self._parsed[1][row + 1]
        return self._text.place(self._first + start, "".join(self._lines[start:end]).rstrip("\r\n"))

    def records(self, source: str) -> Records:
        reading = self._reading
        if self._regular and not self._regular.has_short_row:  # noqa: SIM102
            if batch := parse_regular(self.data, self._header, reading.columns):
                convert = objects.to_reused_records if reading.reuses_record else objects.to_records
                return Records(
                    source, batch if reading.wants_table else convert(batch), self._place
                )
        rows, names = self._parsed[0], self._header.names
        regular = self._is_valid and set(map(type, rows)) == {list} and all(map(any, rows))
        if regular and set(map(len, rows)) == {len(names)}:
            return Records(source, list(map(dict, map(zip, repeat(names), rows))), self._place)
        numbers = Records(source, range(len(rows)), self._place)
        return numbers.convert_each(self._record, reading)

    def _record(self, number: int) -> Any:
        row, line = self._parsed[0][number], self._lines[self._parsed[1][number]]
        if isinstance(row, csv.Error):
            raise BadRecord(
                f"not valid CSV ({row}): if a backslash marks a quote inside quotes, pass "
                f"--csv escape='\\'; {IF_TEXT}"
            )
        names, quote = self._header.names, self._header.quote
        quoted = bool(quote) and quote in line
        content = require_decoded("".join(row), self._reading)
        if not (content or quoted) if len(row) == len(names) else not content.strip():
            self._reading.count_empty_row()
            return BLANK
        if len(row) < len(names) or any(row[len(names) :]):
            header_line = self._header.line
            expected = (
                f"the header on line {header_line} has {len(names)}: fix the row, "
                f"or pass --csv skip={header_line} if that line is a title"
                if header_line
                else f"--csv columns= names {len(names)}"
            )
            advice = f"; {IF_TEXT}" if quoted and self._header.doubts_quotes else ""
            raise BadRecord(f"this row has {plural(len(row), 'field')}, but {expected}{advice}")
        return dict(zip(names, row, strict=False))


def csv_chunks(reading: ReadContext, split: Split) -> Iterator[tuple[CsvHeader, int, CsvChunk]]:
    """Chunks of whole rows, each with the header and the index of its first line."""
    text = SplitText(reading, split)
    header, chunks = split.header, text.chunks()
    if header is None:
        header, chunks = HeaderReader(text, reading, split).read()
    if header is None:
        return
    pending, enough_bytes = bytearray(), 1
    while (chunk := next(chunks, None)) is not None or pending:
        if pending or not (data := chunk):  # Otherwise the chunk need not be copied.
            pending += chunk or b""
            if chunk is not None and len(pending) < min(enough_bytes, MAX_LINE_BYTES):
                continue
            data = bytes(pending)
        rows = CsvChunk(data, header, text, reading)
        del data  # It may hold a very long row.
        pending[:] = rows.drop_unfinished()
        # Waiting for four times as much keeps a very long row from being parsed over and over.
        enough_bytes = 4 * len(pending) + 1
        if rows.data:
            yield header, text.lines_read, rows
            text.lines_read += rows.line_count
            if chunk is None:
                continue
        if len(pending) >= MAX_LINE_BYTES:
            raise text.too_long(bytes(pending[:1000]), f": is a quote left open? {IF_TEXT}")
        if chunk is None and pending:
            raise CsvChunk(bytes(pending), header, text, reading).stray_quote(0, "is never closed")


def read_csv(reading: ReadContext, split: Split) -> Iterator[Records]:
    for _, _, rows in csv_chunks(reading, split):
        yield rows.records(split.source)
