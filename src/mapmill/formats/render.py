"""Render pairs as text, mr-out, JSON Lines and CSV, a column at a time."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.pairs import Pairs
from mapmill.formats.csv_header import NUMERIC
from mapmill.formats.formulas import first_bytes, formula_flags
from mapmill.formats.json_text import TEXTUAL, as_text, require_json, to_json, to_json_lines_quickly
from mapmill.spec.formats import RAW

_LINE_ENDS = "\n\r"
# Every separator that a reader might take for the file's.
_QUOTED_IN_CSV = ',;\t|"' + _LINE_ENDS
_SURROGATES = "\ud800-\udfff"


def _holds_any(column: Column, characters: str) -> bool:
    data = arrays.data_of(column).tobytes()
    return any(character.encode() in data for character in characters)


def _json(column: Column) -> Column:
    if column.type in (arrays.INT, arrays.BOOL):
        return column.cast(arrays.STR)
    if column.type == arrays.STR and not _holds_any(column, '"\\'):  # noqa: SIM102
        if arrays.data_of(column).min(initial=0x20) >= 0x20:
            return arrays.join(b'"', column, b'"')
    if values.is_tuples(column):
        parts = [part for field in values.fields(column) for part in (b",", _json(field))]
        return arrays.join(b"[", *parts[1:], b"]")
    return _json_of(values.decode(column))


def _json_of(items: list[Any]) -> Column:
    if data := to_json_lines_quickly(items):
        return arrays.from_lines(data)
    return arrays.from_strings(to_json(items))


def _texts(items: Sequence[Any], breaking: str) -> Column:
    """Strings as they are unless they hold a character in `breaking`, and the rest as JSON."""
    breaks = re.compile(f"[{breaking}]" if breaking else "(?!)").search
    texts = [as_text(item) if isinstance(item, TEXTUAL) else item for item in items]
    rows = [row for row, text in enumerate(texts) if not isinstance(text, str) or breaks(text)]
    for row, text in zip(rows, to_json([texts[row] for row in rows]), strict=True):
        texts[row] = text
    try:
        return arrays.from_strings(texts)
    except UnicodeEncodeError:
        return _texts(items, breaking + _SURROGATES)


def _cells(column: Column, breaking: str) -> Column:
    if column.type == arrays.STR and not _holds_any(column, breaking):
        return column
    if column.type in (arrays.INT, arrays.BOOL, arrays.FLOAT) or values.is_tuples(column):
        return _json(column)
    items = values.decode(column)
    if set(map(type, items)) <= {list, dict, tuple}:
        return _json_of(items)
    return _texts(items, breaking)


def nones(column: Column) -> arrays.Numbers:
    if column.type == values.PICKLES:
        return values.pickled_nones(column)
    flags = np.full(len(column), column.type == arrays.NONE)
    if values.is_mixed(column):
        for rows, member in values.unmix(column):
            flags[rows] = nones(member)
    return flags


def _render_by_kind(
    pairs: Pairs, line: Callable[[Column | None, Column | None], Column], null_keys: bool
) -> Column:
    """Render bare records, lone keys and whole pairs apart, then restore their order."""
    plain = (arrays.STR, arrays.BYTES, arrays.INT)
    if pairs.keys.type in plain and pairs.values.type in plain:
        return line(pairs.keys, pairs.values)
    kinds = np.where(nones(pairs.values), 1, 2)
    if not null_keys:
        kinds[nones(pairs.keys)] = 0
    rows = [rows for kind in range(3) if len(rows := np.flatnonzero(kinds == kind))]
    lines = []
    for some in rows:
        kind, part = kinds[some[0]], pairs if len(rows) == 1 else pairs.take(some)
        lines.append(line(part.keys if kind else None, None if kind == 1 else part.values))
    return values.interleave(lines, rows)


def _text_line(
    separator: bytes,
    cells: Callable[[Column, str], Column],
    keys: Column | None,
    items: Column | None,
) -> Column:
    if keys is None or items is None:
        return arrays.join(cells(items if keys is None else keys, _LINE_ENDS), b"\n")
    breaking = _LINE_ENDS + ("\t" if separator == b"\t" else "")
    return arrays.join(cells(keys, breaking), separator, cells(items, _LINE_ENDS), b"\n")


def _raw_cells(column: Column, breaking: str) -> Column:
    if column.type == arrays.BYTES:
        return column
    if not values.is_mixed(column):
        return _cells(column, breaking).view(arrays.BYTES)
    rows, members = zip(*values.unmix(column), strict=True)
    return values.interleave([_raw_cells(member, breaking) for member in members], rows)


def _json_line(keys: Column | None, items: Column | None) -> Column:
    if keys is None:
        return arrays.join(_json(items), b"\n")
    value = b"null" if items is None else _json(items)
    return arrays.join(b'{"key":', _json(keys), b',"value":', value, b"}\n")


_LINES = {
    "text": partial(_text_line, b"\t", _cells),
    "mr-out": partial(_text_line, b" ", _cells),
    RAW: partial(_text_line, b"\t", _raw_cells),
    "jsonl": _json_line,
}


def _null_as_json(keys: Column) -> Column:
    """The string "null" in quotes, to tell it from the null key."""
    items = values.decode(keys)
    if "null" not in items:
        return keys
    return values.encode(['"null"' if key == "null" else key for key in items])


def _is_bare_objects(pairs: Pairs) -> bool:
    """Whether each line is a value that has to be encoded from Python, and nothing else."""
    is_nested = pa.types.is_struct(pairs.values.type) and not values.is_tuples(pairs.values)
    return bool(is_nested and pairs.keys.type == arrays.NONE)


def render_lines(format: str, pairs: Pairs, null_keys: bool = False) -> memoryview:
    """With `null_keys`, None is a key like any other, and does not mark a bare record."""
    format = "jsonl" if format == "json" else format
    if null_keys and format != "jsonl":
        pairs = Pairs(_null_as_json(pairs.keys), pairs.values)
    if format == "jsonl" and not null_keys and _is_bare_objects(pairs):
        items = values.decode(pairs.values)
        return memoryview(to_json_lines_quickly(items) or "\n".join([*to_json(items), ""]).encode())
    return arrays.data_of(_render_by_kind(pairs, _LINES[format], null_keys)).data  # type: ignore[arg-type]


def render_objects(columns: dict[str, Column | list[Any]]) -> memoryview:
    """Named columns as JSON Lines."""
    parts: list[Column | bytes] = []
    for name, column in zip(to_json(list(columns)), columns.values(), strict=True):
        cells = _json_of(column) if isinstance(column, list) else _json(column)
        parts += [f"{',' if parts else '{'}{name}:".encode(), cells]
    return arrays.data_of(arrays.join(*parts, b"}\n")).data


def _marks(mark: bytes, flags: arrays.Numbers) -> Column:
    """A column that holds the mark in these rows, and nothing in the others."""
    return arrays.from_offsets(mark * int(flags.sum()), arrays.starts_from(len(mark) * flags))


def _quoted(cells: Column, always: arrays.Numbers) -> Column:
    flags = always | (first_bytes(cells) == ord(" "))
    if _holds_any(cells, _QUOTED_IN_CSV):
        flags |= arrays.to_numpy(pc.match_substring_regex(cells, f"[{_QUOTED_IN_CSV}]"))
        cells = pc.replace_substring(cells, '"', '""')
    return arrays.join(quotes := _marks(b'"', flags), cells, quotes) if flags.any() else cells


@dataclass
class CsvRenderer:
    """Renders rows of CSV or TSV, with an apostrophe before text that would be a formula."""

    separator: bytes
    exact: bool
    # The first column holds keys, of which None is one. The empty string is then written as "".
    null_keys: bool
    escaped_cells: int = 0

    def header(self, names: Sequence[str], quoted: bool) -> memoryview:
        """A name that could pass for data is in quotes, which tell a reader that it is a name."""
        always = np.array([quoted or bool(NUMERIC.fullmatch(name)) for name in names])
        cells = self._field(arrays.from_strings(names), always)
        return self._lines([cells[at : at + 1] for at in range(len(names))])

    def rows(self, columns: Sequence[Column | list[Any]]) -> memoryview:
        # First all that can fail, so that a batch which is not written counts no cells.
        texts, fields = list(map(_csv_texts, columns)), list[Column]()
        for column, cells in zip(columns, texts, strict=True):
            always = np.zeros(len(cells), bool)
            if self.null_keys and not fields:
                always = (np.diff(arrays.offsets_of(cells)) == 0) & ~nones(column)
            fields.append(cells if _is_numeric(column) else self._field(cells, always))
        return self._lines(fields)

    def _field(self, cells: Column, always_quoted: arrays.Numbers) -> Column:
        if not self.exact and (flags := formula_flags(cells)).any():
            self.escaped_cells += int(flags.sum())
            cells = arrays.join(_marks(b"'", flags), cells).view(arrays.STR)
        return _quoted(cells, always_quoted)

    def _lines(self, fields: Sequence[Column]) -> memoryview:
        parts = [part for cells in fields for part in (self.separator, cells)][1:]
        lines = arrays.join(*parts, b"\n")
        # A row of empty cells is told from a blank row by a pair of quotes.
        if (empty := np.diff(arrays.offsets_of(lines)) == len(fields)).any():
            parts.insert(len(parts) if self.null_keys else 0, _marks(b'""', empty))
            lines = arrays.join(*parts, b"\n")
        return arrays.data_of(lines).data


def _is_numeric(column: Column | list[Any]) -> bool:
    return not isinstance(column, list) and column.type in (arrays.INT, arrays.BOOL, arrays.FLOAT)


def _csv_texts(column: Column | list[Any]) -> Column:
    if not isinstance(column, list):
        if column.type == arrays.STR or _is_numeric(column):
            return _cells(column, "")
        column = values.decode(column)
    if set(map(type, column)) == {str}:
        with suppress(UnicodeEncodeError):
            return arrays.from_strings(column)
    return _texts(["" if item is None else item for item in column], "")


def survey_csv(column: Column | list[Any]) -> bool:
    """Raise BadValue unless CSV can hold this column. Say whether a cell has a line break."""
    if not isinstance(column, list):
        if column.type == arrays.STR:
            return _holds_any(column, _LINE_ENDS)
        if _is_numeric(column) and np.isfinite(arrays.to_numpy(column)).all():
            return False
        column = values.decode(column)
    require_json(column)
    text = "".join(filter(str.__instancecheck__, column))
    return any(end in text for end in _LINE_ENDS)
