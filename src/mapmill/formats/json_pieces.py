"""Divide a `.json` file into pieces of whole records, without parsing them.

A file that is one array is divided at the commas between its elements. Any other is divided where
a line begins a top-level value. In a block of a rechunked file, each piece follows a mark that
says which kind it is, so that it need not be found again.
"""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from mapmill.columns.arrays import Numbers
from mapmill.formats.records import ReadContext
from mapmill.formats.text import LONG_LINE_BYTES, SplitText, with_line_feeds
from mapmill.spec.errors import TaskError
from mapmill.spec.failure import Failure, Place
from mapmill.spec.formats import MAX_LINE_BYTES
from mapmill.spec.tasks import Split
from mapmill.spec.units import KB, MB, format_size

WHITESPACE = b" \t\n"
# An array that is longer is taken for the whole file, and not for the first of several values.
_LOOKAHEAD_BYTES = 8 * MB
# JSON allows neither anywhere, so a file's own mark is replaced without making it valid.
_MARK, _NOT_MARK = b"\x1e", b"\x1f"
_ELEMENTS, _VALUES = b"e", b"v"
# Inside an array or object, a comma or a colon always stands between two values.
_VALUE_LINE = re.compile(rb"\n(?<![,:\[{]\n)(?=[^\s,:\]}])")
_LAST_VALUE_LINE = re.compile(b".*" + _VALUE_LINE.pattern, re.S)
# A bracket's code is odd, and as a signed byte is what it adds to the depth.
_QUOTE, _COMMA = 2, 4
_CODE_OF = dict(zip(b'[{]}",', (1, 1, 255, 255, _QUOTE, _COMMA), strict=True))
_CODES = bytes(_CODE_OF.get(byte, 0) for byte in range(256))


class Piece(NamedTuple):
    """Whole records as UTF-8, in which every line break is LF."""

    data: bytes
    # How many lines of the split come before it.
    line: int
    # It holds an array's elements with commas between, and not top-level values.
    is_elements: bool

    def marked(self) -> list[bytes]:
        """As it is stored in a block."""
        return [_MARK + (_ELEMENTS if self.is_elements else _VALUES), self.data]


class Scanner:
    """Follows the strings and brackets of JSON text from one chunk to the next."""

    def __init__(self, depth: int = 0) -> None:
        self._depth, self._in_string, self._is_escaped = depth, False, False

    def scan(self, data: bytes) -> tuple[Numbers, Numbers]:
        """The positions of the commas at depth 1, and of the brackets that close depth 1."""
        if self._is_escaped and data:
            data, self._is_escaped = b" " + data[1:], False
        if b"\\" in data:
            data = data.replace(b"\\\\", b"  ").replace(b'\\"', b"  ")
            self._is_escaped = data.endswith(b"\\")
        codes = np.frombuffer(data.translate(_CODES), np.int8)
        positions = np.flatnonzero(codes != 0)
        if not len(codes := codes.take(positions)):
            return positions, positions
        is_outside = np.logical_xor.accumulate(codes == _QUOTE) == self._in_string
        codes *= is_outside
        depths = np.cumsum(codes * (codes & 1), dtype=np.int32) + self._depth
        self._depth, self._in_string = int(depths[-1]), not is_outside[-1]
        is_comma, is_end = (codes == _COMMA) & (depths == 1), (codes < 0) & (depths == 0)
        return positions[is_comma], positions[is_end]


def _follows_value(data: bytes | bytearray, position: int) -> bool:
    while position and data[position - 1] in WHITESPACE:
        position -= 1
    return bool(position) and data[position - 1] not in b",:[{"


def value_lines(data: bytes) -> list[int]:
    """The starts of the unindented lines, after the first, that begin a top-level value."""
    starts = (found.end() for found in _VALUE_LINE.finditer(data))
    return [start for start in starts if _follows_value(data, start)]


def _last_value_line(data: bytearray, start: int) -> int:
    end = len(data)
    while found := _LAST_VALUE_LINE.match(data, start, end):
        if _follows_value(data, end := found.end()):
            return end
    return 0


class _MoreValues(TaskError):
    """Something follows the array that a file begins with."""


