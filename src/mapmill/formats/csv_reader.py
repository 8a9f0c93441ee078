"""Read CSV and TSV: find the columns and dialect from the header and `--csv`, then the rows."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, count, islice, repeat
from typing import Any, NoReturn

from msgspec.structs import replace

from mapmill.columns import objects
from mapmill.formats.csv_arrow import parse_regular, regular_rows
from mapmill.formats.records import BLANK, BadRecord, ReadContext, Records
from mapmill.formats.text import SplitText, count_lines, decode, require_decoded
from mapmill.spec.csv_options import CsvOptions
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.tasks import CsvHeader, Split
from mapmill.spec.units import plural

_INSIDE_QUOTES = "unexpected end of data"
_SEPARATORS = ",;\t|"
# The line in which Excel names its separator.
_EXCEL_LINE = re.compile(f"sep=(.)[{_SEPARATORS} \r\n]*")
_SAMPLE_LINES = 20
# A number, a date or a time. Writers quote a column name like this, to mark it as a name.
NUMERIC = re.compile(r" *[-+]?\.?[0-9](?:[-+.,:/ ]?[0-9]|[eET][-+]?[0-9])*+[Z%.]? *")
_IF_TEXT = "if quotes are text in this file, pass --csv quote=none"


def _split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def _join_lines(lines: Iterable[str]) -> bytes:
    return "".join(lines).encode("utf-8", "surrogateescape")


def _csv_reader(lines: Iterable[str], header: CsvHeader, strict: bool = True) -> Any:
    csv.field_size_limit(MAX_LINE_BYTES)
    return csv.reader(
        lines,
        delimiter=header.separator,
        quotechar=header.quote or None,
        quoting=csv.QUOTE_MINIMAL if header.quote else csv.QUOTE_NONE,
        escapechar=header.escape or None,
        skipinitialspace=header.padded,
        strict=strict,
    )


def _unquoted_fields(line: str, header: CsvHeader) -> list[str]:
    """The fields of one line, if its quotes are text."""
    return next(_csv_reader([line], replace(header, quote=""), strict=False), [])


def _without_trailing_blanks(fields: list[str], least: int = 1) -> list[str]:
    while len(fields) > least and not fields[-1]:
        fields.pop()
    return fields


class HeaderReader:
    """Finds a file's columns and dialect, and refuses a header that is ambiguous."""

    def __init__(self, text: SplitText, reading: ReadContext, split: Split) -> None:
        self._text, self._reading = text, reading
        # Mapmill wrote it, so its dialect is known and `--csv` does not apply.
        self._is_ours = split.first_line is not None
        self._options = options = CsvOptions() if self._is_ours else reading.csv
        self._usual_separator = "\t" if split.format == "tsv" else ","
        quote = '"' if options.quote is None else options.quote
        self._dialect = CsvHeader((), self._usual_separator, False, 0, quote, options.escape)
        self._separators = options.separator or "".join(
            each for each in _SEPARATORS if each not in (quote, options.escape)
        )
        self._chunks = text.chunks()
        self._lines: list[str] = []
        # How many lines of the file came before `_lines`.
        self._dropped = 0

    def _lines_from(self, start: int) -> Iterator[str]:
        for at in count(start):
            while at >= len(self._lines):
                if (chunk := next(self._chunks, None)) is None:
                    return
                self._lines += _split_lines(decode(chunk, self._reading)[0])
            yield self._lines[at]

    def _fail(self, message: str) -> NoReturn:
        place = self._text.place(self._dropped, self._lines[0].rstrip("\r\n"))
        raise TaskError(Failure(message, place, final=True))

    def _drop_preamble(self) -> bool:
        """Drop title lines and blank ones, and say whether any line is left."""
        while next(self._lines_from(0), None) is not None:
            for at, line in enumerate(self._lines):
                if self._dropped < (self._options.skip or 0):
                    pass
                elif named := _EXCEL_LINE.fullmatch(line):
                    if named[1] in self._separators:
                        self._separators = named[1]
                elif line.strip(f"{self._separators} \r\n"):
                    del self._lines[:at]
                    return True
                self._dropped += 1
            self._lines = []
        return False

    def read(self) -> tuple[CsvHeader | None, Iterator[bytes]]:
        """The header, if the file is not blank, and the chunks that follow it."""
        if not self._drop_preamble():
            return None, iter(())
        line, separator = self._lines[0], self._separator()
        spaced = 0 < line.count(separator) == line.count(f"{separator} ")
        header = replace(
            self._dialect,
            separator=separator,
            padded=spaced and separator not in ("\t " if self._options.columns else " "),
            doubts_quotes=separator == "\t" and self._options.quote is None and not self._is_ours,
        )
        if columns := self._options.columns:
            header, lines = replace(header, names=columns), 0
            if self._sample(header)[:1] == [list(columns)]:
                self._fail(
                    "this row holds the names that --csv columns= gives: "
                    f"leave that out, or pass --csv skip={self._dropped + 1} too"
                )
        else:
            header, lines = self._read_names(header)
        self._text.lines_read = self._dropped + lines
        return header, chain([_join_lines(self._lines[lines:])], self._chunks)

    def _read_names(self, header: CsvHeader) -> tuple[CsvHeader, int]:
        """The header with the names in the first row, and how many lines that row spans."""
        reader, line = _csv_reader(self._lines_from(0), header), self._lines[0]
        try:
            require_decoded(line, self._reading)
            names = next(reader)
        except BadRecord as error:
            self._fail(str(error))
        except csv.Error as error:
            if not header.doubts_quotes or reader.line_num > 1 or str(error) == _INSIDE_QUOTES:
                self._fail(
                    f"the header is not valid CSV ({error}): pass --csv quote=none if its quotes "
                    "are text, or --csv skip=N if it is a title of N lines"
                )
            names = _unquoted_fields(line, header)
        else:
            # A file that quotes a name quotes its fields too.
            if names != _unquoted_fields(line, header) and reader.line_num == 1:
                header = replace(header, doubts_quotes=False)
        if self._is_ours:
            return replace(header, names=tuple(names), line=self._dropped + 1), reader.line_num
        names = _without_trailing_blanks(names)
        header = replace(header, names=tuple(names), line=self._dropped + 1)
        self._refuse_data(header, reader.line_num)
        self._refuse_repeats(names)
        if len(names) == 1:
            self._refuse_title(header, reader.line_num)
        return header, reader.line_num

    def _sample(self, header: CsvHeader, start: int = 0) -> list[list[str]]:
        lines = islice(self._lines_from(start), _SAMPLE_LINES)
        return list(filter(any, _csv_reader(lines, header, strict=False)))

    def _separator(self) -> str:
        """Of those in the first row, the one by which most rows have a field for each column."""
        if len(self._separators) == 1:
            return self._separators
        quote, columns = re.escape(self._dialect.quote), self._options.columns
        first = "".join(islice(self._lines_from(0), _SAMPLE_LINES))
        if quote:
            quoted = f"(?:^|(?<=[{_SEPARATORS}])) ?(?:{quote}[^{quote}]*{quote})+"
            first = re.sub(quoted, "", first)
        first = re.split("[\r\n]", first, maxsplit=1)[0]
        found = sorted(filter(first.count, self._separators), key=first.count, reverse=True)
        usual = self._usual_separator
        if not found or (columns and len(columns) == 1) or (usual == "\t" and usual in found):
            return usual if usual in self._separators else self._separators[0]
        fits = {separator: self._fitting_rows(separator) for separator in found}
        best = [separator for separator in found if fits[separator] == max(fits.values())]
        if best[1:] and (fits[best[0]] or first.count(best[0]) == first.count(best[1])):
            self._fail(
                f"the columns could be separated by {best[0]!r} or by {best[1]!r}: "
                f"say which, as in --csv separator={best[0]!r}"
            )
        return best[0]

    def _fitting_rows(self, separator: str) -> int:
        rows = self._sample(replace(self._dialect, separator=separator))
        names = self._options.columns or _without_trailing_blanks(rows.pop(0) if rows else [])
        return sum(len(_without_trailing_blanks(row, len(names))) == len(names) for row in rows)

    def _refuse_repeats(self, names: list[str]) -> None:
        for name, times in Counter(names).items():
            if times > 1:
                self._fail(
                    f"the header names the column {name!r} {times} times: pass --csv "
                    f"skip={self._dropped + 1} if this line is a title, and with it "
                    "--csv columns=NAME,NAME,... to give other names"
                )

    def _refuse_title(self, header: CsvHeader, start: int) -> None:
        """Refuse a title line, which would otherwise be read as the header of one column."""
        for separator in "\t" if header.separator == "\t" else self._separators:
            widths = Counter(map(len, self._sample(replace(header, separator=separator), start)))
            for width, times in widths.items():
                if width > 1 and times >= max(2, widths.total() / 2):
                    self._fail(
                        f"the header has one column, but rows below have {width} separated by "
                        f"{separator!r}: pass --csv skip=N for a title of N lines, or, if there "
                        "is one column, --csv separator= with a character that the file lacks"
                    )

    def _refuse_data(self, header: CsvHeader, start: int) -> None:
        """Refuse a first row that looks like data, which would be lost if read as a header.

        It is data if it begins with a number, and has one wherever the rows below have only those.
        """
        names = header.names
        if self._options.skip == 0 or not NUMERIC.fullmatch(names[0]):
            return
        below = [line for line in islice(self._lines_from(start), _SAMPLE_LINES) if line.strip()]
        if header.quote and self._lines[0].startswith(header.quote):  # noqa: SIM102
            # Quotes mark a name, unless every field has them.
            if not below or not all(line.startswith(header.quote) for line in below):
                return
        rows = [row for row in self._sample(header, start) if len(row) >= len(names)]
        for at, name in enumerate(names):
            cells = [row[at] for row in rows if row[at]]
            numeric = cells and all(map(NUMERIC.fullmatch, cells))
            if numeric and name and not NUMERIC.fullmatch(name):
                return
            if at == 0 and cells and not any(map(NUMERIC.fullmatch, cells)):
                return
        as_header = (
            f"add --csv skip={self._dropped + 1}" if self._options.skip else "pass --csv skip=0"
        )
        self._fail(
            "the first row looks like data, not like a header: name the columns with "
            f"--csv columns=NAME,NAME,..., or if it is the header, {as_header}"
        )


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
        return _split_lines(decoded)

    @cached_property
    def _parsed(self) -> tuple[list[Any], Sequence[int]]:
        """The finished rows or their errors; the line where each starts, and where they end."""
        new_reader = partial(_csv_reader, self._lines, self._header)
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
                if str(error) == _INSIDE_QUOTES:
                    break
                if reader.line_num > starts[-1] + 1:
                    if rows:  # They are read first, since they may be all that is wanted.
                        break
                    # Which of these lines were meant as rows is unknown, so none can be skipped.
                    raise self.stray_quote(
                        starts[-1], f"is not closed properly ({error})"
                    ) from None
                as_text = header.doubts_quotes
                rows.append(_unquoted_fields(self._lines[starts[-1]], header) if as_text else error)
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
        message = f"a quote that opens in this row {problem}: {_IF_TEXT}{more}"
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
        self.data = _join_lines(self._lines[:end])
        return _join_lines(self._lines[end:])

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
                f"the header on line {header_line} has {len(names)}: fix the row, "
                f"or pass --csv skip={header_line} if that line is a title"
                if header_line
                else f"--csv columns= names {len(names)}"
            )
            advice = f"; {_IF_TEXT}" if quoted and self._header.doubts_quotes else ""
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
            raise text.too_long(bytes(pending[:1000]), f": is a quote left open? {_IF_TEXT}")
        if chunk is None and pending:
            raise CsvChunk(bytes(pending), header, text, reading).stray_quote(0, "is never closed")


def read_csv(reading: ReadContext, split: Split) -> Iterator[Records]:
    for _, _, rows in csv_chunks(reading, split):
        yield rows.records(split.source)
