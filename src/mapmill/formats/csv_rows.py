"""Read the rows of a CSV or TSV file, or only find where they end."""

import csv
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import repeat
from typing import Any

from mapmill.formats.csv_header import (
    INSIDE_QUOTES,
    HeaderReader,
    csv_reader,
    join_lines,
    split_lines,
    unquoted_fields,
)
from mapmill.formats.records import BLANK, BadRecord, ReadContext, Records
from mapmill.formats.text import Text, count_lines, decode, require_decoded
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.tasks import CsvHeader, Split
from mapmill.spec.units import plural

_IF_TEXT = "if quotes are text in this file, pass --csv quote=none"


class CsvChunk:
    """Whole lines that begin with a row. The last row may be unfinished."""

    def __init__(self, data: bytes, header: CsvHeader, text: Text, reading: ReadContext) -> None:
        self.data, self._header, self._text, self._reading = data, header, text, reading
        self._first = text.seen
        self._sound = True

    @cached_property
    def _lines(self) -> list[str]:
        decoded, self._sound = decode(self.data, self._reading)
        return split_lines(decoded)

    @cached_property
    def _parsed(self) -> tuple[list[Any], Sequence[int]]:
        """The finished rows or their errors; the line where each starts, and where they end."""
        new_reader = partial(csv_reader, self._lines, self._header)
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
                    # Which of these lines were meant as rows is unknown, so none can be skipped.
                    raise self.stray_quote(
                        starts[-1], f"is not closed properly ({error})"
                    ) from None
                as_text = header.doubts_quotes
                rows.append(unquoted_fields(self._lines[starts[-1]], header) if as_text else error)
            if header.doubts_quotes and reader.line_num > starts[-1] + 1:
                self._refuse_swallowed_rows(starts[-1], reader.line_num)
            starts.append(reader.line_num)
        return rows, starts

    def _refuse_swallowed_rows(self, start: int, end: int) -> None:
        """Much tab-separated text has no quoting, and two stray quotes would join its rows."""
        width = len(self._header.names)
        first, *others = (line.count("\t") + 1 >= width for line in self._lines[start:end])
        if first and any(others):
            raise self.stray_quote(
                start,
                "would take in lines that are complete rows by themselves",
                "; if they enclose fields, pass --csv quote='\"'",
            )

    def stray_quote(self, line: int, problem: str, more: str = "") -> TaskError:
        place = self._text.place(self._first + line, self._lines[line].rstrip("\r\n"))
        message = f"a quote that opens in this row {problem}: {_IF_TEXT}{more}"
        if not self._header.quote:
            message = f"the file ends with the escape {self._header.escape!r}"
        return TaskError(Failure(message, place, final=True))

    def drop_unfinished(self) -> bytes:
        """Remove and return a last row that goes on, in open quotes or after an escape."""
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
        rows, names = self._parsed[0], self._header.names
        regular = self._sound and set(map(type, rows)) == {list} and all(map(any, rows))
        if regular and set(map(len, rows)) == {len(names)}:
            return Records(source, list(map(dict, map(zip, repeat(names), rows))), self._place)
        return Records(source, range(len(rows)), self._place).sift(self._record, self._reading)

    def _record(self, number: int) -> Any:
        row, line = self._parsed[0][number], self._lines[self._parsed[1][number]]
        if isinstance(row, csv.Error):
            raise BadRecord(
                f"not valid CSV ({row}): if a backslash marks a quote inside quotes, pass "
                f"--csv escape='\\'; {_IF_TEXT}"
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
                f"the header on line {header_line} has {len(names)}: mend the row, "
                f"or pass --csv skip={header_line} if that line is a title"
                if header_line
                else f"--csv columns= names {len(names)}"
            )
            advice = f"; {_IF_TEXT}" if quoted and self._header.doubts_quotes else ""
            raise BadRecord(f"this row has {plural(len(row), 'field')}, but {expected}{advice}")
        return dict(zip(names, row, strict=False))


def csv_pieces(reading: ReadContext, split: Split) -> Iterator[tuple[CsvHeader, int, CsvChunk]]:
    """Pieces of whole rows, each with the header and the index of its first line."""
    text = Text(reading, split)
    header, chunks = split.header, text.chunks()
    if header is None:
        header, chunks = HeaderReader(text, reading, split).read()
    if header is None:
        return
    pending, enough_bytes = bytearray(), 1
    while (chunk := next(chunks, None)) is not None or pending:
        pending += chunk or b""
        if chunk is not None and len(pending) < min(enough_bytes, MAX_LINE_BYTES):
            continue
        piece = CsvChunk(bytes(pending), header, text, reading)
        pending[:] = piece.drop_unfinished()
        # Waiting for four times as much keeps a very long row from being parsed over and over.
        enough_bytes = 4 * len(pending) + 1
        if piece.data:
            yield header, text.seen, piece
            text.seen += count_lines(piece.data)
        if len(pending) >= MAX_LINE_BYTES:
            raise text.too_long(bytes(pending[:1000]), f": is a quote left open? {_IF_TEXT}")
        if chunk is None and pending:
            raise CsvChunk(bytes(pending), header, text, reading).stray_quote(0, "is never closed")


def read_csv(reading: ReadContext, split: Split) -> Iterator[Records]:
    for _, _, piece in csv_pieces(reading, split):
        yield piece.records(split.source)
