"""The reader of `.json` files: the elements of one array, or else each top-level value.

As for JSON Lines, msgspec parses what is plainly valid, and Python's own parser decides the rest.
"""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, islice, pairwise
from typing import Any

from mapmill.formats.json_pieces import WHITESPACE, Piece, Scanner, json_pieces, value_lines
from mapmill.formats.lines import JSON_ERRORS, json_decoder
from mapmill.formats.records import BadRecord, ReadContext, Records
from mapmill.formats.text import SplitText, decode, require_decoded
from mapmill.spec.failure import Failure, Place
from mapmill.spec.tasks import Split

# Where in a piece some text begins and ends.
Span = tuple[int, int]
_SHOWN_AT_ERROR = 20
_SPACE = re.compile(r"[ \t\n]*")
_decode_value = json.JSONDecoder().raw_decode


def _parse(text: str, is_element: bool) -> Iterator[tuple[Any, Span]]:
    """Each value of the text, of which an array's element has exactly one."""
    position = _after_space(text, 0)
    while is_element or position < len(text):
        value, end = _decode_value(text, position)
        yield value, (position, end)
        if (position := _after_space(text, end)) == len(text):
            return
        # Or else 2026-01-02 would be five numbers.
        if is_element or (position == end and text[end - 1] not in "]}"):
            raise json.JSONDecodeError("Extra data", text, position)


def _after_space(text: str, position: int) -> int:
    found = _SPACE.match(text, position)
    return found.end() if found else position


def _is_json_lines(data: bytes) -> bool:
    """Whether these lines are meant as a value each, and not as one that is pretty-printed."""
    lines = [line for line in data.split(b"\n") if line.strip()]
    indents = {len(line) - len(line.lstrip()) for line in lines}
    return len(lines) > 1 and len(indents) == 1 and lines[0].strip() not in (b"{", b"[")


class _PieceReader:
    """Turns one piece into records, and finds the place of each."""

    def __init__(self, reading: ReadContext, text: SplitText, piece: Piece) -> None:
        self._reading, self._text, self._piece = reading, text, piece
        self._items: list[Any] = []
        # For each record: the text that it is in, and its number among the values there.
        self._origins: list[tuple[Span, int]] = []
        self._rejected_at: list[int] = []

    def records(self, source: str) -> Records:
        data, columns = self._piece.data, self._reading.columns
        with suppress(*JSON_ERRORS):
            if not self._piece.is_elements:
                items = list(map(json_decoder(data, columns), io.BytesIO(data)))
                return Records(source, items, lambda row: self._place(self._lines[row]))
            if items := json_decoder(data, columns, many=True)(b"[%b]" % data):
                return Records(source, items, lambda row: self._place(self._spans[row]))
        decode_json = json_decoder(data, columns)
        for span in self._spans:
            try:
                self._items.append(decode_json(data[slice(*span)]))
                self._origins.append((span, 0))
            except JSON_ERRORS:
                self._add_slowly(span)
        return Records(
            source,
            self._items,
            lambda row: self._place(*self._origins[row]),
            rejected_at=self._rejected_at,
        )

    @cached_property
    def _lines(self) -> list[Span]:
        return self._lines_of((0, len(self._piece.data)))

    def _lines_of(self, span: Span) -> list[Span]:
        lines = io.BytesIO(self._piece.data[slice(*span)])
        return list(pairwise(accumulate(map(len, lines), initial=span[0])))

    @cached_property
    def _spans(self) -> list[Span]:
        """Each element, or each run of lines that no value crosses the end of."""
        data = self._piece.data
        if not self._piece.is_elements:
            return list(pairwise([0, *value_lines(data), len(data)]))
        commas = Scanner(1).scan(data)[0].tolist()
        return [(before + 1, end) for before, end in pairwise([-1, *commas, len(data)])]

    def _add_slowly(self, span: Span) -> None:
        data, is_element = self._piece.data[slice(*span)], self._piece.is_elements
        text, is_valid = decode(data, self._reading)
        place = partial(self._text_place, span, text, (_after_space(text, 0), len(text)))
        try:
            if not is_valid:
                require_decoded(text, self._reading)
            is_blank = text.isspace() and not is_element
            values = [] if is_blank else [value for value, _ in _parse(text, is_element)]
        except (BadRecord, ValueError, RecursionError) as error:
            if not is_element and _is_json_lines(data):
                for line in self._lines_of(span):
                    self._add_slowly(line)
                return
            at = error.pos if isinstance(error, json.JSONDecodeError) else None
            self._rejected_at.append(len(self._items))
            self._reading.reject(Failure(_problem(error), place(at), final=True))
            return
        self._items += values
        self._origins += ((span, number) for number in range(len(values)))

    def _place(self, span: Span, number: int = 0) -> Place:
        text = decode(self._piece.data[slice(*span)], self._reading)[0]
        shown = _after_space(text, 0), len(text)
        with suppress(ValueError, RecursionError):  # It may be in a column that was not read.
            _, shown = next(islice(_parse(text, False), number, None))
        return self._text_place(span, text, shown)

    def _text_place(self, span: Span, text: str, shown: Span, at: int | None = None) -> Place:
        """`shown` and `at`, whose line is given, are positions in the span's decoded `text`."""
        content = text.rstrip(WHITESPACE.decode())
        before = content.count("\n", 0, shown[0] if at is None else at)
        line = self._piece.line + self._piece.data.count(b"\n", 0, span[0]) + before
        return self._text.place(line, content[slice(*shown)])


def _problem(error: Exception) -> str:
    if isinstance(error, BadRecord):
        return str(error)
    problem = str(error)
    if isinstance(error, json.JSONDecodeError) and not error.doc.strip():
        problem = "the array has a comma too many"
    elif isinstance(error, json.JSONDecodeError):
        rest = error.doc[error.pos : error.pos + _SHOWN_AT_ERROR].strip()
        problem = f"{error.msg.removesuffix(' at')} at {repr(rest) if rest else 'its end'}"
    return f"not valid JSON ({problem}): correct it, or pass --input-format lines"


def read_json(reading: ReadContext, split: Split) -> Iterator[Records]:
    text, pieces = json_pieces(reading, split)
    return (_PieceReader(reading, text, piece).records(split.source) for piece in pieces)
