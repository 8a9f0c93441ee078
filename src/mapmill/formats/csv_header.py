"""Read the header of a CSV or TSV file, which decides the separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, count, islice
from typing import Any, NoReturn

from mapmill.formats.records import BadRecord, Reading
from mapmill.formats.text import Text, decode, require_decoded
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.tasks import CsvHeader

_SEPARATORS = ",;\t|"
# With the line in which Excel names its separator.
_BLANK = re.compile(f"(?:sep=.)?[{_SEPARATORS} \r\n]*")
_SAMPLE_LINES = 20
_QUOTED_FIELD = re.compile(f'(?:^|(?<=[{_SEPARATORS}])) ?(?:"[^"]*")+')


def split_lines(text: str) -> list[str]:
    return io.StringIO(text, newline="").readlines()


def join_lines(lines: Iterable[str]) -> bytes:
    return "".join(lines).encode("utf-8", "surrogateescape")


def csv_reader(lines: Iterable[str], separator: str, padded: bool, strict: bool = True) -> Any:
    csv.field_size_limit(MAX_LINE_BYTES)
    return csv.reader(lines, delimiter=separator, skipinitialspace=padded, strict=strict)


class HeaderReader:
    def __init__(self, text: Text, reading: Reading, format: str) -> None:
        self._text, self._reading, self._format = text, reading, format
        self._chunks = text.chunks()
        self._lines: list[str] = []
        self._first = 0

    def _from(self, start: int) -> Iterator[str]:
        for at in count(start):
            while at >= len(self._lines):
                if (chunk := next(self._chunks, None)) is None:
                    return
                self._lines += split_lines(decode(chunk, self._reading)[0])
            yield self._lines[at]

    def _fail(self, message: str) -> NoReturn:
        place = self._text.place(self._first, self._lines[self._first].rstrip("\r\n"))
        raise TaskError(Failure(message, place, final=True))

    def read(self) -> tuple[CsvHeader | None, Iterator[bytes]]:
        """The header, if the file is not blank, and the chunks that follow it."""
        first = next(
            (at for at, line in enumerate(self._from(0)) if not _BLANK.fullmatch(line)), None
        )
        if first is None:
            return None, iter(())
        self._first = first
        try:
            line = require_decoded(self._lines[first], self._reading)
            separator = self._separator()
            padded = 0 < line.count(separator) == line.count(f"{separator} ")
            reader = csv_reader(self._from(first), separator, padded)
            names = next(reader)
        except BadRecord as error:
            self._fail(str(error))
        except csv.Error as error:
            self._fail(f"the header is not valid CSV ({error})")
        while len(names) > 1 and not names[-1]:
            names.pop()
        self._text.seen = first + reader.line_num
        self._check(names)
        header = CsvHeader(tuple(names), separator, padded, first + 1)
        return header, chain([join_lines(self._lines[self._text.seen :])], self._chunks)

    def _separator(self) -> str:
        lines = "".join(islice(self._from(self._first), _SAMPLE_LINES))
        unquoted = re.split("[\r\n]", _QUOTED_FIELD.sub("", lines), maxsplit=1)[0]
        widths = {separator: unquoted.count(separator) + 1 for separator in _SEPARATORS}
        most = max(widths.values())
        if self._format == "tsv" and (widths["\t"] > 1 or most == 1):
            return "\t"
        best = [separator for separator, width in widths.items() if width == most]
        if most > 1 and len(best) > 1:
            self._fail(
                f"the header could be separated by {best[0]!r} or by {best[1]!r}: "
                "put quotes around names that hold either"
            )
        return best[0]

    def _check(self, names: list[str]) -> None:
        for name, times in Counter(names).items():
            if times > 1:
                self._fail(
                    f"the header names the column {name!r} {times} times: "
                    "rename the columns, or remove this line if it is a title"
                )
        if len(names) > 1:
            return
        # A title would pass for the header of one column, whatever stands below it.
        sample = list(islice(self._from(self._text.seen), _SAMPLE_LINES))
        for separator in "\t" if self._format == "tsv" else _SEPARATORS:
            rows = filter(None, csv_reader(sample, separator, False, strict=False))
            widths = Counter(map(len, rows))
            for width, times in widths.items():
                if width > 1 and times >= max(2, widths.total() / 2):
                    self._fail(
                        f"the header has one column, but rows below have {width} separated by "
                        f"{separator!r}: remove the title above the header, or quote those values"
                    )
