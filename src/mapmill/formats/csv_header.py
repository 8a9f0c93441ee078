"""Find the columns and the dialect of a CSV or TSV file, from its first lines and `--csv`."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, NoReturn

from msgspec.structs import replace

from mapmill.formats.records import BadRecord, ReadContext
from mapmill.formats.text import SplitText, decode, require_decoded
from mapmill.spec.csv_options import CsvOptions
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.tasks import CsvHeader, Split

INSIDE_QUOTES = "unexpected end of data"
_SEPARATORS = ",;\t|"
# The line in which Excel names its separator.
_EXCEL_LINE = re.compile(f"sep=(.)[{_SEPARATORS} \r\n]*")
_SAMPLE_LINES = 20
# A number, a date or a time. Writers quote a column name like this, to mark it as a name.
NUMERIC = re.compile(r" *[-+]?\.?[0-9](?:[-+.,:/ ]?[0-9]|[eET][-+]?[0-9])*+[Z%.]? *")
IF_TEXT = "if quotes are text in this file, pass --csv quote=none"


def split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def join_lines(lines: Iterable[str]) -> bytes:
    return "".join(lines).encode("utf-8", "surrogateescape")


def row_reader(lines: Iterable[str], header: CsvHeader, strict: bool = True) -> Any:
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


def unquoted_fields(line: str, header: CsvHeader) -> list[str]:
    """The fields of one line, if its quotes are text."""
    return next(row_reader([line], replace(header, quote=""), strict=False), [])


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
                self._lines += split_lines(decode(chunk, self._reading)[0])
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
        return header, chain([join_lines(self._lines[lines:])], self._chunks)

    def _read_names(self, header: CsvHeader) -> tuple[CsvHeader, int]:
        """The header with the names in the first row, and how many lines that row spans."""
        reader, line = row_reader(self._lines_from(0), header), self._lines[0]
        try:
            require_decoded(line, self._reading)
            names = next(reader)
        except BadRecord as error:
            self._fail(str(error))
        except csv.Error as error:
            if not header.doubts_quotes or reader.line_num > 1 or str(error) == INSIDE_QUOTES:
                self._fail(
                    f"the header is not valid CSV ({error}): pass --csv quote=none if its quotes "
                    "are text, or --csv skip=N if it is a title of N lines"
                )
            names = unquoted_fields(line, header)
        else:
            # A file that quotes a name quotes its fields too.
            if names != unquoted_fields(line, header) and reader.line_num == 1:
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
        return list(filter(any, row_reader(lines, header, strict=False)))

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
