"""Read the rows of a CSV or TSV file, or only find where they end."""

import csv
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import repeat
from typing import Any

from mapmill.formats.csv_header import HeaderReader, csv_reader, join_lines, split_lines
from mapmill.formats.records import BLANK, BadRecord, Reading, Records
from mapmill.formats.text import Text, count_lines, decode, require_decoded
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.tasks import CsvHeader, Split
from mapmill.spec.units import plural

_INSIDE_QUOTES = "unexpected end of data"


class Piece:
    """Whole lines that begin with a row. The last row may be unfinished."""

    def __init__(self, data: bytes, header: CsvHeader, text: Text, reading: Reading) -> None:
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
        new_reader = partial(csv_reader, self._lines, self._header.separator, self._header.padded)
        try:
            if len(rows := list(new_reader())) == len(self._lines):
                return rows, range(len(rows) + 1)
        except csv.Error:
            pass
        reader, rows, starts = new_reader(), [], [0]
        while starts[-1] < len(self._lines):
            try:
                rows.append(next(reader))
            except csv.Error as error:
                if str(error) == _INSIDE_QUOTES:
                    break
                if reader.line_num > starts[-1] + 1:
                    # Which of these lines were meant as rows is unknown, so none can be skipped.
                    raise self.stray_quote(
                        starts[-1], f"is not closed properly ({error})"
                    ) from None
                rows.append(error)
            starts.append(reader.line_num)
        return rows, starts

    def stray_quote(self, line: int, problem: str) -> TaskError:
        place = self._text.place(self._first + line, self._lines[line].rstrip("\r\n"))
        return TaskError(Failure(f"a quote that opens in this row {problem}", place, final=True))

    def drop_unfinished(self) -> bytes:
        """Remove and return a last row whose quotes are still open."""
        if b'"' not in self.data or (end := self._parsed[1][-1]) == len(self._lines):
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
            raise BadRecord(f'not valid CSV ({row}): inside quotes, write a quote as ""')
        names = self._header.names
        content = require_decoded("".join(row), self._reading)
        if len(row) == len(names):
            if not content and '"' not in line:
                return BLANK
        elif not content.strip():
            return BLANK
        if len(row) < len(names) or any(row[len(names) :]):
            raise BadRecord(
                f"this row has {plural(len(row), 'field')}, but the header on line "
                f"{self._header.line} has "
                f"{len(names)}: mend the row, or remove that line if it is a title"
            )
        return dict(zip(names, row, strict=False))


def csv_pieces(reading: Reading, split: Split) -> Iterator[tuple[CsvHeader, int, Piece]]:
    """Pieces of whole rows, each with the header and the index of its first line."""
    text = Text(reading, split)
    header, chunks = split.header, text.chunks()
    if header is None:
        header, chunks = HeaderReader(text, reading, split.format).read()
    if header is None:
        return
    pending, enough_bytes = bytearray(), 1
    while (chunk := next(chunks, None)) is not None or pending:
        pending += chunk or b""
        if chunk is not None and len(pending) < min(enough_bytes, MAX_LINE_BYTES):
            continue
        piece = Piece(bytes(pending), header, text, reading)
        pending[:] = piece.drop_unfinished()
        # Waiting for four times as much keeps a very long row from being parsed over and over.
        enough_bytes = 4 * len(pending) + 1
        if piece.data:
            yield header, text.seen, piece
            text.seen += count_lines(piece.data)
        if len(pending) >= MAX_LINE_BYTES:
            raise text.too_long(bytes(pending[:1000]), ": is a quote left open?")
        if chunk is None and pending:
            raise Piece(bytes(pending), header, text, reading).stray_quote(0, "is never closed")


def read_csv(reading: Reading, split: Split) -> Iterator[Records]:
    for _, _, piece in csv_pieces(reading, split):
        yield piece.records(split.source)