class _Divider:
    """Collects a split's text, and takes pieces from the front of it."""

    def __init__(self, text: SplitText) -> None:
        self._text, self._pending, self._line = text, bytearray(), 0

    def _take(self, end: int, is_elements: bool, dropped: int = 0) -> Piece:
        piece = Piece(bytes(memoryview(self._pending)[:end]), self._line, is_elements)
        self._pending = self._pending[end + dropped :]
        self._line += int(np.count_nonzero(np.frombuffer(piece.data, np.uint8) == ord("\n")))
        return piece

    def _failure(self, message: str) -> Failure:
        return Failure(message, self._place(), final=True)

    def _place(self) -> Place:
        found = re.search(rb"\S", self._pending)
        start = found.start() if found else 0
        shown = self._pending[start : start + KB].decode(errors="replace")
        return self._text.place(self._line + self._pending.count(b"\n", 0, start), shown)

    def _check_size(self) -> None:
        if len(self._pending) > MAX_LINE_BYTES:
            message = (
                f"a record is longer than the limit of {format_size(MAX_LINE_BYTES)}, or is never "
                "closed: only an array that is the whole file is read element by element"
            )
            raise TaskError(self._failure(message))

    def values(self, chunks: Iterable[bytes]) -> Iterator[Piece]:
        scanner, scanned = Scanner(), 0
        for chunk in chunks:
            self._pending += chunk
            end = _last_value_line(self._pending, max(len(self._pending) - len(chunk) - 1, 0))
            # Values may also follow each other on one line.
            if not end and len(self._pending) > LONG_LINE_BYTES:
                _, ends = scanner.scan(bytes(self._pending[scanned:]))
                end, scanned = scanned + int(ends[-1]) + 1 if len(ends) else 0, len(self._pending)
            if end:
                yield self._take(end, False)
                scanner, scanned = Scanner(), 0
            self._check_size()
        if self._pending:
            yield self._take(len(self._pending), False)

    def elements(self, chunks: Iterator[bytes]) -> Iterator[Piece]:
        """`chunks` begin after the array's opening bracket."""
        scanner, is_first = Scanner(1), True
        for chunk in chunks:
            commas, ends = scanner.scan(chunk)
            self._pending += chunk
            if len(commas := commas[commas < ends[0]] if len(ends) else commas):
                yield self._take(len(self._pending) - len(chunk) + int(commas[-1]), True, 1)
                is_first = False
            if len(ends):
                end = len(self._pending) - len(chunk) + int(ends[0])
                if self._pending[end] != ord("]"):
                    raise TaskError(self._failure("not valid JSON: a } here closes nothing"))
                last = self._take(end, True, 1)
                if not is_first or last.data.strip(WHITESPACE):
                    yield last
                self._require_end(chunks)
                return
            self._check_size()
        message = (
            "not valid JSON: the array is cut short, or a bracket or quote in this element is "
            "never closed"
        )
        raise TaskError(self._failure(message))

    def _require_end(self, chunks: Iterator[bytes]) -> None:
        for chunk in chain([b""], chunks):
            self._pending += chunk
            if self._pending.strip(WHITESPACE):
                message = (
                    f"more follows an array of over {format_size(_LOOKAHEAD_BYTES)}: put each "
                    "array in a file of its own or, if each line is a record, pass "
                    "--input-format jsonl"
                )
                raise _MoreValues(self._failure(message))
            self._take(len(self._pending), False)

    def marked(self, chunks: Iterable[bytes]) -> Iterator[Piece]:
        for chunk in chain(chunks, [_MARK]):
            for number, part in enumerate(chunk.split(_MARK)):
                if number and self._pending:
                    is_elements = self._pending.startswith(_ELEMENTS)
                    del self._pending[:1]
                    yield self._take(len(self._pending), is_elements)
                self._pending += part


def _array_or_values(text: SplitText, head: bytes, chunks: Iterator[bytes]) -> Iterator[Piece]:
    """Hold back the first array's elements until it is clear that it is not itself a record."""
    seen, held, seen_bytes = [head], list[Piece](), 0

    def remembered() -> Iterator[bytes]:
        nonlocal seen_bytes
        yield head.replace(b"[", b"", 1)
        for chunk in chunks:
            if seen_bytes <= _LOOKAHEAD_BYTES:
                seen.append(chunk)
                seen_bytes += len(chunk)
            yield chunk

    pieces = _Divider(text).elements(remembered())
    try:
        for piece in pieces:
            held.append(piece)
            if seen_bytes > _LOOKAHEAD_BYTES:
                break
    except TaskError as error:
        if isinstance(error, _MoreValues) and seen_bytes <= _LOOKAHEAD_BYTES:
            yield from _Divider(text).values(chain(seen, chunks))
            return
        yield from held  # One of them may hold the cause.
        raise
    seen.clear()
    while held:
        yield held.pop(0)
    yield from pieces


def json_pieces(reading: ReadContext, split: Split) -> tuple[SplitText, Iterator[Piece]]:
    """The pieces of a file or of a block, and the text that knows their line numbers."""
    text = SplitText(reading, split)
    chunks: Iterator[bytes] = map(with_line_feeds, text.unaligned())
    head = b""
    while not head.strip(WHITESPACE) and (chunk := next(chunks, None)) is not None:
        head += chunk
    if split.first_line is not None and head.startswith(_MARK):
        return text, _Divider(text).marked(chain([head], chunks))
    chunks = (chunk.replace(_MARK, _NOT_MARK) for chunk in chain([head], chunks))
    if head.lstrip(WHITESPACE).startswith(b"["):
        return text, _array_or_values(text, next(chunks), chunks)
    return text, _Divider(text).values(chunks)
