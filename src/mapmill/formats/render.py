"""Pairs as the bytes of text, mr-out, JSON Lines and CSV, a column at a time."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from mapmill.columns import arrays, values
from mapmill.columns.arrays import Column
from mapmill.columns.pairs import Pairs
from mapmill.formats.json_text import TEXTUAL, as_text, to_json, to_json_lines_quickly
from mapmill.spec.errors import BadValue
from mapmill.spec.formats import RAW

_LINE_ENDS = "\n\r"


def _holds_any(column: Column, characters: str) -> bool:
    data = arrays.data_of(column).tobytes()
    return any(character.encode() in data for character in characters)


def _strings(items: Sequence[str]) -> Column:
    try:
        return arrays.from_strings(items)
    except UnicodeEncodeError:
        raise BadValue("UTF-8 has no lone surrogate") from None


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
    return _strings(to_json(items))


def _texts(items: Sequence[Any], breaking: str) -> list[str]:
    """Strings as they are unless they hold a breaking character, and the rest as JSON."""
    breaks = re.compile(f"[{breaking}]" if breaking else "(?!)").search
    texts = [as_text(item) if isinstance(item, TEXTUAL) else item for item in items]
    rows = [row for row, text in enumerate(texts) if not isinstance(text, str) or breaks(text)]
    for row, text in zip(rows, to_json([texts[row] for row in rows]), strict=True):
        texts[row] = text
    return texts


def _cells(column: Column, breaking: str) -> Column:
    if column.type == arrays.STR and not _holds_any(column, breaking):
        return column
    if column.type in (arrays.INT, arrays.BOOL, arrays.FLOAT) or values.is_tuples(column):
        return _json(column)
    items = values.decode(column)
    if set(map(type, items)) <= {list, dict, tuple}:
        return _json_of(items)
    return _strings(_texts(items, breaking))


def _nones(column: Column) -> arrays.Numbers:
    if column.type == values.PICKLES:
        return values.pickled_nones(column)
    flags = np.full(len(column), column.type == arrays.NONE)
    if values.is_mixed(column):
        for rows, member in values.unmix(column):
            flags[rows] = _nones(member)
    return flags


def _by_kind(pairs: Pairs, line: Callable[[Column | None, Column | None], Column]) -> Column:
    """Render bare records, lone keys and whole pairs apart, then restore their order."""
    plain = (arrays.STR, arrays.BYTES, arrays.INT)
    if pairs.keys.type in plain and pairs.values.type in plain:
        return line(pairs.keys, pairs.values)
    kinds = np.where(_nones(pairs.keys), 0, np.where(_nones(pairs.values), 1, 2))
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


def render_lines(format: str, pairs: Pairs) -> memoryview:
    return arrays.data_of(_by_kind(pairs, _LINES[format])).data  # type: ignore[arg-type]


def _csv_cells(column: Column | list[Any]) -> Column:
    special = ',;\t|"' + _LINE_ENDS
    if not isinstance(column, list):
        plain = column.type == arrays.STR and not _holds_any(column, special)
        if plain or column.type in (arrays.INT, arrays.BOOL, arrays.FLOAT):
            return _cells(column, "")
        column = values.decode(column)
    texts = _texts(["" if item is None else item for item in column], "")
    needs_quotes = re.compile(f"[{special}]|^ ").search
    return _strings(['"' + t.replace('"', '""') + '"' if needs_quotes(t) else t for t in texts])


def render_csv(columns: Sequence[Column | list[Any]], separator: bytes) -> memoryview:
    parts = [part for column in columns for part in (separator, _csv_cells(column))]
    lines = arrays.join(*parts[1:], b"\n")
    # A row of empty cells is told from a blank row by a pair of quotes.
    if (empty := np.diff(arrays.offsets_of(lines)) == len(columns)).any():
        quotes = arrays.from_offsets(b'""' * int(empty.sum()), arrays.starts_from(2 * empty))
        lines = arrays.join(quotes, lines)
    return arrays.data_of(lines).data
